"""Create or open a run: resolve its settings, index its data set, and infer the settings that are "auto"."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from segcrf.config import RunConfig, load_preset
from segcrf.datasets.band_transforms import apply_band_transforms, infer_band_transforms
from segcrf.datasets.building import build_dataset
from segcrf.datasets.dataset import Dataset, Index
from segcrf.datasets.discovery import discover_dataset, resolve_data_config
from segcrf.datasets.preprocessing import infer_preprocessing
from segcrf.datasets.sources import DiscoveredDataset
from segcrf.features.backbone import resolve_backbone
from segcrf.io.volumes import is_scene
from segcrf.model.steps import check_model_config
from segcrf.runtime.config_overrides import flatten_settings, merge_settings, validate_settings
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.files import write_atomically
from segcrf.runtime.parallel import get_job_count
from segcrf.runtime.progress import log_message
from segcrf.stages.run import Run
from segcrf.stages.steps import list_steps
from segcrf.stages.supplied import index_supplied_files
from segcrf.store.artifact import ArtifactState, get_artifact_state
from segcrf.store.directory import RunDirectory

type SettingsLayer = tuple[object, Mapping[str, Any]]
"""Settings, after the name of their source for error messages."""


def resolve_config(previous: RunConfig | None, preset: str | None, *layers: SettingsLayer) -> RunConfig:
    """Apply `layers` to the `previous` settings, or to a preset. A new preset keeps the settings of the data."""
    preset = _choose_preset(preset, layers)
    if previous is not None and preset in (None, previous.preset):
        settings = previous.model_dump(exclude_none=True)
    else:
        preset = preset or "default"
        kept = previous.model_dump(include={"seed", "data", "image", "scores"}, exclude_none=True) if previous else {}
        settings = merge_settings(load_preset(preset), kept, {"preset": preset})
    config = validate_settings(RunConfig, settings, "the preset")
    for source, layer in layers:
        earlier_splits = config.data.splits
        settings = merge_settings(settings, layer)
        config = validate_settings(RunConfig, settings, source)
        if earlier_splits and config.data.splits:  # stating one split must not discard another
            settings = merge_settings(settings, {"data.splits": earlier_splits | config.data.splits})
            config = validate_settings(RunConfig, settings, source)
    return config


def _choose_preset(requested: str | None, layers: Sequence[SettingsLayer]) -> str | None:
    """Return the preset that the last layer names, so that its settings are loaded too, or else the `requested` one."""
    for source, layer in reversed(layers):
        if isinstance(preset := layer.get("preset"), str):
            if requested not in (None, "default", preset):
                raise SegcrfError(f"--preset is {requested}, but {source} has preset = {preset!r}. Remove one of them.")
            return preset
    return requested


def initialize_run(
    dataset_path: Path,
    root: Path,
    preset: str | None = None,
    layers: Sequence[SettingsLayer] = (),
    jobs: int | None = None,
    base_run: Path | None = None,
) -> Run:
    """Index the data and write the settings. A new run starts from the settings and artifacts of a `base_run`."""
    if not dataset_path.exists():
        raise SegcrfError(f"The data set {dataset_path} does not exist. DATASET comes first, then RUN.")
    directory = RunDirectory(root)
    exists = directory.is_run()
    if not exists:
        directory.check_available()
    source = directory if exists or base_run is None else RunDirectory(base_run)
    previous = source.read_config() if exists or base_run else None
    if previous is None:
        layers = [("DATASET", _get_scene_settings(dataset_path, resolve_config(None, preset, *layers))), *layers]
    inherited = _drop_other_labels(previous, dataset_path)
    config = resolve_config(inherited, preset, *layers, ("DATASET", {"data.path": str(dataset_path.resolve())}))
    if previous is not None and (config.image.normalization or "shared") != (previous.image.normalization or "shared"):
        config = config.model_copy(update={"image": config.image.model_copy(update={"range": "auto"})})
    run = _index_dataset(directory, _resolve_supplied_paths(config), source.read_index(), get_job_count(jobs))
    if previous is not None and exists:
        _log_changed_settings(previous, run.requested_config)
    if not (exists and previous == run.requested_config):
        directory.write_config(run.requested_config)
    if run.config.features != run.requested_config.features:
        log_message("Using smaller settings for this data. To use the preset's, pass --set network.scale_down=false.")
    directory.write_index(run.dataset.index)
    run.supplied.write_digest_cache(directory)
    if base_run is not None:
        link_matching_artifacts(run, base_run)
    return run


def _get_scene_settings(dataset_path: Path, config: RunConfig) -> dict[str, bool]:
    """Turn TextonBoost's location feature off for one scene. `Run.config` does the same for the network."""
    if config.network or config.data.labels is None or not dataset_path.is_file() or not is_scene(dataset_path):
        return {}
    return {"pixel_boost.location": False}


def _drop_other_labels(previous: RunConfig | None, dataset_path: Path) -> RunConfig | None:
    """Forget the earlier ``--labels`` if they belong to another image."""
    if previous is None or Path(previous.data.path).name == dataset_path.resolve().name:
        return previous
    data = previous.data.model_copy(update={"labels": None, "field": None, "layer": None})
    return previous.model_copy(update={"data": data})


def open_run(root: Path, jobs: int | None = None, read_only: bool = False) -> Run:
    """Return the run for the current content of its config.toml and its data set."""
    directory = RunDirectory(root)
    config = directory.read_config()
    index = directory.read_index()
    run = _index_dataset(directory, _relocate_dataset(config, root, index), index, get_job_count(jobs))
    if not read_only and run.requested_config != config:
        directory.write_config(run.requested_config)
    if not read_only and run.dataset.index != index:
        directory.write_index(run.dataset.index)
    if not read_only:
        run.supplied.write_digest_cache(directory)
    return run


def create_in_memory_run(
    directory: RunDirectory, config: RunConfig, discovered: DiscoveredDataset, jobs: int | None, previous_index: Index
) -> Run:
    """Return a run on images and masks that were passed from Python."""
    check_model_config(config)
    jobs = get_job_count(jobs)
    dataset = build_dataset(discovered, config.data, config.split_seed, previous_index, jobs)
    run = _create_run(directory, config, dataset, jobs)
    run.is_temporary = True
    return run


def _resolve_supplied_paths(config: RunConfig) -> RunConfig:
    """Make the paths in ``data`` absolute, since later commands have other working directories."""
    paths = config.data.model_dump(include={"labels", "scores", "superpixels"})
    data = config.data.model_copy(update={key: str(Path(path).resolve()) for key, path in paths.items()})
    return config.model_copy(update={"data": data})


def _log_changed_settings(previous: RunConfig, current: RunConfig) -> None:
    previous_settings = flatten_settings(previous)
    for key, value in flatten_settings(current).items():
        if previous_settings.get(key) != value and key != "image.projection":  # thousands of numbers
            log_message(f"Changed {key}: {previous_settings.get(key)} -> {value}")


def _relocate_dataset(config: RunConfig, root: Path, index: Index) -> RunConfig:
    """If the data set is missing, look for it relative to the run, with which it may have moved."""
    path = Path(config.data.path)
    if path.exists():
        return config
    for relative_path in (index.data_from_run, f"../{path.name}"):
        candidate = (root.resolve() / relative_path).resolve()
        if candidate.name == path.name and candidate.exists():
            log_message(f"{path} does not exist. Using {candidate}.")
            paths = {"path": str(candidate)}
            if config.data.labels is not None and not Path(config.data.labels).exists():
                paths["labels"] = os.path.normpath(candidate / os.path.relpath(config.data.labels, path))
            return config.model_copy(update={"data": config.data.model_copy(update=paths)})
    return config


def _index_dataset(directory: RunDirectory, config: RunConfig, previous_index: Index, jobs: int) -> Run:
    check_model_config(config)
    data = resolve_data_config(config.data)
    dataset = build_dataset(discover_dataset(data), data, config.split_seed, previous_index, jobs)
    previous_digests = _list_image_keys(previous_index)
    digests = _list_image_keys(dataset.index)
    if directory.is_run() and 2 * len(previous_digests & digests) < min(len(previous_digests), len(digests)):
        raise SegcrfError(
            f"{directory.root} was made for other images than those in {data.path}. Choose a new RUN directory."
        )
    with suppress(ValueError):  # on Windows there is no relative path to another drive
        dataset.index.data_from_run = os.path.relpath(data.path, directory.root.resolve())
    return _create_run(directory, config, dataset, jobs)


def _list_image_keys(index: Index) -> set[str]:
    """Return what identifies each image. A stack or a scene stays the same when other parts of it are labeled."""
    keys = {statistics.digest or repr(statistics.means) for _, statistics in index.volumes.values()}
    for name, (_, statistics) in index.images.items():
        if name.rpartition("/")[0] not in index.volumes:
            keys.add(statistics.digest)
    return keys


def _create_run(directory: RunDirectory, config: RunConfig, dataset: Dataset, jobs: int) -> Run:
    if (config.data.scores or config.data.superpixels) and any(item.name != item.file_name for item in dataset.items):
        raise SegcrfError("--scores and --superpixels need whole images, but the data set has stacks or large scenes.")
    preprocessing = infer_band_transforms(config.image, dataset)
    dataset = apply_band_transforms(dataset, preprocessing)
    preprocessing = infer_preprocessing(preprocessing, dataset.get_split_items("train"), dataset.items)
    config, supplied = index_supplied_files(directory, config, dataset, jobs)
    backbone = None if config.backbone is None else resolve_backbone(config.backbone)
    config = config.model_copy(update={"image": preprocessing, "backbone": backbone})
    run = Run(directory, config, dataset, jobs, supplied)
    for item in dataset.items:
        image = item.image
        band_count = len(image.low) if len(image.low) in run.preprocessor.band_counts else image.bands
        try:
            run.preprocessor.check_image(item.pair.image.label, image.shape, band_count, image.depth)
        except SegcrfError as error:
            raise SegcrfError(f"{error} Or infer again: --set image.bands=auto --set image.range=auto") from None
    _ = run.fold_plans  # too many folds is an error of `init`
    return run


def link_matching_artifacts(run: Run, base_run: Path) -> None:
    """Hard-link each artifact of `base_run` that has the expected fingerprint. Files are never modified in place."""
    linked_count = 0
    for task in (task for step in list_steps() for task in step.list_tasks(run)):
        if task.get_state() is ArtifactState.DONE:
            continue
        sources = {path: base_run / path.relative_to(run.directory.root) for path in (*task.png_paths, task.path)}
        is_reusable = get_artifact_state(sources[task.path], task.kind, task.fingerprint) is ArtifactState.DONE
        if is_reusable and all(map(Path.exists, sources.values())):
            linked_count += 1
            for path, source in sources.items():
                with write_atomically(path) as temporary_path:
                    try:
                        temporary_path.hardlink_to(source)
                    except OSError:  # another file system
                        shutil.copyfile(source, temporary_path)
    log_message(f"Reused {linked_count} artifacts from {base_run}.")

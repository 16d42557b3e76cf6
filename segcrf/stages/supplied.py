"""A run's supplied files: each image's scores in ``data.scores``, and its label maps in ``data.superpixels``."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from segcrf.config import RunConfig, ScoresConfig
from segcrf.datasets.dataset import Dataset, Item
from segcrf.datasets.sources import Source, create_file_source, list_named_files, list_path_tails, normalize_filename
from segcrf.model.supplied_files import (
    FILE_SUFFIXES,
    find_label_map_files,
    find_score_files,
    read_label_maps,
    read_probabilities,
)
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.parallel import map_in_parallel
from segcrf.store.artifact import Artifact, ArtifactState, compute_fingerprint, get_artifact_state, write_artifact
from segcrf.store.directory import RunDirectory

VERSION = 1
_CACHE_KIND = "digests"


@dataclass(frozen=True)
class SuppliedFile:
    """`digest` identifies the array that `source` reads. `stamp` changes whenever the file or its options do."""

    source: Source[np.ndarray]
    stamp: str
    digest: str


@dataclass(frozen=True)
class SuppliedFiles:
    """Each item's file, by the item's name. A mapping is empty if the run has no such directory."""

    scores: Mapping[str, SuppliedFile] = field(default_factory=dict)
    label_maps: Mapping[str, SuppliedFile] = field(default_factory=dict)

    def list_score_digests(self, items: list[Item]) -> list[str]:
        return [self.scores[item.name].digest for item in items if item.name in self.scores]

    def write_digest_cache(self, directory: RunDirectory) -> None:
        """Store each digest under its stamp, so that later commands read only the files that changed."""
        digests = {file.stamp: file.digest for file in (*self.scores.values(), *self.label_maps.values())}
        if digests and digests != _read_digest_cache(directory):
            tree = {"json": np.frombuffer(json.dumps(digests).encode(), np.uint8)}
            write_artifact(directory.get_artifact_path(_CACHE_KIND), _CACHE_KIND, compute_fingerprint(VERSION), tree)


def index_supplied_files(
    directory: RunDirectory, config: RunConfig, dataset: Dataset, jobs: int
) -> tuple[RunConfig, SuppliedFiles]:
    """Pair and validate the files. Return them, after `config` with the settings that follow from them."""
    if config.scores is not None and config.data.scores is None:
        raise SegcrfError("The scores settings, such as --kind, describe score files. Pass these with --scores DIR.")
    if config.data.scores is not None and config.backbone is not None:
        raise SegcrfError("--scores replaces the recognizer, so the backbone would be unused. Pass --preset default.")
    cached_digests = _read_digest_cache(directory)
    scores_config = None
    level_count = None
    scores: dict[str, SuppliedFile] = {}
    label_maps: dict[str, SuppliedFile] = {}
    if config.data.scores is not None:
        scores_config = config.scores or ScoresConfig()
        scores = _index_scores(Path(config.data.scores), scores_config, dataset, cached_digests, jobs)
    if config.data.superpixels is not None:
        label_maps, level_count = _index_label_maps(Path(config.data.superpixels), dataset, cached_digests, jobs)
    superpixels = config.superpixels.model_copy(update={"supplied_levels": level_count})
    config = config.model_copy(update={"scores": scores_config, "superpixels": superpixels})
    return config, SuppliedFiles(scores, label_maps)


def _index_scores(
    root: Path, config: ScoresConfig, dataset: Dataset, cached_digests: Mapping[str, str], jobs: int
) -> dict[str, SuppliedFile]:
    shapes = {_get_image_path(item): item.image.shape for item in dataset.items}
    names = _choose_image_names(dataset, root, "--scores")
    files = find_score_files(names, root, config, dataset.legend, shapes.__getitem__, jobs)
    _check_every_image_is_paired(names, files, root, "scores")
    class_count = len(dataset.legend.names)

    def index_item(item: Item) -> SuppliedFile:
        file = files[_get_image_path(item)]
        encoding = file.label_encoding
        label_options = None
        if encoding is not None:
            label_options = sorted(encoding.unlabeled_values), encoding.legend, encoding.is_renumbered
        options = config, class_count, item.image.shape, file.default_class_axis, file.error_message, label_options
        return _index_file(
            file.path, lambda _: read_probabilities(file, item.image.shape, class_count), options, cached_digests
        )

    return _index_items(dataset, index_item, jobs, "read scores")


def _index_label_maps(
    root: Path, dataset: Dataset, cached_digests: Mapping[str, str], jobs: int
) -> tuple[dict[str, SuppliedFile], int]:
    """Return the files, and the number of levels in each."""
    names = _choose_image_names(dataset, root, "--superpixels")
    paths = find_label_map_files(names, root)
    _check_every_image_is_paired(names, paths, root, "superpixels")
    first_item = dataset.items[0]
    level_count = len(read_label_maps(paths[_get_image_path(first_item)], first_item.image.shape))

    def index_item(item: Item) -> SuppliedFile:
        read = partial(read_label_maps, shape=item.image.shape, level_count=level_count)
        return _index_file(paths[_get_image_path(item)], read, (level_count, item.image.shape), cached_digests)

    return _index_items(dataset, index_item, jobs, "read superpixels"), level_count


def _index_items(
    dataset: Dataset, index_item: Callable[[Item], SuppliedFile], jobs: int, title: str
) -> dict[str, SuppliedFile]:
    files = map_in_parallel(index_item, dataset.items, jobs, title)
    return {item.name: file for item, file in zip(dataset.items, files, strict=True)}


def _index_file(
    path: Path, read: Callable[[Path], np.ndarray], options: object, cached_digests: Mapping[str, str]
) -> SuppliedFile:
    """Read and hash the file, unless its stamp is cached. `options` are all else that `read` depends on."""
    source = create_file_source(path, read)
    stamp = compute_fingerprint(VERSION, source.label, source.version, options)
    digest = cached_digests.get(stamp) or hashlib.sha256(np.ascontiguousarray(source.read()).data).hexdigest()[:32]
    return SuppliedFile(source, stamp, digest)


def _read_digest_cache(directory: RunDirectory) -> dict[str, str]:
    path = directory.get_artifact_path(_CACHE_KIND)
    if not path.is_file() or get_artifact_state(path, _CACHE_KIND, compute_fingerprint(VERSION)) != ArtifactState.DONE:
        return {}
    return json.loads(Artifact(path, _CACHE_KIND).read_array("json").tobytes())


def _get_image_path(item: Item) -> Path:
    return Path(item.pair.image.label)


def _choose_image_names(dataset: Dataset, root: Path, flag: str) -> dict[Path, str]:
    """Return the name that each image's file should have below `root`, without a suffix.

    That is the item's name, or else the longest tail of the image's path whose directory exists below `root`. So
    `root` may be flat, have a directory for each split, or mirror the data set.
    """
    if not root.is_dir():
        raise SegcrfError(f"{root} is not a directory. If it has moved, run: segcrf init DATASET RUN {flag} NEW_PATH")

    def get_directory(name: str) -> str:
        return normalize_filename(name.rpartition("/")[0])

    directories = set(map(get_directory, list_named_files(root, FILE_SUFFIXES).values()))
    path_by_name: dict[str, Path] = {}
    for item in dataset.items:
        path = _get_image_path(item)
        candidates = [item.name, *list_path_tails(PurePosixPath(path.with_suffix("").as_posix()))]
        name = next((name for name in candidates if get_directory(name) in directories), item.name)
        if name in path_by_name:
            raise SegcrfError(
                f"{path_by_name[name]} and {path} would share the file {name} in {root}. "
                f"Put the files in subdirectories, as in {root / item.name}.npy."
            )
        path_by_name[name] = path
    return {path: name for name, path in path_by_name.items()}


def _check_every_image_is_paired(
    names: Mapping[Path, str], files: Mapping[Path, object], root: Path, kind: str
) -> None:
    if missing_names := sorted(name for path, name in names.items() if path not in files):
        raise SegcrfError(
            f"{root} has no {kind} for {len(missing_names)} image(s): {format_list(missing_names)}. "
            f"Add a file for each, such as {missing_names[0]}.npy."
        )

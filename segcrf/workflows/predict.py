"""`predict`: label files and directories with a trained model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from segcrf.config import ScoresConfig
from segcrf.datasets.score_files import ScoreFile
from segcrf.features.backbone import load_backbone
from segcrf.io.images import read_image
from segcrf.io.intensity import get_bit_depth
from segcrf.io.png import Producer
from segcrf.io.rendering import convert_to_rgb
from segcrf.io.volume import Volume
from segcrf.io.volume_writer import PredictedWindow, get_output_suffixes, write_volume_outputs
from segcrf.io.volumes import open_volume_for_bands
from segcrf.io.writer import write_outputs
from segcrf.model.digest import compute_model_digest
from segcrf.model.loading import load
from segcrf.model.model import Model
from segcrf.model.supplied import SuppliedMaps, check_supplied_arguments
from segcrf.model.supplied_files import find_label_map_files, find_score_files, load_supplied_maps
from segcrf.model.volume_prediction import VolumePredictor
from segcrf.runtime.config_overrides import validate_settings
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.shards import Shard
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.runtime.workers import LazyValue, Workers
from segcrf.workflows.areas import ImageSummary
from segcrf.workflows.batch import BatchItem, list_inputs, plan_outputs, report_skipped_files, run_batch
from segcrf.workflows.measuring.batch_outputs import BatchOutputRequest, BatchOutputs
from segcrf.workflows.measuring.recording import ImageRecording, RecordingSettings


def predict_files(
    model_path: Path,
    inputs: Sequence[Path],
    output_directory: Path,
    output_kinds: Collection[str],
    workers: Workers,
    *,
    request: BatchOutputRequest | None = None,
    backbone_directory: Path | None = None,
    shard: Shard | None = None,
    scores_path: Path | None = None,
    score_settings: Mapping[str, Any] | None = None,
    superpixels_path: Path | None = None,
) -> list[ImageSummary | SegcrfError]:
    """Write each image's outputs. Return its measurements, or the error that it raised.

    `score_settings` override the model's ``scores`` settings, for the files in `scores_path`.
    """
    # Absolute paths, because a cluster's workers have other working directories.
    backbone_directory = None if backbone_directory is None else backbone_directory.absolute()
    lazy_model = LazyValue(partial(load, model_path.absolute(), backbone_directory))
    model = lazy_model()
    check_supplied_arguments(model.config, scores_path, superpixels_path)
    if score_settings and scores_path is None:
        raise SegcrfError("Options such as --kind describe score files. Omit them, or pass --scores DIR.")
    model_digest = compute_model_digest(model)
    producer = Producer(model.legend, model_digest)
    listing = list_inputs(inputs, output_directory)
    image_names = {path: relative_path.with_suffix("").as_posix() for path, relative_path in listing.images.items()}
    score_files = {}
    if scores_path is not None and model.config.scores is not None:
        settings = {**model.config.scores.model_dump(), **(score_settings or {})}
        config = validate_settings(ScoresConfig, settings, "the options")
        score_files = find_score_files(image_names, scores_path.absolute(), config, model.legend, _read_image_shape)
    label_map_paths = {} if superpixels_path is None else find_label_map_files(image_names, superpixels_path.absolute())
    supplied_paths = [*(file.path for file in score_files.values()), *label_map_paths.values()]
    items = plan_outputs(
        listing.images,
        output_directory,
        output_kinds,
        producer,
        shard,
        other_inputs=supplied_paths,
        suffixes_by_image=_list_volume_suffixes(listing.images, model.preprocessor.input_band_counts),
    )
    request = request or BatchOutputRequest()
    batch_outputs = BatchOutputs(request, output_directory, items, shard, model.legend, model_digest)
    if model.config.backbone is not None:
        load_backbone(model.config.backbone)  # fail once, not for every image

    format_errors = report_skipped_files(listing, shard, supplied_paths)
    with limit_library_threads(), batch_outputs.open_recording() as recording_settings:
        predict_item = partial(_predict_item, lazy_model, producer, recording_settings)
        tasks = [
            (item, partial(predict_item, score_files.get(item.input_path), label_map_paths.get(item.input_path)))
            for item in items
        ]
        outcomes = run_batch(tasks, producer, batch_outputs.tables, workers, "predict")
        batch_outputs.write_files(outcomes)
    return [*outcomes, *format_errors]


def _list_volume_suffixes(paths: Iterable[Path], band_counts: list[int]) -> dict[Path, dict[str, str]]:
    """Return the output suffixes of each stack, NIfTI volume and scene among `paths`."""
    suffixes = {}
    for path in paths:
        with suppress(SegcrfError):  # the file fails again, as one item of the batch
            if volume := open_volume_for_bands(path, band_counts):
                suffixes[path] = get_output_suffixes(volume)
    return suffixes


def _read_image_shape(path: Path) -> tuple[int, ...]:
    return read_image(path).pixels.shape[:2]


def _predict_item(
    lazy_model: LazyValue[Model],
    producer: Producer,
    recording_settings: RecordingSettings,
    score_file: ScoreFile | None,
    label_map_path: Path | None,
    item: BatchItem,
    thread_count: int,
) -> ImageSummary:
    model = lazy_model()
    if model.config.scores is not None and score_file is None:
        raise SegcrfError(f"{item.input_path} has no scores: no file in --scores is named after it.")
    if model.config.superpixels.supplied_levels is not None and label_map_path is None:
        raise SegcrfError(f"{item.input_path} has no superpixels: no file in --superpixels is named after it.")
    volume = open_volume_for_bands(item.input_path, model.preprocessor.input_band_counts)
    if volume is not None:
        if volume.plane_count > 1 and (score_file or label_map_path):
            raise SegcrfError(f"{item.input_path} is a stack, but --scores and --superpixels need single images.")
        supplied = load_supplied_maps(model.config, model.legend, volume.plane_shape, score_file, label_map_path)
        return _predict_volume(model, volume, supplied, recording_settings, item, thread_count)
    raster = read_image(item.input_path)
    image = model.preprocessor.transform_bands(raster, item.input_path)
    supplied = load_supplied_maps(model.config, model.legend, image.shape[:2], score_file, label_map_path)
    recording = ImageRecording(recording_settings, item.name, item.input_path, image.shape[:2], raster.geometry)
    windows = recording.observe_windows(
        model.predict_windows(image, item.input_path, thread_count, supplied=supplied),
        lambda window: (raster.pixels[window], None if raster.is_valid is None else raster.is_valid[window]),
    )
    write_outputs(
        item.output_paths,
        (*image.shape[:2], len(model.classes)),
        windows,
        producer,
        lambda: convert_to_rgb(image, model.preprocessor.intensity_ranges[get_bit_depth(image)]),
    )
    return recording.finish_image()


def _predict_volume(
    model: Model,
    volume: Volume,
    supplied: SuppliedMaps,
    recording_settings: RecordingSettings,
    item: BatchItem,
    thread_count: int,
) -> ImageSummary:
    predictor = VolumePredictor(model, volume, supplied)
    geometry = volume.geometry
    recording = ImageRecording(
        recording_settings, item.name, item.input_path, volume.stored_shape, geometry, geometry.affine
    )

    def iterate_windows() -> Iterator[PredictedWindow]:
        for window in predictor.predict_volume(thread_count):
            recording.add_window(*window)
            yield window

    write_volume_outputs(
        item.output_paths,
        volume,
        iterate_windows(),
        model.legend,
        recording_settings.model_digest,
        predictor.compute_display_ranges(),
    )
    return recording.finish_image()

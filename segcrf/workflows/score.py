"""`score`: the metrics of `evaluate`, for any directory of predictions against any directory of masks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from segcrf.config import DatasetConfig
from segcrf.datasets.building import check_same_size
from segcrf.datasets.class_files import READERS
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.discovery import apply_class_settings
from segcrf.datasets.histogram import SATURATED_VALUES, MaskValueHistogram, are_gray_levels, list_integers
from segcrf.datasets.label_decoding import decode_labels
from segcrf.datasets.pairing import match_by_name
from segcrf.datasets.score_files import SCORE_SUFFIXES, ScoreFileOptions
from segcrf.datasets.sources import list_named_files
from segcrf.datasets.standalone_masks import (
    compute_file_statistics,
    find_declaration_for_masks,
    infer_legend_with_logging,
)
from segcrf.evaluation.metrics import compute_confusion_matrix, summarize_confusion
from segcrf.evaluation.quality import compute_boundary_iou, count_boundary_overlap
from segcrf.imaging.tiling import split_into_windows
from segcrf.io.arrays import read_array_header
from segcrf.io.colors import TRANSPARENT
from segcrf.io.legend import Legend
from segcrf.io.masks import MASK_SUFFIXES, MaskValue, RawMask, as_mask, read_mask
from segcrf.io.png import is_segcrf_png, read_embedded_legend
from segcrf.io.reader import read_raster
from segcrf.io.writer import OUTPUT_SUFFIXES
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.progress import log_message
from segcrf.workflows.labeled_scores import pair_scores_with_masks

_OTHER_OUTPUT_SUFFIXES = tuple(suffix for kind, suffix in OUTPUT_SUFFIXES.items() if kind != "labels")
_MAX_WINDOW_VALUE_COUNT = 2**24
_MERGE_EXAMPLE = "--set 'data.classes={background=[0, 1], object=[2, 255]}'"


def score_directories(
    prediction_directory: Path, mask_directory: Path, class_file: Path | None, settings: DatasetConfig, jobs: int
) -> dict[str, Any]:
    """Return the metrics. segcrf's predictions embed their model's legend; other ones are read like the masks."""
    mask_by_prediction = _pair_files(prediction_directory, mask_directory)
    embedded_legends = {path: legend for path in mask_by_prediction if (legend := read_embedded_legend(path))}
    if len({tuple(legend.names) for legend in embedded_legends.values()}) > 1:
        raise SegcrfError(
            f"{prediction_directory} holds predictions of models with different classes. Score each alone."
        )
    model_legend = next(iter(embedded_legends.values()), None)
    instances = settings.instances
    if model_legend is None or class_file or settings.classes or instances:
        declaration = find_declaration_for_masks(mask_directory, class_file, settings)
    else:
        declaration = apply_class_settings(_declare_model_classes(model_legend), settings)
        instances = model_legend.default_label is not None

    masks = compute_file_statistics(mask_by_prediction.values(), read_mask, jobs)
    other_paths = [path for path in mask_by_prediction if path not in embedded_legends]
    predictions = compute_file_statistics(other_paths, _read_prediction, jobs)
    legend = infer_legend_with_logging(masks | predictions, declaration, instances)
    if not (class_file or settings.classes or settings.unlabelled):
        _check_white_is_scored(MaskValueHistogram(masks), legend, mask_directory)
    label_table = None if model_legend is None else _map_model_labels(model_legend, legend, declaration)

    def read_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
        truth = decode_labels(legend, read_mask(mask_by_prediction[path]))
        if label_table is not None and path in embedded_legends:
            predicted = label_table[read_raster(path).pixels[..., 0]]
        else:
            predicted = decode_labels(legend, _read_prediction(path))
        check_same_size(path, predicted.shape, mask_by_prediction[path], truth.shape)
        return truth, predicted

    confusion, boundary_counts = _count_pixels(list(mask_by_prediction), read_labels, legend, mask_directory, jobs)
    if other_paths:
        _check_same_numbering(confusion[:, :-1], legend, declaration)
    return {"images": len(mask_by_prediction), **_summarize_counts(confusion, boundary_counts, legend.names)}


def has_only_score_files(directory: Path) -> bool:
    """Return whether `directory` has arrays with a channel of floats for each class, and no predicted mask."""

    def has_float_channels(path: Path) -> bool:
        header = read_array_header(path) if path.suffix.lower() == ".npy" else None
        return header is not None and header.dtype.kind == "f" and sum(length > 1 for length in header.shape) > 2

    has_no_mask = all(map(has_float_channels, _list_masks(directory, _OTHER_OUTPUT_SUFFIXES)))
    return has_no_mask and bool(list_named_files(directory, SCORE_SUFFIXES))


def evaluate_score_files(
    scores_directory: Path,
    mask_directory: Path,
    options: ScoreFileOptions,
    class_file: Path | None,
    settings: DatasetConfig,
    jobs: int,
) -> dict[str, Any]:
    """Return the metrics of each pixel's likeliest class, for scores in any form that `refine` reads."""

    def read_mask_shape(path: Path) -> tuple[int, ...]:
        return read_mask(path).indices.shape

    pairs, legend = pair_scores_with_masks(
        _list_masks(mask_directory),
        read_mask_shape,
        scores_directory,
        mask_directory,
        options,
        class_file,
        settings,
        jobs,
    )

    def read_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
        truth = pairs[path].read_labels()
        predicted = np.empty_like(truth)
        with pairs[path].score_file.report_errors():
            score_map = pairs[path].open_score_map(truth.shape)
            for _, window in split_into_windows(truth.shape, _MAX_WINDOW_VALUE_COUNT // score_map.class_count, (1, 1)):
                predicted[window] = score_map.read_probabilities(window).argmax(axis=-1)
        return truth, predicted

    counts = _count_pixels(list(pairs), read_labels, legend, mask_directory, jobs)
    return {"images": len(pairs), **_summarize_counts(*counts, legend.names)}


def _count_pixels(
    paths: list[Path],
    read_labels: Callable[[Path], tuple[np.ndarray, np.ndarray]],
    legend: Legend,
    mask_directory: Path,
    jobs: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return int64 confusion counts (L, L + 1), whose last column is "no class", and boundary counts (2, L).

    `read_labels` returns the true and the predicted uint8 labels (H, W).
    """
    class_count = len(legend.names)

    def count_image(path: Path) -> tuple[np.ndarray, np.ndarray]:
        truth, predicted = read_labels(path)
        confusion = compute_confusion_matrix(truth, predicted, UNLABELED + 1)[:class_count]
        return confusion[:, [*range(class_count), UNLABELED]], count_boundary_overlap(truth, predicted, class_count)

    confusion = np.zeros((class_count, class_count + 1), np.int64)
    boundary_counts = np.zeros((2, class_count), np.int64)
    for image_confusion, image_boundary_counts in map_in_parallel(count_image, paths, jobs, "score"):
        confusion += image_confusion
        boundary_counts += image_boundary_counts
    if not confusion.any():
        raise SegcrfError(f"The masks in {mask_directory} have no labeled pixel.")
    return confusion, boundary_counts


def _pair_files(prediction_directory: Path, mask_directory: Path) -> dict[Path, Path]:
    """Return each prediction's mask, matched by relative path or else by file name."""
    predictions = _list_masks(prediction_directory, _OTHER_OUTPUT_SUFFIXES)
    masks = _list_masks(mask_directory)
    mask_by_prediction = match_by_name(predictions, masks)
    if not mask_by_prediction:
        mask_by_prediction = match_by_name(
            {path: path.stem for path in predictions}, {path: path.stem for path in masks}
        )
    if not mask_by_prediction:
        raise SegcrfError(f"No file in {prediction_directory} has a mask of the same name in {mask_directory}.")
    paired_paths = {*mask_by_prediction, *mask_by_prediction.values()}
    for names, missing_file in ((predictions, "a mask"), (masks, "a prediction")):
        if unpaired_names := [name for path, name in names.items() if path not in paired_paths]:
            log_message(f"Not scored, for want of {missing_file}: {format_list(unpaired_names)}.")
    return mask_by_prediction


def _list_masks(directory: Path, skipped_suffixes: tuple[str, ...] = ()) -> dict[Path, str]:
    names = list_named_files(directory, MASK_SUFFIXES)
    return {path: name for path, name in names.items() if not path.name.lower().endswith((*skipped_suffixes, *READERS))}


def _read_prediction(path: Path) -> RawMask:
    """Read a prediction without a legend. The palette of `refine`'s output is only for display."""
    if is_segcrf_png(path) and (raster := read_raster(path)).palette is not None:
        return as_mask(raster.pixels)
    return read_mask(path)


def _declare_model_classes(legend: Legend) -> ClassDeclaration:
    """Return the classes of a model, with the values that they had in its training masks."""
    values_by_label = {label: [MaskValue(value)] for label, value in enumerate(legend.values)}
    values_by_label[UNLABELED] = []
    for value, label in legend.label_by_value.items():
        values_by_label[label].append(MaskValue(value))
    for color, label in legend.label_by_color.items():
        if color != TRANSPARENT:
            values_by_label[label].append(MaskValue(color=color))
    classes = {name: values_by_label[label] for label, name in enumerate(legend.names)}
    return ClassDeclaration(classes, "the model", values_by_label[UNLABELED])


def _map_model_labels(model_legend: Legend, legend: Legend, declaration: ClassDeclaration) -> np.ndarray:
    """Return the label in `legend` of each of the model's labels, uint8 (256,)."""
    if missing_names := set(model_legend.names) - {*legend.names, *declaration.classes}:
        raise SegcrfError(f"The predictions have classes that the masks lack: {format_list(sorted(missing_names))}.")
    label_table = np.full(256, UNLABELED, np.uint8)
    for model_label, name in enumerate(model_legend.names):
        if name in legend.names:
            label_table[model_label] = legend.names.index(name)
    return label_table


def _check_white_is_scored(masks: MaskValueHistogram, legend: Legend, mask_directory: Path) -> None:
    """Stop if 255 is a class in the `masks` alone, but the predictions' values make it unlabeled."""
    integers = list_integers(masks.values)
    if legend.encoding != "value" or len(integers) < 2 or integers[-1] not in SATURATED_VALUES:
        return
    white = integers[-1]
    if (integers == [0, white] or are_gray_levels(integers)) and legend.label_by_value.get(white) == UNLABELED:
        raise SegcrfError(
            f"The masks in {mask_directory} hold {format_list(integers)}, but the predictions' classes have the values "
            f"{format_list(legend.values)}. If {white} is unlabeled, pass --set 'data.unlabelled=[{white}]'. "
            f"Otherwise list each class's name and values, as in {_MERGE_EXAMPLE}."
        )


def _check_same_numbering(confusion: np.ndarray, legend: Legend, declaration: ClassDeclaration) -> None:
    """Stop if predictions and masks seem to encode the same classes differently. `confusion` is int64 (L, L)."""
    true_counts = confusion.sum(axis=1)
    predicted_counts = confusion.sum(axis=0)
    only_true = np.flatnonzero((true_counts > 0) & (predicted_counts == 0))
    only_predicted = np.flatnonzero((true_counts == 0) & (predicted_counts > 0))
    if len(only_true) == 0 or len(only_predicted) == 0:
        return
    # A predicted class that is absent from the masks, yet has the shape of a true class, is that class renumbered.
    unions = true_counts[:, None] + predicted_counts[only_predicted] - confusion[:, only_predicted]
    is_renumbered = (2 * confusion[:, only_predicted] > unions).any() or 2 * confusion.trace() < confusion.sum()
    message = (
        f"Only the predictions have {format_list(legend.names[label] for label in only_predicted)}, and only the "
        f"masks have {format_list(legend.names[label] for label in only_true)}, so they may encode classes differently."
    )
    if not declaration.classes and (is_renumbered or legend.encoding == "colour"):
        raise SegcrfError(
            f"{message} Save both with the same values, or list each class's values or colors, as in {_MERGE_EXAMPLE}. "
            "If the values are right, name the classes in a file for --classes."
        )
    if is_renumbered:
        log_message(message)


def _summarize_counts(confusion: np.ndarray, boundary_counts: np.ndarray, class_names: list[str]) -> dict[str, Any]:
    """Return the metrics for the result of `_count_pixels`. Pixels that are predicted as no class are errors."""
    metrics = summarize_confusion(np.pad(confusion, ((0, 1), (0, 0))), [*class_names, "no class"])
    metrics["classes"].pop()
    metrics["confusion_matrix"] = confusion[:, :-1].tolist()
    if unpredicted_count := int(confusion[:, -1].sum()):
        metrics["unpredicted_pixels"] = unpredicted_count
        log_message(f"The predictions give no class to {unpredicted_count} labeled pixels, which count as errors.")
    return metrics | {"boundary_iou": compute_boundary_iou(boundary_counts, confusion)}

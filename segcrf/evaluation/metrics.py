"""Accuracy, recall, precision and intersection over union (IoU), computed from a confusion matrix of L classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from segcrf.kernels.jit import compile_kernel

SUMMARY_METRICS = {
    "global_accuracy": "global accuracy",
    "class_average_recall": "class-average recall",
    "mean_iou": "mean IoU",
}
"""The JSON key and the display title of each result of `compute_summary_metrics`, in order."""

METRIC_TITLES = SUMMARY_METRICS | {"boundary_iou": "boundary IoU", "calibration_error": "calibration error"}


def compute_confusion_matrix(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Count pixels by true class (rows) and predicted class (columns): int64 (`class_count`, `class_count`).

    `truth` and `predicted` are uint8 labels of equal size. Labels of `class_count` or more, such as `UNLABELED`, are
    ignored.
    """
    counts = np.zeros((256, 256), np.int64)
    _count_label_pairs(truth.ravel(), predicted.reshape(truth.shape).ravel(), counts)
    return counts[:class_count, :class_count].copy()


@compile_kernel
def _count_label_pairs(truth: np.ndarray, predicted: np.ndarray, counts: np.ndarray) -> None:
    """Add the pixels of uint8 `truth` (N,) and `predicted` (N,) to int64 `counts` (256, 256)."""
    for pixel in range(len(truth)):
        counts[truth[pixel], predicted[pixel]] += 1


def compute_class_metrics(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the recall, precision and IoU, each float64 (..., L), of the `confusion` matrices (..., L, L).

    Precision is NaN for a class that is never predicted. Recall and IoU are both NaN for a class that is absent from
    the ground truth, so that their means cover the same classes.
    """
    true_positives = np.einsum("...ii->...i", confusion)
    true_counts = confusion.sum(axis=-1)
    predicted_counts = confusion.sum(axis=-2)
    with np.errstate(invalid="ignore"):
        recall = true_positives / true_counts
        precision = true_positives / predicted_counts
        iou = true_positives / (true_counts + predicted_counts - true_positives)
    return recall, precision, np.where(true_counts > 0, iou, np.nan)


def compute_summary_metrics(confusion: np.ndarray) -> np.ndarray:
    """Return the three `SUMMARY_METRICS`, float64 (..., 3), of the `confusion` matrices (..., L, L)."""
    recall, _, iou = compute_class_metrics(confusion)
    accuracy = np.einsum("...ii", confusion) / confusion.sum(axis=(-2, -1))
    return np.stack([accuracy, np.nanmean(recall, axis=-1), np.nanmean(iou, axis=-1)], axis=-1)


def summarize_confusion(confusion: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    """Return the summary and per-class metrics of a `confusion` matrix (L, L) as a JSON-serializable dictionary.

    Metrics are fractions from 0 to 1. An undefined per-class metric is None.
    """
    summary: dict[str, Any] = dict(zip(SUMMARY_METRICS, compute_summary_metrics(confusion).tolist(), strict=True))
    pixel_counts = confusion.sum(axis=1).tolist()
    class_metrics = [_replace_nan_with_none(values) for values in compute_class_metrics(confusion)]
    summary["classes"] = [
        {"name": name, "pixels": pixel_count, "recall": recall, "precision": precision, "iou": iou}
        for name, pixel_count, recall, precision, iou in zip(class_names, pixel_counts, *class_metrics, strict=True)
    ]
    summary["confusion_matrix"] = confusion.tolist()
    return summary


def _replace_nan_with_none(values: np.ndarray) -> list[float | None]:
    """Convert float `values` (L,) to a list without NaN, which JSON cannot represent."""
    return [None if np.isnan(value) else value for value in values.tolist()]


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal and no % sign, or as a dash if it is None or NaN."""
    return "–" if fraction is None or np.isnan(fraction) else f"{100 * fraction:.1f}"


def format_metrics(metrics: dict[str, Any]) -> str:
    """Format a result of `summarize_confusion`, with any other keys of `METRIC_TITLES`, as a table of percentages."""
    class_names = [entry["name"] for entry in metrics["classes"]]
    name_width = max(len(name) for name in [*METRIC_TITLES.values(), *class_names])
    lines = [f"{'class':<{name_width}}  recall  precision    IoU"]
    for entry in metrics["classes"]:
        recall = format_percent(entry["recall"])
        precision = format_percent(entry["precision"])
        iou = format_percent(entry["iou"])
        lines.append(f"{entry['name']:<{name_width}}  {recall:>6}  {precision:>9}  {iou:>5}")
    lines.append("")
    for key, title in METRIC_TITLES.items():
        if key in metrics:
            lines.append(f"{title:<{name_width}}  {format_percent(metrics[key]):>6}")
    return "\n".join(lines)

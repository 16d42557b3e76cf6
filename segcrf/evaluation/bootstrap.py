"""Bootstrap resampling of images, which measures how much a metric depends on the choice of test images."""

from collections.abc import Iterator

import numpy as np

from segcrf.evaluation.metrics import compute_summary_metrics

RESAMPLE_COUNT = 2000


def resample_sums(matrices: np.ndarray, resample_count: int) -> Iterator[np.ndarray]:
    """Yield the float64 sum (...) of the per-image `matrices` (N, ...) over each of `resample_count` resamples.

    A resample is N images drawn with replacement. The seed is fixed, so the resamples of different methods are paired.
    """
    rng = np.random.default_rng(0)
    image_count = len(matrices)
    flat_matrices = matrices.reshape(image_count, -1).astype(float)
    for _ in range(resample_count):
        draw_counts = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
        yield (draw_counts @ flat_matrices).reshape(matrices.shape[1:])


def resample_summary_metrics(matrices: np.ndarray) -> np.ndarray:
    """Return the summary metrics, float64 (`RESAMPLE_COUNT`, 3), of resampled confusion `matrices` (N, L, L)."""
    return np.array([compute_summary_metrics(matrix) for matrix in resample_sums(matrices, RESAMPLE_COUNT)])


def compute_paired_interval(metrics: np.ndarray, reference_metrics: np.ndarray) -> np.ndarray:
    """Return the 95% percentile interval of ``metrics - reference_metrics``: float64 (3, 2), with rows (low, high).

    Both arguments are results of `resample_summary_metrics` for the same images in the same order.
    """
    return np.quantile(metrics - reference_metrics, [0.025, 0.975], axis=0).T

"""Scores of superpixels, for the recognizers that classify only points."""

from collections.abc import Sequence

import numpy as np

from segcrf.superpixels.pooling import compute_region_means

_LOG_EPSILON = np.float32(1e-6)


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithms of float32 `probabilities` (..., L), which are finite even where those are 0."""
    return np.log(probabilities + _LOG_EPSILON)


def pool_region_scores(probabilities: np.ndarray, regions: np.ndarray, region_counts: Sequence[int]) -> np.ndarray:
    """Return the logarithms of each superpixel's mean `probabilities`, float32 (S, L) for all K levels.

    `probabilities` is float32 (h, w, L), and `regions` is int32 (K, h, w).
    """
    means = []
    for level, region_count in zip(regions, region_counts, strict=True):
        means.append(compute_region_means(probabilities, level, region_count)[0])
    return compute_log_probabilities(np.vstack(means))

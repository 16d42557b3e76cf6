"""Class-balanced sampling of the labeled pixels that a recognizer trains on."""

import numpy as np

from segcrf.imaging.grid import CELL_SIZE

_MIN_SAMPLE_LIMIT = 2000
"""The limit of one sample for each cell of labeled area never falls below this many samples."""


def compute_sampling_rates(class_pixel_counts: np.ndarray, sample_count: int, balance: float) -> np.ndarray:
    """Return the expected number of samples per labeled pixel of each class, float64 (L,).

    Args:
        class_pixel_counts: (L,), the number of labeled pixels of each class in the training set.
        sample_count: The requested total. It is limited to one sample per `CELL_SIZE`² labeled pixels, because
            adjacent pixels have nearly the same features.
        balance: 0 samples the classes in proportion to their areas, and 1 samples them equally.
    """
    class_weights = np.where(class_pixel_counts > 0, class_pixel_counts ** (1.0 - balance), 0)
    sample_limit = max(class_pixel_counts.sum() / CELL_SIZE**2, _MIN_SAMPLE_LIMIT)
    class_sample_counts = min(sample_count, sample_limit) * class_weights / class_weights.sum()
    return class_sample_counts / np.maximum(class_pixel_counts, 1)


def draw_pixels(labels: np.ndarray, rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the flat indices, int64 (P,), of a stratified sample of the pixels of `labels`, uint8 (H, W).

    `rates` (L,) comes from `compute_sampling_rates`. A class with a rate above 1 has repeated pixels. Labels of L or
    more, which include the value for unlabeled pixels, are never drawn.
    """
    pixels_by_class = np.argsort(labels, axis=None, kind="stable")
    class_bounds = np.searchsorted(labels.ravel()[pixels_by_class], np.arange(len(rates) + 1))
    drawn_indices = [np.empty(0, np.int64)]
    for start, stop, rate in zip(class_bounds[:-1], class_bounds[1:], rates, strict=True):
        sample_count = int((stop - start) * rate + rng.random())  # random rounding keeps the expected count exact
        stratum_size = (stop - start) / max(sample_count, 1)
        offsets = (np.arange(sample_count) + rng.random(sample_count)) * stratum_size
        drawn_indices.append(start + offsets.astype(np.int64))
    return pixels_by_class[np.concatenate(drawn_indices)]

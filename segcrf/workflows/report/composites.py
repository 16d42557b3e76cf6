"""Show an image of any number of bands in color."""

from typing import NamedTuple

import numpy as np

from segcrf.io.rendering import convert_to_rgb

_MAX_SAMPLE_COUNT = 50_000
_STRETCH_PERCENTILES = 1, 99
_MIN_LEVEL_COUNT = 16
"""A band with fewer distinct values, such as a cloud mask, is shown only if there are too few others."""


class Composite(NamedTuple):
    """`rgb` is uint8 (H, W, 3), and `bands` has the index of the band in each of its channels."""

    rgb: np.ndarray
    bands: tuple[int, ...]


def draw_composite(pixels: np.ndarray, is_valid: np.ndarray | None = None) -> Composite:
    """Draw float32 `pixels` (H, W, B), which run from 0 to 255.

    Gray and RGB images are unchanged. Two bands are magenta and green. Of more than three, the three most distinct are
    shown, and the last is red, as is usual for infrared. Their contrast is stretched where bool `is_valid` (H, W).
    """
    band_count = pixels.shape[2]
    if band_count in (1, 3):
        return Composite(convert_to_rgb(pixels), (0, 0, 0) if band_count == 1 else (0, 1, 2))
    samples = pixels[is_valid] if is_valid is not None and is_valid.any() else pixels.reshape(-1, band_count)
    samples = samples[:: len(samples) // _MAX_SAMPLE_COUNT + 1]
    bands = (0, 1, 0) if band_count == 2 else _choose_bands(samples)
    lows, highs = np.percentile(samples[:, bands], _STRETCH_PERCENTILES, axis=0)
    ranges = np.column_stack([lows, np.maximum(highs, lows + 1)]).tolist()
    return Composite(convert_to_rgb(pixels[..., bands], ranges), bands)


def _choose_bands(samples: np.ndarray) -> tuple[int, ...]:
    """Return three bands of float32 `samples` (N, B). Each has the most variance that the earlier ones leave."""
    from scipy.linalg import qr

    is_continuous = np.array([len(np.unique(band)) >= _MIN_LEVEL_COUNT for band in samples.T])
    weights = np.where(is_continuous, 1, 1e-3)
    _, pivots = qr((samples - samples.mean(axis=0)) * weights, mode="r", pivoting=True)
    return tuple(sorted(pivots[:3].tolist(), reverse=True))

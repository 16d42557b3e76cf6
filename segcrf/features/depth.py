"""What a slice of a volume sees along all three axes: the blurred intensities at some distances from each point."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from segcrf.imaging.feature_maps import FeatureMap, round_to_uint8
from segcrf.imaging.grid import CELL_SIZE

DISTANCES = (4, 8, 16, 32)
"""In pixels of the resized slice. Each has one channel for each band, axis and direction."""

_KERNEL_SIGMA = 2
"""In pixels of the original slice."""


class DepthContext(NamedTuple):
    """A slice's `position` in its volume, from 0 to 1, and the `intensities` around it.

    The first third of the channels lie along Z, and the rest within the slice. `neighbors` pairs each nearby `Plane`
    with its weight in the CRF.
    """

    position: float
    intensities: FeatureMap
    neighbors: Sequence[tuple[Any, float]] = ()


def compute_offset_intensities(read_slice: Callable[[int], np.ndarray], slice_distance: float) -> FeatureMap:
    """Return uint8 (h, w, 6 × len(DISTANCES) × B) on the cell grid.

    `read_slice` returns the slice at an offset along Z, float32 (h, w, B) on that grid, from 0 to 255. Adjacent slices
    are `slice_distance` pixels apart.
    """
    read_slice = cache(read_slice)
    along_z = []
    within_slice = []
    for distance in DISTANCES:
        sigma = distance / (4 * CELL_SIZE)
        slice_offset = max(round(distance / slice_distance), 1)
        along_z += [_blur_bands(read_slice(offset), sigma) for offset in (-slice_offset, slice_offset)]
        blurred = _blur_bands(read_slice(0), sigma)
        for axis in (0, 1):
            indices = np.arange(blurred.shape[axis])
            for offset in (-distance // CELL_SIZE, distance // CELL_SIZE):
                within_slice.append(blurred.take(indices + offset, axis, mode="clip"))
    return FeatureMap(np.concatenate(along_z + within_slice, axis=2), (CELL_SIZE, CELL_SIZE))


def compute_neighbor_weights(slice_distance: float) -> dict[int, float]:
    """Return the CRF's kernel along Z: each nearby slice's weight, by its offset. It is empty for distant slices."""
    step = max(round(1 / slice_distance), 1)
    max_offset = math.floor(2 * _KERNEL_SIGMA / slice_distance)
    offsets = [sign * offset for offset in range(step, max_offset + 1, step) for sign in (-1, 1)]
    weights = [math.exp(-0.5 * (offset * slice_distance / _KERNEL_SIGMA) ** 2) for offset in offsets]
    return {offset: weight / sum(weights) for offset, weight in zip(offsets, weights, strict=True)}


def _blur_bands(values: np.ndarray, sigma: float) -> np.ndarray:
    """Blur float32 `values` (h, w, B), and return uint8 of the same shape."""
    return round_to_uint8(cv2.GaussianBlur(values, (0, 0), sigma).reshape(values.shape))

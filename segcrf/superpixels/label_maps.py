"""Superpixels that another program computed, as label maps: arrays with each pixel's region id."""

from typing import Any

import numpy as np

from segcrf.runtime.errors import SegcrfError

_MAX_LEVEL_COUNT = 32


def convert_label_maps(label_maps: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Validate `label_maps`, (H, W) or (K, H, W) for K levels, against the image's `shape` (H, W).

    Pixels with the same integer id form one region. Returns int32 (K, H, W), with each level's regions numbered
    consecutively from 0 in the order of their ids.
    """
    try:
        levels = np.asarray(label_maps)
    except ValueError:
        raise SegcrfError(f"Every level of superpixels must have the image's shape {shape}.") from None
    if levels.ndim not in (2, 3) or levels.shape[-2:] != tuple(shape):
        raise SegcrfError(
            f"superpixels must have the image's shape {shape}, or (levels, {shape[0]}, {shape[1]}), got {levels.shape}."
        )
    if levels.ndim == 2:
        levels = levels[None]
    if not 0 < len(levels) <= _MAX_LEVEL_COUNT:
        raise SegcrfError(f"superpixels must have from 1 to {_MAX_LEVEL_COUNT} levels, got {len(levels)}.")
    if levels.dtype.kind not in "buif":
        raise SegcrfError(f"superpixels must hold integer ids, got dtype {levels.dtype}.")
    if (
        levels.dtype.kind == "f" and not (np.isfinite(levels) & (levels == np.rint(levels))).all()
    ):  # MATLAB's are floats
        raise SegcrfError("superpixels must hold integer ids, but contain fractions or NaN.")

    regions = np.empty(levels.shape, np.int32)
    for level_index, level in enumerate(levels):
        regions[level_index] = np.unique(level, return_inverse=True)[1].reshape(shape)
    return regions

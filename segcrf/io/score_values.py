"""Validate the values of each kind of scores, and convert them to float32.

Each `plan_` function decides what holds for a whole array (..., C) of C channels, which may be larger than memory. It
returns the `Decoder` for any window of that array.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from segcrf.imaging import class_maps
from segcrf.io.scratch import iterate_strips
from segcrf.runtime.errors import SegcrfError

type Decoder = Callable[[np.ndarray], np.ndarray]
"""Maps stored values (..., C) to float32 (..., L) that can be interpolated."""

DEFAULT_BACKGROUND = 0.2
"""The activation, as a fraction of its maximum, below which a class activation map (CAM) means background."""

_MIN_ACTIVATION = 0.005
"""A probability of 0 would forbid the CRF to extend a class beyond its CAM."""

_SUM_TOLERANCE = 0.03
"""How far from 1 the sum of half-precision or 8-bit probabilities can be."""

_VALUES_PER_STRIP = 2**18

_OTHER_KINDS = "Pass logits as logits= (--kind logits), and class activation maps as cams= (--kind cams)."


def plan_logits(channels: np.ndarray) -> Decoder:
    def sums_to_one(strip: np.ndarray) -> bool:
        return strip.min() >= 0 and bool((np.abs(strip.sum(axis=-1, dtype=np.float32) - 1) < _SUM_TOLERANCE).all())

    if channels.shape[-1] > 1 and all(map(sums_to_one, _iterate_strips(channels))):
        raise SegcrfError("The logits sum to 1 at every pixel. Pass them as probabilities= (--kind probabilities).")
    return _decode_logits


def plan_probabilities(channels: np.ndarray) -> Decoder:
    """8-bit and 16-bit integers range from 0 to their type's maximum, unless they are one-hot."""
    if channels.dtype.kind != "u" or channels.dtype.itemsize > 2:
        return _decode_probabilities
    if channels.shape[-1] > 1 and all(strip.max() <= 1 for strip in _iterate_strips(channels)):
        return _decode_probabilities
    return lambda window: _decode_probabilities(window / np.float32(np.iinfo(channels.dtype).max))


def plan_cams(channels: np.ndarray, are_all_present: bool) -> Decoder:
    """Scale the CAMs to a maximum of 1: each by itself if all their classes are in the image, or else together."""
    spatial_axes = tuple(range(channels.ndim - 1))
    maxima = np.max([strip.max(axis=spatial_axes) for strip in _iterate_strips(channels)], axis=0).astype(np.float32)
    if not (maxima < np.inf).all():
        raise SegcrfError("The CAMs contain NaN or +inf. Check the model's output.")
    return partial(_decode_cams, np.maximum(maxima if are_all_present else maxima.max(), np.float32(1e-30)))


def add_background(activations: np.ndarray, threshold: float) -> np.ndarray:
    """Return float32 probabilities (..., 1 + C) for scaled CAMs (..., C). Class 0 has the activation `threshold`."""
    probabilities = np.insert(activations, 0, threshold, axis=-1)
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    return probabilities


def change_background(probabilities: np.ndarray, old_threshold: float, new_threshold: float) -> np.ndarray:
    """Return what `add_background` gives with `new_threshold`, from its float32 `probabilities` (..., L)."""
    return add_background(probabilities[..., 1:] * (old_threshold / probabilities[..., :1]), new_threshold)


def _iterate_strips(channels: np.ndarray) -> Iterator[np.ndarray]:
    return iterate_strips(channels, _VALUES_PER_STRIP // channels[0].size + 1)


def _decode_cams(maxima: np.ndarray, channels: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(_convert_to_float32(channels), 0) / maxima, np.float32(_MIN_ACTIVATION))


def _convert_to_float32(channels: np.ndarray) -> np.ndarray:
    """Return `channels` (..., C) as float32 whose pixels flatten without a copy: classes first or last in memory."""
    if np.moveaxis(channels, -1, 0).flags.c_contiguous and channels.shape[-1] > 1:
        return channels.astype(np.float32, copy=False)
    return np.ascontiguousarray(channels, np.float32)


def _decode_logits(channels: np.ndarray) -> np.ndarray:
    """Validate logits (..., C), and return them as finite float32 (..., L). One channel is a sigmoid's: two classes."""
    logits = _convert_to_float32(channels)
    if not logits.max() < np.inf:
        raise SegcrfError("The logits contain NaN or +inf. Check the model's output.")
    if logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
    return np.maximum(logits, -1e4) if logits.min() == -np.inf else logits


def _decode_probabilities(channels: np.ndarray) -> np.ndarray:
    """Validate probabilities (..., C), and return float32 (..., L) that sums to 1. One channel is a sigmoid's."""
    probabilities = _convert_to_float32(channels)
    min_value, min_sum, max_sum = class_maps.find_extremes(probabilities)
    if not np.isfinite([min_value, max_sum]).all():
        raise SegcrfError("The probabilities contain NaN or infinite values. Check the model's output.")
    if min_value < -1e-6 or (max_sum > 1 + _SUM_TOLERANCE and probabilities.max() > 1 + _SUM_TOLERANCE):
        raise SegcrfError(
            f"The probabilities range from {probabilities.min():.3g} to {probabilities.max():.3g}, outside 0 to 1. "
            + _OTHER_KINDS
        )
    if probabilities.shape[-1] == 1:
        return np.clip(np.concatenate([1 - probabilities, probabilities], axis=-1), 0, 1)
    if max(1 - min_sum, max_sum - 1) < 1e-4:
        return probabilities
    sums = probabilities.sum(axis=-1)
    if (np.abs(sums[sums > 0] - 1) > _SUM_TOLERANCE).any():
        raise SegcrfError(
            f"A pixel's probabilities sum to between {min_sum:.3g} and {max_sum:.3g}, not to 1. Normalize them over "
            f"the classes, or check the class axis. {_OTHER_KINDS}"
        )
    epsilon = np.float32(1e-20)  # makes a pixel of only zeros uniform
    return (probabilities + epsilon) / (sums[..., None] + epsilon * probabilities.shape[-1])

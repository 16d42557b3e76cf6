"""Operations on per-class maps (..., L), where L is the class count. NumPy is slow along such a short last axis.

The kernels process a pixel's classes as whole vectors. A pixel's last vector overruns into the next pixel's output,
which is written afterward, so each output buffer has `VECTOR_WIDTH` elements of padding for the last pixel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    exp,
    full,
    get_lane_indices,
    log,
    reduce_group_sum,
    reduce_max,
    reduce_sum,
    view_sliding_vectors,
    view_vectors,
    where,
)

_CHUNK_ELEMENTS = 2**16
"""The approximate size of the chunks in `apply_in_place`, which fit in the CPU cache."""

type _InterpolationTaps = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For N coordinates along an axis: the int64 indices before and after each, and the latter's float32 weight."""


def get_pixel_centers(start: int, stop: int, scale: float) -> np.ndarray:
    """Return the coordinates, float64 (stop - start,), of pixels `start` to `stop` on an axis resized by `scale`."""
    return (np.arange(start, stop) + 0.5) * scale - 0.5


def resample_bilinear(values: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """Interpolate `values` (h, w, L) on the grid of row coordinates `ys` (H,) and column coordinates `xs` (W,).

    Coordinates are clamped to the array. Returns float32 (H, W, L).
    """
    height, width, class_count = values.shape
    row_taps = _compute_interpolation_taps(ys, height)
    column_taps = _compute_interpolation_taps(xs, width)
    rows = np.ascontiguousarray(values, np.float32).reshape(height, -1)
    row_buffer = np.zeros(width * class_count + VECTOR_WIDTH, np.float32)
    out = np.empty(len(ys) * len(xs) * class_count + VECTOR_WIDTH, np.float32)
    _interpolate_grid(rows, class_count, (*row_taps, *column_taps), row_buffer, out)
    return out[:-VECTOR_WIDTH].reshape(len(ys), len(xs), class_count)


def _compute_interpolation_taps(coordinates: np.ndarray, length: int) -> _InterpolationTaps:
    """Return the taps for linear interpolation at `coordinates` (N,) along an axis of `length` elements."""
    clamped = np.clip(coordinates, 0, length - 1)
    indices = clamped.astype(np.int64)
    return indices, np.minimum(indices + 1, length - 1), (clamped - indices).astype(np.float32)


@compile_kernel
def _interpolate_grid(
    rows: np.ndarray, class_count: int, taps: tuple[np.ndarray, ...], row_buffer: np.ndarray, out: np.ndarray
) -> None:
    """Interpolate float32 `rows` (h, w * L) vertically into `row_buffer`, then horizontally into the flat `out`.

    `taps` is the row taps followed by the column taps.
    """
    top_rows, bottom_rows, y_weights, left_columns, right_columns, x_weights = taps
    row_vectors = view_sliding_vectors(row_buffer, VECTOR_WIDTH)
    out_vectors = view_sliding_vectors(out, VECTOR_WIDTH)
    for y in range(len(top_rows)):
        top = rows[top_rows[y]]
        bottom = rows[bottom_rows[y]]
        for i in range(len(top)):
            row_buffer[i] = top[i] + y_weights[y] * (bottom[i] - top[i])
        for x in range(len(left_columns)):
            for first_class in range(0, class_count, VECTOR_WIDTH):
                left = row_vectors[left_columns[x] * class_count + first_class]
                right = row_vectors[right_columns[x] * class_count + first_class]
                interpolated = left + x_weights[x] * (right - left)
                out_vectors[(y * len(left_columns) + x) * class_count + first_class] = interpolated


def softmax(scores: np.ndarray) -> np.ndarray:
    """Return the softmax of `scores` (..., L) over the last axis, as float32. Column-major (N, L) keeps its layout."""
    if scores.ndim == 2 and scores.flags.f_contiguous and not scores.flags.c_contiguous:
        probabilities = np.subtract(scores, scores.max(axis=1, keepdims=True), dtype=np.float32)
        np.maximum(probabilities, -60, out=probabilities)  # avoids denormal numbers, which are slow
        np.exp(probabilities, out=probabilities)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return probabilities
    rows = np.ascontiguousarray(scores, np.float32).reshape(-1, scores.shape[-1])
    out = np.empty(rows.size + VECTOR_WIDTH, np.float32)
    _compute_row_softmax(rows, np.zeros(VECTOR_WIDTH, np.float32), out)
    return out[:-VECTOR_WIDTH].reshape(scores.shape)


def compute_scaled_logs(probabilities: np.ndarray, factor: float) -> np.ndarray:
    """Return ``factor * log(max(probabilities, 1e-30))``, C-contiguous, with the shape and float dtype of the input."""
    logs = np.maximum(probabilities, np.float32(1e-30), order="C")
    np.log(logs, out=logs)
    logs *= np.float32(factor)
    return logs


def apply_power(probabilities: np.ndarray, power: float) -> np.ndarray:
    """Raise `probabilities` (..., L) to a positive `power`, and renormalize. Returns float32 (..., L)."""
    return softmax(compute_scaled_logs(probabilities, power))


def apply_in_place(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """Overwrite `values` (N, ...) with ``function(values)``, in chunks along the first axis, and return it.

    This avoids the page faults of a full-size temporary array. `function` must treat the N rows independently.
    """
    chunk_length = _CHUNK_ELEMENTS // values[0].size + 1
    for start in range(0, len(values), chunk_length):
        values[start : start + chunk_length] = function(values[start : start + chunk_length])
    return values


def find_extremes(values: np.ndarray) -> tuple[float, float, float]:
    """Return ``min(0, values.min())`` and the minimum and maximum sum over the last axis of float32 `values` (..., L).

    The maximum sum is not finite if any value is NaN or +inf.
    """
    if not values.flags.c_contiguous:
        sums = values.sum(axis=-1)
        return values.min(initial=0), sums.min(), sums.max()
    return _find_row_extremes(values.reshape(-1, values.shape[-1]), np.zeros(VECTOR_WIDTH, np.float32))


def compute_normalized_entropy(probabilities: np.ndarray) -> np.ndarray:
    """Return the entropy of `probabilities` (..., L) divided by log L: float32 (...), from 0 to 1."""
    rows = np.ascontiguousarray(probabilities, np.float32).reshape(-1, probabilities.shape[-1])
    entropies = np.empty(len(rows), np.float32)
    _compute_row_entropy(rows, np.zeros(VECTOR_WIDTH, np.float32), entropies)
    return np.clip(entropies / np.float32(np.log(rows.shape[1])), 0, 1).reshape(probabilities.shape[:-1])


@compile_inline
def _load_classes(values: np.ndarray, pixel: int, first_class: int, buffer: np.ndarray, fill_value: float) -> Any:
    """Load ``values[pixel, first_class:]`` from float32 (N, L) as one vector, with `fill_value` past the last class.

    A vector that would extend past the end of the array is copied through `buffer`, float32 (`VECTOR_WIDTH`,).
    """
    start = pixel * values.shape[1] + first_class
    if start + VECTOR_WIDTH <= values.size:
        vector = view_sliding_vectors(values, VECTOR_WIDTH)[start]
    else:
        for lane in range(min(VECTOR_WIDTH, values.shape[1] - first_class)):
            buffer[lane] = values[pixel, first_class + lane]
        vector = view_vectors(buffer, VECTOR_WIDTH)[0]
    return where(get_lane_indices(VECTOR_WIDTH) < values.shape[1] - first_class, vector, fill_value)


@compile_kernel
def _compute_row_softmax(scores: np.ndarray, buffer: np.ndarray, out: np.ndarray) -> None:
    """Write the softmax of each row of float32 `scores` (N, L) to the flat `out`. `buffer` is for `_load_classes`."""
    out_vectors = view_sliding_vectors(out, VECTOR_WIDTH)
    class_count = scores.shape[1]
    for pixel in range(len(scores)):
        lane_maxima = full(VECTOR_WIDTH, np.float32(-np.inf))
        for first_class in range(0, class_count, VECTOR_WIDTH):
            lane_maxima = np.maximum(lane_maxima, _load_classes(scores, pixel, first_class, buffer, -np.inf))
        max_score = reduce_max(lane_maxima)
        lane_sums = full(VECTOR_WIDTH, np.float32(0))
        for first_class in range(0, class_count, VECTOR_WIDTH):
            lane_sums += exp(_load_classes(scores, pixel, first_class, buffer, -np.inf) - max_score)
        inverse_sum = np.float32(1) / reduce_sum(lane_sums)
        for first_class in range(0, class_count, VECTOR_WIDTH):
            exponentials = exp(_load_classes(scores, pixel, first_class, buffer, -np.inf) - max_score)
            out_vectors[pixel * class_count + first_class] = inverse_sum * exponentials


@compile_kernel
def _find_row_extremes(values: np.ndarray, buffer: np.ndarray) -> tuple[float, float, float]:
    """Compute `find_extremes` for C-contiguous float32 `values` (N, L). `buffer` is for `_load_classes`."""
    min_values = full(VECTOR_WIDTH, np.float32(0))
    min_sum = full(VECTOR_WIDTH, np.float32(np.inf))
    max_sum = full(VECTOR_WIDTH, np.float32(-np.inf))
    # The vector maximum does not propagate NaN. This stays 0 until a value is not finite, and is NaN from then on.
    nan_flags = full(VECTOR_WIDTH, np.float32(0))
    for pixel in range(len(values)):
        lane_sums = full(VECTOR_WIDTH, np.float32(0))
        for first_class in range(0, values.shape[1], VECTOR_WIDTH):
            vector = _load_classes(values, pixel, first_class, buffer, 0.0)
            lane_sums += vector
            min_values = np.minimum(min_values, vector)
        nan_flags += 0 * lane_sums
        row_sum = reduce_group_sum(lane_sums, VECTOR_WIDTH)
        min_sum = np.minimum(min_sum, row_sum)
        max_sum = np.maximum(max_sum, row_sum)
    # All lanes of `min_sum` are equal, so `reduce_max` only extracts one.
    return -reduce_max(0 - min_values), reduce_max(min_sum), reduce_max(max_sum) + reduce_sum(nan_flags)


@compile_kernel
def _compute_row_entropy(probabilities: np.ndarray, buffer: np.ndarray, out: np.ndarray) -> None:
    """Write the entropy in nats of each row of float32 `probabilities` (N, L) to `out` (N,)."""
    for pixel in range(len(probabilities)):
        lane_entropies = full(VECTOR_WIDTH, np.float32(0))
        for first_class in range(0, probabilities.shape[1], VECTOR_WIDTH):
            vector = _load_classes(probabilities, pixel, first_class, buffer, 0.0)
            lane_entropies -= vector * log(vector)
        out[pixel] = reduce_sum(lane_entropies)

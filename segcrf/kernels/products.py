"""Matrix products in 16-bit integers, which BLAS lacks. One x86 instruction multiplies twice as many int16 as float32.

The rows of the left matrix and the columns of the right one are quantized: each is divided by its own scale, so that
its Euclidean norm is just under 2**15, and rounded to int16. By the Cauchy-Schwarz inequality, no dot product then
overflows 32 bits. The error of a dot product is about 1e-5 times the product of the two vectors' norms.

The int16 values are multiplied in pairs: one int32 holds two values that are adjacent along the summed axis.
"""

from typing import Any

import numpy as np

from segcrf.kernels.cpu import get_cpu_features
from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    allocate_aligned,
    allocate_int_registers,
    astype,
    floor,
    full,
    get_lane_indices,
    load_masked,
    multiply_add_pairs,
    reduce_max,
    reduce_sum,
    round_up_to_multiple,
    sqrt,
    view_vectors,
    where,
)

_QUANTIZED_NORM = 32000
_MIN_SQUARED_NORM = 1e-30
"""Added to every squared norm, so that a zero vector has a nonzero scale."""

_PANEL_WIDTH = 2 * VECTOR_WIDTH
"""The column count of a panel: a block of the weights' columns that is stored contiguously and multiplied at once."""


def _select_block_height() -> int:
    """Return how many rows of a panel's accumulators fit in this CPU's registers, or 0 if int16 is no faster."""
    if "avx512bw" in get_cpu_features():
        return 8
    if "avx2" in get_cpu_features():
        return 3
    return 0


_BLOCK_ROWS = tuple(range(_select_block_height()))
"""One item for each row that is multiplied at once; a tuple's length is a compile-time constant. Empty selects BLAS."""


class AffineMap:
    """The function ``values @ weights + bias``, for float32 `weights` (D, O) and a `bias` that is (O,) or a scalar.

    `use_floats` disables quantization. Set it if the differences between input rows are small relative to their norms.
    """

    def __init__(self, weights: np.ndarray, bias: np.ndarray | float = 0, use_floats: bool = False) -> None:
        self._constructor_arguments = weights, bias, use_floats
        self._input_size, self._output_size = weights.shape
        self._is_quantized = bool(_BLOCK_ROWS) and not use_floats
        padded_size = round_up_to_multiple(self._output_size, _PANEL_WIDTH)
        self._bias = np.full(padded_size, -np.inf, np.float32)  # so that `argmax` never selects a padding column
        self._bias[: self._output_size] = bias
        if self._is_quantized:
            pairs, self._column_scales = _quantize_columns(weights, padded_size)
            self._weights = allocate_aligned((padded_size // _PANEL_WIDTH, len(pairs), _PANEL_WIDTH), np.int32)
            self._weights[...] = pairs.reshape(len(pairs), -1, _PANEL_WIDTH).swapaxes(0, 1)
        else:
            self._weights = np.pad(weights, ((0, 0), (0, padded_size - self._output_size)))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return AffineMap, self._constructor_arguments  # the other attributes depend on the CPU

    def __call__(self, values: np.ndarray, lower_bound: float = -np.inf) -> np.ndarray:
        """Map uint8 or float32 `values` (N, D) to float32 (N, O). `lower_bound` is a lower bound: 0 applies a ReLU."""
        return self._compute_padded_output(values, lower_bound)[:, : self._output_size]

    def argmax(self, values: np.ndarray) -> np.ndarray:
        """Return the first index of each output row's maximum, uint8 (N,), for `values` (N, D). O must be ≤ 256."""
        indices = np.empty(len(values), np.uint8)
        _find_row_argmax(self._compute_padded_output(values, -np.inf), indices)
        return indices

    def _compute_padded_output(self, values: np.ndarray, lower_bound: float) -> np.ndarray:
        """Map `values` (N, D) to float32 (N, O rounded up to whole panels)."""
        if values.shape[1] != self._input_size:
            raise ValueError(f"values has {values.shape[1]} columns, but weights has {self._input_size} rows.")
        if not self._is_quantized:
            out = np.matmul(values, self._weights, dtype=np.float32, order="C")
            out += self._bias
            return out if lower_bound == -np.inf else np.maximum(out, lower_bound, out=out)
        padded_row_count = round_up_to_multiple(len(values), len(_BLOCK_ROWS))
        pairs, row_scales = _quantize_rows(values, padded_row_count)
        out = allocate_aligned((padded_row_count, len(self._bias)))
        _multiply_quantized(
            pairs, row_scales, _BLOCK_ROWS, self._weights, self._column_scales, self._bias, float(lower_bound), out
        )
        return out[: len(values)]


def _quantize_rows(values: np.ndarray, padded_row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Quantize each row of `values` (N, D).

    Returns int32 pairs (R, at least D / 2) and float32 scales (R,), where R is at least `padded_row_count`.
    """
    if values.strides[1] != values.itemsize:  # column-major input is quantized without a transposing copy
        pairs, scales = _quantize_columns(values.T, round_up_to_multiple(padded_row_count, VECTOR_WIDTH))
        return pairs.T, scales
    quantized = allocate_aligned((padded_row_count, round_up_to_multiple(values.shape[1], VECTOR_WIDTH)), np.int16)
    scales = np.zeros(padded_row_count, np.float32)
    _write_quantized_rows(values, quantized, scales)
    return quantized.view(np.int32), scales


def _quantize_columns(values: np.ndarray, padded_column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Quantize each column of `values` (D, O).

    Returns int32 pairs (⌈D / 2⌉, `padded_column_count`) and float32 scales (`padded_column_count`,).
    """
    pairs = allocate_aligned(((len(values) + 1) // 2, padded_column_count), np.int32)
    scales = np.full(padded_column_count, _MIN_SQUARED_NORM, np.float32)
    _write_quantized_columns(np.ascontiguousarray(values), pairs, scales, np.empty_like(scales))
    return pairs, scales


@compile_inline
def _load_floats(values: np.ndarray, row: int, vector_index: int) -> Any:
    """Load one vector of a row of the 2-D `values` as float32, with zeros past the end of the row."""
    return astype(load_masked(values, row, vector_index * VECTOR_WIDTH), np.float32)


@compile_inline
def _round_to_int32(vector: Any) -> Any:
    return astype(floor(vector + 0.5), np.int32)


@compile_kernel
def _write_quantized_rows(values: np.ndarray, quantized: np.ndarray, scales: np.ndarray) -> None:
    """Quantize `values` (N, D) into the first N rows of int16 `quantized` and of float32 `scales`."""
    quantized_vectors = view_vectors(quantized, VECTOR_WIDTH)
    vectors_per_row = quantized.shape[1] // VECTOR_WIDTH
    for row in range(len(values)):
        squares = full(VECTOR_WIDTH, np.float32(_MIN_SQUARED_NORM))
        for index in range(vectors_per_row):
            squares += _load_floats(values, row, index) * _load_floats(values, row, index)
        scales[row] = np.sqrt(reduce_sum(squares)) * np.float32(1 / _QUANTIZED_NORM)
    for row in range(len(values)):
        inverse_scale = np.float32(1) / scales[row]
        for index in range(vectors_per_row):
            rounded = _round_to_int32(_load_floats(values, row, index) * inverse_scale)
            quantized_vectors[row * vectors_per_row + index] = rounded


@compile_kernel
def _write_quantized_columns(
    values: np.ndarray, pairs: np.ndarray, scales: np.ndarray, inverse_scales: np.ndarray
) -> None:
    """Quantize `values` (D, O) into int32 `pairs` (⌈D / 2⌉, C) and float32 `scales` (C,), where C ≥ O.

    `scales` must start at `_MIN_SQUARED_NORM`, because it first accumulates the squared norms. `inverse_scales` (C,)
    is a work buffer.
    """
    pair_vectors = view_vectors(pairs, VECTOR_WIDTH)
    scale_vectors = view_vectors(scales, VECTOR_WIDTH)
    inverse_scale_vectors = view_vectors(inverse_scales, VECTOR_WIDTH)
    vectors_per_row = len(scales) // VECTOR_WIDTH
    for row in range(len(values)):
        for index in range(vectors_per_row):
            scale_vectors[index] += _load_floats(values, row, index) * _load_floats(values, row, index)
    for index in range(vectors_per_row):
        scale_vectors[index] = sqrt(scale_vectors[index]) * (1 / _QUANTIZED_NORM)
        inverse_scale_vectors[index] = 1 / scale_vectors[index]
    for pair_index in range(len(pairs)):
        even_row = 2 * pair_index
        odd_row = min(even_row + 1, len(values) - 1)
        has_odd_row = odd_row - even_row  # 0 in the last pair if D is odd
        for index in range(vectors_per_row):
            low = _round_to_int32(_load_floats(values, even_row, index) * inverse_scale_vectors[index])
            high = _round_to_int32(_load_floats(values, odd_row, index) * inverse_scale_vectors[index]) * has_odd_row
            pair_vectors[pair_index * vectors_per_row + index] = low & 0xFFFF | high << 16


@compile_kernel
def _multiply_quantized(
    value_pairs: np.ndarray,
    row_scales: np.ndarray,
    block_rows: tuple[int, ...],
    weight_panels: np.ndarray,
    column_scales: np.ndarray,
    bias: np.ndarray,
    lower_bound: float,
    out: np.ndarray,
) -> None:
    """Write ``maximum(values @ weights + bias, lower_bound)`` to float32 `out` (N, O).

    `value_pairs` (N, D / 2) and `weight_panels` (O / 32, D / 2, 32) are int32 pairs. `row_scales` (N,), `column_scales`
    (O,) and `bias` (O,) are float32. N is a multiple of ``len(block_rows)``.
    """
    weight_vectors = view_vectors(weight_panels, VECTOR_WIDTH)
    scale_vectors = view_vectors(column_scales, VECTOR_WIDTH)
    bias_vectors = view_vectors(bias, VECTOR_WIDTH)
    out_vectors = view_vectors(out, VECTOR_WIDTH)
    # A panel is two vectors wide, so each row of a block has a left and a right accumulator.
    left_sums = allocate_int_registers(block_rows, VECTOR_WIDTH)
    right_sums = allocate_int_registers(block_rows, VECTOR_WIDTH)
    pair_count = weight_panels.shape[1]
    for first_row in range(0, len(out), len(block_rows)):
        for panel in range(len(weight_panels)):
            for row in range(len(block_rows)):
                left_sums[row] = 0
                right_sums[row] = 0
            for pair_index in range(pair_count):
                weight_index = 2 * (panel * pair_count + pair_index)
                for row in range(len(block_rows)):
                    # An unsigned index skips numba's handling of negative indices.
                    pair = value_pairs[np.uint64(first_row + row), pair_index]
                    left_sums[row] += multiply_add_pairs(weight_vectors[weight_index], pair)
                    right_sums[row] += multiply_add_pairs(weight_vectors[weight_index + 1], pair)
            for row in range(len(block_rows)):
                out_index = 2 * ((first_row + row) * len(weight_panels) + panel)
                row_scale = row_scales[first_row + row]
                left_product = astype(left_sums[row], np.float32) * row_scale * scale_vectors[2 * panel]
                out_vectors[out_index] = np.maximum(left_product + bias_vectors[2 * panel], lower_bound)
                right_product = astype(right_sums[row], np.float32) * row_scale * scale_vectors[2 * panel + 1]
                out_vectors[out_index + 1] = np.maximum(right_product + bias_vectors[2 * panel + 1], lower_bound)


@compile_kernel
def _find_row_argmax(values: np.ndarray, out: np.ndarray) -> None:
    """Write the first index of each row's maximum to uint8 `out` (N,). `values` is float32 (N, whole vectors)."""
    value_vectors = view_vectors(values, VECTOR_WIDTH)
    vectors_per_row = values.shape[1] // VECTOR_WIDTH
    for row in range(len(out)):
        lane_maxima = full(VECTOR_WIDTH, np.float32(-np.inf))
        best_columns = full(VECTOR_WIDTH, np.float32(0))
        for index in range(vectors_per_row):
            vector = value_vectors[row * vectors_per_row + index]
            best_columns = where(
                vector > lane_maxima, get_lane_indices(VECTOR_WIDTH) + index * VECTOR_WIDTH, best_columns
            )
            lane_maxima = np.maximum(vector, lane_maxima)
        # The smallest column among the lanes that hold the maximum, as min(x) = -max(-x).
        out[row] = -reduce_max(where(lane_maxima == reduce_max(lane_maxima), 0 - best_columns, -255))

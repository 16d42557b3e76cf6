"""The memory layout that every CRF kernel uses, and the splat and slice operations on it.

Terms, for N pixels in row-major order and L labels:

- A *lane* is one element of a SIMD vector. It holds one label's value at one pixel.
- A *block* is `BLOCK_WIDTH` (8) lanes, over all pixels. The labels fill B blocks. Blocks are filtered independently,
  so one compiled kernel serves any L.
- A *run* is `RUN_LENGTH` (16) consecutive pixels, and may cross the end of an image row. The pixels fill R runs.
  Kernels take a uint32 array of run indices, so a run that inference skips costs nothing.
- A *partition* is the contiguous range of runs that one thread processes.

Layouts, both padded with zeros:

- *Block layout*, for per-label values: float32 (B, R, RUN_LENGTH, BLOCK_WIDTH). Label ℓ of pixel i is at
  ``[ℓ // BLOCK_WIDTH, i // RUN_LENGTH, i % RUN_LENGTH, ℓ % BLOCK_WIDTH]``.
- *Run layout*, for tables with K entries per pixel: (R, K * RUN_LENGTH). Entry k of pixel i is at
  ``[i // RUN_LENGTH, k * RUN_LENGTH + i % RUN_LENGTH]``.
"""

from typing import Any

import numpy as np

from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import VECTOR_WIDTH, allocate_aligned, full, reduce_max, view_vectors

BLOCK_WIDTH = 8
RUN_LENGTH = VECTOR_WIDTH

PIXEL_PAIRS = tuple(range(RUN_LENGTH * BLOCK_WIDTH // VECTOR_WIDTH))
"""The indices of the full-width vectors in one run of one block. Each holds the lanes of two adjacent pixels."""


def count_runs(pixel_count: int) -> int:
    """Return R, the number of runs that hold `pixel_count` pixels."""
    return -(-pixel_count // RUN_LENGTH)


def count_blocks(lane_count: int) -> int:
    """Return B, the number of blocks that hold `lane_count` lanes."""
    return -(-lane_count // BLOCK_WIDTH)


def unroll_range(count: int) -> tuple[int, ...]:
    """Return ``range(count)`` as a tuple, to pass `count` to a kernel as a compile-time constant.

    A tuple's length is part of its numba type, so a loop over ``range(len(the_tuple))`` is unrolled.
    """
    return tuple(range(count))


def allocate_zero_blocks(*shape: int) -> np.ndarray:
    """Return cache-aligned float32 zeros of shape (*shape, BLOCK_WIDTH)."""
    blocks = allocate_aligned((*shape, BLOCK_WIDTH))
    blocks.fill(0)
    return blocks


def convert_to_runs(table: np.ndarray) -> np.ndarray:
    """Convert `table` (K, N) to run layout (R, K * RUN_LENGTH), in the same dtype. The result may be a view."""
    entry_count, pixel_count = table.shape
    padding = -pixel_count % RUN_LENGTH
    if padding:
        table = np.pad(table, ((0, 0), (0, padding)))
    return table.reshape(entry_count, -1, RUN_LENGTH).transpose(1, 0, 2).reshape(-1, entry_count * RUN_LENGTH)


def convert_to_blocks(values: np.ndarray) -> np.ndarray:
    """Convert `values` (N, L) to block layout, float32 (B, R, RUN_LENGTH, BLOCK_WIDTH)."""
    pixel_count, label_count = values.shape
    blocks = allocate_zero_blocks(count_blocks(label_count), count_runs(pixel_count), RUN_LENGTH)
    for block, first_label in zip(blocks, range(0, label_count, BLOCK_WIDTH), strict=True):
        columns = values[:, first_label : first_label + BLOCK_WIDTH]
        block.reshape(-1, BLOCK_WIDTH)[:pixel_count, : columns.shape[1]] = columns
    return blocks


def convert_from_blocks(blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert `blocks` from block layout to a float32 array of `shape` (N, L), without the padding."""
    pixel_count, label_count = shape
    padded = np.hstack(list(blocks.reshape(len(blocks), -1, BLOCK_WIDTH)))
    return padded[:pixel_count, :label_count]


@compile_inline
def _is_negligible(pair_vectors: Any, run_index: int, min_value: np.float32) -> bool:
    """Return whether one run of a block, which is viewed as pairs of pixels, has only values below `min_value`."""
    max_magnitude = full(VECTOR_WIDTH, np.float32(0))
    for pair in range(len(PIXEL_PAIRS)):
        value = pair_vectors[run_index * len(PIXEL_PAIRS) + pair]
        max_magnitude = np.maximum(max_magnitude, np.maximum(value, 0 - value))
    return reduce_max(max_magnitude) < min_value


@compile_kernel
def splat_runs(
    values: np.ndarray,
    runs: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    entry_range: tuple[int, ...],
    sums: np.ndarray,
    min_value: np.float32,
) -> None:
    """Scatter-add the pixels of `runs` to their nodes: ``sums[nodes[i, k]] += weights[i, k] * values[i]``.

    Each pixel i belongs to K of M nodes, which are lattice vertices or superpixels.

    - `values`: float32 (B, len(runs), RUN_LENGTH, BLOCK_WIDTH), where ``values[:, j]`` belongs to ``runs[j]``.
    - `nodes`, `weights`: uint32 and float32 (R, K * RUN_LENGTH), in run layout.
    - `entry_range`: ``unroll_range(K)``.
    - `sums`: float32 (B, M, BLOCK_WIDTH).
    - `min_value`: a run may be left out of a block in which all its values are closer to 0 than this.
    """
    half_count = len(runs) // 2
    for block in range(len(sums)):
        source = view_vectors(values[block], BLOCK_WIDTH)
        source_pairs = view_vectors(values[block], VECTOR_WIDTH)
        target = view_vectors(sums[block], BLOCK_WIDTH)
        # Adjacent pixels share nodes, so their additions form a dependency chain through memory. Interleaving a run
        # from each half of `runs` gives the CPU two independent chains.
        for index in range(half_count):
            if (
                min_value > 0
                and _is_negligible(source_pairs, index, min_value)
                and _is_negligible(source_pairs, index + half_count, min_value)
            ):
                continue
            first_run = runs[index]
            second_run = runs[index + half_count]
            for pixel in range(RUN_LENGTH):
                first_value = source[index * RUN_LENGTH + pixel]
                second_value = source[(index + half_count) * RUN_LENGTH + pixel]
                for entry in range(len(entry_range)):
                    column = entry * RUN_LENGTH + pixel
                    target[nodes[first_run, column]] += weights[first_run, column] * first_value
                    target[nodes[second_run, column]] += weights[second_run, column] * second_value
        for index in range(2 * half_count, len(runs)):  # the last run, if their number is odd
            for column in range(len(entry_range) * RUN_LENGTH):
                target[nodes[runs[index], column]] += (
                    weights[runs[index], column] * source[index * RUN_LENGTH + column % RUN_LENGTH]
                )


@compile_kernel
def slice_runs(
    sums: np.ndarray,
    runs: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    entry_range: tuple[int, ...],
    scale: np.float32,
    values: np.ndarray,
) -> None:
    """Gather from the nodes of the pixels of `runs`: ``values[i] += scale * Σ_k weights[i, k] * sums[nodes[i, k]]``.

    This is the transpose of `splat_runs`, and its arrays have the same shapes and dtypes.
    """
    for block in range(len(values)):
        source = view_vectors(sums[block], BLOCK_WIDTH)
        target = view_vectors(values[block], BLOCK_WIDTH)
        for index in range(len(runs)):
            run = runs[index]
            for pixel in range(RUN_LENGTH):
                weighted_sum = weights[run, pixel] * source[nodes[run, pixel]]
                for entry in range(1, len(entry_range)):
                    column = entry * RUN_LENGTH + pixel
                    weighted_sum += weights[run, column] * source[nodes[run, column]]
                target[index * RUN_LENGTH + pixel] += scale * weighted_sum

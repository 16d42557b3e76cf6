"""Kernels that convert between probabilities (N, L) and the block layout of mean-field inference.

In block layout (see blocks.py) a *lane* holds one label, a *block* is 8 lanes, and a *run* is 16 consecutive pixels.
Only the *active* labels get a lane each: lane k, counted across blocks, holds the label ``active_labels[k]``. All other
labels are *pooled*: if there are any, the next lane holds their total probability. marginals.py chooses the labels.

The arguments, for B blocks and R runs:

- `probabilities`: float32 (N, L), in C or Fortran order, with rows that sum to 1.
- `active_labels`: int64, in any order.
- `blocks`: the marginals, float32 (B, R, RUN_LENGTH, BLOCK_WIDTH).
- `unary_costs`: -log `probabilities` in fixed point, uint16 (B, R, RUN_LENGTH, BLOCK_WIDTH).
- `start_run`, `stop_run`: the range of runs to process. Threads can process disjoint ranges concurrently.

Indices are unsigned where possible, which removes numba's test for a negative index.
"""

import numpy as np

from segcrf.crf.blocks import BLOCK_WIDTH, PIXEL_PAIRS, RUN_LENGTH
from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import VECTOR_WIDTH, astype, get_lane_indices, log, reduce_group_sum, view_vectors, where

COST_UNITS_PER_NAT = 940
"""The fixed-point scale of `unary_costs`. With it, 16 bits represent probabilities down to 1e-30."""


@compile_kernel
def pack_probabilities(
    probabilities: np.ndarray,
    active_labels: np.ndarray,
    start_run: int,
    stop_run: int,
    blocks: np.ndarray,
    unary_costs: np.ndarray,
) -> None:
    """Initialize `blocks` and `unary_costs` from `probabilities`."""
    for run in range(start_run, stop_run):
        _gather_run(probabilities, active_labels, run, blocks, run)
        _encode_costs(blocks, run, unary_costs, run)


@compile_kernel
def repack_marginals(
    probabilities: np.ndarray,
    active_labels: np.ndarray,
    source_lanes: np.ndarray,
    start_run: int,
    stop_run: int,
    blocks: np.ndarray,
    unary_costs: np.ndarray,
) -> None:
    """Compact `blocks` in place for a smaller set of `active_labels`, and recompute `unary_costs`.

    `source_lanes`, int64 and sorted, gives the lane that each of `active_labels` has on entry. `unary_costs` already
    has the smaller number of blocks, and only that many of `blocks` are valid on return.
    """
    run_buffer = np.empty((len(unary_costs), 1, RUN_LENGTH, BLOCK_WIDTH), np.float32)
    for run in range(start_run, stop_run):
        _gather_run(probabilities, active_labels, run, run_buffer, 0)
        _encode_costs(run_buffer, 0, unary_costs, run)
        for lane in range(len(source_lanes)):  # source_lanes[lane] >= lane, so no source is overwritten before its use
            source = blocks[source_lanes[lane] // BLOCK_WIDTH, run]
            target = blocks[lane // BLOCK_WIDTH, run]
            source_column = np.uint64(source_lanes[lane] % BLOCK_WIDTH)
            target_column = np.uint64(lane % BLOCK_WIDTH)
            for pixel in range(RUN_LENGTH):
                target[pixel, target_column] = source[pixel, source_column]
        _fill_pool_lane(blocks[: len(unary_costs)], len(active_labels), run)


@compile_kernel
def unpack_marginals(
    blocks: np.ndarray, active_labels: np.ndarray, probabilities: np.ndarray, runs: np.ndarray, out: np.ndarray
) -> None:
    """Write all labels' marginals at the uint32 `runs` to `out`, float32 (N, L), which may be `probabilities` itself.

    The pool's marginal is divided among the pooled labels in proportion to their `probabilities`.
    """
    pool_ratios = np.empty(RUN_LENGTH, np.float32)
    for run in runs:
        first_pixel = np.uint64(run * RUN_LENGTH)
        pixel_count = np.uint64(min(RUN_LENGTH, len(out) - run * RUN_LENGTH))
        if len(active_labels) < out.shape[1]:
            pool_block = blocks[len(active_labels) // BLOCK_WIDTH, run]
            for pixel in range(pixel_count):
                pool_probability = np.float32(1)
                for label in active_labels:
                    pool_probability -= probabilities[first_pixel + pixel, np.uint64(label)]
                pool_marginal = pool_block[pixel, np.uint64(len(active_labels) % BLOCK_WIDTH)]
                # The pool receives no message, so only rounding can make the ratio exceed 1.
                pool_ratios[pixel] = min(pool_marginal / max(pool_probability, np.float32(1e-7)), np.float32(1))
            _scale_rows(probabilities, pool_ratios, first_pixel, pixel_count, out)  # the active labels are set below
        for lane in range(len(active_labels)):
            source = blocks[lane // BLOCK_WIDTH, run]
            label = np.uint64(active_labels[lane])
            for pixel in range(pixel_count):
                out[first_pixel + pixel, label] = source[pixel, lane % BLOCK_WIDTH]


@compile_kernel
def _gather_run(
    probabilities: np.ndarray, active_labels: np.ndarray, source_run: int, blocks: np.ndarray, target_run: int
) -> None:
    """Fill ``blocks[:, target_run]`` with the probabilities of the active labels and the pool at `source_run`."""
    pixel_vectors = view_vectors(blocks, BLOCK_WIDTH)
    pixel_count = min(RUN_LENGTH, len(probabilities) - source_run * RUN_LENGTH)
    first_pixel = np.uint64(source_run * RUN_LENGTH)
    block_stride = blocks.shape[1] * RUN_LENGTH
    for block in range(len(blocks)):
        target = blocks[block, target_run]
        for pixel in range(RUN_LENGTH):
            pixel_vectors[block * block_stride + target_run * RUN_LENGTH + pixel] = 0
        for column in range(min(BLOCK_WIDTH, len(active_labels) - block * BLOCK_WIDTH)):
            label = np.uint64(active_labels[block * BLOCK_WIDTH + column])
            for pixel in range(np.uint64(pixel_count)):
                target[pixel, column] = probabilities[first_pixel + pixel, label]
    if len(active_labels) < probabilities.shape[1]:
        _fill_pool_lane(blocks, len(active_labels), target_run)


@compile_inline
def _fill_pool_lane(blocks: np.ndarray, pool_lane: int, run: int) -> None:
    """In ``blocks[:, run]``, set `pool_lane` to 1 minus the sum of the lanes before it, and the lanes after it to 0.

    `pool_lane` must be in the last block. Each vector holds one block's lanes for a pair of pixels.
    """
    pair_vectors = view_vectors(blocks, VECTOR_WIDTH)
    block_stride = blocks.shape[1] * len(PIXEL_PAIRS)
    columns = astype(get_lane_indices(VECTOR_WIDTH), np.int32) & (BLOCK_WIDTH - 1)
    last_block_offset = (len(blocks) - 1) * block_stride
    for pair in range(run * len(PIXEL_PAIRS), (run + 1) * len(PIXEL_PAIRS)):
        last_block_values = where(columns < pool_lane % BLOCK_WIDTH, pair_vectors[last_block_offset + pair], 0)
        active_sums = last_block_values
        for block in range(len(blocks) - 1):
            active_sums += pair_vectors[block * block_stride + pair]
        remainder = np.maximum(1 - reduce_group_sum(active_sums, BLOCK_WIDTH), 0)
        pair_vectors[last_block_offset + pair] = where(columns == pool_lane % BLOCK_WIDTH, remainder, last_block_values)


@compile_inline
def _encode_costs(blocks: np.ndarray, source_run: int, unary_costs: np.ndarray, target_run: int) -> None:
    """Store -log of ``blocks[:, source_run]`` in ``unary_costs[:, target_run]``, rounded to the nearest unit."""
    source = view_vectors(blocks, VECTOR_WIDTH)
    target = view_vectors(unary_costs, VECTOR_WIDTH)
    pair_count = len(PIXEL_PAIRS)
    for block in range(len(unary_costs)):
        for pair in range(pair_count):
            probability = source[(block * blocks.shape[1] + source_run) * pair_count + pair]
            cost = np.maximum(0.5 - COST_UNITS_PER_NAT * log(probability), 0)
            target[(block * unary_costs.shape[1] + target_run) * pair_count + pair] = astype(cost, np.int32)


@compile_inline
def _scale_rows(
    values: np.ndarray, factors: np.ndarray, first_row: np.uint64, row_count: np.uint64, out: np.ndarray
) -> None:
    """Set `row_count` rows of `out`, from `first_row`, to the same rows of `values` times `factors` (RUN_LENGTH,).

    `values` and `out` are float32 (N, L). The inner loop follows the contiguous axis of `out`.
    """
    if out.strides[0] < out.strides[1]:
        for label in range(out.shape[1]):
            for row in range(row_count):
                out[first_row + row, label] = factors[row] * values[first_row + row, label]
    else:
        for row in range(row_count):
            for label in range(out.shape[1]):
                out[first_row + row, label] = factors[row] * values[first_row + row, label]

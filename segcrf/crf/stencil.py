"""Direct convolution with a narrow Gaussian, for which a lattice would have more vertices than there are pixels.

Values are in block layout (see blocks.py): B blocks of 8 labels by R runs of 16 consecutive pixels. Runs ignore row
boundaries. A *row* is a line of pixels along the last axis, so a volume (D, H, W) has D · H rows.

The convolution is separable, and takes two passes for each output row. The *vertical* pass is a weighted sum of the
nearby rows along all other axes. The *horizontal* pass convolves that sum along the row.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from segcrf.crf.blocks import BLOCK_WIDTH, RUN_LENGTH, unroll_range
from segcrf.crf.filters import Filter
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import VECTOR_WIDTH, allocate_aligned, full, view_sliding_vectors, view_vectors
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup


class Stencil(Filter):
    """A symmetrically normalized Gaussian blur on a grid of `shape`, with `sigmas` in pixels, one per axis.

    It keeps no sums between calls: each call convolves the requested runs from the current marginals.
    """

    def __init__(self, shape: tuple[int, ...], sigmas: Sequence[float], threads: ThreadGroup = SINGLE_THREAD) -> None:
        self.threads = threads
        self._output = allocate_aligned((0, BLOCK_WIDTH))  # B is not known yet
        _, self._horizontal_weights = _compute_axis_taps(shape[-1], sigmas[-1])

        # Each row's source rows and their weights, (row count, vertical tap count): the product of the axes' taps.
        self._source_rows = np.zeros((1, 1), np.int64)
        self._vertical_weights = np.ones((1, 1), np.float32)
        for length, sigma in zip(shape[:-1], sigmas[:-1], strict=True):
            neighbors, weights = _compute_axis_taps(length, sigma)
            outer_offsets = np.kron(self._source_rows * length, np.ones_like(neighbors))
            self._source_rows = outer_offsets + np.tile(neighbors, self._source_rows.shape)
            self._vertical_weights = np.kron(self._vertical_weights, weights)

    def filter_marginals(
        self, blocks: np.ndarray, runs: np.ndarray, recompute: bool, changes: np.ndarray | None = None
    ) -> None:
        if len(self._output) < len(blocks):
            self._output = allocate_aligned(blocks.shape)
            self._output[:, -1] = 0  # the kernel never writes the padding in the last run
        runs_by_thread = [runs[span] for span in self.threads.partition_range(len(runs))]
        self.threads.map(partial(self._convolve_blocks, blocks), runs_by_thread)

    def _convolve_blocks(self, blocks: np.ndarray, runs: np.ndarray) -> None:
        """Fill `_output` at `runs` for each of `blocks`, float32 (B, R, RUN_LENGTH, BLOCK_WIDTH)."""
        width, horizontal_tap_count = self._horizontal_weights.shape
        row_buffer = np.zeros((width + horizontal_tap_count, BLOCK_WIDTH), np.float32)
        vertical_range = unroll_range(self._vertical_weights.shape[1])
        horizontal_range = unroll_range(horizontal_tap_count)
        for block, output in zip(blocks, self._output, strict=False):  # `_output` may have more blocks
            _convolve_runs(
                block,
                runs,
                self._source_rows,
                self._vertical_weights,
                vertical_range,
                self._horizontal_weights,
                horizontal_range,
                row_buffer,
                output,
            )

    def add_output(self, runs: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
        for output, out_block in zip(self._output, out, strict=False):
            _add_scaled_runs(output, runs, scale, out_block)


def _compute_axis_taps(length: int, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each position's neighbors (int64) and symmetrically normalized weights (float32) along one axis.

    Both are (length, 2 * radius + 1). A neighbor outside the axis is clipped to it, and has weight 0.
    """
    radius = round(2.4 * sigma + 0.1)
    offsets = np.arange(-radius, radius + 1)
    unclipped_neighbors = np.arange(length)[:, None] + offsets
    neighbors = np.clip(unclipped_neighbors, 0, length - 1)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (neighbors == unclipped_neighbors)
    normalizers = np.sqrt(weights.sum(axis=1))
    return neighbors, (weights / (normalizers[:, None] * normalizers[neighbors])).astype(np.float32)


@compile_kernel
def _convolve_runs(
    block: np.ndarray,
    runs: np.ndarray,
    source_rows: np.ndarray,
    vertical_weights: np.ndarray,
    vertical_range: tuple[int, ...],
    horizontal_weights: np.ndarray,
    horizontal_range: tuple[int, ...],
    row_buffer: np.ndarray,
    output: np.ndarray,
) -> None:
    """Write the convolution of `block` to `output` at `runs`. Both are float32 (R, RUN_LENGTH, BLOCK_WIDTH).

    - `source_rows`, `vertical_weights`: int64 and float32 (row count, vertical tap count).
    - `horizontal_weights`: float32 (width, horizontal tap count).
    - `vertical_range`, `horizontal_range`: `unroll_range` of the two tap counts.
    - `row_buffer`: float32 zeros (width + horizontal tap count, BLOCK_WIDTH). Entry ``x + radius`` receives the
      vertical sum at column x. The margins stay 0, so the horizontal pass needs no boundary tests.
    """
    source_pairs = view_sliding_vectors(block, VECTOR_WIDTH)  # two adjacent pixels, from any pixel
    source_pixels = view_vectors(block, BLOCK_WIDTH)
    output_pixels = view_vectors(output, BLOCK_WIDTH)
    buffer_pairs = view_sliding_vectors(row_buffer, VECTOR_WIDTH)
    buffer_pixels = view_vectors(row_buffer, BLOCK_WIDTH)
    width = len(horizontal_weights)
    radius = len(horizontal_range) // 2
    index = 0
    while index < len(runs):
        # Merge consecutive runs into one range of pixels, and process its intersection with each row.
        start_pixel = int(runs[index]) * RUN_LENGTH
        index += 1
        while index < len(runs) and runs[index] == runs[index - 1] + 1:
            index += 1
        stop_pixel = min((int(runs[index - 1]) + 1) * RUN_LENGTH, len(source_rows) * width)
        for row in range(start_pixel // width, (stop_pixel - 1) // width + 1):
            start_column = max(start_pixel - row * width, 0)
            stop_column = min(stop_pixel - row * width, width)
            padded_start = max(start_column - radius, 0)
            padded_stop = min(stop_column + radius, width)

            # The vertical pass takes two columns at a time. The last is computed alone, in case their number is odd.
            tap_rows = source_rows[row]
            tap_weights = vertical_weights[row]
            for x in range(padded_start, padded_stop - 1, 2):
                pair_sum = full(VECTOR_WIDTH, np.float32(0))
                for tap in range(len(vertical_range)):
                    pair_sum += tap_weights[tap] * source_pairs[(tap_rows[tap] * width + x) * BLOCK_WIDTH]
                buffer_pairs[(x + radius) * BLOCK_WIDTH] = pair_sum
            pixel_sum = full(BLOCK_WIDTH, np.float32(0))
            for tap in range(len(vertical_range)):
                pixel_sum += tap_weights[tap] * source_pixels[tap_rows[tap] * width + padded_stop - 1]
            buffer_pixels[padded_stop - 1 + radius] = pixel_sum

            # The horizontal pass. An unsigned `column` removes numba's test for a negative index.
            for column in range(np.uint64(start_column), np.uint64(stop_column)):
                pixel_sum = full(BLOCK_WIDTH, np.float32(0))
                for tap in range(len(horizontal_range)):
                    pixel_sum += horizontal_weights[column, tap] * buffer_pixels[np.int64(column) + tap]
                output_pixels[row * width + np.int64(column)] = pixel_sum


@compile_kernel
def _add_scaled_runs(block: np.ndarray, runs: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
    """Add ``scale * block[runs]`` to `out`. `block` is float32 (R, RUN_LENGTH, BLOCK_WIDTH)."""
    # The operation is elementwise, so a run is treated as BLOCK_WIDTH vectors of RUN_LENGTH values.
    source = view_vectors(block, RUN_LENGTH)
    target = view_vectors(out, RUN_LENGTH)
    for index in range(len(runs)):
        for vector in range(BLOCK_WIDTH):
            target[index * BLOCK_WIDTH + vector] += scale * source[runs[index] * BLOCK_WIDTH + vector]

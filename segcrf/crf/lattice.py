"""High-dimensional Gaussian filtering on the permutohedral lattice (Adams, Baek and Davis, 2010).

Filtering in D dimensions has three steps: splat each pixel's value to the D + 1 vertices of its enclosing simplex, blur
the M vertices along each of the D + 1 lattice directions, and slice the result back to the pixels. simplices.py finds
the vertices and their neighbors.

Values are in block layout (see blocks.py): B blocks of 8 labels by R runs of 16 consecutive pixels. Each thread
processes one partition, which is a contiguous range of runs. To avoid locks, it splats to a private array, which it
addresses by *local* vertex indices. The arrays are then merged into one with *global* indices, for blurring and
slicing. The first partition's local indices equal its global ones.

The global array has two extra rows. Row 0 stands for every absent neighbor, and is always zero. The last row is a
scratch row that is written and never read.

A *line* is a maximal sequence of two or more adjacent vertices in one direction. An array of lines holds their global
vertex indices, with a 0 after each line.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np

from segcrf.crf.blocks import BLOCK_WIDTH, RUN_LENGTH, slice_runs, splat_runs, unroll_range
from segcrf.crf.filters import Filter
from segcrf.crf.simplices import VertexTable
from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import allocate_aligned, full, prefetch, sqrt, take, view_vectors
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup

_PREFETCH_DISTANCE = 96
"""The number of vertices by which the blur's prefetches precede its loads."""

_NEGLIGIBLE_VALUE = 1e-3
_MIN_CHANGE_PER_VERTEX = 0.002
"""The blur's cost grows with the vertices, so a large lattice waits for a larger change."""


class Lattice(Filter):
    """An approximation of ``output[i] = Σ_j exp(-|f_i - f_j|² / 2) * input[j]``, up to a constant factor.

    `features` is f, float32 (D, R, RUN_LENGTH), already divided by each dimension's sigma. It holds `pixel_count`
    pixels, and the padding in the last run repeats the last pixel.
    """

    def __init__(self, features: np.ndarray, pixel_count: int, threads: ThreadGroup = SINGLE_THREAD) -> None:
        dimension_count, run_count, _ = features.shape
        self.threads = threads
        self._partitions = threads.partition_range(run_count)
        self._all_runs = np.arange(run_count, dtype=np.uint32)
        self._corner_range = unroll_range(dimension_count + 1)

        # The vertex and the barycentric weight of each corner of each pixel's simplex, in run layout.
        self._local_vertices = allocate_aligned((run_count, (dimension_count + 1) * RUN_LENGTH), np.uint32)
        self._weights = allocate_aligned(self._local_vertices.shape)
        local_tables = threads.map(partial(self._build_local_table, features), self._partitions)
        last_run_length = pixel_count - (run_count - 1) * RUN_LENGTH
        self._weights[-1].reshape(-1, RUN_LENGTH)[:, last_run_length:] = 0
        self._local_vertex_counts = [table.vertex_count for table in local_tables]

        global_table = local_tables[0]
        self._local_to_global = [np.arange(global_table.vertex_count, dtype=np.uint32)]
        for table in local_tables[1:]:
            self._local_to_global.append(global_table.merge_table(table))
        self._global_vertices = self._compute_global_vertices()
        self._row_count = global_table.vertex_count + 1  # with the scratch row
        self._blur_passes = _plan_blur_passes(global_table, dimension_count, threads)
        self._vertex_values = allocate_aligned((0, self._row_count, BLOCK_WIDTH))  # B is not known yet

    def _build_local_table(self, features: np.ndarray, partition: slice) -> VertexTable:
        """Fill the rows `partition` of `_local_vertices` and `_weights`, and return the table of their vertices."""
        run_count = partition.stop - partition.start
        table = VertexTable(capacity=min(run_count * 4, 2**14) + 2)  # an estimate: the table grows as needed
        table.insert_simplices(features, partition, self._local_vertices, self._weights)
        return table

    def _compute_global_vertices(self) -> np.ndarray:
        """Return `_local_vertices` translated to global indices, uint32 (R, (D + 1) * RUN_LENGTH)."""
        if self.threads.size == 1:
            return self._local_vertices
        global_vertices = allocate_aligned(self._local_vertices.shape, np.uint32)

        def translate_partition(partition_index: int) -> None:
            partition = self._partitions[partition_index]
            local_vertices = self._local_vertices[partition].ravel()
            _translate_indices(
                self._local_to_global[partition_index], local_vertices, global_vertices[partition].ravel()
            )

        self.threads.map(translate_partition, range(self.threads.size))
        return global_vertices

    def normalize_weights(self) -> Self:
        """Apply symmetric normalization in place, so that an input of ones gives an output of about one.

        Each pixel's weights are divided by the square root of its output for an input of ones. The splat and the slice
        use the same weights, so this scales both the input and the output.
        """
        density = np.zeros(self._row_count, np.float32)

        def splat_ones(partition_index: int) -> np.ndarray:
            partition = self._partitions[partition_index]
            local_density = np.zeros(self._local_vertex_counts[partition_index], np.float32)
            _sum_vertex_weights(self._local_vertices[partition], self._weights[partition], local_density)
            return local_density

        def normalize_partition(partition: slice) -> None:
            _normalize_weights(density, self._global_vertices[partition], self._weights[partition])

        local_densities = self.threads.map(splat_ones, range(self.threads.size))
        density[: len(local_densities[0])] = local_densities[0]
        for partition_index in range(1, self.threads.size):
            density[self._local_to_global[partition_index]] += local_densities[partition_index]
        for blur_pass in self._blur_passes:
            self.threads.map(partial(_blur_scalars, density), blur_pass)
        self.threads.map(normalize_partition, self._partitions)
        return self

    def filter_marginals(
        self, blocks: np.ndarray, runs: np.ndarray, recompute: bool, changes: np.ndarray | None = None
    ) -> None:
        block_count = len(blocks)
        run_count = len(self._all_runs)
        if len(self._vertex_values) < block_count:
            self._vertex_values = allocate_aligned((block_count, self._row_count, BLOCK_WIDTH))
            self._local_sums = [
                allocate_aligned((block_count, vertex_count, BLOCK_WIDTH)) for vertex_count in self._local_vertex_counts
            ]

        # The blur is in place, so incremental updates need the splatted sums as a second copy. In a large lattice that
        # would be most of the memory, so all its blocks reuse the first block's buffer and are splatted in every call.
        is_small = block_count == 1 or self._row_count < run_count * RUN_LENGTH // 2
        self._is_incremental = is_small and len(runs) < run_count

        self._min_value = np.float32(0 if changes is None else _NEGLIGIBLE_VALUE)
        for block_index in self._list_outdated_blocks(block_count, None if recompute else changes):
            # All steps for one block, while it is in the CPU cache.
            block = blocks[block_index]
            vertex_values = self._vertex_values[block_index]
            local_sums = [sums[block_index if is_small else 0] for sums in self._local_sums]
            if recompute or not is_small:
                if not self._is_incremental:  # the first partition can splat directly to the global array
                    local_sums[0] = vertex_values[: self._local_vertex_counts[0]]
                self.threads.map(partial(self._splat_partition, block, local_sums), range(self.threads.size))
            self._merge_local_sums(local_sums, vertex_values)
            for blur_pass in self._blur_passes:
                self.threads.map(partial(_blur_vectors, vertex_values), blur_pass)

    def _list_outdated_blocks(self, block_count: int, changes: np.ndarray | None) -> Iterable[int]:
        """Return the blocks to filter again. The others keep their output, until their `changes` add up."""
        if changes is None:
            self._pending_changes = np.zeros(block_count, np.float32)
            return range(block_count)
        self._pending_changes += changes
        is_outdated = self._pending_changes >= _MIN_CHANGE_PER_VERTEX * self._row_count
        self._pending_changes[is_outdated] = 0
        return np.flatnonzero(is_outdated)

    def _splat_partition(self, block: np.ndarray, local_sums: list[np.ndarray], partition_index: int) -> None:
        """Overwrite one partition's array in `local_sums` with its splat of `block` (R, RUN_LENGTH, BLOCK_WIDTH)."""
        partition = self._partitions[partition_index]
        runs = self._all_runs[partition]
        sums = local_sums[partition_index]
        sums.fill(0)
        splat_runs(
            block[None, partition],
            runs,
            self._local_vertices,
            self._weights,
            self._corner_range,
            sums[None],
            self._min_value,
        )

    def _merge_local_sums(self, local_sums: list[np.ndarray], vertex_values: np.ndarray) -> None:
        """Overwrite `vertex_values`, float32 (M + 2, BLOCK_WIDTH), with the total of all partitions' `local_sums`."""
        threads = self.threads
        threads.map(partial(_initialize_rows, vertex_values, local_sums[0]), threads.partition_range(self._row_count))
        # One partition at a time: its vertices are distinct, so no two threads write to the same row.
        for sums, local_to_global in zip(local_sums[1:], self._local_to_global[1:], strict=True):
            threads.map(partial(_add_rows, sums, local_to_global, vertex_values), threads.partition_range(len(sums)))

    def accumulate_delta(self, partition_index: int, runs: np.ndarray, deltas: np.ndarray) -> None:
        if self._is_incremental:
            sums = self._local_sums[partition_index][: len(deltas)]
            splat_runs(deltas, runs, self._local_vertices, self._weights, self._corner_range, sums, self._min_value)

    def add_output(self, runs: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
        slice_runs(self._vertex_values, runs, self._global_vertices, self._weights, self._corner_range, scale, out)


def _plan_blur_passes(table: VertexTable, dimension_count: int, threads: ThreadGroup) -> list[list[np.ndarray]]:
    """Return the blur's sequential passes. Each has one uint32 array of lines per thread, and these run in parallel."""
    lines_by_direction = threads.map(partial(table.trace_lines, dimension_count), range(dimension_count + 1))
    if threads.size == 1:  # one thread needs no barrier between the directions
        return [[np.concatenate(lines_by_direction)]]
    return [_split_lines(lines, threads) for lines in lines_by_direction]


def _split_lines(lines: np.ndarray, threads: ThreadGroup) -> list[np.ndarray]:
    """Split the uint32 array `lines` at line boundaries into one view per thread."""
    offsets = np.append(0, np.flatnonzero(lines == 0) + 1)
    line_count = len(offsets) - 1
    return [lines[offsets[span.start] : offsets[span.stop]] for span in threads.partition_range(line_count)]


def _initialize_rows(vertex_values: np.ndarray, first_sums: np.ndarray, rows: slice) -> None:
    """Set the `rows` of `vertex_values` to those of `first_sums`, and to 0 past its end.

    Both are float32 with BLOCK_WIDTH columns. `first_sums` may be a view of the leading rows of `vertex_values`.
    """
    if not np.may_share_memory(vertex_values, first_sums):
        vertex_values[: len(first_sums)][rows] = first_sums[rows]
    vertex_values[max(len(first_sums), rows.start) : rows.stop] = 0


@compile_kernel
def _translate_indices(local_to_global: np.ndarray, local_vertices: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to ``local_to_global[local_vertices]``. All are one-dimensional uint32."""
    for index in range(len(local_vertices)):
        out[index] = local_to_global[local_vertices[index]]


@compile_kernel
def _add_rows(local_sums: np.ndarray, local_to_global: np.ndarray, vertex_values: np.ndarray, rows: slice) -> None:
    """Add ``local_sums[rows]`` to ``vertex_values[local_to_global[rows]]``, both float32 with BLOCK_WIDTH columns."""
    source = view_vectors(local_sums, BLOCK_WIDTH)
    target = view_vectors(vertex_values, BLOCK_WIDTH)
    for local_vertex in range(rows.start, rows.stop):
        target[local_to_global[local_vertex]] += source[local_vertex]


@compile_inline
def _blur_lines(array: np.ndarray, rows: Any, lines: np.ndarray) -> None:
    """Convolve `array`, which has M + 2 rows, with [½, 1, ½] along each of `lines`, in place.

    `rows` is a view of `array` whose items are scalars or vectors, one per row.

    Lines are short and their lengths are unpredictable, so a loop per line would often mispredict its exit. Instead one
    loop moves a window of three values over all lines. The 0 between two lines reads row 0, which is the zero boundary
    of both. The result for that 0 is stored in the scratch row, which needs a conditional move and no branch.
    """
    scratch_row = np.uint32(len(array) - 1)
    length = np.uint64(len(lines))
    previous_value = rows[0]
    center_value = rows[0]
    center_row = scratch_row
    side_weight = np.float32(0.5)
    for index in range(length):
        prefetch(array, lines[min(index + np.uint64(_PREFETCH_DISTANCE), length - np.uint64(1))])
        next_vertex = lines[index]
        next_value = rows[next_vertex]
        rows[center_row] = center_value + side_weight * (previous_value + next_value)
        previous_value = center_value
        center_value = next_value
        center_row = next_vertex if next_vertex else scratch_row


@compile_kernel
def _blur_vectors(vertex_values: np.ndarray, lines: np.ndarray) -> None:
    """Blur `vertex_values`, float32 (M + 2, BLOCK_WIDTH), along `lines`."""
    _blur_lines(vertex_values, view_vectors(vertex_values, BLOCK_WIDTH), lines)


@compile_kernel
def _blur_scalars(density: np.ndarray, lines: np.ndarray) -> None:
    """Blur `density`, float32 (M + 2,), along `lines`."""
    _blur_lines(density, density, lines)


@compile_kernel
def _sum_vertex_weights(vertices: np.ndarray, weights: np.ndarray, density: np.ndarray) -> None:
    """Splat an input of ones: add each of `weights` to its vertex's entry of `density`, one-dimensional float32.

    `vertices` (uint32) and `weights` (float32) are in run layout.
    """
    for run in range(len(vertices)):
        for pixel in range(RUN_LENGTH):
            for column in range(np.uint64(pixel), np.uint64(vertices.shape[1]), np.uint64(RUN_LENGTH)):
                density[vertices[run, column]] += weights[run, column]


@compile_kernel
def _normalize_weights(density: np.ndarray, vertices: np.ndarray, weights: np.ndarray) -> None:
    """Slice `density`, float32 (M + 2,), at each pixel, and divide the pixel's `weights` by the result's square root.

    `vertices` (uint32) and `weights` (float32) are in run layout, so one vector holds one corner of a whole run.
    """
    vertex_vectors = view_vectors(vertices, RUN_LENGTH)
    weight_vectors = view_vectors(weights, RUN_LENGTH)
    corner_count = weights.shape[1] // RUN_LENGTH
    for run_offset in range(0, len(weights) * corner_count, corner_count):
        pixel_density = full(RUN_LENGTH, np.float32(1e-20))  # not 0, because the padding's weights are all 0
        for index in range(run_offset, run_offset + corner_count):
            pixel_density += weight_vectors[index] * take(density, vertex_vectors[index])
        factor = 1 / sqrt(pixel_density)
        for index in range(run_offset, run_offset + corner_count):
            weight_vectors[index] *= factor

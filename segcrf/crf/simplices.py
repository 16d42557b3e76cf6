"""The geometry of the permutohedral lattice: each pixel's enclosing simplex, and the lines of adjacent vertices.

Adams et al. embed D features in D + 1 dimensions and sort the residuals. This module uses the lattice's own skewed
basis instead. There the vertices are the integer points, and the simplices are Kuhn's triangulation of the unit cube,
so a simplex and its barycentric weights follow from the fractional parts of a pixel's D coordinates. The D + 1 blur
directions are the D axes and the diagonal (1, ..., 1).

A vertex's coordinates are not stored. It is identified by its *key*, the dot product of its coordinates with D fixed
random odd numbers (the *axis keys*), modulo 2**64. A neighbor's key then takes one addition, and no coordinate can
overflow. Among a million vertices, the probability that any two have the same key is 3e-8.

Pixels are processed in R *runs* of `RUN_LENGTH` (16), with one pixel in each element of a SIMD vector. blocks.py
defines the run layout of the per-pixel tables.

Whether a hash lookup hits, or a line ends, is unpredictable, so the kernels avoid branching on it. They often use a
*branch-free append*: ``items[count] = item`` followed by ``count += condition``. If the condition is false, the next
append overwrites the item. Indices are unsigned where possible, which removes numba's test for a negative index.
"""

import functools

import numpy as np

from segcrf.crf.blocks import RUN_LENGTH
from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import allocate_registers, astype, floor, full, prefetch, view_vectors, where

_RUNS_PER_BATCH = 16
"""The number of runs whose keys are computed before any is looked up, so that the lookups' cache misses overlap."""

_NEIGHBORS_PER_BATCH = 1024
"""The number of vertices whose neighbors are looked up together, for the same reason."""

_MIN_SLOTS_PER_KEY = 2
"""Keeps the hash table's load factor below 1/2."""


@functools.cache
def _compute_basis(dimension_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix from features to lattice coordinates, float32 (D, D), and the axis keys, int64 (D,).

    The matrix is scaled so that splat, blur and slice together have variance 1 in feature space.
    """
    # The columns of `embedding` (D + 1, D) are an orthonormal basis of the hyperplane whose coordinates sum to 0.
    row, column = np.ogrid[: dimension_count + 1, 1 : dimension_count + 1]
    embedding = ((row < column) - column * (row == column)) / np.sqrt(column * (column + 1))
    skew_matrix = (np.sqrt(2 / 3) * (embedding[1:] - embedding[0])).astype(np.float32)
    axis_keys = np.random.default_rng(0).integers(-(2**63), 2**63, dimension_count) | 1
    return skew_matrix, axis_keys


class VertexTable:
    """A growable hash table, with linear probing, from keys to vertex indices.

    Indices are assigned in order of insertion, from 1. Index 0 means an empty slot or an absent vertex, and
    `vertex_count` includes it. `_keys` (int64) maps an index to its key, and `_slots` (uint32) a slot to its index.
    """

    def __init__(self, capacity: int) -> None:
        self._keys = np.zeros(1, np.int64)
        self.vertex_count = 1
        self._reserve_capacity(capacity)

    @property
    def keys(self) -> np.ndarray:
        """The key of each vertex index, int64 (vertex_count,)."""
        return self._keys[: self.vertex_count]

    def _reserve_capacity(self, capacity: int) -> None:
        """Reallocate the table for `capacity` vertices, and rehash the existing ones. They keep their indices."""
        existing_keys = self.keys[1:]
        self._keys = np.empty(capacity, np.int64)
        self._keys[0] = 0
        self._slots = np.zeros(1 << (_MIN_SLOTS_PER_KEY * capacity).bit_length(), np.uint32)
        self.vertex_count = 1
        self._insert_keys(existing_keys)

    def _insert_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the uint32 vertex index of each of the int64 `keys`. The capacity must suffice if all are new."""
        vertices, miss_indices = np.empty((2, len(keys)), np.uint32)
        self.vertex_count = _find_or_insert_keys(
            keys, self._keys, self.vertex_count, self._slots, miss_indices, vertices
        )
        return vertices

    def merge_table(self, other: VertexTable) -> np.ndarray:
        """Insert the vertices of `other`, and return their indices in this table, uint32 (other.vertex_count,)."""
        if self.vertex_count + other.vertex_count > len(self._keys):
            self._reserve_capacity(self.vertex_count + other.vertex_count)
        return np.append(np.uint32(0), self._insert_keys(other.keys[1:]))

    def insert_simplices(self, features: np.ndarray, runs: slice, vertices: np.ndarray, weights: np.ndarray) -> None:
        """Find the simplex of each pixel in `runs`, and insert its D + 1 corners.

        `features` is float32 (D, R, RUN_LENGTH). The corners' indices and barycentric weights are written to the rows
        `runs` of `vertices` (uint32) and `weights` (float32), which are (R, (D + 1) * RUN_LENGTH).
        """
        skew_matrix, axis_keys = _compute_basis(len(features))
        keys_per_batch = _RUNS_PER_BATCH * vertices.shape[1]
        batch_keys = np.empty(keys_per_batch, np.int64)
        miss_indices = np.empty(keys_per_batch, np.uint32)
        next_run = runs.start
        while next_run < runs.stop:
            if self.vertex_count + keys_per_batch > len(self._keys):
                # Extrapolate the final count from the finished runs, add 25%, and grow by a factor of 2 to 16.
                expected_count = self.vertex_count * (runs.stop - runs.start) // max(next_run - runs.start, 1)
                capacity = min(max(expected_count * 5 // 4, 2 * self.vertex_count), 16 * self.vertex_count)
                self._reserve_capacity(capacity + 2 * keys_per_batch)
            next_run, self.vertex_count = _insert_simplex_batches(
                features,
                next_run,
                runs.stop,
                skew_matrix,
                tuple(axis_keys),  # a tuple's length is a compile-time constant, so the loops over the axes unroll
                batch_keys,
                miss_indices,
                self._keys,
                self.vertex_count,
                self._slots,
                vertices,
                weights,
            )

    def trace_lines(self, dimension_count: int, direction: int) -> np.ndarray:
        """Return the lines in one `direction`, which is 0 for the diagonal or 1 to D for an axis.

        A line is a maximal sequence of two or more adjacent vertices. The result is a one-dimensional uint32 array of
        the lines' vertex indices, with a 0 after each line.
        """
        _, axis_keys = _compute_basis(dimension_count)
        key_offset = axis_keys[direction - 1] if direction else axis_keys.sum()
        successors, scratch = np.empty((2, self.vertex_count), np.uint32)
        _find_successors(self.keys, self._slots, key_offset, scratch[:_NEIGHBORS_PER_BATCH], successors)

        lines = np.empty(self.vertex_count * 3 // 2 + 2, np.uint32)  # at most one terminator per two vertices
        has_predecessor = np.zeros(self.vertex_count, np.uint8)
        length = _write_lines(successors, has_predecessor, scratch, lines)
        return lines[1:length]


@compile_inline
def _hash_key(key: int) -> np.uint64:
    """Return the upper 32 bits of `key`. Keys are sums of random multiples, so they need no further mixing."""
    return np.uint64(key) >> np.uint64(32)


@compile_kernel
def _find_or_insert_keys(
    query_keys: np.ndarray,
    keys: np.ndarray,
    vertex_count: int,
    slots: np.ndarray,
    miss_indices: np.ndarray,
    vertices: np.ndarray,
) -> int:
    """Write the index of each of the int64 `query_keys` to `vertices`, and return the new `vertex_count`.

    `keys` and `slots` are the arrays of a `VertexTable`, and receive the keys that are new. `vertices` and the scratch
    array `miss_indices` are uint32, and at least as long as `query_keys`.
    """
    slot_mask = np.uint64(len(slots) - 1)
    miss_count = np.uint64(0)

    # Most keys are in the first slot that they probe. These two loops resolve them without branches or writes to the
    # table, so that their loads overlap, and collect the other keys with a branch-free append.
    for index in range(np.uint64(len(query_keys))):
        vertices[index] = slots[_hash_key(query_keys[index]) & slot_mask]
    for index in range(np.uint64(len(query_keys))):
        miss_indices[miss_count] = index
        miss_count += np.uint64((keys[vertices[index]] != query_keys[index]) | (vertices[index] == 0))

    for miss in range(miss_count):
        key = query_keys[miss_indices[miss]]
        slot = _hash_key(key) & slot_mask
        while (slots[slot] != 0) & (keys[slots[slot]] != key):
            slot = (slot + np.uint64(1)) & slot_mask
        # A branch-free append to `keys`. An empty slot becomes `vertex_count`, and an occupied one keeps its index.
        is_new = slots[slot] == 0
        keys[np.uint64(vertex_count)] = key
        vertex = slots[slot] + is_new * vertex_count
        vertices[miss_indices[miss]] = vertex
        slots[slot] = vertex
        vertex_count += is_new
    return vertex_count


@compile_kernel
def _insert_simplex_batches(
    features: np.ndarray,
    next_run: int,
    stop_run: int,
    skew_matrix: np.ndarray,
    axis_keys: tuple[int, ...],
    batch_keys: np.ndarray,
    miss_indices: np.ndarray,
    keys: np.ndarray,
    vertex_count: int,
    slots: np.ndarray,
    vertices: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, int]:
    """Process the runs from `next_run` to `stop_run`, or until another batch could overflow `keys`.

    Returns the new `next_run` and `vertex_count`. `batch_keys` (int64) and `miss_indices` (uint32) are scratch arrays
    with one entry per corner in a batch. `VertexTable` and its method `insert_simplices` describe the other arrays.
    """
    feature_vectors = view_vectors(features, RUN_LENGTH)
    key_vectors = view_vectors(batch_keys, RUN_LENGTH)
    weight_vectors = view_vectors(weights, RUN_LENGTH)
    fractions = allocate_registers(axis_keys, RUN_LENGTH)
    corner_count = len(axis_keys) + 1
    while next_run < stop_run and vertex_count + len(batch_keys) <= len(keys):
        batch_size = min(_RUNS_PER_BATCH, stop_run - next_run)
        for index in range(batch_size):
            run = next_run + index

            # Corner 0 is the origin of the enclosing unit cube. Its weight is 1 minus the largest fractional part.
            origin_key = full(RUN_LENGTH, np.int64(0))
            max_fraction = full(RUN_LENGTH, np.float32(0))
            for axis in range(len(axis_keys)):
                coordinate = full(RUN_LENGTH, np.float32(0))
                for feature in range(len(axis_keys)):
                    coordinate += skew_matrix[axis, feature] * feature_vectors[feature * features.shape[1] + run]
                # ceil(coordinate) - 1. A pixel on a face, as in an image's first column, gets pydensecrf's cube. The
                # choice adds a vertex of weight 0, and the blur passes through that vertex.
                origin = -1 - floor(0 - coordinate)
                origin_key += astype(origin, np.int64) * axis_keys[axis]
                fractions[axis] = coordinate - origin
                max_fraction = np.maximum(max_fraction, fractions[axis])
            key_vectors[index * corner_count] = origin_key
            weight_vectors[run * corner_count] = 1 - max_fraction

            # Corner `axis + 1` is the origin plus 1 along `axis` and along every axis with a larger fractional part,
            # with ties broken by axis index. Its weight is the difference to the next smaller fractional part.
            # Comparing all pairs of axes replaces a sort, which would need branches.
            for axis in range(len(axis_keys)):
                fraction = fractions[axis]
                corner_key = origin_key
                next_smaller = full(RUN_LENGTH, np.float32(0))
                for other_axis in range(len(axis_keys)):
                    is_incremented = (
                        fractions[other_axis] >= fraction if other_axis <= axis else fractions[other_axis] > fraction
                    )
                    corner_key = where(is_incremented, corner_key + axis_keys[other_axis], corner_key)
                    next_smaller = where(is_incremented, next_smaller, np.maximum(next_smaller, fractions[other_axis]))
                key_vectors[index * corner_count + axis + 1] = corner_key
                weight_vectors[run * corner_count + axis + 1] = fraction - next_smaller

        key_count = batch_size * corner_count * RUN_LENGTH
        vertex_count = _find_or_insert_keys(
            batch_keys[:key_count], keys, vertex_count, slots, miss_indices, vertices[next_run:].ravel()
        )
        next_run += batch_size
    return next_run, vertex_count


@compile_kernel
def _find_successors(
    keys: np.ndarray, slots: np.ndarray, key_offset: int, pending: np.ndarray, successors: np.ndarray
) -> None:
    """Set ``successors[v]`` to the vertex whose key is ``keys[v] + key_offset``, or to 0 if there is none.

    `keys` (int64) and `successors` (uint32) have one entry per vertex, and `slots` is the hash table. `pending` is a
    uint32 scratch array whose length is the batch size.

    Each round probes one slot for every pending vertex of a batch, so no load depends on a branch or on another
    vertex's load. A branch-free append then keeps the vertices whose slot held a different key, for the next round.
    """
    slot_mask = np.uint64(len(slots) - 1)
    for batch_start in range(0, len(keys), len(pending)):
        pending_count = np.uint64(min(len(pending), len(keys) - batch_start))
        probe_offset = np.uint64(0)
        for index in range(pending_count):
            pending[index] = batch_start + np.int64(index)
        while pending_count:
            for index in range(pending_count):
                candidate = slots[(_hash_key(keys[pending[index]] + key_offset) + probe_offset) & slot_mask]
                successors[pending[index]] = candidate
                prefetch(keys, candidate)
            collision_count = np.uint64(0)
            for index in range(pending_count):
                vertex = pending[index]
                pending[collision_count] = vertex
                collision_count += np.uint64(
                    (successors[vertex] != 0) & (keys[successors[vertex]] != keys[vertex] + key_offset)
                )
            pending_count = collision_count
            probe_offset += np.uint64(1)
    successors[0] = 0


@compile_kernel
def _write_lines(successors: np.ndarray, has_predecessor: np.ndarray, heads: np.ndarray, lines: np.ndarray) -> int:
    """Write the linked lists in `successors` to `lines`, after a leading 0 and each followed by a 0.

    Returns the number of entries written. `successors` and `lines` are uint32. The scratch arrays `has_predecessor`
    (uint8 zeros) and `heads` (uint32) have one entry per vertex.
    """
    # A line's head has a successor and no predecessor. The heads are collected with a branch-free append.
    line_count = np.uint64(0)
    for successor in successors:
        has_predecessor[successor] = 1
    for vertex in range(np.uint64(len(successors))):
        heads[line_count] = vertex
        line_count += np.uint64((successors[vertex] != 0) & (has_predecessor[vertex] == 0))
    heads[line_count] = 0

    # Lines are short, so a loop per line would often mispredict its exit. One loop traverses them all. Within a line,
    # the mask `-is_terminator` is 0, which selects the successor. At a terminator the mask is all ones and
    # `successors[0]` is 0, which selects the next line's head.
    next_line = np.uint64(0)
    length = np.uint64(0)
    current_vertex = np.uint64(0)
    while next_line <= line_count:
        prefetch(successors, successors[heads[min(next_line + np.uint64(8), line_count)]])
        is_terminator = np.uint64(current_vertex == 0)
        next_vertex = successors[current_vertex] | (heads[next_line] & -is_terminator)
        lines[length] = current_vertex
        current_vertex = next_vertex
        next_line += is_terminator
        length += np.uint64(1)
    return int(length)

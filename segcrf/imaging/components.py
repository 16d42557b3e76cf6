"""Connected components of a label image or volume that arrives window by window.

Pixels of one class are connected if they share a side or a corner: 8 neighbors in 2D and 26 in 3D. Each window is
labeled on its own, and its components are merged with those that touch them in adjacent windows. Only the borders of
windows that still await a neighbor are kept, with the statistics of the components on those borders.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # loads a submodule on first use, which takes a good part of a second

type Box = tuple[slice, ...]
"""A window of any number of axes, with explicit bounds."""


class Components(NamedTuple):
    """The statistics of N components in D dimensions, with K values at each pixel. Coordinates are array indices."""

    labels: np.ndarray
    """int64 (N,): the class."""
    pixel_counts: np.ndarray
    """int64 (N,)."""
    first_indices: np.ndarray
    """int64 (N,): the row-major index of the first pixel."""
    min_coordinates: np.ndarray
    """int64 (N, D)."""
    max_coordinates: np.ndarray
    """int64 (N, D), inclusive."""
    coordinate_sums: np.ndarray
    """float64 (N, D)."""
    value_sums: np.ndarray
    """float64 (N, K)."""

    def select_rows(self, rows: np.ndarray) -> Components:
        """Return the components at `rows`, which are integer indices (n,) or a boolean mask (N,)."""
        return Components(*(column[rows] for column in self))

    def merge_groups(self, group_ids: np.ndarray) -> Components:
        """Merge the components that share a value in the integer `group_ids` (N,), in ascending order of that value."""
        order = np.argsort(group_ids, kind="stable")
        starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1))
        reductions = np.minimum, np.add, np.minimum, np.minimum, np.maximum, np.add, np.add
        return Components(
            *(reduction.reduceat(column[order], starts) for reduction, column in zip(reductions, self, strict=True))
        )


@dataclass
class _WindowBorder:
    """The outer layers of a window. Each face is a box and its int32 component ids, -1 where there is none."""

    window: Box
    faces: list[tuple[Box, np.ndarray]]
    missing_neighbor_count: int
    """The number of pixels that touch the window and have not arrived."""


class ComponentTracker:
    """Finds the components of an array of `shape`. The windows must partition it, and may arrive in any order."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._borders: list[_WindowBorder] = []
        self._open_components: Components | None = None

    def add_window(
        self, window: Box, labels: np.ndarray, values: Sequence[np.ndarray], is_valid: np.ndarray | None = None
    ) -> Components:
        """Add a window, and return the components that it completes, ordered by their first pixel.

        The unsigned `labels`, each numeric array in `values` and the bool `is_valid` have the shape of `window`.
        Invalid pixels belong to no component.
        """
        ids = label_components(labels, is_valid)
        components = _measure_runs(ids, labels, values, window, self._shape)
        if self._open_components is not None:
            ids[ids >= 0] += len(self._open_components.labels)
            components = Components(*map(np.concatenate, zip(self._open_components, components, strict=True)))

        touching_pairs = self._add_border(window, ids)
        pairs = touching_pairs[:, np.equal(*components.labels[touching_pairs])]
        component_count = len(components.labels)
        graph = scipy.sparse.coo_array(
            (np.ones(pairs.shape[1], bool), tuple(pairs)), (component_count, component_count)
        )
        group_ids = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
        components = components.merge_groups(group_ids)

        is_open = self._renumber_borders(group_ids, len(components.labels))
        self._open_components = components.select_rows(is_open)
        completed = components.select_rows(~is_open)
        return completed.select_rows(np.argsort(completed.first_indices))

    def _add_border(self, window: Box, ids: np.ndarray) -> np.ndarray:
        """Store the border of `window`, and return the int32 pairs (2, P) of `ids` and earlier ids that touch."""
        neighborhood = tuple(
            slice(max(span.start - 1, 0), min(span.stop + 1, length))
            for span, length in zip(window, self._shape, strict=True)
        )
        missing_count = _count_pixels(neighborhood) - ids.size
        new_border = _WindowBorder(window, _extract_faces(window, ids, self._shape), missing_count)
        pairs = [np.empty((2, 0), np.int32)]
        for border in self._borders:
            if touching_count := _count_pixels(_intersect_boxes(neighborhood, border.window)):
                new_border.missing_neighbor_count -= touching_count
                border.missing_neighbor_count -= _count_pixels(_intersect_boxes(_dilate_box(border.window), window))
                for face in border.faces:
                    pairs += _find_touching_ids(*face, window, ids)
        self._borders = [border for border in (*self._borders, new_border) if border.missing_neighbor_count]
        return np.concatenate(pairs, axis=1)

    def _renumber_borders(self, group_ids: np.ndarray, group_count: int) -> np.ndarray:
        """Number the groups that lie on a stored border consecutively, and return bool (`group_count`,): which do."""
        face_ids = [ids for border in self._borders for _, ids in border.faces]
        is_on_border = np.zeros(len(group_ids) + 1, bool)  # the last element takes the id -1
        for ids in face_ids:
            is_on_border[ids] = True
        is_open = np.zeros(group_count, bool)
        is_open[group_ids[is_on_border[:-1]]] = True
        new_ids = np.append((np.cumsum(is_open) - 1)[group_ids], -1)
        for ids in face_ids:
            ids[...] = new_ids[ids]
        return is_open


def label_components(labels: np.ndarray, is_valid: np.ndarray | None = None, joins_corners: bool = True) -> np.ndarray:
    """Number the components of unsigned `labels` from 0, as int32 of the same shape.

    Pixels where the bool `is_valid` is false are -1. Without `joins_corners`, only a shared side connects two pixels.
    """
    neighborhood = scipy.ndimage.generate_binary_structure(labels.ndim, labels.ndim if joins_corners else 1)
    classes = labels.astype(np.int32) + 1
    if is_valid is not None:
        classes[~is_valid] = 0
    ids = np.full(labels.shape, -1, np.int32)
    component_count = 0
    for value, box in enumerate(scipy.ndimage.find_objects(classes), 1):
        if box is not None:
            is_member = classes[box] == value
            class_ids, class_component_count = scipy.ndimage.label(is_member, neighborhood)
            np.add(class_ids, component_count - 1, out=ids[box], where=is_member)
            component_count += class_component_count
    return ids


def _measure_runs(
    ids: np.ndarray, labels: np.ndarray, values: Sequence[np.ndarray], window: Box, shape: tuple[int, ...]
) -> Components:
    """Return the statistics of each id in `ids`, by merging its runs: consecutive pixels along the last axis."""
    is_start = np.ones(ids.shape, bool)
    is_start[..., 1:] = ids[..., 1:] != ids[..., :-1]
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=ids.size)
    first_pixels = np.column_stack(np.unravel_index(starts, ids.shape)) + [span.start for span in window]
    last_pixels = first_pixels.copy()
    last_pixels[:, -1] += lengths - 1
    runs = Components(
        labels[is_start].astype(np.int64),
        lengths,
        np.ravel_multi_index(tuple(first_pixels.T), shape),
        first_pixels,
        last_pixels,
        (first_pixels + last_pixels) / 2 * lengths[:, None],
        np.column_stack([np.add.reduceat(array.ravel(), starts, dtype=np.float64) for array in values]),
    )
    run_ids = ids[is_start]
    return runs.select_rows(run_ids >= 0).merge_groups(run_ids[run_ids >= 0])


def _extract_faces(window: Box, ids: np.ndarray, shape: tuple[int, ...]) -> list[tuple[Box, np.ndarray]]:
    """Return copies of the outer layers of a window's `ids` that face other windows, each with its box."""
    faces = []
    for axis, span in enumerate(window):
        coordinates = set()
        if span.start > 0:
            coordinates.add(span.start)
        if span.stop < shape[axis]:
            coordinates.add(span.stop - 1)
        for coordinate in coordinates:
            box = (*window[:axis], slice(coordinate, coordinate + 1), *window[axis + 1 :])
            faces.append((box, ids[_to_local_box(box, window)].copy()))
    return faces


def _find_touching_ids(face: Box, face_ids: np.ndarray, window: Box, ids: np.ndarray) -> list[np.ndarray]:
    """Return arrays of int32 pairs (2, P): an id of `face_ids`, and one of `ids` at a neighboring pixel."""
    pairs = []
    for offsets in itertools.product((-1, 0, 1), repeat=len(face)):
        shifted_face = tuple(
            slice(span.start + offset, span.stop + offset) for span, offset in zip(face, offsets, strict=True)
        )
        overlap = _intersect_boxes(shifted_face, window)
        if _count_pixels(overlap):
            first_ids = face_ids[_to_local_box(overlap, shifted_face)].ravel()
            second_ids = ids[_to_local_box(overlap, window)].ravel()
            is_new_pair = np.ones(len(first_ids), bool)
            is_new_pair[1:] = (first_ids[1:] != first_ids[:-1]) | (second_ids[1:] != second_ids[:-1])
            new_pairs = np.stack([first_ids[is_new_pair], second_ids[is_new_pair]])
            pairs.append(new_pairs[:, (new_pairs >= 0).all(axis=0)])
    return pairs


def _dilate_box(box: Box) -> Box:
    return tuple(slice(span.start - 1, span.stop + 1) for span in box)


def _intersect_boxes(first: Box, second: Box) -> Box:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def _to_local_box(box: Box, window: Box) -> Box:
    return tuple(
        slice(span.start - origin.start, span.stop - origin.start) for span, origin in zip(box, window, strict=True)
    )


def _count_pixels(box: Box) -> int:
    return math.prod(max(span.stop - span.start, 0) for span in box)

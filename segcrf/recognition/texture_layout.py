"""Texture-layout filters (Shotton, Winn, Rother and Criminisi, 2009), and filters for location and color.

Filters are evaluated on a grid of (h, w) cells, each `CELL_SIZE` pixels wide. A filter is an int16 row
(plane, top, left, bottom, right), and there are two kinds of plane:

- A word plane is the indicator image of one visual word. With V words in each of M word maps, word v of map m is plane
  m * V + v. The response is the word's frequency in the rectangle [top, bottom) × [left, right), which is measured in
  cells from the current cell and clipped to the tile. `encode_fractions` converts it to uint8.
- A cue plane holds one coordinate or color channel of each cell. These planes are numbered from M * V. The response
  is the value at the current cell, and the rectangle is unused.
"""

import math

import cv2
import numpy as np

from segcrf.config import PixelBoostingConfig
from segcrf.imaging.grid import CELL_SIZE, WORD_STRIDE, get_grid_shape
from segcrf.imaging.tile_image import TileImage
from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    allocate_aligned,
    get_lane_indices,
    round_up_to_multiple,
    view_sliding_vectors,
    view_vectors,
    where,
)
from segcrf.recognition.stumps import encode_fractions

FILTER_LENGTH = 5
"""The number of integers in a filter."""
LOCATION_CUE_COUNT = 2
"""The first cue planes are y and x. One plane for each band follows them."""

_POINTS_PER_CELL_SIDE = CELL_SIZE // WORD_STRIDE
"""Points of the word grid along one side of a cell."""
_MIN_FILTERS_PER_WORD = 5
"""A word in a pool has at least this many rectangles, which amortizes the cost of its integral image."""
_WORD_FILTERS_PER_CUE_COPY = 200
"""A pool repeats each cue filter once for this many word filters, so that a random candidate is often enough a cue."""


def compute_cues(tile_image: TileImage) -> np.ndarray:
    """Return the cue planes, uint8 (2 + bands, h, w): each cell's y and x in the whole image, and its mean color."""
    grid_shape = get_grid_shape(tile_image.shape, CELL_SIZE)
    tile = tile_image.tile
    locations = [
        (origin + (cell_indices + 0.5) * CELL_SIZE) * (255 / image_length)
        for cell_indices, origin, image_length in zip(
            np.indices(grid_shape), tile.origin, tile.image_shape, strict=True
        )
    ]
    colors = [
        2.55 * cv2.resize(plane, grid_shape[::-1], interpolation=cv2.INTER_AREA) for plane in tile_image.color_planes
    ]
    if len(colors) == 3:  # CIELAB, whose a and b are signed
        colors[1:] = [chroma + 128 for chroma in colors[1:]]
    return np.clip([*locations, *colors], 0, 255).astype(np.uint8)


def draw_filters(
    word_plane_count: int, cue_plane_count: int, config: PixelBoostingConfig, rng: np.random.Generator
) -> np.ndarray:
    """Return `config.pool` random word filters followed by the cue filters, as int16 (F, 5) sorted by plane."""
    max_offset = max(config.reach // CELL_SIZE, 1)
    filter_count = config.pool
    # Sizes are log-uniform, and a rectangle's distance from the current cell is proportional to its size.
    sizes = np.exp(rng.uniform(np.log(2), np.log(2 * max_offset), (filter_count, 1)))
    side_factors = np.exp(rng.normal(0, 0.35, (filter_count, 2)))
    side_lengths = np.clip(np.rint(sizes * side_factors), 1, 2 * max_offset)
    centers = rng.normal(0, 0.5, (filter_count, 2)) * sizes
    top_left = np.clip(np.rint(centers - (side_lengths - 1) / 2), -max_offset, max_offset - side_lengths)
    distinct_planes = rng.permutation(word_plane_count)[: filter_count // _MIN_FILTERS_PER_WORD]
    planes = np.sort(np.resize(distinct_planes, filter_count))
    word_filters = np.column_stack([planes, top_left, top_left + side_lengths])

    cue_filters = np.zeros((cue_plane_count, FILTER_LENGTH))
    cue_filters[:, 0] = word_plane_count + np.arange(cue_plane_count)
    if not config.location:
        cue_filters = cue_filters[LOCATION_CUE_COUNT:]
    cue_filters = np.repeat(cue_filters, math.ceil(filter_count / _WORD_FILTERS_PER_CUE_COPY), axis=0)
    return np.vstack([word_filters, cue_filters]).astype(np.int16)


class TextureLayout:
    """Computes filter responses on one tile.

    Rows of cells are padded to a multiple of `VECTOR_WIDTH`, the row stride. In a flat array of all cells, cell (y, x)
    is at index ``y * row_stride + x``.

    Args:
        words: uint8 (M, 2h, 2w), the word maps.
        vocabulary_size: V, the number of words in each map.
        cues: uint8 (cue planes, h, w), from `compute_cues`.
    """

    def __init__(self, words: np.ndarray, vocabulary_size: int, cues: np.ndarray) -> None:
        self._height, self._width = cues.shape[1:]
        self._row_stride = round_up_to_multiple(self._width, VECTOR_WIDTH)
        self._cues = np.pad(cues, ((0, 0), (0, 0), (0, self._row_stride - self._width)))
        self._plane_starts = np.zeros(len(words) * vocabulary_size + 2, np.int64)
        self._point_cells = np.empty((words.size, 2), np.int16)
        _sort_points_by_plane(words, vocabulary_size, self._plane_starts, self._point_cells)

    @property
    def padded_cell_count(self) -> int:
        """The length of a flat array of all cells."""
        return self._height * self._row_stride

    def reshape_to_grid(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (padded_cell_count, D) as (h, w, D), without the padding."""
        return values.reshape(self._height, self._row_stride, -1)[:, : self._width]

    def compute_responses(self, filters: np.ndarray, cells: np.ndarray | None = None) -> np.ndarray:
        """Return the responses of `filters`, int16 (F, 5). This is fastest if they are sorted by plane.

        The result is uint8 (F, padded_cell_count), or (F, P) if `cells`, integer (P, 2), lists the (y, x) of P cells.
        """
        max_x_offset = int(np.abs(filters[:, 2::2]).max())
        margin = round_up_to_multiple(min(max_x_offset, self._row_stride) + 1, VECTOR_WIDTH)
        integral = allocate_aligned((self._height + 1, self._row_stride + 2 * margin))
        if cells is None:
            cell_indices = np.empty(0, np.uint32)
            responses = np.empty((len(filters), self.padded_cell_count), np.uint8)
        else:
            cell_indices = (cells @ [self._row_stride, 1]).astype(np.uint32)
            responses = np.empty((len(filters), len(cells)), np.uint8)
        grid_buffer = np.empty(self.padded_cell_count, np.uint8)
        _apply_filters(
            self._plane_starts,
            self._point_cells,
            self._cues,
            self._width,
            filters,
            cell_indices,
            integral,
            grid_buffer,
            responses,
        )
        return responses


@compile_kernel
def _sort_points_by_plane(
    words: np.ndarray, vocabulary_size: int, plane_starts: np.ndarray, point_cells: np.ndarray
) -> None:
    """Group the points of `words`, uint8 (M, 2h, 2w), by word plane with a counting sort.

    Afterward ``point_cells[plane_starts[p]:plane_starts[p + 1]]`` has the cell (y, x) of each point of plane p, sorted
    by y. `point_cells` is int16 (words.size, 2). `plane_starts` is int64 (M * V + 2,), and must be zero on entry.
    """
    # Counting at p + 2 puts the start of plane p at p + 1. The last loop advances that entry to the start of p + 1.
    for map_index in range(len(words)):
        for word in words[map_index].ravel():
            plane_starts[map_index * vocabulary_size + word + 2] += 1
    for plane in range(1, len(plane_starts)):
        plane_starts[plane] += plane_starts[plane - 1]
    for map_index in range(len(words)):
        for y in range(words.shape[1]):
            for x in range(words.shape[2]):
                cursor_index = map_index * vocabulary_size + words[map_index, y, x] + 1
                point_cells[plane_starts[cursor_index], 0] = y // _POINTS_PER_CELL_SIDE
                point_cells[plane_starts[cursor_index], 1] = x // _POINTS_PER_CELL_SIDE
                plane_starts[cursor_index] += 1


@compile_kernel
def _apply_filters(
    plane_starts: np.ndarray,
    point_cells: np.ndarray,
    cues: np.ndarray,
    width: int,
    filters: np.ndarray,
    cell_indices: np.ndarray,
    integral: np.ndarray,
    grid_buffer: np.ndarray,
    responses: np.ndarray,
) -> None:
    """Fill one row of `responses` for each filter. Consecutive filters on one word plane reuse its integral image.

    Args:
        plane_starts, point_cells: From `_sort_points_by_plane`.
        cues: uint8 (cue planes, h, row_stride).
        width: w, the number of cells in a row without padding.
        filters: int16 (F, 5).
        cell_indices: uint32 (P,), the flat indices of the cells to output. If it is empty, all cells are output.
        integral: Scratch space, float32 (h + 1, margin + row_stride + margin).
        grid_buffer: Scratch space for one filter's responses, uint8 (h * row_stride,).
        responses: The output, uint8 (F, P) or (F, h * row_stride).
    """
    word_plane_count = len(plane_starts) - 2
    row_stride = cues.shape[2]
    margin = (integral.shape[1] - row_stride) // 2
    for filter_index in range(len(filters)):
        plane = filters[filter_index, 0]
        grid_responses = grid_buffer if len(cell_indices) else responses[filter_index]
        if plane >= word_plane_count:
            cue_vectors = view_vectors(cues[plane - word_plane_count], VECTOR_WIDTH)
            response_vectors = view_vectors(grid_responses, VECTOR_WIDTH)
            for i in range(len(grid_responses) // VECTOR_WIDTH):
                response_vectors[i] = cue_vectors[i]
        else:
            if filter_index == 0 or plane != filters[filter_index - 1, 0]:
                _compute_integral_image(point_cells[plane_starts[plane] : plane_starts[plane + 1]], margin, integral)
            _compute_rectangle_responses(integral, margin, width, filters[filter_index], grid_responses)
        for sample in range(len(cell_indices)):
            responses[filter_index, sample] = grid_buffer[cell_indices[sample]]


@compile_inline
def _compute_integral_image(point_cells: np.ndarray, margin: int, integral: np.ndarray) -> None:
    """Set ``integral[y, margin + x]`` to the number of points in the cells above row y and left of column x.

    `point_cells`, int16 (points, 2), is sorted by row. The margins are filled too, so that a vector load near the left
    or right edge needs no clipping.
    """
    integral_vectors = view_vectors(integral, VECTOR_WIDTH)
    vectors_per_row = integral.shape[1] // VECTOR_WIDTH
    point = 0
    for i in range(vectors_per_row):
        integral_vectors[i] = 0
    for y in range(len(integral) - 1):
        for i in range(y * vectors_per_row, (y + 1) * vectors_per_row):
            integral_vectors[i + vectors_per_row] = integral_vectors[i]
        while point < len(point_cells) and point_cells[point, 0] == y:
            x_offsets = get_lane_indices(VECTOR_WIDTH) - (margin + point_cells[point, 1])
            for i in range((y + 1) * vectors_per_row, (y + 2) * vectors_per_row):
                integral_vectors[i] += where(x_offsets > 0, 1, 0)
                x_offsets += VECTOR_WIDTH
            point += 1


@compile_inline
def _compute_rectangle_responses(
    integral: np.ndarray, margin: int, width: int, word_filter: np.ndarray, responses: np.ndarray
) -> None:
    """Fill `responses`, uint8 (h * row_stride,), for `word_filter`, int16 (5,), from its plane's `integral` image."""
    integral_vectors = view_sliding_vectors(integral, VECTOR_WIDTH)
    response_vectors = view_sliding_vectors(responses, VECTOR_WIDTH)
    height = len(integral) - 1
    integral_stride = integral.shape[1]
    row_stride = integral_stride - 2 * margin
    left = min(max(word_filter[2], -margin), margin)
    right = min(max(word_filter[4], -margin), margin)
    for x in range(0, row_stride, VECTOR_WIDTH):
        clipped_right = np.minimum(get_lane_indices(VECTOR_WIDTH) + (x + right), width)
        clipped_left = np.maximum(get_lane_indices(VECTOR_WIDTH) + (x + left), 0)
        # The number of points in the clipped rectangle is 1 / (column_factor * row_factor).
        column_factor = 1 / (np.maximum(clipped_right - clipped_left, 1) * _POINTS_PER_CELL_SIDE**2)
        for y in range(height):
            top = min(max(y + word_filter[1], 0), height)
            bottom = min(max(y + word_filter[3], 0), height)
            top_start = top * integral_stride + margin + x
            bottom_start = bottom * integral_stride + margin + x
            word_counts = (
                integral_vectors[bottom_start + right]
                - integral_vectors[bottom_start + left]
                - integral_vectors[top_start + right]
                + integral_vectors[top_start + left]
            )
            row_factor = np.float32(1) / np.float32(max(bottom - top, 1))
            response_vectors[y * row_stride + x] = encode_fractions(word_counts * column_factor * row_factor)

"""Overlapping tiles, which bound the memory that is needed to process an image of any size."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from segcrf.imaging.grid import CELL_SIZE
from segcrf.kernels.simd import round_up_to_multiple
from segcrf.runtime.limits import UNLABELED

type Window = tuple[slice, slice]
"""A rectangle of an image, as a slice of rows and a slice of columns with explicit bounds."""


@dataclass(frozen=True)
class Tile:
    """A part of an image of `image_shape`. Both windows are in the image's coordinates.

    `core` is the window that the tile produces output for. `padded_window` is the window that it reads: the core and
    a margin of context.
    """

    image_shape: tuple[int, int]
    padded_window: Window
    core: Window

    @classmethod
    def from_shape(cls, shape: tuple[int, int]) -> Tile:
        """Return the tile that covers a whole image of `shape`."""
        window = slice(0, shape[0]), slice(0, shape[1])
        return cls(shape, window, window)

    @property
    def origin(self) -> tuple[int, int]:
        """The first row and column of the padded window."""
        rows, columns = self.padded_window
        return rows.start, columns.start

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the padded window."""
        rows, columns = self.padded_window
        return rows.stop - rows.start, columns.stop - columns.start

    @property
    def local_core(self) -> Window:
        """The core, relative to the padded window."""
        return self.to_local_window(self.core)

    def to_local_window(self, window: Window) -> Window:
        """Convert `window` from the image's coordinates to coordinates relative to the padded window."""
        rows, columns = window
        top, left = self.origin
        return slice(rows.start - top, rows.stop - top), slice(columns.start - left, columns.stop - left)

    def split_into_tiles(self, max_side: int, margin: int, alignment: int = 2 * CELL_SIZE) -> list[Tile]:
        """Split into tiles whose cores partition this tile's core, in row-major order.

        Each padded window lies within this tile's, has up to `margin` pixels around its core, and is at most about
        `max_side` pixels on a side. The margin and the spacing are rounded up to multiples of `alignment`. With its
        default, all tiles share the image's word grid and cell grid, at full and at half resolution.
        """
        margin = round_up_to_multiple(margin, alignment)
        row_spans = _split_axis(self.padded_window[0], self.core[0], max_side, margin, alignment)
        column_spans = _split_axis(self.padded_window[1], self.core[1], max_side, margin, alignment)
        return [
            Tile(self.image_shape, (padded_rows, padded_columns), (core_rows, core_columns))
            for padded_rows, core_rows in row_spans
            for padded_columns, core_columns in column_spans
        ]

    def resize_to_shape(self, shape: tuple[int, int]) -> Tile:
        """Return this tile in the image resized so that the padded window has `shape`. The core fills that window."""

        def scale_coordinates(y: int, x: int) -> tuple[int, int]:
            return round(y * shape[0] / self.shape[0]), round(x * shape[1] / self.shape[1])

        top, left = scale_coordinates(*self.origin)
        image_height, image_width = scale_coordinates(*self.image_shape)
        rows = slice(top, top + shape[0])
        columns = slice(left, left + shape[1])
        image_shape = max(image_height, rows.stop), max(image_width, columns.stop)
        return Tile(image_shape, (rows, columns), (rows, columns))

    def flip_horizontally(self) -> Tile:
        """Return the tile that covers the same pixels in the horizontally flipped image."""
        image_width = self.image_shape[1]

        def mirror_window(window: Window) -> Window:
            rows, columns = window
            return rows, slice(image_width - columns.stop, image_width - columns.start)

        return replace(self, padded_window=mirror_window(self.padded_window), core=mirror_window(self.core))


def split_into_windows(
    shape: tuple[int, ...], max_pixel_count: int, margins: Sequence[int]
) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Split an image or a volume into (padded window, core) pairs, with a margin along each axis.

    A padded window has at most about `max_pixel_count` pixels, unless its sides would be under four margins.
    """
    sides = list(shape)
    # Shorten the side on which the margins cost least, until the window is small enough.
    while math.prod(sides) > max_pixel_count:
        axis = max(range(len(sides)), key=lambda axis: sides[axis] / margins[axis])
        if sides[axis] <= 4 * margins[axis]:
            break
        sides[axis] = max(math.floor(0.95 * sides[axis]), 4 * margins[axis])
    spans = [
        _split_axis(slice(0, length), slice(0, length), side, margin, 1) if side < length else [(slice(0, length),) * 2]
        for length, side, margin in zip(shape, sides, margins, strict=True)
    ]
    return [tuple(zip(*pairs, strict=True)) for pairs in itertools.product(*spans)]


def _split_axis(padded: slice, core: slice, max_side: int, margin: int, alignment: int) -> list[tuple[slice, slice]]:
    """Split one axis as `Tile.split_into_tiles` describes, and return each new tile's padded slice and core slice."""
    padded_start = max(core.start - margin, padded.start)
    padded_stop = min(core.stop + margin, padded.stop)
    interior_length = padded_stop - padded_start - 2 * margin
    tile_count = max(1, -(-interior_length // (max_side - 2 * margin)))
    spacing = round_up_to_multiple(-(-interior_length // tile_count), alignment)

    boundaries = [core.start]
    for index in range(1, tile_count):
        boundary = padded_start + margin + spacing * index
        if boundary < core.stop:  # rounding the spacing up can leave the last tiles empty
            boundaries.append(boundary)
    boundaries.append(core.stop)
    return [
        (slice(max(start - margin, padded_start), min(stop + margin, padded_stop)), slice(start, stop))
        for start, stop in itertools.pairwise(boundaries)
    ]


def draw_labeled_window(labels: np.ndarray, area_fraction: float, rng: np.random.Generator) -> tuple[slice, ...]:
    """Return a window around a random labeled pixel of uint8 `labels`, which is (H, W) or a volume.

    The window has about `area_fraction` of the pixels and starts at multiples of `CELL_SIZE`. Each side is at least
    three cells long, if the image is.
    """
    center = np.unravel_index(rng.choice(np.flatnonzero(labels != UNLABELED)), labels.shape)
    side_fraction = area_fraction ** (1 / labels.ndim)
    slices = []
    for coordinate, length in zip(center, labels.shape, strict=True):
        side = min(length, max(3 * CELL_SIZE, round_up_to_multiple(round(length * side_fraction), CELL_SIZE)))
        start = min(max(coordinate - side // 2, 0), length - side) // CELL_SIZE * CELL_SIZE
        slices.append(slice(start, start + side))
    return tuple(slices)

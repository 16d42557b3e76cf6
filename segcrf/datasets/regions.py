"""Rasterize the polygons, run-length encodings and bitmaps of annotation tools into masks.

A region is kept as runs of pixels, so that drawing it takes time in proportion to its own size, not the image's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from segcrf.io.masks import MaskValue, RawMask

BACKGROUND = "background"
"""The class of the pixels outside every region."""

type ImageShape = tuple[int, int]
"""Height and width."""

_MAX_COORDINATE = 1e5
_MAX_PERIMETER = 1e7
_MAX_CHARACTERS_PER_COUNT = 7
_ELLIPSE_VERTEX_COUNT = 180


@dataclass(frozen=True)
class Region:
    """Pixels of the class `name`. Run i covers the column-major pixel indices from `starts[i]` up to `stops[i]`.

    Both arrays are int64 (N,), and the runs are disjoint.
    """

    name: str
    starts: np.ndarray
    stops: np.ndarray

    @property
    def area(self) -> int:
        return int((self.stops - self.starts).sum())


def decode_coco_rle(name: str, counts: str | Sequence[int], shape: ImageShape) -> Region:
    """Decode COCO's RLE: the lengths of alternating runs of 0 and 1, as numbers or compressed into a string."""
    lengths = _decompress_counts(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    check_run_lengths(lengths, shape)
    boundaries = np.cumsum(lengths)
    return Region(name, boundaries[:-1:2], boundaries[1::2])


def check_run_lengths(lengths: np.ndarray, shape: ImageShape) -> None:
    """Raise `ValueError` unless the int64 `lengths` (N,) of an RLE cover exactly the pixels of `shape`."""
    pixel_count = math.prod(shape)
    if ((lengths < 0) | (lengths > pixel_count)).any() or lengths.sum() != pixel_count:
        raise ValueError(f"the counts of an RLE add up to {lengths.sum()}, but its mask has {pixel_count} pixels")


def _decompress_counts(text: str) -> np.ndarray:
    """Return the run lengths, int64 (N,). pycocotools decodes only to a whole image, and does not check their sum.

    A character holds 5 bits of a signed number, the lowest first, and a sixth bit that says whether more follow.
    From the fourth on, a number is the difference from the length two before it.
    """
    characters = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    last_indices = np.flatnonzero(characters & 0x20 == 0)
    character_counts = np.diff(last_indices, prepend=-1)
    is_complete = len(text) > 0 and character_counts.sum() == len(characters)
    if not is_complete or (characters >> 6).any() or character_counts.max() > _MAX_CHARACTERS_PER_COUNT:
        raise ValueError("the counts of an RLE are not a valid compressed string")
    first_indices = last_indices + 1 - character_counts
    shifts = 5 * (np.arange(len(characters)) - np.repeat(first_indices, character_counts))
    lengths = np.add.reduceat((characters & 0x1F) << shifts, first_indices)
    lengths -= np.where(characters[last_indices] & 0x10, 1 << 5 * character_counts, 0)
    lengths[1::2] = np.cumsum(lengths[1::2])
    lengths[2::2] = np.cumsum(lengths[2::2])
    return lengths


def fill_polygons(name: str, polygons: Sequence[ArrayLike], shape: ImageShape) -> Region:
    """Return the pixels whose centers lie in any polygon. Each is (N, 2): x and y from the image's top left corner."""
    from pycocotools.mask import frPyObjects

    starts = [np.empty(0, np.int64)]
    stops = [np.empty(0, np.int64)]
    for polygon in polygons:
        vertices = np.asarray(polygon, np.float64)
        if len(vertices) < 3:
            continue
        # pycocotools allocates memory in proportion to the perimeter.
        if not (np.abs(vertices) < _MAX_COORDINATE).all() or np.abs(np.diff(vertices, axis=0)).sum() > _MAX_PERIMETER:
            raise ValueError(f"a shape of the class {name!r} has coordinates far outside the image")
        (encoded,) = frPyObjects([vertices.ravel().tolist()], *shape)
        part = decode_coco_rle(name, encoded["counts"].decode(), shape)
        starts.append(part.starts)
        stops.append(part.stops)
    # After sorting both, a run can overlap only the one before it.
    sorted_starts = np.sort(np.concatenate(starts))
    sorted_stops = np.sort(np.concatenate(stops))
    sorted_starts[1:] = np.maximum(sorted_starts[1:], sorted_stops[:-1])
    return Region(name, sorted_starts, sorted_stops)


def encode_bitmap(name: str, bitmap: np.ndarray, shape: ImageShape, top: int = 0, left: int = 0) -> Region:
    """Return the true pixels of a bool `bitmap` (h, w) that is placed at `top` and `left`, clipped to the image."""
    height, width = shape
    visible = bitmap[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    columns, rows = np.nonzero(np.diff(visible.T, axis=1, prepend=False, append=False))
    boundaries = (columns + max(left, 0)) * height + rows + max(top, 0)
    return Region(name, boundaries[0::2], boundaries[1::2])


def get_box_vertices(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the corners as x and y, float64 (4, 2)."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)


def get_ellipse_vertices(center: ArrayLike, radii: ArrayLike) -> np.ndarray:
    """Return a polygon, float64 (N, 2), that approximates an axis-aligned ellipse. Each argument is x and y."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * radii + center


def rotate_vertices(vertices: np.ndarray, degrees: float, pivot: np.ndarray) -> np.ndarray:
    """Rotate float64 `vertices` (N, 2) about `pivot` (2,), clockwise as the image is displayed."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    return (vertices - pivot) @ np.array([[cosine, sine], [-sine, cosine]]) + pivot


def draw_regions(regions: Sequence[Region], shape: ImageShape, smallest_on_top: bool) -> RawMask:
    """Return the mask of `regions`. Where they overlap, the smallest is visible, or else the last."""
    names = list(dict.fromkeys([BACKGROUND, *(region.name for region in regions)]))
    code_by_name = {name: code for code, name in enumerate(names)}
    codes = np.zeros(math.prod(shape), np.min_scalar_type(len(names)))
    for region in sorted(regions, key=lambda region: -region.area) if smallest_on_top else regions:
        code = code_by_name[region.name]
        for start, stop in zip(region.starts.tolist(), region.stops.tolist(), strict=True):
            codes[start:stop] = code
    return RawMask(np.ascontiguousarray(codes.reshape(shape, order="F")), [MaskValue(name=name) for name in names])

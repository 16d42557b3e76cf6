"""Histograms of uniform local binary patterns, or LBP (Ojala, Pietikäinen and Mäenpää, 2002).

A pixel's code has one bit for each of its eight neighbors, which is set if the neighbor is lighter. A code is uniform
if it has at most two transitions between 0 and 1 around the circle.
"""

from collections.abc import Callable

import cv2
import numpy as np

from segcrf.imaging.grid import WORD_STRIDE, get_grid_shape
from segcrf.imaging.tile_image import TileImage
from segcrf.kernels.jit import compile_kernel

WINDOW_SIDE = 6
"""The side in pixels of the square window that a histogram covers."""

_NEIGHBOR_POSITIONS = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))
"""The row and column of each neighbor in a 3×3 window, clockwise."""


def _build_bin_table() -> np.ndarray:
    """Return each code's histogram bin, uint8 (256,): 1 to 58 for the uniform codes, and 0 for all others."""
    is_uniform = np.empty(256, bool)
    for code in range(256):
        rotated_code = (code >> 1 | code << 7) & 255
        is_uniform[code] = (code ^ rotated_code).bit_count() <= 2
    return np.where(is_uniform, np.cumsum(is_uniform), 0).astype(np.uint8)


_BIN_BY_CODE = _build_bin_table()
_BIN_COUNT = int(_BIN_BY_CODE.max()) + 1


def prepare_lbp(image: TileImage) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from word grid indices (P,) to the square roots of normalized histograms, float32 (P, 59)."""
    height, width = image.shape
    padded_lightness = np.pad(image.lightness, 1, mode="edge")
    codes = np.zeros(image.shape, np.uint8)
    for bit, (y, x) in enumerate(_NEIGHBOR_POSITIONS):
        codes |= (padded_lightness[y : y + height, x : x + width] > image.lightness) * np.uint8(1 << bit)

    counts = np.zeros((*get_grid_shape(image.shape, WORD_STRIDE), _BIN_COUNT), np.uint8)
    _count_patterns(codes, _BIN_BY_CODE, counts)
    box_side = WINDOW_SIDE // WORD_STRIDE
    histograms = cv2.boxFilter(counts, -1, (box_side, box_side), normalize=False).reshape(-1, _BIN_COUNT)

    def compute_descriptors(points: np.ndarray) -> np.ndarray:
        return np.sqrt(histograms.take(points, axis=0) * np.float32(WINDOW_SIDE**-2))

    return compute_descriptors


@compile_kernel
def _count_patterns(codes: np.ndarray, bin_by_code: np.ndarray, counts: np.ndarray) -> None:
    """Add uint8 `codes` (H, W) to the histograms of their squares of the word grid, uint8 `counts` (h, w, 59)."""
    for y in range(codes.shape[0]):
        for x in range(codes.shape[1]):
            counts[y // WORD_STRIDE, x // WORD_STRIDE, bin_by_code[codes[y, x]]] += 1

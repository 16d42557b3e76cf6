"""Dense SIFT descriptors: histograms of eight gradient orientations in each of 3×3 cells.

The histograms are square-rooted, so the Euclidean distance between descriptors is the Hellinger distance between them.
"""

from collections.abc import Callable

import cv2
import numpy as np

from segcrf.imaging.grid import WORD_STRIDE, get_grid_shape
from segcrf.imaging.tile_image import TileImage
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import full, reduce_sum, sqrt, view_vectors

ORIENTATION_COUNT = 8

CELL_SIZES = (2, 4, 4, 6)
"""The side of a cell in pixels, for each point in a 2×2 block of the word grid, in row-major order.

Interleaving the scales puts all of them into every region's word histogram, with only one descriptor per point.
"""

NORM_EPSILON = 1.0
"""Added to a descriptor's squared norm, so that normalization does not amplify the noise in a uniform region."""

_CELL_COUNT = 9

_LAB_WEIGHTS = np.array([1, 5, 5], np.float32)[:, None, None]
"""Amplifies CIELAB's a and b. Their gradients are weaker than those of lightness, which plain SIFT describes."""

_BIN_ANGLES = np.arange(ORIENTATION_COUNT) * 2 * np.pi / ORIENTATION_COUNT
_BIN_DIRECTIONS = np.array([np.cos(_BIN_ANGLES), np.sin(_BIN_ANGLES)], np.float32)


def prepare_sift(image: TileImage) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from word grid indices (P,) to SIFT descriptors of the lightness, float32 (P, 72)."""
    return _prepare_planes(image.lightness[None])


def prepare_color_sift(image: TileImage) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from word grid indices (P,) to SIFT descriptors of all B color planes, float32 (P, B * 72)."""
    planes = image.color_planes
    return _prepare_planes(planes * _LAB_WEIGHTS if len(planes) == 3 else planes)


def _prepare_planes(planes: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return the descriptor function for float32 `planes` (B, H, W). Each descriptor is normalized as a whole."""
    histograms = np.zeros((*get_grid_shape(planes.shape[1:], WORD_STRIDE), ORIENTATION_COUNT), np.float32)
    cell_histograms = np.empty((len(CELL_SIZES), len(planes), *histograms.shape), np.float32)
    for plane_index, plane in enumerate(planes):
        histograms.fill(0)
        dx = cv2.Sobel(plane, -1, 1, 0, scale=1 / 8)
        dy = cv2.Sobel(plane, -1, 0, 1, scale=1 / 8)
        _accumulate_orientations(dx, dy, _BIN_DIRECTIONS, histograms)
        for scale_index, cell_size in enumerate(CELL_SIZES):
            blur_side = cell_size // WORD_STRIDE * 2 - 1
            sigma = 0.4 * cell_size / WORD_STRIDE
            cv2.GaussianBlur(histograms, (blur_side, blur_side), sigma, dst=cell_histograms[scale_index, plane_index])
    np.sqrt(cell_histograms, out=cell_histograms)

    def compute_descriptors(points: np.ndarray) -> np.ndarray:
        descriptors = np.empty((len(points), len(planes) * _CELL_COUNT * ORIENTATION_COUNT), np.float32)
        _gather_descriptors(cell_histograms, points, descriptors)
        return descriptors

    return compute_descriptors


@compile_kernel
def _accumulate_orientations(dx: np.ndarray, dy: np.ndarray, directions: np.ndarray, histograms: np.ndarray) -> None:
    """Add each gradient to the two nearest orientation bins of its square of the word grid.

    All arrays are float32: the derivatives `dx` and `dy` (H, W), the cosines and sines of the bins' `directions`
    (2, 8), and `histograms` (h, w, 8).
    """
    direction_vectors = view_vectors(directions, ORIENTATION_COUNT)
    histogram_vectors = view_vectors(histograms, ORIENTATION_COUNT)
    cosines = direction_vectors[0]
    sines = direction_vectors[1]
    for y in range(dx.shape[0]):
        for x in range(dx.shape[1]):
            projections = dx[y, x] * cosines + dy[y, x] * sines
            # The magnitude times cos 45°. Only the projections on the bins within 45° of the gradient exceed it.
            threshold = np.sqrt((dx[y, x] * dx[y, x] + dy[y, x] * dy[y, x]) * np.float32(0.5))
            point = y // WORD_STRIDE * histograms.shape[1] + x // WORD_STRIDE
            histogram_vectors[point] += np.maximum(projections - threshold, 0)


@compile_kernel
def _gather_descriptors(cell_histograms: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    """Write the normalized 3×3 cells around each of `points` (P,) to float32 `out` (P, B * 72).

    `cell_histograms` is float32 (4, B, h, w, 8): the cell that is centered on each point, for each of `CELL_SIZES`.
    """
    _, plane_count, height, width, _ = cell_histograms.shape
    cell_vectors = view_vectors(cell_histograms, ORIENTATION_COUNT)
    out_vectors = view_vectors(out, ORIENTATION_COUNT)
    for index in range(len(points)):
        y, x = divmod(points[index], width)
        scale_index = y % 2 * 2 + x % 2
        cell_stride = CELL_SIZES[scale_index] // WORD_STRIDE
        descriptor_start = index * plane_count * _CELL_COUNT
        out_index = descriptor_start
        squares = full(ORIENTATION_COUNT, np.float32(0))
        for plane in range(scale_index * plane_count, (scale_index + 1) * plane_count):
            for row in (max(y - cell_stride, 0), y, min(y + cell_stride, height - 1)):
                for column in (max(x - cell_stride, 0), x, min(x + cell_stride, width - 1)):
                    out_vectors[out_index] = cell_vectors[(plane * height + row) * width + column]
                    squares += out_vectors[out_index] * out_vectors[out_index]
                    out_index += 1
        inverse_norm = 1 / sqrt(full(ORIENTATION_COUNT, reduce_sum(squares)) + NORM_EPSILON)
        for cell_index in range(descriptor_start, out_index):
            out_vectors[cell_index] *= inverse_norm

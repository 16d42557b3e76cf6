"""Color patches, normalized for brightness and contrast as in Coates, Lee and Ng (2011). The codebook whitens them."""

from collections.abc import Callable

import numpy as np

from segcrf.imaging.grid import WORD_STRIDE
from segcrf.imaging.tile_image import TileImage
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import full, get_lane_indices, reduce_sum, view_sliding_vectors, where

PATCH_SIDE = 6
"""In pixels."""

VARIANCE_EPSILON = np.float32(4)
"""Added to a patch's variance, so that contrast normalization does not amplify the noise in a uniform patch."""

_LANE_COUNT = 8
"""The length of the vector that holds one row of a patch."""

_RETAINED_MEAN_FRACTION = 0.2
"""The fraction of a patch's mean that is kept in each plane but the first, so that words depend weakly on color."""


def prepare_patch(image: TileImage) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from word grid indices (P,) to normalized 6×6 patches of B planes, float32 (P, B * 36)."""
    padding = (PATCH_SIDE - WORD_STRIDE) // 2
    right_padding = padding + _LANE_COUNT - PATCH_SIDE
    planes = np.pad(image.color_planes, ((0, 0), (padding, padding), (padding, right_padding)), mode="edge")
    grid_width = image.shape[1] // WORD_STRIDE

    def compute_descriptors(points: np.ndarray) -> np.ndarray:
        patches = np.empty(len(points) * len(planes) * PATCH_SIDE**2 + _LANE_COUNT, np.float32)
        _extract_patches(planes, points, grid_width, patches)
        return patches[:-_LANE_COUNT].reshape(len(points), -1)

    return compute_descriptors


@compile_kernel
def _extract_patches(planes: np.ndarray, points: np.ndarray, grid_width: int, out: np.ndarray) -> None:
    """Write the normalized patches at `points` (P,) of the padded float32 `planes` (B, H', W') to the flat `out`.

    A patch's row is stored as one vector. Its extra lanes overrun into the next row, which is written afterward, so
    `out` needs one vector of padding.
    """
    pixel_vectors = view_sliding_vectors(planes, _LANE_COUNT)
    out_vectors = view_sliding_vectors(out, _LANE_COUNT)
    lane_mask = where(get_lane_indices(_LANE_COUNT) < PATCH_SIDE, 1, 0)
    plane_count, padded_height, padded_width = planes.shape
    subtracted_means = np.empty(plane_count, np.float32)
    for index in range(len(points)):
        corner = (points[index] // grid_width * padded_width + points[index] % grid_width) * WORD_STRIDE
        squares = full(_LANE_COUNT, np.float32(0))
        for plane in range(plane_count):
            patch_start = plane * padded_height * padded_width + corner
            column_sums = full(_LANE_COUNT, np.float32(0))
            for row in range(PATCH_SIDE):
                column_sums += pixel_vectors[patch_start + row * padded_width]
            subtracted_fraction = 1 - _RETAINED_MEAN_FRACTION * (plane > 0)
            patch_sum = reduce_sum(column_sums * lane_mask)
            subtracted_means[plane] = patch_sum * np.float32(subtracted_fraction / PATCH_SIDE**2)
            for row in range(PATCH_SIDE):
                centered = pixel_vectors[patch_start + row * padded_width] - subtracted_means[plane]
                squares += centered * centered
        variance = reduce_sum(squares * lane_mask) / np.float32(plane_count * PATCH_SIDE**2)
        inverse_std = np.float32(1) / np.sqrt(variance + VARIANCE_EPSILON)
        for plane in range(plane_count):
            for row in range(PATCH_SIDE):
                pixels = pixel_vectors[(plane * padded_height + row) * padded_width + corner]
                normalized = inverse_std * (pixels - subtracted_means[plane])
                out_vectors[((index * plane_count + plane) * PATCH_SIDE + row) * PATCH_SIDE] = normalized

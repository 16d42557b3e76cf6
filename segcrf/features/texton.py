"""The texton filter bank of Winn, Criminisi and Minka, as TextonBoost uses it: 17 responses for a color image."""

from collections.abc import Callable

import cv2
import numpy as np

from segcrf.imaging.grid import WORD_STRIDE
from segcrf.imaging.tile_image import TileImage

BASE_SIGMA = 0.4
"""The smallest Gaussian's standard deviation in pixels. The others are multiples of it."""


def prepare_texton(image: TileImage) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from word grid indices (P,) to filter responses, float32 (P, 3 * B + 8), for B color planes.

    The filters are three Gaussians on each color plane, and on the lightness four Laplacians of Gaussians and the x and
    y derivatives of two Gaussians.
    """
    responses = [_sample_word_grid(_blur_plane(plane, scale)) for plane in image.color_planes for scale in (1, 2, 4)]
    for scale in (1, 2, 4, 8):
        smoothed = _blur_plane(image.lightness, scale)
        responses.append(_sample_word_grid(cv2.Laplacian(smoothed, -1)))
        if scale in (2, 4):
            responses.append(_sample_word_grid(cv2.Sobel(smoothed, -1, 1, 0, ksize=1)))
            responses.append(_sample_word_grid(cv2.Sobel(smoothed, -1, 0, 1, ksize=1)))
    descriptors = np.stack(responses).reshape(len(responses), -1).T.copy()
    return lambda points: descriptors.take(points, axis=0)


def _blur_plane(plane: np.ndarray, scale: int) -> np.ndarray:
    """Blur a float32 `plane` (H, W) with a Gaussian whose standard deviation is ``scale * BASE_SIGMA``."""
    return cv2.GaussianBlur(plane, (0, 0), BASE_SIGMA * scale)


def _sample_word_grid(plane: np.ndarray) -> np.ndarray:
    """Return a view (h, w) of `plane` (H, W) at the points of the word grid."""
    return plane[::WORD_STRIDE, ::WORD_STRIDE]

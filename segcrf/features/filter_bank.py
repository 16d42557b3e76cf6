"""Color, edge and ridge responses on the word grid, which let the network localize boundaries and thin lines.

The word grid has half the image's resolution. Its shape is written (h, w).
"""

from collections.abc import Iterator

import cv2
import numpy as np

from segcrf.imaging.grid import WORD_STRIDE, to_grid_window
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile

_FINE_SIGMA = 0.7
"""The Gaussian's standard deviation at the finest scale, in pixels."""

_COARSE_SIGMAS = (0.7, 1.7, 4.0)
"""The Gaussians' standard deviations at the other scales, in steps of the word grid."""

_SUBTILE_SIDE = 384
"""The finest scale is filtered in subtiles of about this many pixels on a side, which fit in the CPU cache."""

_SUBTILE_MARGIN = 8
"""The radius in pixels that the finest scale's filters read."""

SCALE_COUNT = 1 + len(_COARSE_SIGMAS)
STRUCTURE_RESPONSE_COUNT = 7
DIRECTIONAL_RESPONSES = (2, 6)
"""The indices of the structure responses that change when the image is rotated."""


def apply_filter_bank(image: TileImage) -> Iterator[np.ndarray]:
    """Yield float32 planes (h, w), from about 0 to 255, which the caller may overwrite.

    Each of four scales has the smoothed color planes, then the seven responses of `_compute_structure_responses`.
    """
    color_planes = pool_color_planes(image)
    for plane in color_planes:
        yield plane.copy()
    yield from _compute_fine_responses(image)
    lightness = pool_to_word_grid(image.lightness)
    for sigma in _COARSE_SIGMAS:
        for plane in color_planes:
            yield cv2.GaussianBlur(plane, (0, 0), sigma)
        yield from _compute_structure_responses(lightness, sigma)


def pool_color_planes(image: TileImage) -> list[np.ndarray]:
    """Return each color plane averaged onto the word grid: float32 (h, w), from about 0 to 255."""
    planes = [pool_to_word_grid(plane) * np.float32(2.55) for plane in image.color_planes]
    if len(planes) != 3:
        return planes
    lightness, a, b = planes
    return [lightness, 0.8 * a + 128, 0.8 * b + 128]  # CIELAB's a and b are signed


def pool_to_word_grid(plane: np.ndarray) -> np.ndarray:
    """Average each 2×2 pixels of a float32 `plane` (H, W) into (H / 2, W / 2)."""
    return cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _compute_fine_responses(image: TileImage) -> np.ndarray:
    """Return the finest scale's structure responses, float32 (7, h, w).

    They are computed at full resolution and pooled afterward, so that they detect lines that are one pixel wide.
    """
    height, width = image.shape
    responses = np.empty((STRUCTURE_RESPONSE_COUNT, height // WORD_STRIDE, width // WORD_STRIDE), np.float32)
    for subtile in Tile.from_shape(image.shape).split_into_tiles(_SUBTILE_SIDE, _SUBTILE_MARGIN):
        grid_window = to_grid_window(subtile.core, WORD_STRIDE)
        subtile_responses = _compute_structure_responses(image.lightness[subtile.padded_window], _FINE_SIGMA)
        for response, subtile_response in zip(responses, subtile_responses, strict=True):
            response[grid_window] = pool_to_word_grid(subtile_response[subtile.local_core])
    return responses


def _compute_structure_responses(lightness: np.ndarray, sigma: float) -> list[np.ndarray]:
    """Return seven float32 planes with the shape of the 2-D `lightness`, from its derivatives at the scale `sigma`.

    They are the Hessian's two eigenvalues, the vertical derivative, the gradient magnitude, the structure tensor's two
    eigenvalues, and the balance of horizontal against vertical gradient energy. Most responses are weak, so roots
    distribute them over the range of uint8.
    """
    smoothed = cv2.GaussianBlur(lightness, (0, 0), sigma)
    dx = cv2.Sobel(smoothed, -1, 1, 0, scale=sigma / 8)
    dy = cv2.Sobel(smoothed, -1, 0, 1, scale=sigma / 8)
    dxx = cv2.Sobel(smoothed, -1, 2, 0, scale=sigma**2 / 4)
    dyy = cv2.Sobel(smoothed, -1, 0, 2, scale=sigma**2 / 4)
    dxy = cv2.Sobel(smoothed, -1, 1, 1, scale=sigma**2 / 4)
    tensor_xx = cv2.GaussianBlur(dx * dx, (0, 0), sigma)
    tensor_yy = cv2.GaussianBlur(dy * dy, (0, 0), sigma)
    tensor_xy = cv2.GaussianBlur(dx * dy, (0, 0), sigma)

    responses = []
    for derivative in (*_compute_eigenvalues(dxx, dyy, dxy), dy):
        responses.append(128 + np.copysign(30 * np.sqrt(np.abs(derivative)), derivative))
    for energy in (dx * dx + dy * dy, *_compute_eigenvalues(tensor_xx, tensor_yy, tensor_xy)):
        responses.append(50 * np.sqrt(np.sqrt(np.abs(energy))))
    responses.append(128 + 127 * (tensor_xx - tensor_yy) / (tensor_xx + tensor_yy + 0.01))
    return responses


def _compute_eigenvalues(xx: np.ndarray, yy: np.ndarray, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the larger and the smaller eigenvalue of ``[[xx, xy], [xy, yy]]``, elementwise over float32 planes."""
    mean = (xx + yy) / 2
    half_difference = (xx - yy) / 2
    radius = np.sqrt(half_difference * half_difference + xy * xy)
    return mean + radius, mean - radius

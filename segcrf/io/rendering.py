"""Labels and images as arrays to display."""

import functools

import numpy as np
from PIL import Image

from segcrf.io.colors import get_display_color, unpack_rgb
from segcrf.io.legend import Legend


@functools.cache
def get_default_palette(class_count: int) -> np.ndarray:
    """Return colors, uint8 (`class_count`, 3), for classes that have no legend."""
    return unpack_rgb(np.array([get_display_color(index) for index in range(class_count)])).astype(np.uint8)


def quantize_to_uint8(fractions: np.ndarray) -> np.ndarray:
    """Scale floats from 0 to 1 to uint8 from 0 to 255, in the same shape."""
    return np.rint(255 * fractions).astype(np.uint8)


def encode_user_mask(labels: np.ndarray, legend: Legend) -> Image.Image:
    """Convert uint8 class indices (H, W) to the colors or the values of the training masks."""
    if legend.encoding == "colour":
        return Image.fromarray(legend.palette[labels])
    dtype = np.uint8 if max(legend.values) < 256 else np.uint16
    return Image.fromarray(np.array(legend.values, dtype)[labels])


def convert_to_rgb(image: np.ndarray, ranges: list[list[float]] | None = None) -> np.ndarray:
    """Convert `image` (H, W, B) to uint8 (H, W, 3): its first three bands, or else its first band as gray.

    `ranges` has each band's black and white values, by default 0 and 255.
    """
    ranges = ranges or [[0, 255]] * 3
    bands = (0, 1, 2) if min(image.shape[2], len(ranges)) >= 3 else (0, 0, 0)
    rgb = np.empty((*image.shape[:2], 3), np.uint8)
    for channel, band in enumerate(bands):
        low, high = np.array(ranges[band], np.float32)
        rgb[..., channel] = np.clip((image[..., band] - low) * (255 / (high - low)), 0, 255)
    return rgb


def draw_overlay(rgb: np.ndarray, labels: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Blend uint8 `rgb` (H, W, 3) equally with the uint8 `palette` (L, 3) colors of `labels` (H, W).

    Boundaries between classes are opaque, and a black class is not blended. Returns uint8 (H, W, 3).
    """
    colors = palette[labels]
    overlay = np.where(colors.any(axis=2, keepdims=True), rgb // 2 + colors // 2, rgb)
    is_boundary = np.zeros(labels.shape, bool)
    is_boundary[1:] |= labels[1:] != labels[:-1]
    is_boundary[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    overlay[is_boundary] = colors[is_boundary]
    return overlay

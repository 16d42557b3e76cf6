"""Colors packed as the integer 0xRRGGBB, and the standard palettes."""

import colorsys

import numpy as np

BLACK = 0x000000
WHITE = 0xFFFFFF
GRAY_STEP = 0x010101
"""The gray level v has the color ``v * GRAY_STEP``."""
TRANSPARENT = -1
"""The color of a transparent pixel."""


def pack_rgb(channels: np.ndarray) -> np.ndarray:
    """Pack the first three of `channels` (..., B), each from 0 to 255, into int32 colors (...)."""
    colors = np.zeros(channels.shape[:-1], np.int32)
    for channel in range(3):
        colors <<= 8
        colors |= channels[..., channel].astype(np.uint8)
    return colors


def unpack_rgb(colors: np.ndarray) -> np.ndarray:
    """Unpack integer `colors` (...) into int64 (..., 3). `TRANSPARENT` becomes black."""
    return np.maximum(colors, 0)[..., None] >> np.array([16, 8, 0]) & 255


def compute_color_distances(colors: list[int], color: int) -> np.ndarray:
    """Return the Euclidean RGB distance from each of N `colors` to `color`, float64 (N,)."""
    return np.linalg.norm(unpack_rgb(np.array(colors, np.int64)) - unpack_rgb(np.array(color)), axis=1)


def get_voc_color(index: int) -> int:
    """Return PASCAL VOC's color, in which the bits of `index` go to R, G and B in turn, from their highest bits."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def get_display_color(index: int) -> int:
    """Return the color of a class that has none of its own. Consecutive hues are a golden angle apart."""
    hue = (0.58 + 0.381966 * index) % 1
    saturation = (0.65, 0.8, 0.5)[index % 3]
    brightness = (0.9, 0.7)[index // 3 % 2]
    return int.from_bytes(bytes(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, brightness)))


def format_color(color: int) -> str:
    return "transparent" if color == TRANSPARENT else f"#{color:06X}"

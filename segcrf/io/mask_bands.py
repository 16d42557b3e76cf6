"""Decide what a mask's bands or palette store: integer values, colors, or one channel for each class."""

from typing import Literal, NamedTuple

import numpy as np

from segcrf.io.colors import GRAY_STEP, TRANSPARENT, pack_rgb
from segcrf.io.raster import Raster
from segcrf.runtime.errors import SegcrfError

_OPAQUE_VALUES = (255, 65535)
_MIN_16_BIT_COLOR = 0x2000
"""The brightest channel of a mask in 16-bit colors is at least this."""
_MAX_OVERLAP_FRACTION = 0.05
"""The fraction of the labeled pixels that may be in several channels, as on the boundary between two objects."""
_MIN_VISIBLE_GRAY_STEP = 5


class MaskBands(NamedTuple):
    """`pixels` is integer (H, W, 3) from 0 to 255 for colors, and otherwise (H, W). `is_transparent` is bool (H, W)."""

    kind: Literal["values", "colors", "channels"]
    pixels: np.ndarray
    is_transparent: np.ndarray | None = None


def decode_mask_bands(raster: Raster, name: object) -> MaskBands:
    """Interpret the integer or bool bands of `raster`. Channel k, counted from 1, becomes the value k."""
    pixels = raster.pixels
    band_count = pixels.shape[2]
    if band_count == 1:
        return MaskBands("values", pixels[..., 0])
    if _has_class_channels(raster):
        return MaskBands("channels", _merge_channels(pixels, name))
    if band_count > 4 or (band_count == 2 and not raster.has_alpha and pixels[..., 1].max() not in _OPAQUE_VALUES):
        raise SegcrfError(
            f"{name} has {band_count} bands or pages, which are neither colors nor a binary channel for each class. "
            "Save only the band with the classes."
        )
    is_transparent = None
    if band_count in (2, 4):
        is_transparent = find_transparent_pixels(pixels[..., -1])
        pixels = pixels[..., :-1]
    is_gray = (pixels[..., 0] == pixels[..., -1]) & (pixels[..., 0] == pixels[..., pixels.shape[2] // 2])
    if (is_gray if is_transparent is None else is_gray | is_transparent).all():
        return MaskBands("values", pixels[..., 0], is_transparent)
    max_value = int(pixels.max())
    if pixels.min() < 0 or not (max_value <= 255 or _MIN_16_BIT_COLOR <= max_value <= 65535):
        raise SegcrfError(
            f"{name} has bands that are neither 8-bit nor 16-bit colors. Save only the band with the classes."
        )
    return MaskBands("colors", pixels >> 8 if max_value > 255 else pixels, is_transparent)


def find_transparent_pixels(alpha: np.ndarray) -> np.ndarray:
    """Return bool in the shape of integer `alpha`. The threshold is relative, since layers can be translucent."""
    return alpha <= alpha.max() // 2


def _has_class_channels(raster: Raster) -> bool:
    """Return whether the bands are binary masks, one for each class, rather than colors or opacity."""
    pixels = raster.pixels
    band_count = pixels.shape[2]
    if raster.has_alpha:
        return False
    max_value = pixels.max()
    if band_count == 3 and raster.is_rgb and max_value > 1:
        return False
    if np.count_nonzero(pixels) != np.count_nonzero(pixels == max_value):
        return bool(max_value == 0)
    if band_count > 4:
        return True
    if band_count == 2:
        is_opaque = max_value in _OPAQUE_VALUES and pixels[..., 1].all()
        return not (is_opaque or np.array_equal(pixels[..., 0], pixels[..., 1]))
    if (pixels[..., :3] == pixels[..., :1]).all():  # gray, unless only a fourth channel is set
        return band_count == 4 and (max_value == 1 or not raster.is_rgb) and not pixels[..., 0].any()
    # Mixed colors and opaque colors are nonzero in several bands.
    return max_value == 1 or _is_overlap_small(np.count_nonzero(pixels, axis=2))


def _is_overlap_small(channel_counts: np.ndarray) -> bool:
    """`channel_counts` is the int64 number of nonzero channels of each pixel, (H, W)."""
    return bool(np.count_nonzero(channel_counts > 1) <= _MAX_OVERLAP_FRACTION * np.count_nonzero(channel_counts))


def _merge_channels(channels: np.ndarray, name: object) -> np.ndarray:
    """Return int16 (H, W) from binary `channels` (H, W, L): 0 where none is set, and -1 where several are."""
    channel_counts = np.count_nonzero(channels, axis=2)
    if not _is_overlap_small(channel_counts):
        raise SegcrfError(
            f"The channels of {name} overlap, but a pixel can have only one class. "
            "Clear each class's pixels in the channels of the classes that it covers."
        )
    values = (channels.argmax(axis=2) + 1).astype(np.int16)
    values[channel_counts == 0] = 0
    values[channel_counts > 1] = -1
    return values


def decode_palette_values(palette: np.ndarray, entries: list[int]) -> tuple[list[int], list[int]]:
    """Return the value and the color of the `entries` that a mask uses in its uint8 `palette` (N, 4).

    The value is the entry's index, unless the palette only compresses a grayscale mask.
    """
    used_rgba = np.pad(palette, ((0, 256), (0, 0)))[entries]
    colors = np.where(find_transparent_pixels(used_rgba[:, 3]), TRANSPARENT, pack_rgb(used_rgba)).tolist()
    if (palette[:, :3] != palette[:, :1]).any():
        return entries, colors
    levels = palette[:, 0].astype(np.int64)
    if np.array_equal(levels, np.arange(255, -1, -1)):  # an inverting lookup table, as on Fiji's binary masks
        return entries, [entry * GRAY_STEP for entry in entries]
    if _is_compressed_grayscale(levels, max(entries)):
        return [color // GRAY_STEP for color in colors], colors
    return entries, colors


def _is_compressed_grayscale(levels: np.ndarray, max_entry: int) -> bool:
    """Return whether the int64 gray `levels` (N,) of a palette are a mask's values, as optimizers store them.

    Such levels are distinct, and either ascend or are too similar for a lookup table that is meant for display.
    """
    # Black entries pad the palette, except for the one that follows white in an inverted binary palette.
    entry_count = max(len(np.trim_zeros(levels, "b")), max_entry + 1, 2 if levels[0] == 255 else 1)
    levels = levels[:entry_count]
    steps = np.diff(np.sort(levels))
    return bool(steps.all() and ((np.diff(levels) > 0).all() or steps.min() < _MIN_VISIBLE_GRAY_STEP))

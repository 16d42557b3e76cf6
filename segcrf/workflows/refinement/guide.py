"""The guide: the image or volume whose edges a refinement follows, on one scale for every dtype."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from segcrf.io.decoding import check_size
from segcrf.io.images import as_image, count_data_bands
from segcrf.io.intensity import infer_nominal_range
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS

_STEPS_PER_LEVEL = 8
"""The guide is rounded to eighths, so that an 8-bit image that was converted to 16 bits or floats is recovered."""


def as_array(values: Any, name: str) -> np.ndarray:
    """Convert a numeric array or CPU tensor of any shape, without a copy if NumPy has its dtype."""
    if hasattr(values, "detach"):
        if values.device.type != "cpu":
            raise SegcrfError(f"{name} is on {values.device}. Move it with .cpu() first.")
        values = values.detach()
        if "bfloat" in str(values.dtype):
            values = values.float()
    array = np.asarray(values)
    if array.dtype.kind not in "buif" or array.size == 0:
        raise SegcrfError(f"{name} must be an array of numbers, not {array.dtype} of shape {array.shape}.")
    return array


def prepare_guide(image: Any, is_volume: bool, intensity: Sequence[float] | None = None) -> np.ndarray:
    """Return uint8 or float32 (H, W, B) or (D, H, W, B), scaled so that the range `intensity` is 0 to 255.

    Alpha is dropped, and gray has one band. Without `intensity`, the range is `infer_nominal_range`'s.
    """
    array = as_array(image if hasattr(image, "shape") else as_image(image).pixels, "The image")
    pixels = _stack_slices(array) if is_volume else _extract_data_bands(array)
    if pixels.shape[2] == 3 and _is_gray(pixels[::16, ::16]) and _is_gray(pixels):  # the sample rejects most images
        pixels = pixels[..., :1]
    low, high = infer_nominal_range(pixels) if intensity is None else map(float, intensity)
    if not low < high:
        raise SegcrfError(f"intensity must be (low, high) with low < high, got {low, high}.")
    if (low, high) != (0, 255) or pixels.dtype != np.uint8:
        # Outliers are kept up to one range width away, which bounds the coordinates in the filters.
        scaled = pixels.astype(np.float32)
        np.clip(scaled, np.float32(2 * low - high), np.float32(2 * high - low), out=scaled)
        scaled -= np.float32(low)
        scaled *= np.float32(255 * _STEPS_PER_LEVEL / (high - low))
        pixels = np.divide(np.rint(scaled, out=scaled), _STEPS_PER_LEVEL, out=scaled)
    return pixels.reshape(*array.shape[:3], -1) if is_volume else pixels


def _stack_slices(volume: np.ndarray) -> np.ndarray:
    """Return a `volume` (D, H, W) or (D, H, W, B) of any dtype as one image (D * H, W, B)."""
    if volume.ndim not in (3, 4):
        raise SegcrfError(f"A volume has shape (D, H, W) or (D, H, W, bands), not {volume.shape}.")
    shape = math.prod(volume.shape[:2]), volume.shape[2], math.prod(volume.shape[3:])
    check_size("The volume", *shape)
    return as_image(volume.reshape(shape)).pixels


def _extract_data_bands(image: np.ndarray) -> np.ndarray:
    """Return an `image` (H, W) or (H, W, B) of any dtype as (H, W, B), without alpha."""
    if image.ndim == 3 and image.shape[2] > MAX_BANDS:
        raise SegcrfError(
            f"The image has shape {image.shape}. If its bands come first, move them last. If it is a volume, "
            "give its voxel spacing, such as (1, 1, 1)."
        )
    pixels = as_image(image).pixels
    return pixels[..., : count_data_bands(pixels)]


def _is_gray(pixels: np.ndarray) -> bool:
    """Return whether all bands of `pixels` (H, W, B) are equal."""
    return bool((pixels == pixels[..., :1]).all())

"""Images as arrays (H, W, B) of their own dtype, with the colors that a viewer displays."""

import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from segcrf.io.formats.pillow import convert_pillow_image, decode_with_pillow
from segcrf.io.intensity import compute_band_ranges, sample_pixels
from segcrf.io.raster import Raster
from segcrf.io.reader import read_raster, validate_pixels
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS, MAX_FILE_BANDS


def as_image(image: Any) -> Raster:
    """Read a path, or convert a Pillow image or a numeric array (H, W) or (H, W, B)."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        return convert_to_image(convert_pillow_image(image), "The image")
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[0] <= MAX_BANDS < array.shape[2]:
        raise SegcrfError(f"The image has shape {array.shape}, but bands go last: pass image.transpose(1, 2, 0).")
    raster = convert_to_image(Raster(array), "The image")
    if raster.is_valid is not None and not raster.is_valid.any():
        raise SegcrfError("Every pixel of the image has a NaN or infinite value.")
    return raster


def read_image(path: Path) -> Raster:
    return convert_to_image(read_raster(path, MAX_FILE_BANDS), path)


def decode_image(stream: IO[bytes], name: object) -> Raster:
    return convert_to_image(decode_with_pillow(stream, name), name)


def convert_to_image(raster: Raster, name: object) -> Raster:
    """Apply the palette and the display range, drop alpha, and fill the nodata pixels, which include NaN."""
    pixels = _compute_displayed_pixels(raster, validate_pixels(raster.pixels, name, MAX_FILE_BANDS))
    is_valid = None if raster.is_valid is None or raster.is_valid.all() else raster.is_valid
    if pixels.dtype.kind == "f" and not np.isfinite([pixels.min(), pixels.max()]).all():
        is_finite = np.all(np.isfinite(pixels), axis=2)
        is_valid = is_finite if is_valid is None else is_valid & is_finite
    if is_valid is not None:
        # Each band's darkest valid value, so that resizing and filtering spread no extreme value.
        fill_values = compute_band_ranges(sample_pixels(pixels, is_valid))[:, 0]
        pixels = np.where(is_valid[..., None], pixels, fill_values)
    return Raster(pixels, is_valid, has_alpha=None if raster.has_alpha is None else False, geometry=raster.geometry)


def _compute_displayed_pixels(raster: Raster, pixels: np.ndarray) -> np.ndarray:
    """Return (H, W, B) in native byte order, from the stored `pixels` (H, W, B) of `raster`. bool becomes uint8."""
    if raster.palette is not None:
        return np.pad(raster.palette[:, :3], ((0, 256), (0, 0))).take(pixels[..., 0], axis=0)
    if raster.has_alpha:
        pixels = np.ascontiguousarray(pixels[..., :-1])
    display_range = raster.display_range
    if pixels.dtype.kind == "b":
        pixels = pixels.astype(np.uint8)
        display_range = display_range or (0, 1)
    if display_range is not None:
        black, white = display_range
        dtype_white = 255 if pixels.dtype == np.uint8 else 65535
        lookup_table = np.rint((np.arange(dtype_white + 1) - black) / (white - black) * dtype_white)
        return lookup_table.clip(0, dtype_white).astype(pixels.dtype)[pixels]
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def count_data_bands(image: np.ndarray) -> int:
    """Return the number of bands of `image` (H, W, B) of any dtype, without a last band that is alpha.

    A second or fourth band is alpha if most of its nonzero values are fully opaque.
    """
    band_count = image.shape[2]
    if band_count not in (2, 4):
        return band_count
    step = max(1, max(image.shape[:2]) // 1024)
    last_band = image[::step, ::step, -1]
    opaque_values = (1, 255) if image.dtype.kind == "f" else (255, np.iinfo(image.dtype).max)
    is_alpha = 2 * np.isin(last_band, opaque_values).sum() >= np.count_nonzero(last_band)
    return band_count - 1 if is_alpha else band_count

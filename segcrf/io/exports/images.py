"""The copies of the images in an export. Where the tool allows, they keep their pixel values for training."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from segcrf.io.intensity import compute_band_ranges, sample_pixels
from segcrf.io.receipts import read_notes, remove_with_receipt, write_with_receipt

GDAL_CACHE_BYTES = 2**26
"""GDAL's default is a fraction of the machine's memory, which a large scene would fill."""
PIXEL_TRANSFORM = 1, 0, 0, 0, -1, 0
"""The transform of an image without a georeference: x is the column and y is minus the row, as QGIS assumes."""

_PIXEL_TRANSFORM_TAGS = ("ModelPixelScaleTag", "d", 3, (1, 1, 0)), ("ModelTiepointTag", "d", 6, (0,) * 6)
_PNG_BAND_COUNTS = 1, 3


def is_portable_jpeg(path: Path) -> bool:
    """Return whether `path` is a gray or RGB JPEG without an EXIF orientation.

    LabelMe refuses CMYK, and Datumaro and GDAL ignore the orientation.
    """
    if path.suffix.lower() not in (".jpg", ".jpeg"):
        return False
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.mode in ("L", "RGB") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Image.UnidentifiedImageError:
        return False


def copy_jpeg(directory: Path, name: str, source_path: Path) -> Path:
    path = directory / f"{name}.jpg"
    with write_with_receipt(path) as temporary_path:
        shutil.copyfile(source_path, temporary_path)
    return path


def copy_scene(directory: Path, name: str, source_path: Path) -> Path:
    """Copy a georeferenced raster block by block into one GeoTIFF, which needs none of the original's sidecars."""
    import rasterio.shutil

    path = directory / f"{name}.tif"
    with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES), write_with_receipt(path) as temporary_path:
        options = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
        rasterio.shutil.copy(source_path, temporary_path, driver="GTiff", **options)
        Path(f"{temporary_path}.aux.xml").unlink(missing_ok=True)  # metadata that TIFF has no tags for
    return path


def write_png(directory: Path, name: str, pixels: np.ndarray) -> Path:
    """Write `pixels` (H, W, B) of any dtype. If PNG cannot hold them, write an 8-bit preview."""
    import imagecodecs

    if pixels.dtype.name not in ("uint8", "uint16") or pixels.shape[2] not in _PNG_BAND_COUNTS:
        pixels = _render_preview(pixels)
    path = directory / f"{name}.png"
    with write_with_receipt(path) as temporary_path:
        temporary_path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1))
    return path


def write_png_or_tiff(directory: Path, name: str, pixels: np.ndarray) -> Path:
    """Write `pixels` (H, W, B) of any dtype with their values: as PNG if they are 8-bit gray or RGB, else as TIFF."""
    if pixels.dtype == np.uint8 and pixels.shape[2] in _PNG_BAND_COUNTS:
        return write_png(directory, name, pixels)
    return _write_tiff(directory, name, pixels)


def write_geotiff(directory: Path, name: str, pixels: np.ndarray) -> Path:
    """Write `pixels` (H, W, B) of any dtype with their values, `PIXEL_TRANSFORM` and no CRS."""
    return _write_tiff(directory, name, pixels, _PIXEL_TRANSFORM_TAGS)


def _write_tiff(directory: Path, name: str, pixels: np.ndarray, tags: Sequence[Any] = ()) -> Path:
    import tifffile

    band_count = pixels.shape[2]
    path = directory / f"{name}.tif"
    with write_with_receipt(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            pixels[..., 0] if band_count == 1 else pixels,
            photometric="rgb" if (pixels.dtype.name, band_count) == ("uint8", 3) else "minisblack",
            planarconfig=None if band_count == 1 else "contig",
            extratags=tags,
        )
    return path


def _render_preview(pixels: np.ndarray) -> np.ndarray:
    """Return the first 3 bands of `pixels` (H, W, B), or the first if B < 3, each stretched to the range of uint8."""
    bands = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    preview = np.empty(bands.shape, np.uint8)
    for index, (low, high) in enumerate(compute_band_ranges(sample_pixels(bands)).tolist()):
        band = bands[..., index]
        if low == high:  # the outliers are the only content
            low, high = float(band.min()), float(band.max())
        preview[..., index] = np.rint(np.interp(band, (low, high), (0, 255))) if low < high else 0
    return preview


def remove_other_copies(path: Path) -> None:
    """Delete the unedited copies of an earlier image with the same name as `path` and another format."""
    for other_path in {path.with_suffix(suffix) for suffix in (".jpg", ".png", ".tif")} - {path}:
        if read_notes(other_path) is not None:
            remove_with_receipt(other_path)

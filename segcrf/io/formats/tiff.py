"""TIFF, with every band and page, and GDAL's nodata tag and validity mask."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage, TiffPageSeries

from segcrf.io.decoding import check_size, report_decoding_errors
from segcrf.io.formats.pillow import decode_with_pillow
from segcrf.io.formats.tiff_calibration import read_geometry
from segcrf.io.raster import Raster, apply_orientation, find_valid_pixels
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS

_CONVERTED_COLOR_SPACES = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
"""Pillow converts these to RGB."""


def read_tiff(path: Path, max_band_count: int) -> Raster:
    """Return the stored values, upright. Pages of the first page's size are bands, and smaller ones are previews."""
    with report_decoding_errors(path), tifffile.TiffFile(path) as file:
        band_series, validity_series = select_series(file, path)
        page = band_series[0].keyframe
        height, width = _get_plane_shape(band_series[0])
        band_count = sum(math.prod(series.shape) for series in band_series) // max(height * width, 1)
        check_size(path, height, width, band_count, max_band_count)
        if page.photometric in _CONVERTED_COLOR_SPACES:
            with path.open("rb") as stream:
                raster = decode_with_pillow(stream, path)
        else:
            bands = [_read_bands(series) for series in band_series]
            raster = create_raster(bands[0] if len(bands) == 1 else np.concatenate(bands, axis=2), page)
        nodata_value = read_nodata_value(page)
        is_valid = None if nodata_value is None else find_valid_pixels(raster.pixels, nodata_value)
        for series in validity_series:
            is_unmasked = _read_bands(series)[..., 0] != 0
            is_valid = is_unmasked if is_valid is None else is_valid & is_unmasked
        return replace(
            raster,
            is_valid=None if is_valid is None or is_valid.all() else is_valid,
            nodata_value=nodata_value,
            is_lossy=page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG),
            geometry=read_geometry(file, "YX"),
        )


def read_tiff_array(path: Path) -> np.ndarray:
    """Return a TIFF's stored values, upright, with the file's own axes and dtype: scores (L, H, W), or a volume."""
    with report_decoding_errors(path), tifffile.TiffFile(path) as file:
        arrays = [_read_upright(series) for series in select_series(file, path)[0]]
        return arrays[0] if len(arrays) == 1 else np.stack(arrays)


def select_series(file: tifffile.TiffFile, path: Path) -> tuple[list[TiffPageSeries], list[TiffPageSeries]]:
    """Return the full-size series (groups of pages) that hold bands, and those that hold validity masks."""
    candidates = [series for series in file.series if not series.keyframe.is_reduced] or file.series[:1]
    plane_shape = _get_plane_shape(candidates[0])
    if any(math.prod(_get_plane_shape(series)) > math.prod(plane_shape) for series in candidates):
        raise SegcrfError(f"{path} has pages of different sizes. Save each as a file of its own.")
    first, *others = (series for series in candidates if _get_plane_shape(series) == plane_shape)
    band_series = [first, *(series for series in others if not series.keyframe.is_mask)]
    return band_series, [series for series in others if series.keyframe.is_mask]


def get_plane_axes(series: TiffPageSeries) -> tuple[int, int]:
    """Return the axes of the rows and of the columns."""
    if series.axes == "QYX":
        # By default, tifffile writes an array (H, W, B) as H pages of W×B.
        page_count, height, width = series.shape
        if height > MAX_BANDS and (width <= MAX_BANDS or width < min(page_count, height)):
            return 0, 1
    return series.axes.index("Y"), series.axes.index("X")


def _get_plane_shape(series: TiffPageSeries) -> tuple[int, int]:
    row_axis, column_axis = get_plane_axes(series)
    return series.shape[row_axis], series.shape[column_axis]


def _read_upright(series: TiffPageSeries) -> np.ndarray:
    """Return the series with its own axes and dtype."""
    return apply_orientation(series.asarray(), series.keyframe.tags.valueof("Orientation", 1), get_plane_axes(series))


def _read_bands(series: TiffPageSeries) -> np.ndarray:
    """Return the series as (H, W, B), in its own dtype."""
    array = np.moveaxis(_read_upright(series), get_plane_axes(series), (0, 1))
    return array.reshape(*array.shape[:2], -1)


def create_raster(pixels: np.ndarray, page: TiffPage) -> Raster:
    """Attach the color tags of `page` to `pixels` (H, W, B) of any dtype."""
    is_rgb = page.photometric == PHOTOMETRIC.RGB
    # Writers tag a near-infrared band as alpha by default, so only the absence of the tag is reliable.
    may_have_alpha = is_rgb or any(sample != EXTRASAMPLE.UNSPECIFIED for sample in page.extrasamples)
    raster = Raster(pixels, is_rgb=is_rgb, has_alpha=None if may_have_alpha else False)
    if pixels.shape[2] > 1 or page.bitspersample > 8:  # measurements, for which a lookup table is a viewer's setting
        return raster
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return replace(raster, display_range=(2**page.bitspersample - 1, 0))
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        colors = page.colormap.T[:256] >> (8 if page.colormap.max() > 255 else 0)
        palette = np.pad(colors.astype(np.uint8), ((0, 0), (0, 1)), constant_values=255)
        return replace(raster, pixels=pixels.astype(np.uint8, copy=False), palette=palette)
    return raster


def read_nodata_value(page: TiffPage) -> float | None:
    text = page.tags.valueof("GDAL_NODATA")
    return float(text.replace(",", ".")) if text else None

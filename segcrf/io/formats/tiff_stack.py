"""ImageJ, OME and plain multi-page TIFF stacks."""

import functools
import math
import struct
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from segcrf.imaging.tiling import Window
from segcrf.io.decoding import check_size, report_decoding_errors
from segcrf.io.formats.tiff import create_raster, get_plane_axes, read_nodata_value, select_series
from segcrf.io.formats.tiff_calibration import read_calibration_metadata, read_geometry
from segcrf.io.images import convert_to_image
from segcrf.io.raster import Raster, apply_orientation, find_valid_pixels
from segcrf.io.scratch import iterate_strips
from segcrf.io.volume import OutputStyle, Volume
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS, MAX_FILE_BANDS

_UNNAMED_AXES = "IQ"
"""tifffile's codes for a sequence of pages whose meaning the file does not state."""


class _PageReader:
    """An open file's full-size pages. `axes` and `grid` are the codes and lengths of the axes that pages lie along."""

    def __init__(self, path: Path) -> None:
        self.file = tifffile.TiffFile(path)
        weakref.finalize(self, self.file.close)
        self._lock = threading.Lock()
        self.series = select_series(self.file, path)[0]
        first = self.series[0]
        self.keyframe = first.keyframe
        page_axes = []
        if get_plane_axes(first) == (first.axes.index("Y"), first.axes.index("X")):
            page_axes = [
                (axis, length)
                for axis, length in zip(first.axes, first.shape, strict=True)
                if axis not in self.keyframe.axes and length > 1
            ]
        self._pages_per_series = math.prod(length for _, length in page_axes)
        if len(self.series) > 1:  # written with one call for each slice
            page_axes.insert(0, ("Q", len(self.series)))
        self.axes = "".join(axis for axis, _ in page_axes)
        self.grid = tuple(length for _, length in page_axes)

    def check_complete(self, path: Path) -> None:
        """Raise an error if the file's metadata or its chain of pages promises planes that it does not have."""
        page_count = math.prod(self.grid)
        missing_count = sum(page is None for series in self.series for page in series)
        if self.file.is_imagej and not self.file.is_ome:
            missing_count += max((self.file.imagej_metadata or {}).get("images", 0) - page_count, 0)
        is_chain_broken = False
        if page_count > 1 and (offset := self.file.pages.next_page_offset) is not None:
            with self._lock:
                self.file.filehandle.seek(offset)
                is_chain_broken = any(self.file.filehandle.read(struct.calcsize(self.file.tiff.offsetformat)))
        if missing_count or (is_chain_broken and not self.series[0].is_truncated):
            raise SegcrfError(
                f"{path} lacks {missing_count or 'some'} of its planes. The file is truncated, or belongs to a set of "
                "OME-TIFF files that is incomplete. Copy or export it again."
            )

    def read_page(self, index: int) -> np.ndarray:
        """Return a page as (H, W, samples), upright and in its own dtype."""
        series_index, page_index = divmod(index, self._pages_per_series)
        series: Any = self.series[series_index]
        keyframe = series.keyframe
        with self._lock:
            if series.is_truncated:  # ImageJ gives only the first page of a file over 4 GB a header
                self.file.filehandle.seek(series.dataoffset + page_index * keyframe.nbytes)
                dtype = series.dtype.newbyteorder(self.file.byteorder)
                page = self.file.filehandle.read_array(dtype, keyframe.size).reshape(keyframe.shape)
            else:
                page = series[page_index].asarray(maxworkers=1)
        page = np.moveaxis(page, (keyframe.axes.index("Y"), keyframe.axes.index("X")), (0, 1))
        return apply_orientation(page.reshape(*page.shape[:2], -1), keyframe.tags.valueof("Orientation", 1))


@functools.lru_cache(maxsize=8)
def _open_pages(path: Path, version: str) -> _PageReader:
    """Parsing a file's page headers for every plane would take quadratic time."""
    return _PageReader(path)


class TiffStack(Volume):
    """A TIFF whose Z, T or unnamed page axes are planes, and whose channels and samples are bands.

    With `has_channel_planes`, channels that are the only page axis count as slices, as they may in a label stack.
    """

    def __init__(self, path: Path, has_channel_planes: bool = False) -> None:
        super().__init__(path)
        with report_decoding_errors(path):
            pages = _open_pages(path, self.version)
            pages.check_complete(path)
            axes = pages.axes
            if (len(axes) == 1 and axes in _UNNAMED_AXES) or (has_channel_planes and axes == "C"):
                axes = "Z"
            self._check_axes(pages, axes)
            lengths = dict(zip(axes, pages.grid, strict=True))
            self.time_count = lengths.get("T", 1)
            self.depth_count = lengths.get("Z", 1)
            plane_axes = "".join(axis for axis in "TZ" if axis in axes)
            page_indices = np.arange(math.prod(pages.grid)).reshape(pages.grid)
            page_indices = np.moveaxis(page_indices, [axes.index(axis) for axis in plane_axes], range(len(plane_axes)))
            self._page_indices = page_indices.reshape(self.plane_count, -1)

            keyframe = pages.keyframe
            is_transposed = keyframe.tags.valueof("Orientation", 1) >= 5
            height = keyframe.imagewidth if is_transposed else keyframe.imagelength
            width = keyframe.imagelength if is_transposed else keyframe.imagewidth
            self.plane_shape = height, width
            self.band_count = self._page_indices.shape[1] * keyframe.size // max(height * width, 1)
            self.nodata_value = read_nodata_value(keyframe)
            self.geometry = read_geometry(pages.file, f"{plane_axes}YX")

    def _check_axes(self, pages: _PageReader, axes: str) -> None:
        if pages.file.is_ome and len(pages.series) > 1 and len(axes) > 1:
            raise SegcrfError(f"{self.path} holds {len(pages.series)} stacks. Save each as a file of its own.")
        is_last_axis_short = pages.keyframe.imagewidth <= MAX_BANDS
        if any(axis in _UNNAMED_AXES for axis in axes) and (is_last_axis_short or math.prod(pages.grid) > MAX_BANDS):
            raise SegcrfError(
                f"{self.path} has several axes of pages, {pages.grid}, and does not say which are time, depth and "
                "channels. Save it with ImageJ or OME metadata that names its axes."
            )

    def read_stored(self, index: int, window: Window | None = None) -> Raster:
        check_size(self.path, *self.plane_shape, self.band_count, MAX_FILE_BANDS)
        with report_decoding_errors(f"plane {index} of {self.path}"):
            pages = _open_pages(self.path, self.version)
            pixels = np.concatenate([pages.read_page(page) for page in self._page_indices[index].tolist()], axis=2)
            raster = create_raster(pixels[window or ...], pages.keyframe)
        is_valid = None if self.nodata_value is None else find_valid_pixels(raster.pixels, self.nodata_value)
        return replace(raster, is_valid=is_valid, nodata_value=self.nodata_value)

    def read_image(self, index: int, window: Window | None = None) -> Raster:
        """A stack holds measurements, so its lookup table is a viewer's setting, and is not applied."""
        raster = replace(self.read_stored(index, window), palette=None, display_range=None, geometry=self.geometry)
        return convert_to_image(raster, self.path)

    def write_array(self, path: Path, array: np.ndarray, style: OutputStyle) -> None:
        pages = _open_pages(self.path, self.version)
        is_ome = pages.file.is_ome
        is_rgb = array.ndim > len(self.shape)
        planes = array.reshape(self.plane_count, *array.shape[len(self.shape) - 2 :])
        metadata = read_calibration_metadata(pages.file) | {"axes": self.geometry.axes + ("S" if is_rgb else "")}
        options: dict[str, Any] = {"photometric": "rgb" if is_rgb else "minisblack"}
        if style.palette is not None and not is_ome:
            options = {"photometric": "palette", "colormap": style.palette.T.astype(np.uint16) * 257}
        if style.nodata_value is not None:
            options["extratags"] = [("GDAL_NODATA", "s", 0, str(style.nodata_value), False)]
        is_imagej = pages.file.is_imagej and not is_ome
        with tifffile.TiffWriter(
            path, bigtiff=planes.nbytes > 2**31 and not is_imagej, imagej=is_imagej, ome=is_ome
        ) as file:
            file.write(
                (strip[0] for strip in iterate_strips(planes, 1)),
                shape=array.shape,
                dtype=planes.dtype,
                resolution=pages.keyframe.resolution,
                resolutionunit=pages.keyframe.resolutionunit,
                compression="zlib",
                maxworkers=1,
                metadata=metadata,
                **options,
            )

"""Scenes: GeoTIFF and the other rasters that rasterio opens, read and written by window."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio import Affine
from rasterio.coords import disjoint_bounds
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning
from rasterio.vrt import WarpedVRT
from rasterio.warp import transform_bounds
from rasterio.windows import Window as RasterWindow

from segcrf.imaging.tiling import Tile, Window
from segcrf.io.decoding import check_size, get_file_version, report_decoding_errors
from segcrf.io.geometry import Geometry
from segcrf.io.images import count_data_bands
from segcrf.io.raster import Raster, find_valid_pixels
from segcrf.io.scratch import iterate_strips
from segcrf.io.volume import OutputStyle, Volume
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_FILE_BANDS, MAX_SCENE_PIXELS

_BLOCK_CACHE_BYTES = 2**26
"""GDAL's default is a twentieth of the machine's memory."""
_BLOCK_SIDE = 256
_UNITS = {"metre": "m", "meter": "m", "foot": "ft"}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


class Scene(Volume):
    """One plane. Its position is an affine transform, ground control points or polynomial coefficients (RPCs)."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open_dataset() as dataset:
            if dataset.count == 0:
                raise SegcrfError(f"{path} holds {len(dataset.subdatasets)} rasters. Export one of them as a GeoTIFF.")
            self.band_count = dataset.count
            self.plane_shape = dataset.shape
            self.nodata_value = dataset.nodata
            self.geometry = _read_geometry(dataset)
            own_files = [Path(name) for name in dataset.files if not name.endswith(".ovr")]
            self.version = " ".join(get_file_version(file) for file in own_files if file.is_file())
        check_size(path, 1, 1, self.band_count, MAX_FILE_BANDS)
        if math.prod(self.plane_shape) > MAX_SCENE_PIXELS:
            raise SegcrfError(f"{path} has over {MAX_SCENE_PIXELS // 10**9} gigapixels, which is the limit. Split it.")
        self._target: Scene | None = None

    @contextmanager
    def _open_dataset(self) -> Iterator[Any]:
        with (
            report_decoding_errors(self.path),
            rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE_BYTES),
            rasterio.open(self.path) as dataset,
        ):
            yield dataset

    @property
    def affine(self) -> Affine:
        return Affine(*self.geometry.transform) if self.geometry.transform else Affine.identity()

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The lowest x and y, then the highest."""
        return compute_bounds(self.affine, self.plane_shape)

    @cached_property
    def _has_alpha(self) -> bool:
        """Writers tag a near-infrared band as alpha by default, so the values must agree with the tag."""
        with self._open_dataset() as dataset:
            if dataset.count not in (2, 4) or dataset.colorinterp[-1] != ColorInterp.alpha:
                return False
            sample = dataset.read(out_shape=(dataset.count, *(min(length, 512) for length in dataset.shape)))
        return count_data_bands(np.moveaxis(sample, 0, 2)) < self.band_count

    def read_stored(self, index: int, window: Window | None = None) -> Raster:
        bounds = RasterWindow.from_slices(*(window or Tile.from_shape(self.plane_shape).core))
        check_size(self.path, bounds.height, bounds.width, self.band_count, MAX_FILE_BANDS)
        with self._open_dataset() as dataset:
            pixels, is_valid = self._read_window(dataset, bounds)
            palette = None
            if dataset.colorinterp == (ColorInterp.palette,) and pixels.dtype == np.uint8:
                palette = np.array(list(dataset.colormap(1).values()), np.uint8)
                palette[:, 3] = 255  # GDAL makes the nodata value's entry transparent
            is_rgb = dataset.colorinterp[0] == ColorInterp.red
        if self.nodata_value is not None:
            is_valid &= find_valid_pixels(pixels, self.nodata_value)
        if self._has_alpha:
            is_valid &= pixels[..., -1] != 0
        return Raster(pixels, is_valid, self.nodata_value, palette, is_rgb=is_rgb, has_alpha=self._has_alpha)

    def _read_window(self, dataset: Any, bounds: RasterWindow) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels (h, w, B), and bool (h, w): where they are inside the file and its validity mask."""
        dtype = np.result_type(*dataset.dtypes)
        if self._target is not None:
            height, width = self._target.plane_shape
            crs = self._target.geometry.crs or self.geometry.crs or "EPSG:3857"  # without any, only transforms count
            grid = {"crs": crs, "transform": self._target.affine, "height": height, "width": width}
            with WarpedVRT(
                dataset, src_crs=self.geometry.crs or crs, src_nodata=None, nodata=np.nan, dtype="float64", **grid
            ) as warped:
                values = np.moveaxis(warped.read(window=bounds), 0, 2)
            return np.nan_to_num(values).astype(dtype), ~np.isnan(values[..., 0])
        if len(set(dataset.dtypes)) == 1:
            bands = dataset.read(window=bounds)
        else:
            bands = np.stack([dataset.read(band, window=bounds) for band in dataset.indexes])
        is_valid = np.ones(bands.shape[1:], bool)
        if dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
            is_valid = dataset.read_masks(1, window=bounds) != 0
        return np.ascontiguousarray(np.moveaxis(bands, 0, 2)), is_valid

    def align_labels(self, labels: Volume) -> Volume:
        """Resample a georeferenced label raster onto this scene. Pixels outside it are nodata."""
        if not (isinstance(labels, Scene) and labels.geometry.transform and self.geometry.transform):
            return super().align_labels(labels)
        own_crs = self.geometry.crs
        label_crs = labels.geometry.crs
        label_bounds = labels.bounds
        if own_crs and label_crs and rasterio.CRS.from_wkt(own_crs) != rasterio.CRS.from_wkt(label_crs):
            with report_decoding_errors(labels.path):
                label_bounds = transform_bounds(label_crs, own_crs, *label_bounds)
        elif labels.plane_shape == self.plane_shape and labels.affine == self.affine:
            return labels
        if disjoint_bounds(self.bounds, label_bounds):
            raise SegcrfError(self.format_outside_error(f"{labels.path} lies", label_bounds))
        labels = copy.copy(labels)
        labels._target = self
        labels.plane_shape = self.plane_shape
        return labels

    def format_outside_error(self, subject: str, bounds: tuple[float, ...]) -> str:
        """Return the message for labels whose `bounds`, in this scene's coordinates, miss it."""
        extents = ["x {0:.8g} to {2:.8g} and y {1:.8g} to {3:.8g}".format(*box) for box in (bounds, self.bounds)]
        return (
            f"{subject} outside the scene {self.path}: at {extents[0]}, while the scene covers {extents[1]}. "
            "Check that the labels belong to this scene, and that both files state the correct CRS."
        )

    def write_array(self, path: Path, array: np.ndarray, style: OutputStyle) -> None:
        with self._open_dataset() as source:
            position = {"crs": source.crs, "rpcs": source.rpcs}
            if self.geometry.transform:
                position["transform"] = source.transform
            elif source.gcps[0]:
                position["gcps"], position["crs"] = source.gcps
            tags = {key: value for key, value in source.tags().items() if key == "AREA_OR_POINT"}
        pixels = np.atleast_3d(array)
        height, width, band_count = pixels.shape
        layout = {"height": height, "width": width, "count": band_count, "dtype": pixels.dtype.name}
        storage = {"tiled": True, "blockxsize": _BLOCK_SIDE, "blockysize": _BLOCK_SIDE, "compress": "deflate"}
        with (
            rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE_BYTES, GDAL_PAM_ENABLED=False),
            rasterio.open(
                path, "w", "GTiff", nodata=style.nodata_value, bigtiff="if_safer", **position, **layout, **storage
            ) as dataset,
        ):
            dataset.update_tags(**tags)
            dataset.update_tags(1, **{f"CLASS_{value}": name for value, name in (style.name_by_value or {}).items()})
            if style.palette is not None:
                dataset.write_colormap(1, dict(enumerate(map(tuple, style.palette.tolist()))))
            for strip_index, strip in enumerate(iterate_strips(pixels, _BLOCK_SIDE)):
                bounds = RasterWindow(0, strip_index * _BLOCK_SIDE, width, len(strip))
                dataset.write(np.moveaxis(strip, 2, 0), window=bounds)


def compute_bounds(affine: Affine, shape: tuple[int, int]) -> tuple[float, float, float, float]:
    """Return the lowest x and y, then the highest, of a grid of `shape` (H, W), which may be rotated."""
    xs, ys = zip(*(affine @ (column, row) for row in (0, shape[0]) for column in (0, shape[1])), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _read_geometry(dataset: Any) -> Geometry:
    if dataset.transform.is_identity:  # what rasterio reports for a file without a transform
        return Geometry()
    a, b, c, d, e, f = dataset.transform[:6]
    unit = None
    if dataset.crs:
        unit = "degree" if dataset.crs.is_geographic else _UNITS.get(dataset.crs.linear_units, dataset.crs.linear_units)
    crs = dataset.crs.to_wkt() if dataset.crs else None
    return Geometry("YX", (math.hypot(b, e), math.hypot(a, d)), unit, (a, b, c, d, e, f), crs)

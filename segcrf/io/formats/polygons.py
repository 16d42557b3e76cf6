"""Polygons in a Shapefile, a GeoPackage or GeoJSON, as a label raster on an image's grid."""

import hashlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio import Affine
from rasterio.features import rasterize
from rasterio.warp import transform_geom

from segcrf.imaging.tiling import Tile, Window
from segcrf.io.decoding import report_decoding_errors
from segcrf.io.formats.scene import Scene, compute_bounds
from segcrf.io.raster import Raster
from segcrf.io.volume import Volume
from segcrf.runtime.errors import SegcrfError, format_list

_OUTSIDE = -1


@dataclass(frozen=True)
class FeatureTable:
    """A file's N features that have a geometry: shapely `geometries` (N,), and each column's values (N,)."""

    path: Path
    geometries: np.ndarray
    columns: dict[str, np.ndarray]
    crs: str | None


def list_layers(path: Path) -> list[str]:
    """Return the names of the layers that have geometries."""
    return [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type is not None]


def read_features(path: Path, layer: str | None) -> FeatureTable:
    with report_decoding_errors(path), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        layers = list_layers(path)
        if layer not in layers and (layer is not None or len(layers) > 1):
            raise SegcrfError(f"{path} has the layers {format_list(layers, 20)}. Choose with --set data.layer=NAME.")
        metadata, _, encoded, values = pyogrio.raw.read(path, layer or layers[0], force_2d=True)
        geometries = shapely.from_wkb(encoded, on_invalid="fix")
    has_geometry = ~(shapely.is_missing(geometries) | shapely.is_empty(geometries))
    if not has_geometry.any():
        raise SegcrfError(f"{path} has no polygons.")
    columns = {name: column[has_geometry] for name, column in zip(metadata["fields"], values, strict=True)}
    return FeatureTable(path, geometries[has_geometry], columns, metadata["crs"])


class PolygonLabels(Volume):
    """The `values` (N,) of the `features`, at the pixels of `image` whose centers they cover.

    The smaller of two overlapping polygons is on top. Other pixels are `background_value`, or nodata if that is None.
    On an image without a position, coordinates are pixels. `outside_count` is the number of features that miss it.
    """

    def __init__(self, features: FeatureTable, values: np.ndarray, image: Volume, background_value: int | None) -> None:
        super().__init__(features.path)
        if image.plane_count > 1:
            raise SegcrfError(f"{image.path} has {image.plane_count} planes, so it needs a label stack, not polygons.")
        self.band_count = 1
        self.plane_shape = image.plane_shape
        self.geometry = image.geometry
        self._background_value = background_value
        self._affine = image.affine if isinstance(image, Scene) else Affine.identity()
        geometries = _reproject_features(features, image)
        footprint = shapely.affinity.affine_transform(
            shapely.box(0, 0, *self.plane_shape[::-1]), self._affine.to_shapely()
        )
        is_inside = shapely.intersects(footprint, shapely.envelope(geometries))
        self.outside_count = int(np.count_nonzero(~is_inside))
        if not is_inside.any():
            subject = f"The polygons of {self.path} lie"
            if isinstance(image, Scene) and image.geometry.transform:
                raise SegcrfError(image.format_outside_error(subject, tuple(shapely.total_bounds(geometries))))
            raise SegcrfError(f"{subject} outside {image.path}, which has no transform that puts it on a map.")

        geometries = geometries[is_inside]
        areas = shapely.area(shapely.make_valid(geometries))  # the lobes of a self-crossing outline would cancel
        is_subpixel = (areas > 0) & (areas < abs(self._affine.determinant))
        # These may cover no pixel's center, so each also labels the pixel that it lies in.
        geometries = np.concatenate([geometries, shapely.point_on_surface(geometries[is_subpixel])])
        order = np.argsort(-np.concatenate([areas, areas[is_subpixel]]), kind="stable")
        self._geometries = geometries[order]
        self._values = np.concatenate([values[is_inside], values[is_inside][is_subpixel]])[order]
        self._bounds = shapely.bounds(self._geometries)
        content = b"".join([*shapely.to_wkb(self._geometries), self._values.tobytes(), repr(background_value).encode()])
        self.version = hashlib.sha256(content).hexdigest()[:32]

    def read_stored(self, index: int, window: Window | None = None) -> Raster:
        rows, columns = window or Tile.from_shape(self.plane_shape).core
        shape = rows.stop - rows.start, columns.stop - columns.start
        affine = self._affine @ Affine.translation(columns.start, rows.start)
        bounds = compute_bounds(affine, shape)
        is_near = np.all((self._bounds[:, :2] <= bounds[2:]) & (self._bounds[:, 2:] >= bounds[:2]), axis=1)
        values = np.full(shape, _OUTSIDE if self._background_value is None else self._background_value, np.int32)
        if is_near.any():
            shapes = zip(self._geometries[is_near], self._values[is_near].tolist(), strict=True)
            rasterize(shapes, out=values, transform=affine)
        return Raster(values[..., None], values != _OUTSIDE)


def _reproject_features(features: FeatureTable, image: Volume) -> np.ndarray:
    """Return the geometries (N,) in the image's CRS. If either file states none, they are assumed to share it."""
    crs = image.geometry.crs
    if crs is None or features.crs is None:
        return features.geometries
    with report_decoding_errors(features.path):
        source_crs = rasterio.CRS.from_user_input(features.crs)
        # GeoJSON without a `crs` member is read as longitude and latitude, even if it holds projected coordinates.
        is_misdeclared = source_crs.is_geographic and np.abs(shapely.total_bounds(features.geometries)).max() > 360
        if is_misdeclared or source_crs == rasterio.CRS.from_wkt(crs):
            return features.geometries
        try:
            reprojected: Any = transform_geom(source_crs, crs, list(features.geometries))
        except Exception as error:  # rasterio has no public class for PROJ's errors
            raise SegcrfError(
                f"The polygons of {features.path} lie outside the area that the CRS of {image.path} covers ({error}). "
                "Check the CRS that the polygons state, and that longitude comes before latitude."
            ) from None
        return np.array([shapely.geometry.shape(geometry) for geometry in reprojected])

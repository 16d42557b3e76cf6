"""The physical size and position of an image's pixels."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from segcrf.imaging.class_maps import resample_bilinear
from segcrf.io.geometry import Geometry

type Affine = tuple[tuple[float, ...], ...]
"""A volume's 4x4 matrix from the indices (column, row, plane, 1) to world coordinates, as in NIfTI."""

_GEOCENTRIC_CRS = "EPSG:4978"
_AREA_SAMPLE_COUNT = 65
"""Ground areas are computed at this many pixels along each side of a window, and interpolated between them."""


@dataclass(frozen=True)
class Calibration:
    """Converts pixel counts and indices to the physical units of a `geometry`."""

    geometry: Geometry = field(default_factory=Geometry)
    affine: Affine | None = None

    @property
    def is_calibrated(self) -> bool:
        return self.geometry.spacing is not None or self.geometry.transform is not None

    @cached_property
    def has_ground_areas(self) -> bool:
        """Whether the image is a map in a projected or geographic CRS."""
        if self.geometry.transform is None or self.geometry.crs is None:
            return False
        from rasterio.crs import CRS

        crs = CRS.from_user_input(self.geometry.crs)
        return crs.is_projected or crs.is_geographic

    def get_pixel_size(self) -> tuple[float | None, str]:
        """Return the area or volume of one pixel, and its unit. It is None in a geographic CRS, where it varies."""
        if self.geometry.transform is not None:
            a, b, _, d, e, _ = self.geometry.transform
            grid_area = abs(a * e - b * d)
            if not self.has_ground_areas:
                return grid_area, f"{self.geometry.unit or 'unit'}^2"
            from rasterio.crs import CRS

            crs = CRS.from_user_input(self.geometry.crs)
            return None if crs.is_geographic else grid_area * crs.linear_units_factor[1] ** 2, "m^2"
        if self.geometry.spacing is None:
            return 1, "pixel"
        size = math.prod(self.geometry.spacing)
        if self.affine is not None and len(self.geometry.spacing) == 3:  # a sheared voxel is smaller than that product
            size = abs(float(np.linalg.det(np.array(self.affine)[:3, :3])))
        return size, f"{self.geometry.unit or 'unit'}^{len(self.geometry.spacing)}"

    def convert_to_world(self, indices: np.ndarray) -> np.ndarray:
        """Return the float64 world coordinates (N, D) of the pixel centers at `indices` (N, D). Both have x first."""
        dimension_count = indices.shape[1]
        if self.geometry.transform is not None:
            matrix = np.reshape(self.geometry.transform, (2, 3))
            return (indices + 0.5) @ matrix[:, :2].T + matrix[:, 2]
        if self.affine is not None:
            matrix = np.array(self.affine)[:dimension_count]
            return indices @ matrix[:, :dimension_count].T + matrix[:, 3]
        return indices * np.array(self.geometry.spacing or (1,))[::-1]

    def compute_ground_areas(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the area of each pixel of a map's window on the WGS 84 ellipsoid, float32 (h, w) in square meters.

        It is NaN where the CRS cannot be converted, as for a map of another planet.
        """
        from rasterio.warp import transform

        xs, ys = np.meshgrid(*(np.linspace(span.start, span.stop - 1, _AREA_SAMPLE_COUNT) for span in (columns, rows)))
        centers = np.column_stack([xs.ravel(), ys.ravel()])
        side_midpoints = centers + np.array([[-0.5, 0], [0.5, 0], [0, -0.5], [0, 0.5]])[:, None]
        map_xs, map_ys = self.convert_to_world(side_midpoints.reshape(-1, 2)).T
        try:
            points = np.transpose(transform(self.geometry.crs, _GEOCENTRIC_CRS, map_xs, map_ys, np.zeros(len(map_xs))))
        except Exception:  # rasterio's types for GDAL's errors are private
            points = np.full((len(map_xs), 3), np.nan)
        left, right, top, bottom = np.where(np.isfinite(points), points, np.nan).reshape(4, *xs.shape, 3)
        areas = np.linalg.norm(np.cross(right - left, bottom - top), axis=-1, keepdims=True)
        ys, xs = (np.linspace(0, _AREA_SAMPLE_COUNT - 1, span.stop - span.start) for span in (rows, columns))
        return resample_bilinear(areas.astype(np.float32), ys, xs)[..., 0]


UNCALIBRATED = Calibration()

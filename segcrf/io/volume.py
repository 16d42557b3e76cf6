"""`Volume`, the interface of files that are read plane by plane or window by window."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segcrf.imaging.tiling import Window
from segcrf.io.decoding import get_file_version
from segcrf.io.geometry import Geometry
from segcrf.io.images import convert_to_image
from segcrf.io.masks import RawMask, convert_to_mask
from segcrf.io.raster import Raster
from segcrf.runtime.errors import SegcrfError


@dataclass(frozen=True)
class OutputStyle:
    """What a written file says about its values. `palette` is uint8 (256, 3), for uint8 values."""

    nodata_value: int | None = None
    palette: np.ndarray | None = None
    name_by_value: dict[int, str] | None = None


class Volume(ABC):
    """A stack, a medical volume or a scene on a map: one or more planes of `plane_shape` (H, W), read on demand.

    Planes are numbered by time point, and within one by depth. `band_count` is the stored number, with any alpha band.
    A volume holds no open file, so it can be pickled and used from several threads.
    """

    band_count: int
    plane_shape: tuple[int, int]
    geometry: Geometry
    time_count = 1
    depth_count = 1
    nodata_value: float | None = None
    output_suffix = ".tif"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = get_file_version(path)

    @property
    def plane_count(self) -> int:
        return self.time_count * self.depth_count

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each of ``geometry.axes``."""
        lengths = dict(zip("TZYX", (self.time_count, self.depth_count, *self.plane_shape), strict=True))
        return tuple(lengths[axis] for axis in self.geometry.axes)

    @property
    def value_count(self) -> int:
        """The number of values in one plane."""
        return math.prod(self.plane_shape) * self.band_count

    def read_image(self, index: int, window: Window | None = None) -> Raster:
        """Return a `window` of the plane `index`, or all of it, as `read_image` returns a file."""
        return convert_to_image(replace(self.read_stored(index, window), geometry=self.geometry), self.path)

    def read_mask(self, index: int, window: Window | None = None) -> RawMask:
        return convert_to_mask(self.read_stored(index, window), self.path)

    @abstractmethod
    def read_stored(self, index: int, window: Window | None = None) -> Raster:
        """Return the stored values, as `read_raster` does."""

    def align_labels(self, labels: Volume) -> Volume:
        """Return `labels` on this volume's grid, or raise an error that says how the grids differ."""
        if labels.plane_shape != self.plane_shape:
            raise SegcrfError(
                f"{self.path} is {_format_size(self.plane_shape)}, but {labels.path} is "
                f"{_format_size(labels.plane_shape)}. Make them the same size."
            )
        if labels.plane_count != self.plane_count:
            raise SegcrfError(
                f"{self.path} has {self.plane_count} plane(s) of {self.band_count} band(s), but {labels.path} has "
                f"{labels.plane_count} plane(s). A label stack needs every plane of the image: leave those that are "
                "not painted at 0. If the image's pages are bands, pass --set data.pages=bands."
            )
        if min(labels.time_count, labels.depth_count) > 1 and labels.depth_count != self.depth_count:
            raise SegcrfError(
                f"{self.path} has {self.time_count} time point(s) of {self.depth_count} slice(s), but {labels.path} "
                f"has {labels.time_count} of {labels.depth_count}. Give them the same axes."
            )
        return labels

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """`shape` as the file stores it, the slowest axis first. Outputs and measurements have these axes."""
        return self.shape

    def to_stored_box(self, index: int, window: Window) -> tuple[slice, ...]:
        """Return the slices of `stored_shape` that a `window` of the plane `index` covers."""
        positions = dict(zip("TZ", divmod(index, self.depth_count), strict=True))
        return *(slice(positions[axis], positions[axis] + 1) for axis in self.geometry.axes[:-2]), *window

    def to_stored_axes(self, values: np.ndarray) -> np.ndarray:
        """Return a view of one window's `values` (h, w, ...), of any dtype, that fits its `to_stored_box`."""
        return np.expand_dims(values, tuple(range(len(self.geometry.axes) - 2)))

    def write_array(self, path: Path, array: np.ndarray, style: OutputStyle) -> None:
        """Write integers of `stored_shape`, or uint8 RGB with one more axis, in this file's format and geometry."""
        raise NotImplementedError


def _format_size(shape: tuple[int, int]) -> str:
    return f"{shape[1]}×{shape[0]}"


def has_isolated_planes(is_painted: np.ndarray) -> bool:
    """Return whether most of the planes where bool `is_painted` (N,) holds have no painted neighbor."""
    padded = np.pad(is_painted, 1)
    is_isolated = is_painted & ~padded[:-2] & ~padded[2:]
    return len(is_painted) > 1 and bool(2 * np.count_nonzero(is_isolated) > np.count_nonzero(is_painted))

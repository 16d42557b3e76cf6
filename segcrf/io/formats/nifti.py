"""NIfTI volumes, in one orientation whatever the order of their stored axes."""

import copy
import gzip
import itertools
import math
import threading
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations

from segcrf.imaging.tiling import Window
from segcrf.io.decoding import report_decoding_errors
from segcrf.io.geometry import Geometry
from segcrf.io.raster import Raster
from segcrf.io.scratch import iterate_strips
from segcrf.io.volume import OutputStyle, Volume, has_isolated_planes
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_VOXELS

_AXIS_CODES = (("S", "P", "R"), ("A", "I", "R"), ("R", "I", "P"))
"""The directions of the slices, rows and columns of axial, coronal and sagittal planes."""
_MIN_ANISOTROPY = 1.5
_MAX_GRID_ERROR = 0.1
"""The distance in voxels by which two grids may differ at any corner, as rounding in a header makes them."""
_RGB_DTYPE = np.dtype([("R", "u1"), ("G", "u1"), ("B", "u1")])
_UNITS = {"meter": "m", "micron": "um"}

_MAX_CACHED_BYTES = 2**30
_CACHE_LOCK = threading.Lock()
_voxel_cache: dict[tuple[Path, str], np.ndarray] = {}


class NiftiVolume(Volume):
    """Planes are axial, or across the axis with the widest spacing if the voxels are anisotropic.

    A fourth axis is time unless `has_band_axis`. A fifth axis is always bands. Images are read as float32.
    """

    output_suffix = ".nii.gz"

    def __init__(self, path: Path, has_band_axis: bool = False) -> None:
        super().__init__(path)
        with report_decoding_errors(path):
            image: Any = nibabel.load(path)
            self._header = image.header
            self.affine = image.affine
            self._scale = abs(float(image.dataobj.slope))
            self._spatial_shape = (*image.shape, 1, 1)[:3]
            self._orientation = _choose_orientation(self.affine)
        if not 0 < math.prod(image.shape) <= MAX_VOXELS:
            raise SegcrfError(f"{path} has the shape {image.shape}; the limit is {MAX_VOXELS:,} values. Split it.")
        self.time_count = 1 if has_band_axis else math.prod(image.shape[3:4])
        self.band_count = math.prod(image.shape[3:]) // self.time_count
        if names := self._header.get_data_dtype().names:
            self.band_count *= len(names)
        stored_axes = np.argsort(self._orientation[:, 0])
        self.depth_count, height, width = (self._spatial_shape[axis] for axis in stored_axes)
        self.plane_shape = height, width
        spacing = tuple(nibabel.affines.voxel_sizes(self.affine)[stored_axes].tolist())
        unit = _UNITS.get(self._header.get_xyzt_units()[0], "mm")
        self.geometry = Geometry(
            "TZYX" if self.time_count > 1 else "ZYX", spacing, unit, affine=tuple(map(tuple, self.affine.tolist()))
        )
        self._is_mask = False
        self._is_painted: tuple[int, np.ndarray] | None = None

    def _get_voxels(self) -> np.ndarray:
        """Return (T, Z, H, W, B), in the stored dtype or as float32 if the file has a scale factor."""
        voxels = _load_voxels(self.path, self.version).reshape(*self._spatial_shape, self.time_count, -1, order="F")
        return np.moveaxis(orientations.apply_orientation(voxels, self._orientation), 3, 0)

    def read_stored(self, index: int, window: Window | None = None) -> Raster:
        pixels = self._get_voxels()[divmod(index, self.depth_count)][window or ...]
        if not self._is_mask:
            return Raster(pixels.astype(np.float32, order="C"), is_rgb=False, has_alpha=False)
        is_valid = None
        if self._is_painted is not None:
            axis, is_painted = self._is_painted
            is_valid = np.broadcast_to(np.expand_dims(is_painted, 1 - axis), self.plane_shape)[window or ...]
        return Raster(self._round_labels(pixels), is_valid, is_rgb=False, has_alpha=False)

    def _round_labels(self, values: np.ndarray) -> np.ndarray:
        """Undo the error that a scale factor leaves in integer `values` of any shape."""
        if values.dtype.kind != "f":
            return values
        rounded = np.rint(values)
        tolerance = max(self._scale if self._scale < 0.25 else 0, 1e-3)
        return np.where(np.abs(values - rounded) <= tolerance, rounded, values)

    def align_labels(self, labels: Volume) -> Volume:
        if not isinstance(labels, NiftiVolume):
            raise SegcrfError(f"{labels.path} has no affine that aligns it with {self.path}. Save it as NIfTI.")
        labels = copy.copy(labels)
        labels._is_mask = True
        labels._orientation = self._find_label_orientation(labels)
        labels.depth_count = self.depth_count
        labels.plane_shape = self.plane_shape
        return super().align_labels(labels)

    def _find_label_orientation(self, labels: NiftiVolume) -> np.ndarray:
        """Return the orientation (3, 2) that puts each voxel of `labels` on this volume's voxel at its position."""
        affine = self.affine @ orientations.inv_ornt_aff(self._orientation, self._spatial_shape)
        orientation = orientations.io_orientation(np.linalg.solve(affine, labels.affine))
        label_affine = labels.affine @ orientations.inv_ornt_aff(orientation, labels._spatial_shape)
        shape = self.depth_count, *self.plane_shape
        label_shape = tuple(labels._spatial_shape[axis] for axis in np.argsort(orientation[:, 0]))
        corners = np.array(list(itertools.product(*((0, length - 1) for length in shape))))
        offsets = nibabel.affines.apply_affine(np.linalg.solve(affine, label_affine), corners) - corners
        if label_shape != shape:
            cause = f"their shapes are {self._spatial_shape} and {labels._spatial_shape}"
        elif np.abs(offsets).max() > _MAX_GRID_ERROR:
            cause = f"their affines differ by up to {np.abs(offsets).max():.3g} voxels"
        else:
            return orientation
        raise SegcrfError(
            f"{self.path} and {labels.path} are on different grids: {cause}. Resample the labels onto the image with "
            "nearest-neighbor interpolation, or save them with the image's affine."
        )

    def exclude_unpainted_cross_sections(self) -> None:
        """If these labels were painted on isolated planes that cross ours, make the voxels between them nodata."""
        is_nonzero = np.any(self._round_labels(self._get_voxels()) != 0, axis=(0, 4))
        if has_isolated_planes(is_nonzero.any(axis=(1, 2))):
            return
        for axis, is_painted in enumerate([is_nonzero.any(axis=(0, 2)), is_nonzero.any(axis=(0, 1))]):
            if has_isolated_planes(is_painted):
                self._is_painted = axis, is_painted
                self.version += f" painted across axis {axis}"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return *self.shape[:-3], *self._spatial_shape[::-1]

    def to_stored_box(self, index: int, window: Window) -> tuple[slice, ...]:
        box = super().to_stored_box(index, window)
        spans = []
        for (axis, direction), length in zip(self._orientation.astype(int).tolist(), self._spatial_shape, strict=True):
            span = box[axis - 3]
            spans.append(span if direction > 0 else slice(length - span.stop, length - span.start))
        return *box[:-3], *spans[::-1]

    def to_stored_axes(self, values: np.ndarray) -> np.ndarray:
        axes, directions = self._orientation.astype(int).T
        flipped = np.flip(values[None], axes[directions < 0].tolist())
        stored = np.moveaxis(flipped, axes[::-1].tolist(), range(3))
        return stored[None] if self.time_count > 1 else stored

    def write_array(self, path: Path, array: np.ndarray, style: OutputStyle) -> None:
        voxels = array.view(_RGB_DTYPE)[..., 0] if array.ndim > len(self.shape) else array
        header = type(self._header)()
        header.set_data_dtype(voxels.dtype)
        header.set_data_shape(voxels.shape[::-1][: len(self._header.get_data_shape())])
        header.set_slope_inter(1, 0)
        # Only the geometry is copied, since the other fields describe the image's values or identify the patient.
        for key in header:
            if key.startswith(("qform", "sform", "quatern", "qoffset", "srow", "pixdim", "xyzt_units", "toffset")):
                header[key] = self._header[key]
        if style.name_by_value is not None:
            header.set_intent("label")
        with path.open("wb") as raw_file, gzip.GzipFile("", "wb", 6, raw_file, mtime=0) as file:
            header.write_to(file)
            for strip in iterate_strips(voxels, 1):
                file.write(strip.astype(header.get_data_dtype()).tobytes())


def _choose_orientation(affine: np.ndarray) -> np.ndarray:
    """Return nibabel's orientation (3, 2) from the stored axes of `affine` (4, 4) to slices, rows and columns."""
    stored = orientations.io_orientation(affine)
    if np.isnan(stored).any():
        raise ValueError("its affine is singular")
    spacing = nibabel.affines.voxel_sizes(affine)
    slice_direction = int(stored[spacing.argmax(), 0]) if spacing.max() > _MIN_ANISOTROPY * np.median(spacing) else 2
    return orientations.ornt_transform(stored, orientations.axcodes2ornt(_AXIS_CODES[2 - slice_direction]))


def _load_voxels(path: Path, version: str) -> np.ndarray:
    """Return a file's array, with any colors as a last axis. gzip has no random access, so recent files are cached."""
    key = path, version
    with _CACHE_LOCK:
        voxels = _voxel_cache.pop(key, None)
        if voxels is None:
            with report_decoding_errors(path):
                proxy = nibabel.load(path, mmap=False).dataobj  # type: ignore[attr-defined]
                voxels = np.asarray(proxy, None if (proxy.slope, proxy.inter) == (1, 0) else np.float32)
            if voxels.dtype.names:
                voxels = np.asfortranarray(np.stack([voxels[name] for name in voxels.dtype.names], axis=-1))
            if voxels.dtype.kind not in "uif":
                raise SegcrfError(f"{path} holds {voxels.dtype} values. Save their magnitude.")
        _voxel_cache[key] = voxels
        # An image and its labels are read in turns, so two files always stay.
        while len(_voxel_cache) > 2 and sum(array.nbytes for array in _voxel_cache.values()) > _MAX_CACHED_BYTES:
            del _voxel_cache[next(iter(_voxel_cache))]
        return voxels

"""Fill an export's directory, ``DIR/FORMAT``, from the windows of each image."""

import math
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from segcrf.datasets.sources import list_visible_files, normalize_filename
from segcrf.imaging.components import Box
from segcrf.io.exports import EXPORTS, images
from segcrf.io.exports.definition import ExportedPlane, LabelFile
from segcrf.io.geometry import Geometry
from segcrf.io.legend import Legend
from segcrf.io.receipts import check_receipt
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.files import remove_stale_temporary_files
from segcrf.runtime.limits import MAX_PIXELS
from segcrf.runtime.shards import Shard

_PLANE_SUFFIX = re.compile(r"(__[tz][0-9]{4,})+$")


@dataclass(frozen=True)
class Export:
    """The export of one shard's images, in the format `format_name`, to the absolute path `directory`."""

    format_name: str
    directory: Path
    legend: Legend
    shard: Shard | None

    def check_outputs(self, names: Sequence[str]) -> None:
        """Raise an error if the images with the output `names` cannot be exported, or that would destroy a file."""
        if self.format_name not in EXPORTS:
            raise SegcrfError(f"--export must be one of {', '.join(EXPORTS)}, got {self.format_name}.")
        export_format = EXPORTS[self.format_name]
        if export_format.is_for_maps and find_spec("rasterio") is None:
            raise SegcrfError(
                f"--export {self.format_name} needs rasterio. In segcrf's checkout, run: uv pip install '.[geo]'"
            )
        name_by_key: dict[str, str] = {}
        for name in names:
            if normalize_filename(name).startswith(f"{self.format_name}/"):
                raise SegcrfError(f"The labels of {name} would be written into {self.directory}. Rename its directory.")
            first_name = name_by_key.setdefault(normalize_filename(_flatten_name(name)), name)
            if first_name != name:
                raise SegcrfError(f"{first_name} and {name} would both be exported as {_flatten_name(name)}.")

        paths = list_visible_files(self.directory)
        for path in paths:
            if name_by_key.keys() & map(normalize_filename, (path.stem, _PLANE_SUFFIX.sub("", path.stem))):
                check_receipt(path)
        if export_format.get_index_path is not None:
            check_receipt(export_format.get_index_path(self.directory, self.shard))
        remove_stale_temporary_files(paths)

    def write_index(self, entries: Sequence[Any]) -> None:
        """Write the file that describes all planes, given each one's entry."""
        export_format = EXPORTS[self.format_name]
        if entries and export_format.get_index_path is not None and export_format.write_index is not None:
            export_format.write_index(export_format.get_index_path(self.directory, self.shard), self.legend, entries)


@dataclass
class _PendingPlane:
    label_file: LabelFile
    pixels: np.ndarray | None
    """(H, W, B), or None if the image's file is copied."""
    missing_pixel_count: int


class ImageExporter:
    """Exports each plane of one image as soon as all its windows have arrived. `entries` collects their entries."""

    def __init__(
        self,
        export: Export,
        temporary_directory: Path,
        name: str,
        input_path: Path,
        shape: tuple[int, ...],
        geometry: Geometry,
    ) -> None:
        self.entries: list[Any] = []
        self._export = export
        self._format = EXPORTS[export.format_name]
        self._temporary_directory = temporary_directory
        self._name = _flatten_name(name)
        self._input_path = input_path
        self._plane_shape = shape[-2], shape[-1]
        self._stack_axes = geometry.axes[:-2].lower()
        self._geometry = geometry
        self._pending_planes: dict[tuple[int, ...], _PendingPlane] = {}
        self._copy_image = None
        if geometry.axes == "YX" and self._format.is_for_maps and geometry.transform is not None:
            self._copy_image = images.copy_scene
        elif math.prod(self._plane_shape) > MAX_PIXELS:
            raise SegcrfError(
                f"{input_path} has more than {MAX_PIXELS:,} pixels, the limit of --export {export.format_name}. "
                "A georeferenced scene of any size can be exported as geojson."
            )
        elif not self._format.is_for_maps and images.is_portable_jpeg(input_path):
            self._copy_image = images.copy_jpeg

    def add_window(self, window: Box, labels: np.ndarray, pixels: np.ndarray) -> None:
        """Add uint8 `labels` (..., h, w), which are `UNLABELED` at nodata, and `pixels` (..., h, w, B)."""
        for local_index in np.ndindex(labels.shape[:-2]):
            plane_index = tuple(span.start + offset for span, offset in zip(window, local_index, strict=False))
            if plane_index not in self._pending_planes:
                self._pending_planes[plane_index] = _PendingPlane(
                    LabelFile(self._temporary_directory / f"{uuid.uuid4().hex}.pgm", self._plane_shape),
                    None if self._copy_image else np.empty((*self._plane_shape, pixels.shape[-1]), pixels.dtype),
                    math.prod(self._plane_shape),
                )
            pending = self._pending_planes[plane_index]
            pending.label_file.write_window(window[-2:], labels[local_index])
            if pending.pixels is not None:
                pending.pixels[window[-2:]] = pixels[local_index]
            pending.missing_pixel_count -= labels[local_index].size
            if pending.missing_pixel_count == 0:
                self._write_plane(plane_index, self._pending_planes.pop(plane_index))

    def _write_plane(self, plane_index: tuple[int, ...], pending: _PendingPlane) -> None:
        suffixes = [f"__{axis}{index:04}" for axis, index in zip(self._stack_axes, plane_index, strict=True)]
        name = self._name + "".join(suffixes)
        image_directory = self._export.directory / self._format.image_directory
        if self._copy_image is not None:
            image_path = self._copy_image(image_directory, name, self._input_path)
        else:
            assert pending.pixels is not None
            image_path = self._format.write_image(image_directory, name, pending.pixels)
        images.remove_other_copies(image_path)
        plane = ExportedPlane(name, image_path, pending.label_file, self._export.legend, self._geometry)
        self.entries.append(self._format.write_plane(self._export.directory, plane))
        pending.label_file.path.unlink()


def _flatten_name(name: str) -> str:
    """Replace the subdirectories in `name`, since tools give a meaning to some, such as "images"."""
    return name.replace("/", "__")

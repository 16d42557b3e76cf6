"""Recognize stacks, NIfTI volumes and scenes, and open each with its format's class."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from segcrf.imaging.tiling import Window
from segcrf.io.decoding import IMAGE_SUFFIXES, NIFTI_SUFFIXES, report_decoding_errors
from segcrf.io.geometry import Geometry
from segcrf.io.masks import RawMask, read_mask
from segcrf.io.raster import Raster
from segcrf.io.reader import MATRIX_READERS, is_tiff, read_raster
from segcrf.io.volume import Volume
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_FILE_BANDS

_POSITION_TAGS = ("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag")
_JPEG2000_POSITION_MARKERS = (bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03"), b"gml.root-instance")
"""The UUID of a GeoJP2 box, and the label of a GMLJP2 box."""
_JPEG2000_HEADER_SIZE = 2**16


@contextmanager
def report_missing_extra(extra: str, path: Path) -> Iterator[None]:
    """Convert a failed import to an error with the command that installs the `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SegcrfError(
            f"Reading {path} needs {error.name}. In segcrf's source directory, run: uv pip install '.[{extra}]'"
        ) from None


class PlainImage(Volume):
    """An ordinary image file as a volume of one plane, as the mask of a scene may be."""

    geometry = Geometry()

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        height, width, self.band_count = self._raster.pixels.shape
        self.plane_shape = height, width

    @cached_property
    def _raster(self) -> Raster:
        return read_raster(self.path, MAX_FILE_BANDS)

    def read_stored(self, index: int, window: Window | None = None) -> Raster:
        return self._raster if window is None else self._raster.crop_window(window)

    def read_mask(self, index: int, window: Window | None = None) -> RawMask:
        return read_mask(self.path) if window is None else super().read_mask(index, window)


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_SUFFIXES)


def is_scene(path: Path) -> bool:
    """Return whether `path` states a position on a map, or has a format that only rasterio may open."""
    suffix = path.suffix.lower()
    if is_nifti(path) or suffix in MATRIX_READERS:
        return False
    if _has_position_sidecar(path):
        return True
    with report_decoding_errors(path):
        if is_tiff(path):
            return bool(read_position_tags(path))
        if suffix == ".jp2":
            with path.open("rb") as file:
                header = file.read(_JPEG2000_HEADER_SIZE)
            return any(marker in header for marker in _JPEG2000_POSITION_MARKERS)
        if suffix in IMAGE_SUFFIXES:
            return False
        try:
            Image.open(path).close()
        except Image.UnidentifiedImageError:
            return True
    return False


def read_position_tags(path: Path) -> dict[str, Any]:
    """Return the GeoTIFF tags that give a TIFF's position, with those of its CRS and its size."""
    import tifffile  # slow to import

    with report_decoding_errors(path), tifffile.TiffFile(path) as file:
        tags = file.pages.first.tags
        if not any(name in tags for name in _POSITION_TAGS):
            return {}
        names = (*_POSITION_TAGS, "GeoKeyDirectoryTag", "GeoDoubleParamsTag", "ImageWidth", "ImageLength")
        return {name: np.ravel(tags.valueof(name)).tolist() for name in names}


def _has_position_sidecar(path: Path) -> bool:
    """Look for a world file, such as NAME.tfw, or a position in GDAL's NAME.tif.aux.xml."""
    suffix = path.suffix
    for world_suffix in (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld") if suffix else ():
        if any(path.with_suffix(spelling).is_file() for spelling in (world_suffix.lower(), world_suffix.upper())):
            return True
    auxiliary_path = path.with_name(f"{path.name}.aux.xml")
    return auxiliary_path.is_file() and any(tag in auxiliary_path.read_bytes() for tag in (b"<GeoTransform", b"<GCP"))


def open_volume(path: Path, has_band_pages: bool = False, is_mask: bool = False) -> Volume | None:
    """Open a stack, a NIfTI volume or a scene. Return None for an ordinary image, which `read_image` reads.

    With `has_band_pages`, a TIFF's pages or a NIfTI file's fourth axis are bands, and not planes.
    """
    with report_decoding_errors(path):
        path.stat()
    if is_nifti(path):
        with report_missing_extra("nifti", path):
            from segcrf.io.formats.nifti import NiftiVolume
        return NiftiVolume(path, has_band_pages)
    stack = None
    if not has_band_pages and is_tiff(path):
        from segcrf.io.formats.tiff_stack import TiffStack

        stack = TiffStack(path, has_channel_planes=is_mask)
    has_planes = stack is not None and stack.plane_count > 1
    if not is_scene(path):
        return stack if has_planes else None
    if has_planes:
        raise SegcrfError(f"{path} has a position on a map and several pages. Save its pages as bands, or as files.")
    with report_missing_extra("geo", path):
        from segcrf.io.formats.scene import Scene
    return Scene(path)


def open_volume_for_bands(path: Path, band_counts: Collection[int]) -> Volume | None:
    """Call `open_volume` for a model of `band_counts`. Pages are bands if only that gives such a count."""
    volume = open_volume(path)
    if volume is None or volume.band_count in band_counts:
        return volume
    page_count = volume.time_count if is_nifti(path) else volume.plane_count
    has_band_pages = page_count > 1 and volume.band_count * page_count in band_counts
    return open_volume(path, has_band_pages) if has_band_pages else volume

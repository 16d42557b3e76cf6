"""The pixel spacing in the metadata of ImageJ and OME-TIFF files."""

import math
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import tifffile

from segcrf.io.geometry import Geometry

_IMAGEJ_KEYS = ("spacing", "unit", "yunit", "zunit", "finterval", "fps", "tunit", "xorigin", "yorigin", "zorigin")
_MICROMETER_NAMES = ("micron", "microns", "micrometer", "µm", "μm", "\\u00b5m")
_METERS_BY_UNIT = {"pm": 1e-12, "Å": 1e-10, "nm": 1e-9, "um": 1e-6, "mm": 1e-3, "cm": 1e-2, "m": 1.0}


def read_calibration_metadata(file: tifffile.TiffFile) -> dict[str, Any]:
    """Return the calibration's entries, under the keys that tifffile's `metadata` argument takes."""
    if file.is_ome:
        pixels = None
        with suppress(ElementTree.ParseError):  # tifffile then reads the pages without their metadata
            pixels = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
        attributes = {} if pixels is None else pixels.attrib
        return {key: text for key, text in attributes.items() if key.startswith(("PhysicalSize", "TimeIncrement"))}
    return {key: value for key, value in (file.imagej_metadata or {}).items() if key in _IMAGEJ_KEYS}


def read_geometry(file: tifffile.TiffFile, axes: str) -> Geometry:
    """Return the geometry of `axes`. A resolution without ImageJ's unit is a printing size, and is ignored."""
    metadata = read_calibration_metadata(file)
    spatial_axes = axes.removeprefix("T")
    if file.is_ome:
        sizes = [float(metadata.get(f"PhysicalSize{axis}", 0)) for axis in spatial_axes]
        units = [metadata.get(f"PhysicalSize{axis}Unit", "um") for axis in spatial_axes]
    else:
        x_resolution, y_resolution = file.pages.first.resolution
        size_by_axis = {"Z": metadata.get("spacing", 1), "Y": 1 / (y_resolution or 1), "X": 1 / (x_resolution or 1)}
        sizes = [abs(float(size_by_axis[axis])) for axis in spatial_axes]
        units = [metadata.get(f"{axis.lower()}unit", metadata.get("unit", "pixel")) for axis in spatial_axes]
    units = ["um" if str(unit).lower() in _MICROMETER_NAMES else str(unit) for unit in units]
    unit = units[-1]
    is_uncalibrated = unit in ("", "pixel", "pixels")
    if not all(0 < size < math.inf for size in sizes) or (
        is_uncalibrated and not ("Z" in axes and "spacing" in metadata)
    ):
        return Geometry(axes)
    if set(units) <= _METERS_BY_UNIT.keys():
        sizes = [size * (_METERS_BY_UNIT[own] / _METERS_BY_UNIT[unit]) for size, own in zip(sizes, units, strict=True)]
    elif len(set(units)) > 1:
        return Geometry(axes)
    return Geometry(axes, tuple(sizes), None if is_uncalibrated else unit)

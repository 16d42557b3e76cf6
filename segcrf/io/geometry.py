"""Where an image's pixels lie in physical space: its calibration, or its position on a map."""

from dataclasses import dataclass

type Transform = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f), which put the corner of a pixel at x = a·column + b·row + c, y = d·column + e·row + f."""


@dataclass(frozen=True)
class Geometry:
    """The axes and the calibration of an image, a stack or a scene. None means that the file does not state a value."""

    axes: str = "YX"
    """The axes without the bands: "YX", "ZYX", "TYX" or "TZYX", for time, depth, rows and columns."""
    spacing: tuple[float, ...] | None = None
    """The distance between adjacent pixels along each of `axes` but T, in `unit`."""
    unit: str | None = None
    """Such as "um", "mm", "m" or "degree"."""
    transform: Transform | None = None
    crs: str | None = None
    """The coordinate reference system of `transform`, as well-known text (WKT)."""
    affine: tuple[tuple[float, ...], ...] | None = None
    """A NIfTI file's 4×4 matrix from its stored indices to world coordinates."""

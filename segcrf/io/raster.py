"""The result of reading a file: its pixels and their metadata."""

from dataclasses import dataclass, field, replace

import numpy as np

from segcrf.io.geometry import Geometry


@dataclass(frozen=True)
class Raster:
    """An image with its metadata. `pixels` is (H, W, B), in the file's own dtype."""

    pixels: np.ndarray
    is_valid: np.ndarray | None = None
    """bool (H, W), false at nodata pixels. None if every pixel is valid."""
    nodata_value: float | None = None
    """The value that the file declares as nodata."""
    palette: np.ndarray | None = None
    """uint8 (N, 4): the RGBA color of each value of a single band."""
    display_range: tuple[int, int] | None = None
    """The values that are displayed as black and as white, if they are not the limits of the dtype."""
    is_rgb: bool = True
    """False if the file says that its bands are not color channels."""
    has_alpha: bool | None = None
    """Whether the last band is opacity. None if only its values can tell."""
    is_lossy: bool = False
    geometry: Geometry = field(default_factory=Geometry)

    def crop_window(self, window: tuple[slice, slice]) -> Raster:
        """Return a view of the rows and columns in `window`. `geometry` remains that of the whole file."""
        is_valid = None if self.is_valid is None else self.is_valid[window]
        return replace(self, pixels=self.pixels[window], is_valid=is_valid)


def apply_orientation(array: np.ndarray, orientation: int, axes: tuple[int, int] = (0, 1)) -> np.ndarray:
    """Return an upright view of `array` (any shape and dtype), whose rows and columns are along `axes`.

    `orientation` is the value of the Orientation tag that EXIF and TIFF share, from 1 to 8.
    """
    row_axis, column_axis = axes
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(row_axis, column_axis)
    if orientation in (3, 4, 7, 8):
        array = np.flip(array, row_axis)
    if orientation in (2, 3, 6, 7):
        array = np.flip(array, column_axis)
    return array


def find_valid_pixels(pixels: np.ndarray, nodata_value: float) -> np.ndarray:
    """Return bool (H, W) for `pixels` (H, W, B) of any dtype."""
    with np.errstate(over="ignore"):
        is_data = pixels != nodata_value
    # 0 and any 8-bit value also occur as measurements in single bands, such as the blue of a yellow pixel.
    is_ordinary_value = nodata_value == 0 or pixels.dtype == np.uint8
    return np.any(is_data, axis=2) if is_ordinary_value else np.all(is_data, axis=2)

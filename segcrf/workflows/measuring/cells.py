"""The columns of the tables, and the text of their cells."""

import math
from collections.abc import Iterable

from segcrf.workflows.measuring.calibration import Calibration

type Row = dict[str, str]

_COLUMN_ORDER = (
    *("image", "object", "class", "pixels", "share", "time", "area", "volume", "unit", "ground_area"),
    *(f"{prefix}_{axis}" for prefix in ("centroid", "world", "min", "max") for axis in "xyz"),
    "mean_confidence",
)
BAND_COLUMN_PREFIX = "mean_band_"


def sort_columns(names: Iterable[str]) -> list[str]:
    """Return the distinct column `names` in the order of a table. The bands' means come last."""
    distinct_names = set(names)
    band_count = sum(name.startswith(BAND_COLUMN_PREFIX) for name in distinct_names)
    band_names = [f"{BAND_COLUMN_PREFIX}{band + 1}" for band in range(band_count)]
    return [name for name in _COLUMN_ORDER if name in distinct_names] + band_names


def format_cell(name: str) -> str:
    """Make `name` safe as a cell. Spreadsheets run one that starts like a formula, unless an apostrophe comes first."""
    name = name.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name


def format_number(value: float, digit_count: int = 10) -> str:
    """Format `value` with up to `digit_count` significant digits. An unknown value is an empty cell."""
    return f"{value:.{digit_count}g}" if math.isfinite(value) else ""


class SizeFormatter:
    """Formats the physical size of a set of pixels in an image with `dimension_count` spatial axes."""

    def __init__(self, calibration: Calibration, dimension_count: int) -> None:
        self._pixel_size, self._unit = calibration.get_pixel_size()
        self._has_ground_areas = calibration.has_ground_areas
        self._column = "volume" if dimension_count == 3 else "area"

    def format_size(self, pixel_count: int, ground_area: float) -> Row:
        """Return the cells for `pixel_count` pixels. `ground_area` is used only for a map."""
        row = {"unit": format_cell(self._unit)}
        if self._has_ground_areas:
            row["ground_area"] = format_number(ground_area, 7)
        if self._pixel_size is None:
            row[self._column] = row["ground_area"]
        else:
            row[self._column] = format_number(pixel_count * self._pixel_size)
        return row

"""The rows of objects.csv for one image. An object is a connected component of one class."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from segcrf.imaging.components import Box, Components, ComponentTracker
from segcrf.workflows.measuring.calibration import Calibration
from segcrf.workflows.measuring.cells import BAND_COLUMN_PREFIX, Row, SizeFormatter, format_cell, format_number


class ObjectRowWriter:
    """Appends each object of an image of the spatial `shape` to the CSV file at `path`, as soon as it is complete."""

    def __init__(
        self, path: Path, image_name: str, class_names: Sequence[str], shape: tuple[int, ...], calibration: Calibration
    ) -> None:
        self._path = path
        self._image_cell = format_cell(image_name)
        self._class_cells = [format_cell(name) for name in class_names]
        self._shape = shape
        self._calibration = calibration
        self._size_formatter = SizeFormatter(calibration, len(shape))
        self._trackers: dict[int | None, ComponentTracker] = {}
        self._object_count = 0

    def add_window(
        self,
        time_index: int | None,
        window: Box,
        labels: np.ndarray,
        confidence: np.ndarray,
        pixels: np.ndarray,
        is_valid: np.ndarray | None,
        ground_areas: np.ndarray | None,
    ) -> None:
        """Add a spatial `window` of one time point. `pixels` is (..., B), and the other arrays have its shape."""
        if ground_areas is None:
            ground_areas = np.broadcast_to(np.uint8(0), labels.shape)
        tracker = self._trackers.setdefault(time_index, ComponentTracker(self._shape))
        values = [ground_areas, confidence, *np.moveaxis(pixels, -1, 0)]
        components = tracker.add_window(window, labels, values, is_valid)
        with self._path.open("a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            for row in self._format_rows(components, time_index):
                if self._object_count == 0:
                    writer.writerow(["object", *row])
                self._object_count += 1
                writer.writerow([self._object_count, *row.values()])

    def _format_rows(self, components: Components, time_index: int | None) -> Iterator[Row]:
        pixel_counts = components.pixel_counts[:, None]
        centroids = components.coordinate_sums[:, ::-1] / pixel_counts
        coordinates = {
            "centroid": centroids,
            "min": components.min_coordinates[:, ::-1],
            "max": components.max_coordinates[:, ::-1],
        }
        if self._calibration.is_calibrated:
            coordinates["world"] = self._calibration.convert_to_world(centroids)
        means = components.value_sums[:, 1:] / pixel_counts
        for index, label in enumerate(components.labels):
            pixel_count = int(components.pixel_counts[index])
            row = {"image": self._image_cell, "class": self._class_cells[label], "pixels": str(pixel_count)}
            if time_index is not None:
                row["time"] = str(time_index)
            row |= self._size_formatter.format_size(pixel_count, components.value_sums[index, 0])
            for prefix, points in coordinates.items():
                for axis, value in zip("xyz", points[index].tolist(), strict=False):
                    row[f"{prefix}_{axis}"] = format_number(value)
            mean_confidence, *band_means = means[index].tolist()
            row["mean_confidence"] = format_number(mean_confidence, 6)
            for band, mean in enumerate(band_means, 1):
                row[f"{BAND_COLUMN_PREFIX}{band}"] = format_number(mean, 7)
            yield row

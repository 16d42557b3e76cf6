"""Measure one image while its probabilities pass, window by window, to the writer."""

import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segcrf.imaging.components import Box
from segcrf.io.geometry import Geometry
from segcrf.io.legend import Legend
from segcrf.io.masks import count_values
from segcrf.runtime.limits import UNLABELED
from segcrf.workflows.areas import ImageSummary, compute_area_digest
from segcrf.workflows.measuring.calibration import Affine, Calibration
from segcrf.workflows.measuring.cells import Row, SizeFormatter, format_cell
from segcrf.workflows.measuring.exporting import Export, ImageExporter
from segcrf.workflows.measuring.objects import ObjectRowWriter

type WindowReader = Callable[[Box], tuple[np.ndarray, np.ndarray | None]]
"""Returns a window's pixels (..., B) as the user's file has them, and its bool validity mask (...) or None."""


@dataclass(frozen=True)
class RecordingSettings:
    """What to record of each image of a batch. Files that only the batch reads go into `temporary_directory`."""

    legend: Legend
    model_digest: str
    temporary_directory: Path
    with_areas: bool = False
    with_objects: bool = False
    export: Export | None = None


class ImageRecording:
    """The measurements of the image at `input_path`, whose outputs are called `name`.

    `shape` has the length of each of ``geometry.axes``. Each time point is measured on its own. The windows must
    partition `shape`, and may come in any order. Memory does not depend on their number. A NIfTI volume's `affine`
    gives its objects' world coordinates.
    """

    def __init__(
        self,
        settings: RecordingSettings,
        name: str,
        input_path: Path,
        shape: tuple[int, ...],
        geometry: Geometry,
        affine: Affine | None = None,
    ) -> None:
        calibration = Calibration(geometry, affine)
        self._settings = settings
        self._name = name
        self._calibration = calibration
        self._has_time_axis = geometry.axes.startswith("T")
        self._spatial_shape = shape[1:] if self._has_time_axis else shape
        counts_shape = shape[0] if self._has_time_axis else 1, len(settings.legend.names)
        self._pixel_counts = np.zeros(counts_shape, np.int64)
        self._ground_areas = np.zeros(counts_shape)
        self._labels_digest = hashlib.sha256(f"{settings.model_digest} {calibration}".encode())
        self._objects_path = settings.temporary_directory / f"{uuid.uuid4().hex}.csv"
        self._object_writer = None
        if settings.with_objects:
            self._object_writer = ObjectRowWriter(
                self._objects_path, name, settings.legend.names, self._spatial_shape, calibration
            )
        self._exporter = None
        if settings.export is not None:
            self._exporter = ImageExporter(
                settings.export, settings.temporary_directory, name, input_path, shape, geometry
            )

    def observe_windows[Window: Box](
        self, windows: Iterable[tuple[Window, np.ndarray]], read_window: WindowReader
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield `windows` unchanged, and call `add_window` for each one and its float32 probabilities (..., L)."""
        for window, probabilities in windows:
            self.add_window(window, probabilities, *read_window(window))
            yield window, probabilities

    def add_window(
        self, window: Box, probabilities: np.ndarray, pixels: np.ndarray, is_valid: np.ndarray | None = None
    ) -> None:
        """Add float32 `probabilities` (..., L), `pixels` (..., B) and bool `is_valid` (...).

        `window` has a slice for each axis, and "..." is its shape. A plane of a stack is (1, H, W).
        """
        if probabilities.size == 0:
            return
        labels = probabilities.argmax(axis=-1).astype(np.uint8)
        if is_valid is not None:
            labels[~is_valid] = UNLABELED
        self._labels_digest.update(labels.tobytes())
        if self._exporter is not None:
            self._exporter.add_window(window, labels, pixels)
        if not self._has_time_axis:
            self._add_spatial_window(None, window, labels, probabilities, pixels)
            return
        for index, time_index in enumerate(range(window[0].start, window[0].stop)):
            self._add_spatial_window(time_index, window[1:], labels[index], probabilities[index], pixels[index])

    def _add_spatial_window(
        self, time_index: int | None, window: Box, labels: np.ndarray, probabilities: np.ndarray, pixels: np.ndarray
    ) -> None:
        """Measure one time point of a window. The uint8 `labels` (...) are `UNLABELED` at nodata."""
        class_count = probabilities.shape[-1]
        self._pixel_counts[time_index or 0] += count_values(labels, UNLABELED + 1)[:class_count]
        ground_areas = None
        if (self._settings.with_areas or self._settings.with_objects) and self._calibration.has_ground_areas:
            ground_areas = self._calibration.compute_ground_areas(*window)
            area_sums = np.bincount(labels.ravel(), ground_areas.ravel(), class_count)
            self._ground_areas[time_index or 0] += area_sums[:class_count]
        if self._object_writer is not None:
            is_valid = labels != UNLABELED
            confidence = np.take_along_axis(probabilities, np.where(is_valid, labels, 0)[..., None], axis=-1)[..., 0]
            self._object_writer.add_window(time_index, window, labels, confidence, pixels, is_valid, ground_areas)

    def finish_image(self) -> ImageSummary:
        """Return what the batch needs of this image. Call this after the last window."""
        area_rows = list(self._format_area_rows())
        digests = {
            "areas": compute_area_digest(area_rows, self._calibration),
            "objects": self._labels_digest.hexdigest(),
        }
        objects_path = self._objects_path if self._objects_path.exists() else None
        return ImageSummary(digests, area_rows, objects_path, [] if self._exporter is None else self._exporter.entries)

    def _format_area_rows(self) -> Iterator[Row]:
        size_formatter = SizeFormatter(self._calibration, len(self._spatial_shape))
        for time_index, counts in enumerate(self._pixel_counts.tolist()):
            total = max(sum(counts), 1)
            for label, count in enumerate(counts):
                row = {
                    "image": format_cell(self._name),
                    "class": format_cell(self._settings.legend.names[label]),
                    "pixels": str(count),
                    "share": f"{count / total:.6f}",
                }
                if self._has_time_axis:
                    row["time"] = str(time_index)
                if self._calibration.is_calibrated:
                    row |= size_formatter.format_size(count, self._ground_areas[time_index, label])
                yield row

"""Predict a stack plane by plane, or a scene window by window."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import numpy as np

from segcrf.imaging.tiling import Window
from segcrf.io.intensity import compute_band_ranges
from segcrf.io.lazy_image import LazyImage
from segcrf.io.planes import MAX_WHOLE_PLANE_VALUES, Plane, sample_volume, split_into_strips
from segcrf.io.raster import Raster
from segcrf.io.volume import Volume
from segcrf.io.volume_writer import PredictedWindow
from segcrf.model.model import Model
from segcrf.model.supplied import NO_SUPPLIED_MAPS, SuppliedMaps
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_PIXELS
from segcrf.runtime.parallel import map_in_parallel


class VolumePredictor:
    """Applies `model` to the planes of `volume`. The intensities are judged once, on `samples` (B, N) of all planes."""

    def __init__(self, model: Model, volume: Volume, supplied: SuppliedMaps = NO_SUPPLIED_MAPS) -> None:
        if model.config.backbone is not None and math.prod(volume.plane_shape) > MAX_PIXELS:
            raise SegcrfError(
                f"{volume.path} has over {MAX_PIXELS // 10**6} megapixels, the limit of a model with a backbone. "
                "Split it, or train with --preset default."
            )
        self._model = model
        self._volume = volume
        self._supplied = supplied
        self.samples = sample_volume(volume)
        self._transform = model.preprocessor.create_band_transform(self.samples, volume.path)
        self._transformed_samples = self._transform.transform_pixels(self.samples.T).T

    def compute_display_ranges(self) -> list[list[float]]:
        """Return the [black, white] of each of the file's bands."""
        if self.samples.dtype == np.uint8:
            return [[0, 255]] * len(self.samples)
        ranges = compute_band_ranges(self.samples).tolist()
        return [[low, high if high > low else low + abs(low) + 1] for low, high in ranges]

    def predict_volume(self, jobs: int = 1) -> Iterator[PredictedWindow]:
        """Yield windows that partition the volume, with its stored axes."""
        volume = self._volume
        is_one_tile = len(self._model.preprocessor.list_tiles(volume.plane_shape)) == 1
        if jobs == 1 or volume.plane_count == 1 or not is_one_tile:
            for index in range(volume.plane_count):
                yield from self._predict_stored_windows(index, jobs)
            return
        for indices in itertools.batched(range(volume.plane_count), jobs, strict=False):  # bounds the memory
            for windows in map_in_parallel(lambda index: list(self._predict_stored_windows(index, 1)), indices, jobs):
                yield from windows

    def _predict_stored_windows(self, index: int, jobs: int) -> Iterator[PredictedWindow]:
        volume = self._volume
        for window, probabilities, raster in self.predict_plane(index, jobs):
            is_valid = np.ones(probabilities.shape[:2], bool) if raster.is_valid is None else raster.is_valid
            arrays = (volume.to_stored_axes(array) for array in (probabilities, raster.pixels, is_valid))
            yield PredictedWindow(volume.to_stored_box(index, window), *arrays)

    def predict_plane(self, index: int, jobs: int = 1) -> Iterator[tuple[Window, np.ndarray, Raster]]:
        """Yield each window of the plane `index`, its float32 probabilities (h, w, L), and its untransformed pixels."""
        volume = self._volume
        read_raster: Callable[[Window], Raster] = partial(volume.read_image, index)
        if volume.plane_count > 1 or volume.value_count <= MAX_WHOLE_PLANE_VALUES:
            read_raster = volume.read_image(index).crop_window
        image = LazyImage(
            Plane(volume, index, transform=self._transform),
            (*volume.plane_shape, len(self._transformed_samples)),
            self._transformed_samples,
            lambda window: self._transform.transform_pixels(read_raster(window).pixels),
        )
        windows = self._model.predict_windows(cast(np.ndarray, image), volume.path, jobs, supplied=self._supplied)
        for (rows, columns), probabilities in windows:
            for strip in split_into_strips((rows, columns), volume.band_count) if probabilities.size else []:
                local_rows = slice(strip[0].start - rows.start, strip[0].stop - rows.start)
                yield strip, probabilities[local_rows], read_raster(strip)

"""One plane of a volume as a model sees it, and the transform of its bands."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from segcrf.imaging.tiling import Tile, Window
from segcrf.io.intensity import sample_pixels
from segcrf.io.raster import Raster
from segcrf.io.volume import Volume
from segcrf.runtime.errors import SegcrfError

MAX_WHOLE_PLANE_VALUES = 2**26
"""A scene with more values than this is never in memory at once."""

_MAX_STRIP_VALUES = 2**25
_MAX_SAMPLED_PARTS = 64
_MAX_SAMPLE_VALUES = 2**20
_SAMPLED_WINDOW_SIDE = 256

type Moments = tuple[list[float], list[float]]
"""The mean and the standard deviation of each band."""


@dataclass(frozen=True)
class BandTransform:
    """Standardizes each band by a volume's `moments`, then applies the `projection`. Either may be absent.

    `projection` is ``image.projection``: for each output band, a weight for each input band, and then an offset.
    """

    moments: Moments | None = None
    projection: list[list[float]] | None = None

    def check_band_count(self, image_name: object, band_count: int) -> None:
        if self.projection is not None and band_count != (expected := len(self.projection[0]) - 1):
            raise SegcrfError(
                f"{image_name} has {band_count} band(s), but the model expects {expected}. Give it the same bands."
            )

    def transform_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return float32 (..., B') for `pixels` (..., B) of any dtype, or `pixels` if there is nothing to apply."""
        if self.moments is not None:
            mean, deviation = np.array(self.moments, np.float32)
            pixels = (pixels.astype(np.float32) - mean) / deviation
        if self.projection is not None:
            matrix = np.array(self.projection, np.float32)
            pixels = np.einsum("...b,cb->...c", pixels, matrix[:, :-1], dtype=np.float32, casting="unsafe")
            pixels += matrix[:, -1]
        return pixels

    def transform_raster(self, raster: Raster) -> Raster:
        if self.moments is None and self.projection is None:
            return raster
        return replace(raster, pixels=self.transform_pixels(raster.pixels), has_alpha=False)


@dataclass(frozen=True)
class Plane:
    """The plane `index` of a `volume`, or a `window` of it."""

    volume: Volume
    index: int
    window: Window | None = None
    transform: BandTransform = BandTransform()

    @property
    def depth_index(self) -> int:
        """The plane's position along Z, from 0 to ``volume.depth_count - 1``."""
        return self.index % self.volume.depth_count

    def get_neighbor(self, depth_offset: int) -> Plane:
        """Return the plane `depth_offset` slices away, at the same time point. The first and last slices repeat."""
        depth_index = min(max(self.depth_index + depth_offset, 0), self.volume.depth_count - 1)
        return replace(self, index=self.index - self.depth_index + depth_index)

    def read_image(self) -> Raster:
        return self.transform.transform_raster(self.volume.read_image(self.index, self.window))


def split_into_strips(window: Window, values_per_pixel: float) -> list[Window]:
    """Split `window` into strips of rows, each of which takes a bounded number of values to read."""
    rows, columns = window
    height = max(int(_MAX_STRIP_VALUES / (values_per_pixel * (columns.stop - columns.start))), 1)
    return [(slice(top, min(top + height, rows.stop)), columns) for top in range(rows.start, rows.stop, height)]


def sample_volume(volume: Volume) -> np.ndarray:
    """Return (B, N) valid pixels from all over `volume`, in its images' dtype. The number of reads is bounded."""
    planes = list(_iterate_sampled_planes(volume))
    samples = []
    for plane in planes:
        raster = plane.read_image()
        own_samples = sample_pixels(raster.pixels, raster.is_valid)
        samples.append(own_samples[:, :: math.ceil(own_samples.size * len(planes) / _MAX_SAMPLE_VALUES) | 1].copy())
    return np.concatenate(samples, axis=1)


def _iterate_sampled_planes(volume: Volume) -> Iterator[Plane]:
    if volume.plane_count > 1 or volume.value_count <= MAX_WHOLE_PLANE_VALUES:
        step = math.ceil(volume.plane_count / _MAX_SAMPLED_PARTS)
        yield from (Plane(volume, index) for index in range(step // 2, volume.plane_count, step))
        return
    cell_side = max(math.isqrt(math.prod(volume.plane_shape) // _MAX_SAMPLED_PARTS), 2)
    for cell in Tile.from_shape(volume.plane_shape).split_into_tiles(cell_side, 0, alignment=1):
        rows, columns = (slice(span.start, min(span.start + _SAMPLED_WINDOW_SIDE, span.stop)) for span in cell.core)
        yield Plane(volume, 0, (rows, columns))


def compute_moments(samples: np.ndarray) -> Moments:
    """Return the moments of `samples` (B, N) of any dtype, without each band's minimum, which is often padding."""
    means = []
    deviations = []
    for values in samples.astype(np.float64):
        foreground = values[values > values.min(initial=np.inf)]
        if len(foreground) == 0 or foreground.std() == 0:
            foreground = values if len(values) else np.zeros(1)
        means.append(float(foreground.mean()))
        deviations.append(float(foreground.std()) or 1.0)
    return means, deviations

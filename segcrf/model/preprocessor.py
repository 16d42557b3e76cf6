"""From a user's image to the tiles that a model works on, and from the tiles' results back to the image's pixels."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np

from segcrf.config import BitDepth, ModelConfig
from segcrf.features import DESCRIPTOR_RADIUS
from segcrf.imaging.class_maps import get_pixel_centers, resample_bilinear
from segcrf.imaging.grid import CELL_SIZE
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile, Window
from segcrf.io.images import count_data_bands
from segcrf.io.intensity import compute_band_ranges, get_bit_depth, is_far_outside_range, sample_pixels
from segcrf.io.lazy_image import LazyImage
from segcrf.io.planes import MAX_WHOLE_PLANE_VALUES, BandTransform, compute_moments, split_into_strips
from segcrf.io.raster import Raster
from segcrf.kernels.simd import round_up_to_multiple
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_PIXELS, UNLABELED

_MIN_CRF_MARGIN = 64
_MAX_STRIP_SIZE = 2**24
_OPENCV_DTYPES = "uint8", "uint16", "int16", "float32"


@dataclass(frozen=True)
class Preprocessor:
    """The `image` settings of a `ModelConfig`, with every "auto" resolved.

    `intensity_ranges` has each band's [low, high] for each bit depth. Adjacent tiles overlap by `tile_margin`.
    `band_counts` and `intensity_ranges` describe an image after its `create_band_transform`.
    """

    zoom: float
    band_counts: list[int]
    intensity_ranges: dict[BitDepth, list[list[float]]]
    tile_side: int
    tile_margin: int
    normalizes_volumes: bool = False
    projection: list[list[float]] | None = None

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        image = config.image
        if image.zoom == "auto" or image.bands == "auto" or image.range == "auto" or image.tile == "auto":
            raise SegcrfError('The image settings are still "auto".')
        for ranges in image.range.values():
            if len(ranges) != max(image.bands) or any(low >= high for low, high in ranges):
                raise SegcrfError(
                    f'image.range must be "auto", or [low, high] with low < high for each of {max(image.bands)} bands.'
                )
        margin = config.reach + 2 * DESCRIPTOR_RADIUS  # descriptors are also computed at half resolution
        if image.projection is not None and (
            image.bands != [len(image.projection)] or len({len(row) for row in image.projection}) > 1
        ):
            raise SegcrfError("image.projection needs one row of the same length for each of image.bands.")
        tile_side = max(image.tile, 2 * margin + 128)
        is_normalized = image.normalization == "volume"
        return cls(image.zoom, image.bands, image.range, tile_side, margin, is_normalized, image.projection)

    @property
    def input_band_counts(self) -> list[int]:
        """The band counts of the user's files."""
        return self.band_counts if self.projection is None else [len(self.projection[0]) - 1]

    def create_band_transform(self, samples: np.ndarray, image_name: object) -> BandTransform:
        """Return the transform of an image or a volume, from `samples` (B, N) of its valid pixels."""
        transform = BandTransform(compute_moments(samples) if self.normalizes_volumes else None, self.projection)
        transform.check_band_count(image_name, len(samples))
        return transform

    def transform_bands(self, raster: Raster, image_name: object) -> np.ndarray:
        """Return the pixels (H, W, B) that the other methods take, for an image that is no part of a volume."""
        if not self.normalizes_volumes and self.projection is None:
            return raster.pixels
        transform = self.create_band_transform(sample_pixels(raster.pixels, raster.is_valid), image_name)
        return transform.transform_pixels(raster.pixels)

    def check_image(self, image_name: object, shape: tuple[int, ...], band_count: int, bit_depth: BitDepth) -> None:
        """Raise an error unless the image has the bands and bit depth of the training images, and is not too large."""
        if band_count not in self.band_counts:
            expected = " or ".join(map(str, self.band_counts))
            raise SegcrfError(
                f"{image_name} has {band_count} band(s), but the model expects {expected}. Give it the same bands."
            )
        if bit_depth not in self.intensity_ranges:
            expected = " or ".join(self.intensity_ranges)
            raise SegcrfError(f"{image_name} is {bit_depth}, but the model expects {expected} images. Convert it.")
        if math.prod(self.get_resized_shape(shape)) > MAX_PIXELS:
            raise SegcrfError(f"{image_name} exceeds the pixel limit at the model's zoom of {self.zoom}. Split it.")

    def get_resized_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return max(round(shape[0] * self.zoom), 1), max(round(shape[1] * self.zoom), 1)

    def list_tiles(self, shape: tuple[int, ...]) -> list[Tile]:
        """Return the tiles of an image of `shape`, after it is resized and padded to whole cells."""
        height, width = self.get_resized_shape(shape)
        padded_shape = round_up_to_multiple(height, CELL_SIZE), round_up_to_multiple(width, CELL_SIZE)
        return Tile.from_shape(padded_shape).split_into_tiles(self.tile_side, self.tile_margin)

    def get_crf_window_side(self, class_count: int) -> int:
        """The CRF needs more memory per pixel than the recognizer, so its windows are smaller than a tile."""
        side = int(self.tile_side * math.sqrt(4 / (10 + class_count)))
        return max(side, min(self.tile_side, 8 * _MIN_CRF_MARGIN))

    def split_into_crf_windows(self, tile: Tile, class_count: int, kernel_sigma: float) -> list[Tile]:
        """Return windows that overlap by about one `kernel_sigma`."""
        margin = min(max(round(kernel_sigma), _MIN_CRF_MARGIN), self.tile_margin)
        return tile.split_into_tiles(
            max(self.get_crf_window_side(class_count), min(self.tile_side, 4 * margin)), margin
        )

    def check_intensities(self, image: np.ndarray, image_name: object) -> None:
        """Raise an error if half the bands of `image` (H, W, B), of any dtype, lie far outside the training range."""
        samples = (image.samples if isinstance(image, LazyImage) else sample_pixels(image)).astype(np.float64)
        if samples.size == 0:
            return
        ranges = self.intensity_ranges[get_bit_depth(image)][: len(samples)]
        far_bands = [band for band, (low, high) in enumerate(ranges) if is_far_outside_range(samples[band], low, high)]
        if 2 * len(far_bands) >= len(ranges):
            band = far_bands[0]
            image_low, image_high = compute_band_ranges(samples)[band]
            low, high = ranges[band]
            raise SegcrfError(
                f"{image_name} has values from {image_low:g} to {image_high:g} in band {band + 1}, but the model's "
                f"intensity range is {low:g} to {high:g}. Rescale the image like the training images, or train with "
                "an image.range that covers it."
            )

    def resize_image(self, image: np.ndarray, image_name: object = "The image") -> np.ndarray:
        """Check `image` (H, W, B), drop its alpha band, and scale it by `zoom`. The dtype is kept."""
        if isinstance(image, LazyImage):
            return self._resize_lazy_image(image, image_name)
        band_count = image.shape[2] if image.shape[2] in self.band_counts else count_data_bands(image)
        self.check_image(image_name, image.shape, band_count, get_bit_depth(image))
        return self.zoom_bands(image[..., :band_count])

    def _resize_lazy_image(self, image: LazyImage, image_name: object) -> Any:
        """Return an array, or another `LazyImage` if `image` is too large for memory."""
        band_count = image.shape[2] if image.shape[2] in self.band_counts else count_data_bands(image.samples.T[None])
        self.check_image(image_name, (1, 1), band_count, get_bit_depth(image.samples))
        shape = self.get_resized_shape(image.shape)

        def read_window(window: Window) -> np.ndarray:
            rows, columns = (
                slice(span.start * length // size, -(-span.stop * length // size))
                for span, length, size in zip(window, image.shape, shape, strict=False)
            )
            pixels = image.read_window((rows, columns))[..., :band_count]
            return resize_bands(pixels, (window[0].stop - window[0].start, window[1].stop - window[1].start))

        if max(image.plane.volume.value_count, math.prod(shape) * band_count) <= MAX_WHOLE_PLANE_VALUES:
            return read_window(Tile.from_shape(shape).core)

        def read_in_strips(window: Window) -> np.ndarray:
            strips = split_into_strips(window, image.plane.volume.band_count / self.zoom**2)
            return np.concatenate([read_window(strip) for strip in strips])

        return LazyImage(image.plane, (*shape, band_count), image.samples[:band_count], read_in_strips)

    def zoom_bands(self, image: np.ndarray) -> np.ndarray:
        """Scale each band of `image` (H, W, B) by `zoom`. The dtype is kept."""
        return resize_bands(image, self.get_resized_shape(image.shape))

    def resize_label_maps(self, label_maps: np.ndarray) -> np.ndarray:
        """Scale integer `label_maps` (K, H, W) by `zoom`. A pixel takes the value under its center."""
        shape = label_maps.shape[1:]
        ys, xs = (
            _get_source_indices(slice(0, resized_length), 0.5, resized_length, length)
            for resized_length, length in zip(self.get_resized_shape(shape), shape, strict=True)
        )
        return label_maps[:, ys[:, None], xs]

    def crop_tile(self, resized: np.ndarray, tile: Tile) -> TileImage:
        """Cut `tile` out of a `resized` image (H, W, B), and scale it to float32 from 0 to 255."""
        low, high = np.array(self.intensity_ranges[get_bit_depth(resized)]).T
        pixels = resized[tile.padded_window]
        if resized.dtype != np.uint8 or low.any() or (high != 255).any():
            pixels = np.clip((pixels - low) * (255 / (high - low)), 0, 255)
        # Padding the band axis repeats a grayscale image for a color model.
        padding = [
            (0, expected - actual) for expected, actual in zip((*tile.shape, len(low)), pixels.shape, strict=True)
        ]
        return TileImage(np.pad(pixels, padding, mode="edge").astype(np.float32, order="C"), tile)

    def crop_pixels(self, resized: np.ndarray, window: Window) -> np.ndarray:
        """Return any `window` of a `resized` image (H, W, B) as float32 (h, w, B), from 0 to 255."""
        return self.crop_tile(resized, Tile((resized.shape[0], resized.shape[1]), window, window)).pixels

    def iterate_tile_images(self, image: np.ndarray) -> Iterator[TileImage]:
        """Yield the tiles of an `image` (H, W, B) of any supported dtype."""
        resized = self.resize_image(image)
        return (self.crop_tile(resized, tile) for tile in self.list_tiles(image.shape))

    def iterate_tile_labels(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield uint8 `labels` (H, W) resampled to each tile. Its margin is unlabeled, so no pixel counts twice."""
        resized_shape = self.get_resized_shape(labels.shape)
        # A downscaled pixel takes the label at its center, or else any that it covers: a single click must not vanish.
        subsample_count = math.ceil(1.5 / self.zoom) if self.zoom < 1 else 0
        subpixel_offsets = [(index + 0.5) / subsample_count for index in range(subsample_count)]
        for tile in self.list_tiles(labels.shape):
            tile_labels = np.full(tile.shape, UNLABELED, np.uint8)
            for offsets in [(0.5, 0.5), *itertools.product(subpixel_offsets, repeat=2)]:
                ys, xs = map(_get_source_indices, tile.core, offsets, resized_shape, labels.shape, strict=True)
                core = tile_labels[tile.local_core][: len(ys), : len(xs)]
                np.copyto(core, labels[np.ix_(ys, xs)], where=core == UNLABELED)
            yield tile_labels

    def resample_to_original(
        self, values: np.ndarray, tile: Tile, shape: tuple[int, ...]
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield the core of a tile's float32 `values` (h, w, L), in strips at the original `shape`'s resolution."""
        scales = [size / length for size, length in zip(self.get_resized_shape(shape), shape[:2], strict=True)]
        rows, columns = (
            slice(min(round(span.start / scale), length), min(round(span.stop / scale), length))
            for span, scale, length in zip(tile.core, scales, shape[:2], strict=True)
        )
        if self.zoom == 1:
            unpadded = values[tile.local_core][: rows.stop - rows.start, : columns.stop - columns.start]
            yield (rows, columns), unpadded
            return
        xs = get_pixel_centers(columns.start, columns.stop, scales[1]) - tile.origin[1]
        strip_height = max(1, _MAX_STRIP_SIZE // max(len(xs) * values.shape[2], 1))
        for top in range(rows.start, rows.stop, strip_height):
            strip = slice(top, min(top + strip_height, rows.stop))
            ys = get_pixel_centers(strip.start, strip.stop, scales[0]) - tile.origin[0]
            yield (strip, columns), resample_bilinear(values, ys, xs)


def resize_bands(image: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize each band of `image` (H, W, B) to `shape`. The dtype is kept."""
    if image.shape[:2] == shape:
        return image
    interpolation = cv2.INTER_AREA if math.prod(shape) < math.prod(image.shape[:2]) else cv2.INTER_LINEAR
    working_dtype = image.dtype if image.dtype.name in _OPENCV_DTYPES else np.dtype(np.float32)
    resized = np.empty((*shape, image.shape[2]), image.dtype)
    for band in range(image.shape[2]):
        resized[..., band] = cv2.resize(
            image[..., band].astype(working_dtype), shape[::-1], interpolation=interpolation
        )
    return resized


def _get_source_indices(span: slice, offset: float, resized_length: int, source_length: int) -> np.ndarray:
    """Return the int64 source indices (n,) under the resized pixels in `span`, at `offset` within each pixel."""
    positions = np.arange(span.start, min(span.stop, resized_length)) + offset
    return (positions * (source_length / resized_length)).astype(np.int64)

"""Infer the image settings that are "auto" from the training images."""

import math
from collections.abc import Sequence

import numpy as np

from segcrf.config import BitDepth, PreprocessingConfig
from segcrf.datasets.dataset import Item
from segcrf.datasets.statistics import ImageStatistics
from segcrf.runtime.errors import SegcrfError

_MIN_DOWNSCALED_SIDE = 256
"""The features and superpixels are sized for photographs with about this side."""
_MIN_DOWNSCALED_THICKNESS = 12
"""The thinnest class stays three grid cells wide."""
_MIN_THICKNESS = 3.5
"""Images are upscaled if a class is thinner than this many pixels."""
_MAX_SIDE_TO_UPSCALE = 4000
_MIN_SIDE = 112
_MAX_TILE_BYTES = 1.1e9


def infer_preprocessing(
    settings: PreprocessingConfig, training_items: Sequence[Item], all_items: Sequence[Item]
) -> PreprocessingConfig:
    """Only the band counts and bit depths come from `all_items`: no held-out pixel value affects the result."""
    band_counts = _infer_band_counts(all_items) if settings.bands == "auto" else settings.bands
    bytes_per_pixel = 100 + 20 * max(band_counts) + 2 * len(training_items[0].legend.names)
    tile_side = int(math.sqrt(_MAX_TILE_BYTES / bytes_per_pixel)) // 64 * 64
    return PreprocessingConfig(
        zoom=_infer_zoom(training_items) if settings.zoom == "auto" else settings.zoom,
        bands=band_counts,
        range=_infer_ranges(training_items, all_items, max(band_counts))
        if settings.range == "auto"
        else settings.range,
        tile=tile_side if settings.tile == "auto" else settings.tile,
        normalization=settings.normalization,
        projection=settings.projection,
    )


def _infer_band_counts(items: Sequence[Item]) -> list[int]:
    example_by_count = {item.image.bands: item.pair.image.label for item in items}
    band_counts = sorted(example_by_count)
    if all(len(item.image.low) == band_counts[-1] for item in items):
        return band_counts[-1:]  # a last band that is data in one image is data in all, even where it looks like alpha
    if len(band_counts) > 1 and band_counts != [1, 3]:
        min_count, *_, max_count = band_counts
        raise SegcrfError(
            f"{example_by_count[min_count]} has {min_count} band(s) and {example_by_count[max_count]} has {max_count}. "
            "Give all images the same bands."
        )
    return band_counts


def _infer_zoom(items: Sequence[Item]) -> float:
    """Return a power of two that brings the images near the size that the features suit."""
    areas = [math.prod(item.image.shape) for item in items]
    side = float(np.median(np.sqrt(areas)))
    if side < _MIN_SIDE:
        return 2.0 if side * 2 >= _MIN_SIDE else 4.0
    pixel_counts = np.sum([item.labels.counts for item in items], axis=0)
    boundary_counts = np.sum([item.labels.boundary_counts for item in items], axis=0)
    if pixel_counts.sum() < 0.3 * sum(areas):
        if any(item.pair.plane is not None and item.pair.plane.volume.geometry.transform for item in items):
            return 1.0  # the extent of a map says nothing about the size of its objects
        max_reduction = side / (4 * _MIN_DOWNSCALED_SIDE)  # scribbles do not show the objects' size
    else:
        thicknesses = 2 * pixel_counts / np.maximum(boundary_counts, 1)
        is_frequent = pixel_counts > 5e-4 * pixel_counts.sum()
        if side <= _MAX_SIDE_TO_UPSCALE and (thicknesses[is_frequent] < _MIN_THICKNESS).any():
            return 2.0
        min_thickness = thicknesses[pixel_counts > 0].min()
        max_reduction = min(side / _MIN_DOWNSCALED_SIDE, min_thickness / _MIN_DOWNSCALED_THICKNESS)
    return 2.0 ** -min(max(math.floor(math.log2(max_reduction)), 0), 6)


def _infer_ranges(
    training_items: Sequence[Item], all_items: Sequence[Item], band_count: int
) -> dict[BitDepth, list[list[float]]]:
    """Return each band's [low, high] for each bit depth. All images share it, so that brightness stays a feature."""
    bit_depths = sorted({item.image.depth for item in all_items})
    ranges = {}
    for bit_depth in bit_depths:
        images = [item.image for item in training_items if item.image.depth == bit_depth]
        low, high = _merge_ranges(images, band_count, bit_depth)
        if len(bit_depths) > 1 or (bit_depth == "8-bit" and (high - low).max() >= 128):
            low = np.zeros(band_count)
            high = np.full(band_count, _get_full_scale(bit_depth, high.max()))
        elif bit_depth == "8-bit":
            low = np.full(band_count, low.min())
            high = np.full(band_count, high.max())
        ranges[bit_depth] = np.column_stack([low, np.where(high > low, high, low + np.abs(low) + 1)]).tolist()
    return ranges


def _merge_ranges(images: list[ImageStatistics], band_count: int, bit_depth: BitDepth) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest `low` and the highest `high`, each float64 (`band_count`,). Gray counts in every band."""
    if not images:
        return np.zeros(band_count), np.full(band_count, 1.0 if bit_depth == "float" else 65535.0)
    lows = [np.resize(image.low, band_count) for image in images]
    highs = [np.resize(image.high, band_count) for image in images]
    return np.min(lows, axis=0), np.max(highs, axis=0)


def _get_full_scale(bit_depth: BitDepth, max_value: float) -> float:
    """Return the value of white in images that are not stretched."""
    if bit_depth == "8-bit":
        return 255.0
    if bit_depth == "float" and max_value <= 1:
        return 1.0
    return 2.0 ** max(int(max_value).bit_length(), 8) - 1

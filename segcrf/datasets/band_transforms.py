"""Infer and apply what precedes the intensity range: each volume's normalization, and the reduction of many bands."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from segcrf.config import PreprocessingConfig
from segcrf.datasets.dataset import Dataset, Item
from segcrf.datasets.sources import Source
from segcrf.io.intensity import compute_band_ranges, sample_pixels
from segcrf.io.planes import BandTransform
from segcrf.io.raster import Raster
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS

_MAX_SCALE_RATIO = 2.0
"""Volumes have different scales if one's standard deviation is this many times another's."""
_AIR_HOUNSFIELD_UNITS = -900
_COMPONENT_COUNT = 8
_MAX_SAMPLED_IMAGES = 32
_MAX_SAMPLE_COUNT = 40_000


def infer_band_transforms(settings: PreprocessingConfig, dataset: Dataset) -> PreprocessingConfig:
    """Infer ``normalization`` and ``projection`` from the training images, whenever ``range`` is inferred."""
    if settings.range != "auto":
        return settings
    items = dataset.get_split_items("train")
    normalization = settings.normalization
    if normalization is None and all(item.pair.volume_digest for item in dataset.items) and _do_scales_differ(dataset):
        normalization = "volume"
    settings = settings.model_copy(update={"normalization": normalization, "projection": None})
    if len({len(item.image.low) for item in items}) > 1 or len(items[0].image.low) <= MAX_BANDS:
        return settings
    sampled_items = items[:: math.ceil(len(items) / _MAX_SAMPLED_IMAGES)]
    projection = _fit_projection([_transform_item(item, dataset, settings) for item in sampled_items])
    return settings.model_copy(update={"projection": projection})


def _do_scales_differ(dataset: Dataset) -> bool:
    """Return whether the stacks that a model learns from are on different scales, or are likely to be."""
    items = [*dataset.get_split_items("train"), *dataset.get_split_items("val")]
    if len({item.image.depth for item in dataset.items}) > 1:
        return True
    if len({len(item.image.low) for item in items}) > 1:
        return False
    lowest_by_volume: dict[str, float] = {}
    for item in items:
        name = item.pair.volume_name or ""
        lowest_by_volume[name] = min(*item.image.low, lowest_by_volume.get(name, math.inf))
    if max(lowest_by_volume.values()) <= _AIR_HOUNSFIELD_UNITS:  # CT is calibrated, whatever each scan contains
        return False
    if any(item.pair.plane is not None and item.pair.plane.volume.geometry.affine for item in items):
        return True  # other scans have no fixed scale, even if the few at hand share one
    deviations = np.array([dataset.index.volumes[name][1].deviations for name in lowest_by_volume])
    return bool((deviations.max(axis=0) >= _MAX_SCALE_RATIO * deviations.min(axis=0)).any())


def _fit_projection(items: Sequence[Item]) -> list[list[float]]:
    """Return ``image.projection``: the principal components of the bands, each of which is first scaled to its range.

    The components share one scale, on which the widest spans 0 to 1, so that noise keeps its low contrast.
    """
    parts = []
    for item in items:
        raster = item.pair.image.read()
        own_samples = sample_pixels(raster.pixels, raster.is_valid)
        parts.append(own_samples[:, :: math.ceil(own_samples.shape[1] * len(items) / _MAX_SAMPLE_COUNT) | 1])
    samples = np.concatenate(parts, axis=1).astype(np.float64)
    spans = np.diff(compute_band_ranges(samples))
    weights = np.divide(1, spans, out=np.zeros_like(spans), where=spans > 0)
    components = np.linalg.eigh(np.cov(samples * weights, bias=True)).eigenvectors.T[::-1][:_COMPONENT_COUNT]
    signs = np.sign(np.take_along_axis(components, np.abs(components).argmax(axis=1, keepdims=True), axis=1))
    matrix = signs * components * weights.T
    ranges = compute_band_ranges(matrix @ samples)
    scale = 1 / (np.diff(ranges).max() or 1)
    projection = np.column_stack([scale * matrix, 0.5 - scale * ranges.mean(axis=1)])
    return [[float(f"{weight:.6g}") for weight in row] for row in projection]


def apply_band_transforms(dataset: Dataset, settings: PreprocessingConfig) -> Dataset:
    """Return a data set whose items read, and describe, the transformed images."""
    if settings.normalization != "volume" and settings.projection is None:
        return dataset
    return replace(dataset, items=[_transform_item(item, dataset, settings) for item in dataset.items])


def _transform_item(item: Item, dataset: Dataset, settings: PreprocessingConfig) -> Item:
    pair = item.pair
    moments = None
    if settings.normalization == "volume":
        if pair.volume_name is None:
            raise SegcrfError(
                f'image.normalization is "volume", but {pair.image.label} is no stack. Set it to "shared".'
            )
        statistics = dataset.index.volumes[pair.volume_name][1]
        moments = statistics.means, statistics.deviations
    transform = BandTransform(moments, settings.projection)
    if settings.projection is None:
        low, high = transform.transform_pixels(np.array([item.image.low, item.image.high])).tolist()
    else:
        transform.check_band_count(pair.image.label, len(item.image.low))
        low = [0.0] * len(settings.projection)
        high = [1.0] * len(settings.projection)
    digest = hashlib.sha256(item.image.digest.encode())
    for parameters in (moments, settings.projection):
        digest.update(np.array(parameters or [], np.float32).tobytes())
    update = {"digest": digest.hexdigest()[:32], "bands": len(low), "depth": "float", "low": low, "high": high}
    source = replace(pair.image, read=partial(_read_transformed, pair.image, transform))
    plane = None if pair.plane is None else replace(pair.plane, transform=transform)
    return replace(item, pair=replace(pair, image=source, plane=plane), image=item.image.model_copy(update=update))


def _read_transformed(source: Source[Raster], transform: BandTransform) -> Raster:
    return transform.transform_raster(source.read())

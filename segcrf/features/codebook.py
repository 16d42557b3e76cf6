"""Visual words: a k-means codebook for each feature, and the nearest word at every point of the word grid."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from segcrf.features import DESCRIPTOR_RADIUS, FEATURES
from segcrf.imaging.grid import WORD_STRIDE, get_grid_shape, to_grid_window
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.kernels.products import AffineMap

_BATCH_SIZE = 1024
"""The number of points that are described at once, so that their descriptors and scores fit in the CPU cache."""

_SUBTILE_SIDE = 512
"""An image is described in subtiles of about this many pixels on a side, which bounds a feature's memory use."""

_WHITENING_EPSILON = 0.1
"""Added to each principal component's variance, so that whitening does not amplify components that hold only noise."""


@dataclass(frozen=True)
class Codebook:
    """V visual words, as a linear classifier: a descriptor's word is ``argmax(descriptor @ directions + offsets)``.

    `directions` is float32 (D, V), and `offsets` is float32 (V,). Both include the feature's standardization or
    whitening.
    """

    directions: np.ndarray
    offsets: np.ndarray

    def to_tree(self) -> dict[str, Any]:
        """Return the arrays by their stored keys."""
        return {"directions": self.directions, "offsets": self.offsets}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        """Rebuild a codebook from the result of `to_tree`."""
        return cls(tree["directions"], tree["offsets"])

    def find_nearest_words(self, descriptors: np.ndarray, use_floats: bool = False) -> np.ndarray:
        """Return the words, uint8 (P,), of float32 `descriptors` (P, D). `use_floats` disables int16 arithmetic."""
        classifier = self._float_classifier if use_floats else self._int16_classifier
        return classifier.argmax(descriptors)

    @cached_property
    def _int16_classifier(self) -> AffineMap:
        return AffineMap(self.directions, self.offsets)

    @cached_property
    def _float_classifier(self) -> AffineMap:
        return AffineMap(self.directions, self.offsets, use_floats=True)


def _iterate_subtiles(image: TileImage) -> Iterator[tuple[TileImage, tuple[slice, ...], np.ndarray]]:
    """Split `image` into overlapping subtiles, and yield three values for each.

    They are the subtile's image, its core as a window of the word grid of `image`, and the points of that window as
    flat indices, int64 (h, w), into the subtile's own word grid.
    """
    for subtile in Tile.from_shape(image.shape).split_into_tiles(_SUBTILE_SIDE, DESCRIPTOR_RADIUS):
        grid_shape = get_grid_shape(subtile.shape, WORD_STRIDE)
        all_points = np.arange(math.prod(grid_shape)).reshape(grid_shape)
        core_points = all_points[to_grid_window(subtile.local_core, WORD_STRIDE)]
        yield image.crop_window(subtile.padded_window), to_grid_window(subtile.core, WORD_STRIDE), core_points


def sample_descriptors(feature_name: str, image: TileImage, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the descriptors, float16 (P, D), of up to `max_count` distinct random points of the word grid."""
    is_sampled = np.zeros(get_grid_shape(image.shape, WORD_STRIDE), bool)
    is_sampled.flat[rng.choice(is_sampled.size, min(max_count, is_sampled.size), replace=False)] = True
    descriptors = []
    for subtile_image, grid_window, points in _iterate_subtiles(image):
        sampled_points = points[is_sampled[grid_window]]
        if len(sampled_points):
            descriptors.append(FEATURES[feature_name].prepare(subtile_image)(sampled_points))
    return np.vstack(descriptors).astype(np.float16)


def learn_codebook(feature_name: str, descriptors: np.ndarray, word_count: int, rng: np.random.Generator) -> Codebook:
    """Cluster float `descriptors` (P, D) into `word_count` words, with the metric of the feature `feature_name`."""
    sample_count = max(len(descriptors), word_count)  # k-means needs a sample per word, so too few are repeated
    samples = np.resize(descriptors, (sample_count, descriptors.shape[1])).astype(np.float32)
    metric = FEATURES[feature_name].metric
    if metric == "whitened_cosine":
        return _learn_cosine_codebook(samples, word_count, rng)
    scales = np.maximum(samples.std(axis=0), 1e-3) if metric == "standardized" else np.ones_like(samples[0])
    centers = _fit_kmeans(samples / scales, word_count, rng)
    # The center c that is nearest to x maximizes x · c - |c|² / 2.
    return Codebook(np.ascontiguousarray((centers / scales).T), -0.5 * np.square(centers).sum(axis=1))


def _learn_cosine_codebook(samples: np.ndarray, word_count: int, rng: np.random.Generator) -> Codebook:
    """Cluster float32 `samples` (P, D) by direction, after PCA whitening."""
    mean = samples.mean(axis=0)
    variances, principal_axes = np.linalg.eigh(np.cov(samples.T))
    whitening = (principal_axes / np.sqrt(variances + _WHITENING_EPSILON)).astype(np.float32)
    centers = _fit_kmeans(_normalize_rows((samples - mean) @ whitening), word_count, rng)
    directions = whitening @ _normalize_rows(centers).T
    return Codebook(directions, -mean @ directions)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of float32 `vectors` (N, D) to unit length. A zero row stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


def _fit_kmeans(samples: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the cluster centers, float32 (`cluster_count`, D), of float32 `samples` (P, D), which may be modified."""
    from sklearn.cluster import KMeans  # slow to import, and only training needs it
    from sklearn.exceptions import ConvergenceWarning

    kmeans = KMeans(cluster_count, n_init=1, max_iter=30, random_state=rng.integers(2**31), copy_x=False)
    # The warning is about fewer distinct samples than clusters, as in uniform images. The duplicate words are harmless.
    # Rounding depends on OpenMP's thread count, which is a per-thread setting and so must be fixed here.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1, "openmp"):
        return kmeans.fit(samples).cluster_centers_


def compute_word_maps(image: TileImage, codebooks: dict[str, Codebook], octaves: int = 1) -> np.ndarray:
    """Return the word at every point of the word grid, uint8 (`octaves` * F, h, w), for F `codebooks` by feature name.

    Each octave after the first is computed at half the resolution of the one before, and upsampled to the same grid.
    """
    height, width = get_grid_shape(image.shape, WORD_STRIDE)
    word_maps = np.empty((len(codebooks), height, width), np.uint8)
    for subtile_image, grid_window, points in _iterate_subtiles(image):
        batches = np.split(points.ravel(), range(_BATCH_SIZE, points.size, _BATCH_SIZE))
        for word_map, (feature_name, codebook) in zip(word_maps, codebooks.items(), strict=True):
            feature = FEATURES[feature_name]
            compute_descriptors = feature.prepare(subtile_image)
            # Standardization amplifies differences that can be too small, relative to a descriptor's norm, for int16.
            use_floats = feature.metric == "standardized"
            words = [codebook.find_nearest_words(compute_descriptors(batch), use_floats) for batch in batches]
            word_map[grid_window] = np.concatenate(words).reshape(points.shape)
    if octaves == 1:
        return word_maps
    coarse_maps = compute_word_maps(image.halve_resolution(), codebooks, octaves - 1)
    upsampled_maps = coarse_maps.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width]
    return np.concatenate([word_maps, upsampled_maps])

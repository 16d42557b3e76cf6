"""Rank candidates by how much they add to what is labeled, where the model is uncertain.

The patches of all candidates are clustered by their appearance and predicted classes. The value of a set of images is
the sum, over the clusters, of the logarithm of the set's area in the cluster, weighted by the cluster's uncertainty.
Each further example of a cluster thus counts less, and candidates are chosen greedily.

An image's mean uncertainty alone would choose outliers, which teach the model less than random images do.
"""

from collections.abc import Sequence

import numpy as np

from segcrf.runtime.seeds import create_rng
from segcrf.workflows.suggestion.patches import Patches, join_patches

_CLUSTER_COUNT = 128
_MAX_CLUSTERED_PATCH_COUNT = 20_000
_INITIAL_AREA = 4
"""In images. The clusters start with equal shares of it, so that a single patch of a new cluster counts little."""

_CLASS_WEIGHT = 1.5
"""The scale of the class probabilities' roots, relative to the standardized appearance."""


def rank_candidates(candidates: Sequence[Patches], labeled: Sequence[Patches], count: int) -> list[int]:
    """Return the indices of the best `count` candidates, in order. The `labeled` images count as already chosen."""
    if not candidates:
        return []
    areas, uncertainties = _measure_clusters([*candidates, *labeled])
    cluster_weights = uncertainties.sum(axis=0) / np.maximum(areas.sum(axis=0), 1e-9)
    covered_areas = _INITIAL_AREA / _CLUSTER_COUNT + areas[len(candidates) :].sum(axis=0)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        values = np.log(covered_areas + areas[: len(candidates)]) @ cluster_weights
        values[chosen] = -np.inf
        chosen.append(int(values.argmax()))
        covered_areas += areas[chosen[-1]]
    return chosen


def _measure_clusters(images: Sequence[Patches]) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's area and total uncertainty in each of K clusters, both float64 (images, K)."""
    from sklearn.cluster import KMeans

    patches = join_patches(images)
    deviations = patches.appearance.std(axis=0)
    scales = np.maximum(deviations, 1e-3) * np.float32(np.sqrt(len(deviations)))
    features = np.hstack([patches.appearance / scales, _CLASS_WEIGHT * np.sqrt(patches.probabilities)])
    sample = features[create_rng(0, "suggest").permutation(len(features))[:_MAX_CLUSTERED_PATCH_COUNT]]
    cluster_count = min(_CLUSTER_COUNT, len(np.unique(sample.round(3), axis=0)))
    clusters = KMeans(cluster_count, n_init=1, max_iter=20, random_state=0).fit(sample).predict(features)
    image_indices = np.repeat(np.arange(len(images)), [len(image.areas) for image in images])
    areas = np.zeros((len(images), cluster_count))
    uncertainties = np.zeros_like(areas)
    np.add.at(areas, (image_indices, clusters), patches.areas)
    np.add.at(uncertainties, (image_indices, clusters), patches.areas * patches.uncertainty)
    return areas, uncertainties

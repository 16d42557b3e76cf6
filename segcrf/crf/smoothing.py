"""The CRF's weights for sparse labels: one of a few strengths of smoothing, and the smallest object's size.

Strokes seldom touch an object's border, so they cannot fit a dozen weights. Smoothing joins the pieces of each object,
until it starts to erase thin or small classes. The predicted areas show that point, with no labels at all.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from segcrf.crf.fitting import ValidationSample
from segcrf.crf.inference import infer_marginals
from segcrf.crf.specks import measure_component_sizes
from segcrf.crf.terms.definition import Weights
from segcrf.runtime.limits import UNLABELED

_PAIRWISE_ONLY = {"theta1": 0.0, "theta2": 0.0, "appearance": 0.0}
SMOOTHING_LEVELS: list[Weights] = [
    _PAIRWISE_ONLY | {"smoothness": 1.5, "smoothness_sigma": 1.4},
    _PAIRWISE_ONLY | {"smoothness": 4.0, "smoothness_sigma": 3.0},
    {"theta1": 4.0, "theta2": 1.0, "appearance": 0.0, "smoothness": 8.0, "smoothness_sigma": 4.0},
]
"""From the weakest to the strongest."""

_MIN_KEPT_FRACTION = 0.96
"""The mean, over the classes, of the fraction of its area that a class must keep."""

_MIN_AREA_FRACTION = 0.002
"""A smaller class may consist of noise alone."""


_MAX_SPECK_SIZE = 256


def choose_smoothing(crops: Sequence[ValidationSample], initial: Weights, iterations: int) -> Weights:
    """Return `initial` at the strongest level that keeps the areas that the weakest one gives to the `crops`."""
    class_count = crops[0].inputs.class_count

    def infer_labels(weights: Weights) -> list[np.ndarray]:
        return [infer_marginals(crop.inputs, weights, iterations).argmax(axis=-1) for crop in crops]

    def count_class_pixels(label_maps: list[np.ndarray]) -> np.ndarray:
        return np.bincount(np.concatenate(label_maps, axis=None), minlength=class_count)

    chosen, *candidates = ({**initial, **level} for level in SMOOTHING_LEVELS)
    chosen_labels = infer_labels(chosen)
    reference_areas = count_class_pixels(chosen_labels)
    is_counted = reference_areas >= _MIN_AREA_FRACTION * reference_areas.sum()
    for weights in candidates:
        labels = infer_labels(weights)
        kept_fractions = count_class_pixels(labels)[is_counted] / reference_areas[is_counted]
        if np.minimum(kept_fractions, 1).mean() < _MIN_KEPT_FRACTION:
            break
        chosen = weights
        chosen_labels = labels
    sizes = list(map(measure_component_sizes, chosen_labels))
    marked_sizes = map(
        _measure_smallest_marked_object, (crop.labels for crop in crops), chosen_labels, sizes, strict=True
    )
    return {**chosen, "min_object_size": float(min(_find_speck_size(chosen_labels, sizes), *marked_sizes))}


def _measure_smallest_marked_object(strokes: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> int:
    """Return the size of the smallest predicted object that a stroke confirms. All arguments are (H, W)."""
    is_confirmed = strokes == labels
    group_count, groups = cv2.connectedComponents((strokes != UNLABELED).view(np.uint8))
    object_sizes = np.zeros((group_count, labels.max() + 1), sizes.dtype)  # strokes of several classes may touch
    np.maximum.at(object_sizes, (groups[is_confirmed], labels[is_confirmed]), sizes[is_confirmed])
    return int(object_sizes[object_sizes > 0].min(initial=_MAX_SPECK_SIZE))


def _find_speck_size(label_maps: Sequence[np.ndarray], size_maps: Sequence[np.ndarray]) -> int:
    """Return the largest size below which every class has little of its area. Each map is (H, W)."""
    labels = np.concatenate(label_maps, axis=None)
    sizes = np.concatenate(size_maps, axis=None).clip(max=_MAX_SPECK_SIZE)
    histograms = np.bincount(
        labels * (_MAX_SPECK_SIZE + 1) + sizes, minlength=(labels.max() + 1) * (_MAX_SPECK_SIZE + 1)
    )
    areas_up_to_size = histograms.reshape(-1, _MAX_SPECK_SIZE + 1).cumsum(axis=1)
    can_remove = areas_up_to_size <= (1 - _MIN_KEPT_FRACTION) * areas_up_to_size[:, -1:]
    return int(can_remove.all(axis=0).sum())

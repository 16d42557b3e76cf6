"""Remove specks: small connected components that the recognizer is less sure of than of their class's large ones.

Smoothing that is strong enough to remove them would also erase thin structures, which are large components.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from segcrf.imaging.class_maps import softmax

_SURE_PROBABILITY = 0.8
"""Training smooths the labels, so the recognizer seldom exceeds 0.95."""


def _iterate_class_components(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each label in `labels` (H, W), its components' indices, int32 (H, W), and their areas, int32 (C,).

    Index 0 stands for the other labels, and has the area 0.
    """
    for label in np.flatnonzero(np.bincount(labels.ravel())).tolist():
        _, components, statistics, _ = cv2.connectedComponentsWithStats((labels == label).view(np.uint8))
        statistics[0] = 0
        yield label, components, statistics[:, cv2.CC_STAT_AREA]


def measure_component_sizes(labels: np.ndarray) -> np.ndarray:
    """Return the pixel count of each pixel's component, int32 (H, W), for integer `labels` (H, W)."""
    sizes = np.zeros(labels.shape, np.int32)
    for _, components, areas in _iterate_class_components(labels):
        sizes += areas.take(components)
    return sizes


def find_specks(labels: np.ndarray, grid_probabilities: np.ndarray, min_size: float) -> np.ndarray:
    """Return bool (H, W) for integer `labels` (H, W), given the recognizer's probabilities (h, w, L) on a grid.

    A component under `min_size` pixels is a speck, unless one of its grid points is as probable as the median point in
    the large components of its class, or reaches `_SURE_PROBABILITY`.
    """
    step = len(labels) // len(grid_probabilities)
    is_speck = np.zeros(labels.shape, bool)
    for label, components, areas in _iterate_class_components(labels):
        is_small = areas < min_size
        is_small[0] = False  # the other labels
        if not is_small.any():
            continue
        grid_components = components[::step, ::step]
        probabilities = grid_probabilities[..., label]
        large_probabilities = probabilities[(grid_components > 0) & ~is_small[grid_components]]
        threshold = (
            min(np.median(large_probabilities), _SURE_PROBABILITY) if len(large_probabilities) else _SURE_PROBABILITY
        )
        is_small[grid_components[probabilities >= threshold]] = False
        is_speck |= is_small.take(components)
    return is_speck


def remove_specks(marginals: np.ndarray, grid_scores: np.ndarray, min_size: float) -> None:
    """In `marginals`, float32 (H, W, L), give each speck's pixels the values of the nearest other pixel.

    `grid_scores` are the recognizer's, float32 (h, w, L).
    """
    if min_size <= 1:
        return
    is_speck = find_specks(marginals.argmax(axis=-1), softmax(grid_scores), min_size)
    if is_speck.all() or not is_speck.any():
        return
    # OpenCV numbers the other pixels from 1 in row-major order, and gives each pixel the nearest one's number.
    _, nearest = cv2.distanceTransformWithLabels(
        is_speck.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    sources = np.flatnonzero(~is_speck)[nearest[is_speck] - 1]
    marginals[is_speck] = marginals[np.unravel_index(sources, is_speck.shape)]

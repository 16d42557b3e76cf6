"""Summarize an image and its prediction as a grid of patches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from segcrf.imaging.class_maps import compute_normalized_entropy

PATCH_COUNT = 256
"""The approximate number of patches of a candidate: an image, a slice or a window that may be suggested."""

_GRADIENT_SIGMAS = 0.7, 3


class Patches(NamedTuple):
    """The mean values of N patches. All arrays are float32."""

    appearance: np.ndarray
    """(N, B + 5): the brightness, each band's difference from it, and the roots of four gradient magnitudes."""
    probabilities: np.ndarray
    """(N, L)."""
    uncertainty: np.ndarray
    """(N,): the normalized entropy."""
    areas: np.ndarray
    """(N,): the valid pixels, as a fraction of the candidate's pixels."""


def join_patches(parts: Sequence[Patches]) -> Patches:
    return Patches(*map(np.concatenate, zip(*parts, strict=True)))


def describe_patches(
    pixels: np.ndarray, probabilities: np.ndarray, is_valid: np.ndarray | None, candidate_pixel_count: int
) -> Patches:
    """Describe all or a part of a candidate, without the patches that are mostly nodata.

    `pixels` is float32 (h, w, B) from 0 to 255, `probabilities` float32 (h, w, L), and `is_valid` bool (h, w).
    """
    side = max(math.sqrt(candidate_pixel_count / PATCH_COUNT), 1)
    row_edges, column_edges = (
        np.linspace(0, length, max(round(length / side), 1) + 1).astype(int) for length in pixels.shape[:2]
    )
    pixel_counts = np.outer(np.diff(row_edges), np.diff(column_edges)).ravel().astype(np.float32)

    def pool_values(values: np.ndarray) -> np.ndarray:
        """Average float32 `values` (h, w) or (h, w, K) in each patch, to (N, K)."""
        sums = np.add.reduceat(np.add.reduceat(values, row_edges[:-1], axis=0), column_edges[:-1], axis=1)
        return sums.reshape(len(pixel_counts), -1) / pixel_counts[:, None]

    brightness = pixels.mean(axis=2)
    mean_brightness = pool_values(brightness)
    columns = [mean_brightness, pool_values(pixels) - mean_brightness]
    for sigma in _GRADIENT_SIGMAS:
        smoothed = cv2.GaussianBlur(brightness, (0, 0), sigma)
        for x_order, y_order in ((1, 0), (0, 1)):
            columns.append(np.sqrt(pool_values(np.abs(cv2.Sobel(smoothed, -1, x_order, y_order, ksize=1)))))
    valid_fractions = np.ones_like(pixel_counts) if is_valid is None else pool_values(np.float32(1) * is_valid)[:, 0]
    patches = Patches(
        np.hstack(columns),
        pool_values(probabilities),
        pool_values(compute_normalized_entropy(probabilities))[:, 0],
        valid_fractions * pixel_counts / candidate_pixel_count,
    )
    return Patches(*(values[valid_fractions > 0.5] for values in patches))

"""Two metrics that a confusion matrix does not determine: Boundary IoU and the expected calibration error.

Each has a function that counts the pixels of one image, and one that computes the metric from the summed counts.
Boundary IoU is from Cheng, Girshick, Dollár, Berg and Kirillov (2021).
"""

import math

import cv2
import numpy as np

from segcrf.evaluation.metrics import compute_confusion_matrix
from segcrf.runtime.limits import UNLABELED

BOUNDARY_WIDTH_FRACTION = 0.02
"""The width of the band inside each region's boundary that Boundary IoU scores, relative to the image's diagonal."""

CALIBRATION_BIN_COUNT = 15


def count_boundary_overlap(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Count the intersection and the union of each class's true and predicted boundary bands: int64 (2, `class_count`).

    `truth` and `predicted` are uint8 labels (H, W). Pixels that are unlabeled in `truth` are removed from both.
    """
    band_width = max(1, round(BOUNDARY_WIDTH_FRACTION * math.hypot(*truth.shape)))
    true_bands = _extract_boundary_bands(truth, band_width)
    predicted_bands = _extract_boundary_bands(np.where(truth == UNLABELED, truth, predicted), band_width)
    # The row and column of UNLABELED count the pixels that are in only one of the two bands.
    confusion = compute_confusion_matrix(true_bands, predicted_bands, UNLABELED + 1)
    intersections = confusion.diagonal()
    unions = confusion.sum(axis=0) + confusion.sum(axis=1) - intersections
    return np.array([intersections, unions])[:, :class_count]


def _extract_boundary_bands(labels: np.ndarray, band_width: int) -> np.ndarray:
    """Keep the uint8 `labels` (H, W) within `band_width` pixels of another label or of the edge; unlabel the rest."""
    window = np.ones((2 * band_width + 1,) * 2, np.uint8)
    minima = cv2.erode(labels, window, borderType=cv2.BORDER_CONSTANT, borderValue=(UNLABELED,))
    maxima = cv2.dilate(labels, window, borderType=cv2.BORDER_CONSTANT, borderValue=(UNLABELED,))
    return np.where(minima == maxima, np.uint8(UNLABELED), labels)


def compute_boundary_iou(overlap_counts: np.ndarray, confusion: np.ndarray) -> float:
    """Return the mean Boundary IoU over the classes that occur in the ground truth.

    `overlap_counts` (2, L) is the sum of `count_boundary_overlap` over images, and `confusion` (L, L) is their
    confusion matrix.
    """
    intersections, unions = overlap_counts[:, confusion.sum(axis=1) > 0]
    return float(np.mean(intersections / unions))


def count_by_confidence(truth: np.ndarray, predicted: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Count the incorrect (row 0) and correct (row 1) labeled pixels at each confidence level: int64 (2, 256).

    All arguments are uint8 (H, W). `confidence` is the predicted class's probability, scaled to the range 0 to 255.
    """
    outcomes = np.where(truth == UNLABELED, truth, truth == predicted)
    counts = compute_confusion_matrix(outcomes, confidence, 256)
    return counts[:2].copy()  # a view would keep the whole 512 KiB matrix alive for each image


def compute_calibration_error(confidence_counts: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy in equal-width bins.

    `confidence_counts` (2, 256) is the sum of `count_by_confidence` over images. Bins are weighted by pixel count.
    """
    confidences = np.arange(256) / 255
    pixel_counts = confidence_counts.sum(axis=0)
    correct_counts = confidence_counts[1]
    bin_indices = np.minimum(confidences * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    weighted_gaps = np.bincount(bin_indices, weights=correct_counts - confidences * pixel_counts)
    return float(np.abs(weighted_gaps).sum() / pixel_counts.sum())

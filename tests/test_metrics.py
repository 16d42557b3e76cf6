"""The evaluation metrics against scikit-learn and against their definitions."""

import numpy as np
import pytest
from scipy.ndimage import binary_erosion
from sklearn import metrics

from segcrf.evaluation import quality
from segcrf.evaluation.metrics import compute_confusion_matrix, summarize_confusion
from segcrf.runtime.limits import UNLABELED
from segcrf.workflows.synthetic_scenes import generate_scene

pytestmark = pytest.mark.kernels


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn_and_ignore_unlabeled_pixels_and_absent_classes(seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice(np.uint8([0, 1, 3, UNLABELED]), (30, 40))
    predicted = np.where(rng.random(truth.shape) < 0.6, truth % 5, rng.integers(5, size=truth.shape)).astype(np.uint8)
    summary = summarize_confusion(compute_confusion_matrix(truth, predicted, 5), "abcde")
    y_true = truth[truth != UNLABELED]
    y_pred = predicted[truth != UNLABELED]
    expected_iou = metrics.jaccard_score(y_true, y_pred, labels=[0, 1, 3], average="macro")
    assert summary["global_accuracy"] == pytest.approx(metrics.accuracy_score(y_true, y_pred))
    assert summary["class_average_recall"] == pytest.approx(metrics.balanced_accuracy_score(y_true, y_pred))
    assert summary["mean_iou"] == pytest.approx(expected_iou)
    assert summary["confusion_matrix"] == metrics.confusion_matrix(y_true, y_pred).tolist()
    assert summary["classes"][2]["recall"] is None


def extract_boundary_band(mask):
    """Return the pixels of `mask` within 3 pixels of its boundary, which is 2% of a 90×120 image's diagonal."""
    return mask & ~binary_erosion(mask, np.ones((3, 3)), iterations=3)


def test_boundary_iou_matches_definition():
    _, truth = generate_scene(np.random.default_rng(0), (90, 120))
    _, predicted = generate_scene(np.random.default_rng(1), (90, 120))
    predicted[:, :70] = np.roll(truth, 2, axis=0)[:, :70]
    truth[:10, :30] = UNLABELED

    expected_ious = []
    for label in np.unique(truth[truth != UNLABELED]):
        true_band = extract_boundary_band(truth == label)
        predicted_band = extract_boundary_band((predicted == label) & (truth != UNLABELED))
        expected_ious.append((true_band & predicted_band).sum() / (true_band | predicted_band).sum())
    overlap_counts = quality.count_boundary_overlap(truth, predicted, 6)
    confusion = compute_confusion_matrix(truth, predicted, 6)
    assert quality.compute_boundary_iou(overlap_counts, confusion) == pytest.approx(np.mean(expected_ious))


def test_calibration_error_is_mean_gap_between_confidence_and_accuracy():
    # Ten pixels have confidence 0.8 and accuracy 0.8, ten have confidence 1 and accuracy 0.5, and five are unlabeled.
    truth = np.array([0] * 10 + [1] * 10 + [UNLABELED] * 5, np.uint8)
    predicted = np.array([0] * 8 + [1] * 2 + [1] * 5 + [0] * 10, np.uint8)
    confidence = np.array([204] * 10 + [255] * 15, np.uint8)
    confidence_counts = quality.count_by_confidence(truth, predicted, confidence)
    assert quality.compute_calibration_error(confidence_counts) == pytest.approx(0.25)

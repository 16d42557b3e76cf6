"""The kinds of scores that people refine with a dense CRF, for photographs with true masks."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter

from segcrf.imaging.class_maps import get_pixel_centers, resample_bilinear, softmax
from segcrf.io.scores import ScoreOptions, create_score_map
from segcrf.pydensecrf.utils import unary_from_labels
from segcrf.runtime.limits import UNLABELED

NETWORK_STRIDE = 8
CAM_STRIDE = 16


class CrfProblem(NamedTuple):
    """An image or volume, uint8 (..., B), and its float32 probabilities (..., L)."""

    image: np.ndarray
    probabilities: np.ndarray


class Photograph(NamedTuple):
    """uint8 `image` (H, W, 3) and `labels` (H, W), and a linear probe's float32 `probabilities` (H, W, L)."""

    image: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray


def _enlarge_scores(scores: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate `scores` (h, w, L) to float32 (*shape, L)."""
    ys, xs = (get_pixel_centers(0, length, scores.shape[axis] / length) for axis, length in enumerate(shape))
    return resample_bilinear(scores, ys, xs)


def _compute_coverage(photograph: Photograph, label_count: int, stride: int) -> np.ndarray:
    """Return each label's fraction of each square of `stride` pixels, (h, w, L). The probe fills unlabeled pixels."""
    labels = np.where(photograph.labels == UNLABELED, photograph.probabilities.argmax(axis=-1), photograph.labels)
    if label_count == 2:
        labels = labels != np.bincount(labels.ravel()).argmax()
    size = labels.shape[1] // stride, labels.shape[0] // stride
    planes = [
        cv2.resize(np.float32(labels == label), size, interpolation=cv2.INTER_AREA) for label in range(label_count)
    ]
    return np.stack(planes, axis=-1)


def _draw_smooth_noise(shape: tuple[int, ...]) -> np.ndarray:
    """Return (h, w, L) with a standard deviation of 1, and correlated between neighbors."""
    noise = gaussian_filter(np.random.default_rng(0).standard_normal(shape), (1, 1, 0))
    return noise / noise.std()


def create_probe_scores(photograph: Photograph, label_count: int) -> np.ndarray:
    """For two labels, all but the likeliest are merged. Added labels are noisy copies of a pixel's less likely ones."""
    probabilities = photograph.probabilities
    own_count = probabilities.shape[-1]
    if label_count == 2:
        foreground = probabilities[..., probabilities.sum(axis=(0, 1)).argmax()]
        return np.stack([1 - foreground, foreground], axis=-1).clip(0, 1)
    logits = np.log(np.maximum(probabilities, 1e-12))
    ranks = np.random.default_rng(0).integers(own_count // 2, size=label_count - own_count)
    added = np.sort(logits, axis=-1)[..., ranks]
    if added.size:
        added += _draw_smooth_noise(added.shape)
    return softmax(np.concatenate([logits, added], axis=-1))


def create_noisy_scores(photograph: Photograph, label_count: int) -> np.ndarray:
    """A network's logits at an eighth of the size: 4 for the true label, plus noise."""
    coverage = _compute_coverage(photograph, label_count, NETWORK_STRIDE)
    return softmax(_enlarge_scores(4 * coverage + _draw_smooth_noise(coverage.shape), photograph.labels.shape))


def create_cam_scores(photograph: Photograph, label_count: int) -> np.ndarray:
    """Blurred and uneven maps of the labels in the image, with the most frequent one as the background."""
    coverage = _compute_coverage(photograph, label_count, CAM_STRIDE)
    coverage = np.delete(coverage, coverage.sum(axis=(0, 1)).argmax(), axis=-1)
    cams = gaussian_filter(coverage * np.exp(0.5 * _draw_smooth_noise(coverage.shape)), (1.5, 1.5, 0))
    return create_score_map(cams, "cams", photograph.labels.shape, ScoreOptions(class_axis=-1)).read_probabilities()


def create_label_scores(photograph: Photograph, label_count: int) -> np.ndarray:
    """The noisy logits' labels, with the probability 0.7 of pydensecrf's example."""
    labels = create_noisy_scores(photograph, label_count).argmax(axis=-1)
    energy = unary_from_labels(labels, label_count, gt_prob=0.7, zero_unsure=False)
    return softmax(-np.ascontiguousarray(energy.T)).reshape(*labels.shape, label_count)


SCORE_KINDS = {
    "The probe": create_probe_scores,
    "Noisy logits": create_noisy_scores,
    "CAMs": create_cam_scores,
    "Hard labels": create_label_scores,
}


def list_problems(photographs: Sequence[Photograph], kind: str, label_count: int) -> list[CrfProblem]:
    return [CrfProblem(photograph.image, SCORE_KINDS[kind](photograph, label_count)) for photograph in photographs]

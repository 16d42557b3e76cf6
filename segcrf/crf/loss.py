"""The smooth loss that weights are fitted to.

Accuracy and IoU count labels, so they change in jumps as a weight changes, and rounding decides where a search on them
ends. The loss instead computes them from the expected confusion matrix, in which a pixel counts toward each label with
its marginal Q. Q is first calibrated, so that making it more confident gains nothing.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from segcrf.evaluation.metrics import SUMMARY_METRICS, compute_summary_metrics
from segcrf.imaging.class_maps import compute_scaled_logs, softmax
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import map_in_parallel

_SAMPLED_VALUE_COUNT = 1_000_000
"""Pixels times classes that one evaluation of the loss reads."""

_CALIBRATION_PIXEL_COUNT = 8000

_SHARPENING = 2
"""Calibrated marginals are raised to this power. The loss then follows the error rate closely, and is still smooth."""

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def select_evenly(rates: np.ndarray) -> np.ndarray:
    """Return int64 indices into `rates` (N,), each included at its rate. The choice is evenly spread and not random."""
    return np.flatnonzero(np.arange(len(rates)) * _GOLDEN_RATIO % 1 < rates)


class SmoothLoss:
    """The loss of `infer_marginals(image_index, weights)`, which returns float32 (..., L) for one image's `labels`.

    `labels` are uint8 arrays of any shape. The loss is 1 minus the mean of `metrics`, which are `SUMMARY_METRICS`.
    """

    def __init__(
        self,
        labels: Sequence[np.ndarray],
        infer_marginals: Callable[[int, Mapping[str, float]], np.ndarray],
        jobs: int,
        metrics: Collection[str],
    ) -> None:
        self._infer_marginals = infer_marginals
        self._jobs = jobs
        self._metric_indices = [list(SUMMARY_METRICS).index(metric) for metric in metrics]

        # A rare class is sampled at a higher rate, since it counts as much as any other in two of the metrics.
        pixel_counts = sum(np.bincount(image.ravel(), minlength=UNLABELED + 1) for image in labels)
        class_weights = np.sqrt(np.append(np.asarray(pixel_counts)[:UNLABELED], 0))
        sample_counts = _SAMPLED_VALUE_COUNT / np.count_nonzero(class_weights) * class_weights / class_weights.sum()
        rates = np.minimum(sample_counts / np.maximum(pixel_counts, 1), 1)
        self._pixels = [select_evenly(rates[image.ravel()]) for image in labels]
        self._labels = np.concatenate(
            [image.ravel()[pixels] for image, pixels in zip(labels, self._pixels, strict=True)]
        )
        self._pixel_weights = (1 / rates[self._labels]).astype(np.float32)

    def __call__(self, weights: Mapping[str, float]) -> float:
        log_marginals = self._infer_log_marginals(weights)
        marginals = softmax(np.float32(_SHARPENING * self._calibrate_exponent(log_marginals)) * log_marginals)
        weighted_truth = np.zeros_like(marginals)
        weighted_truth[np.arange(len(marginals)), self._labels] = self._pixel_weights
        confusion_matrix = (weighted_truth.T @ marginals).astype(float)
        return 1 - float(compute_summary_metrics(confusion_matrix)[self._metric_indices].mean())

    def fit_exponent(self, weights: Mapping[str, float]) -> float:
        """Return the power of the marginals that calibrates them."""
        return self._calibrate_exponent(self._infer_log_marginals(weights))

    def _infer_log_marginals(self, weights: Mapping[str, float]) -> np.ndarray:
        """Return float32 (P, L) for the P sampled pixels."""

        def infer_image(image_index: int) -> np.ndarray:
            marginals = self._infer_marginals(image_index, weights)
            return compute_scaled_logs(marginals.reshape(-1, marginals.shape[-1])[self._pixels[image_index]], 1)

        return np.vstack(list(map_in_parallel(infer_image, range(len(self._pixels)), self._jobs)))

    def _calibrate_exponent(self, log_marginals: np.ndarray) -> float:
        """Return the exponent with the least squared error, for `log_marginals` (P, L)."""
        from scipy.optimize import minimize_scalar  # slow to import, and every stage imports this module

        step = len(log_marginals) // _CALIBRATION_PIXEL_COUNT + 1
        subset = np.ascontiguousarray(log_marginals[::step])
        true_entries = np.arange(len(subset)), self._labels[::step]

        def compute_squared_error(log_exponent: float) -> float:
            errors = 1 - softmax(np.float32(math.exp(log_exponent)) * subset)[true_entries]
            return float(np.square(errors).sum(dtype=float))

        return math.exp(minimize_scalar(compute_squared_error, bounds=(-4, 2), options={"xatol": 0.005}).x)

"""Fit the energy's weights on labeled images that the recognizer was not trained on."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from segcrf.config import RunConfig
from segcrf.crf.coherency import MAX_COHERENCY_EXPONENT
from segcrf.crf.higher_order import add_level_mean
from segcrf.crf.inference import compute_unary_scores, infer_marginals
from segcrf.crf.inputs import CrfInputs, Superpixels
from segcrf.crf.loss import SmoothLoss
from segcrf.crf.search import REGULARIZATION, SearchRange, minimize_loss
from segcrf.crf.terms import TERMS
from segcrf.crf.terms.agreement import build_agreement_term
from segcrf.crf.terms.definition import Weights
from segcrf.crf.terms.preference import build_preference_term
from segcrf.crf.weights import apply_alternatives, list_crop_strengths
from segcrf.imaging.class_maps import compute_scaled_logs, softmax
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.seeds import create_rng

_SAMPLED_VALUE_COUNT = 2_000_000
"""Pixels times classes in the sample that Eq. 17 is fitted to."""

_POINTS_PER_BATCH = 8000

_MAX_SCORE_SCALE = 3

_SHARPENING = 4
"""The loss has a second minimum, often the lower one, where each superpixel nearly votes for a single label.

A plateau separates the two, on which rounding would decide where the search ends. So it has a start near each.
"""

_INITIAL_COHERENCY_SPREAD = 0.75
"""The standard deviation of log M_coh."""


@dataclass(frozen=True)
class ValidationSample:
    """`labels` is uint8 (H, W)."""

    inputs: CrfInputs
    labels: np.ndarray


@dataclass(frozen=True)
class ValidationSet:
    """Two samples of the held-out images.

    `points` has scattered pixels of every image, each image's as one column. `crops` are regular grids of pixels.
    """

    points: list[ValidationSample]
    crops: list[ValidationSample]


def sample_pixels(
    inputs: CrfInputs, labels: np.ndarray, ys: np.ndarray, xs: np.ndarray, spacing: int
) -> ValidationSample:
    """Return some pixels of a tile with uint8 `labels` (H, W), as an image whose pixels are `spacing` apart.

    The integer coordinates `ys` and `xs` broadcast to that image's shape (h, w).
    """
    scores = compute_unary_scores(inputs, {"unary": 1, "prior": 0}).reshape(*labels.shape, -1)[ys, xs]
    superpixels = inputs.superpixels.crop_window((ys, xs))
    neighbors = inputs.term_inputs.neighbor_probabilities
    neighbors = None if neighbors is None else neighbors[ys, xs]
    return ValidationSample(
        CrfInputs(inputs.pixels[ys, xs], scores, superpixels, inputs.log_prior, spacing, neighbors), labels[ys, xs]
    )


def batch_points(points: Sequence[ValidationSample]) -> list[ValidationSample]:
    """Join several images' scattered pixels into one column, since an inference call has a fixed cost.

    Only superpixels link scattered pixels, so the images in a batch do not affect each other.
    """

    def join_samples(samples: Sequence[ValidationSample]) -> ValidationSample:
        neighbors = None
        if any(sample.inputs.grid_neighbor_probabilities is not None for sample in samples):
            neighbors = np.concatenate([_get_neighbor_probabilities(sample.inputs) for sample in samples])
        inputs = CrfInputs(
            np.concatenate([sample.inputs.pixels for sample in samples]),
            np.concatenate([sample.inputs.grid_scores for sample in samples]),
            Superpixels.stack_vertically([sample.inputs.superpixels for sample in samples]),
            samples[0].inputs.log_prior,
            grid_neighbor_probabilities=neighbors,
        )
        return ValidationSample(inputs, np.concatenate([sample.labels for sample in samples]))

    batch_size = math.ceil(_POINTS_PER_BATCH * len(points) / sum(sample.labels.size for sample in points))
    return list(map(join_samples, itertools.batched(points, batch_size, strict=False)))


def _get_neighbor_probabilities(inputs: CrfInputs) -> np.ndarray:
    """Return float32 (h, w, L), which is 0 for an image without nearby slices."""
    neighbors = inputs.grid_neighbor_probabilities
    return np.zeros_like(inputs.grid_scores) if neighbors is None else neighbors


def fit_conditional_logit(
    features: np.ndarray, labels: np.ndarray, initial: np.ndarray, regularization: float
) -> np.ndarray:
    """Return the non-negative weights (K,) that maximize the likelihood of `labels` (N,).

    The model is ``softmax(features @ weights)`` for float32 `features` (N, L, K). The L2 `regularization` towards
    `initial` (K,) keeps the weights finite on separable data.
    """
    from scipy.optimize import minimize  # slow to import, and every stage imports this module
    from scipy.special import log_softmax

    true_entries = np.arange(len(labels)), labels

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(features @ weights, axis=1)
        loss = regularization * np.square(weights - initial).sum() - log_probabilities[true_entries].mean()
        expected_features = np.einsum("nl,nlk->k", np.exp(log_probabilities), features) / len(labels)
        gradient = expected_features - features[true_entries].mean(axis=0)
        return loss, gradient + 2 * regularization * (weights - initial)

    bounds = [(0, None)] * len(initial)
    return minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds).x


def _draw_pixels(samples: Sequence[ValidationSample], rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
    """Return flat indices (P,) of labeled pixels for each sample, and the concatenation of their labels."""
    count = _SAMPLED_VALUE_COUNT // (len(samples) * samples[0].inputs.class_count) + 1
    indices = [np.flatnonzero(sample.labels != UNLABELED) for sample in samples]
    indices = [rng.choice(pixels, min(count, len(pixels))) for pixels in indices]
    labels = [sample.labels.ravel()[pixels] for sample, pixels in zip(samples, indices, strict=True)]
    return indices, np.concatenate(labels)


def fit_logistic_weights(samples: Sequence[ValidationSample], initial: Weights, sharpening: float = 1) -> Weights:
    """Fit Eq. 15 to 17 without the pairwise terms: both score scales, then w0, w1 and w2 jointly.

    A θ that is 0 in `initial` stays 0. The superpixels' calibrated distributions are raised to the power `sharpening`.
    """
    rng = create_rng(0, "logit")
    indices, labels = _draw_pixels(samples, rng)

    def fit_features(get_features: Callable[[CrfInputs, np.ndarray], list[np.ndarray]], *keys: str) -> Weights:
        features = [
            np.stack(get_features(sample.inputs, pixels), axis=-1)
            for sample, pixels in zip(samples, indices, strict=True)
        ]
        start = np.array([initial[key] for key in keys])
        fitted = fit_conditional_logit(np.concatenate(features), labels, start, REGULARIZATION / len(samples))
        return dict(zip(keys, fitted.tolist(), strict=True))

    def get_superpixel_scores(inputs: CrfInputs, pixels: np.ndarray) -> list[np.ndarray]:
        levels = rng.integers(len(inputs.superpixels.regions), size=len(pixels))
        return [inputs.superpixels.scores[inputs.superpixels.flat_regions[levels, pixels]]]

    def get_pixel_scores(inputs: CrfInputs, pixels: np.ndarray) -> list[np.ndarray]:
        return [compute_unary_scores(inputs, {"unary": 1, "prior": 0})[pixels]]

    superpixel_scale = {"superpixel": sharpening * fit_features(get_superpixel_scores, "superpixel")["superpixel"]}
    scaled = {**initial, **superpixel_scale, **fit_features(get_pixel_scores, "unary"), "prior": 0}

    def get_term_scores(inputs: CrfInputs, pixels: np.ndarray) -> list[np.ndarray]:
        bias = build_preference_term(inputs.term_inputs, {**scaled, "theta1": 1})
        preference = np.zeros((len(pixels), inputs.class_count), np.float32)
        add_level_mean(bias.region_scores, bias.regions[:, pixels], bias.pixel_weights[:, pixels], preference)
        agreement_filter = build_agreement_term(inputs.term_inputs, initial).filter
        agreement = agreement_filter(softmax(compute_unary_scores(inputs, scaled)))[pixels]
        return [
            *get_pixel_scores(inputs, pixels),
            preference * (initial["theta1"] != 0),
            agreement * (initial["theta2"] != 0),
        ]

    return {**initial, **superpixel_scale, **fit_features(get_term_scores, "unary", "theta1", "theta2")}


def _scale_coherency_exponents(samples: Sequence[ValidationSample], initial: Weights) -> Weights:
    """Return `initial` with exponents that give the coherency a useful spread. Its raw spread depends on the data."""
    log_coherency = np.concatenate([np.log(sample.inputs.superpixels.coherency).ravel() for sample in samples])
    exponent = min(_INITIAL_COHERENCY_SPREAD / (float(log_coherency.std()) + 1e-6), MAX_COHERENCY_EXPONENT)
    return {**initial, **{key: exponent for key in ("coherency", "preference_coherency") if initial[key] != 0}}


def fit_energy_weights(
    validation: ValidationSet,
    initial: Weights,
    ranges: Mapping[str, SearchRange],
    infer_method_marginals: Callable[[CrfInputs, Weights], np.ndarray],
    config: RunConfig,
    jobs: int,
    title: str,
) -> Weights:
    """Fit the weights in `ranges`, in three steps. No step depends on the run's seed.

    1. Eq. 17 gives the scales of the scores, and a first θ1 and θ2.
    2. The smooth loss on the points, through mean-field inference without the pairwise kernels, refines them.
    3. The same loss on the crops, through `infer_method_marginals`, which returns (..., L), fits the other weights.
    """
    for term in TERMS.values():
        if not any(term.is_applicable(sample.inputs.term_inputs) for sample in validation.points):
            initial = {**initial, term.strength.key: 0.0}
            ranges = {key: limits for key, limits in ranges.items() if key != term.strength.key}
    initial = _scale_coherency_exponents(validation.points, initial)
    point_ranges = {key: limits for key, limits in ranges.items() if limits.fitted_on != "crops"}
    starts = [fit_logistic_weights(validation.points, initial), initial]
    if "superpixel" in point_ranges:
        starts.append(fit_logistic_weights(validation.points, apply_alternatives(initial, point_ranges), _SHARPENING))
    without_crop_terms = dict.fromkeys(list_crop_strengths(), 0.0)

    def infer_point_marginals(inputs: CrfInputs, weights: Weights) -> np.ndarray:
        return infer_marginals(inputs, {**weights, **without_crop_terms}, config.crf.iterations)

    def create_loss(samples: Sequence[ValidationSample], infer: Callable[..., np.ndarray]) -> SmoothLoss:
        labels = [sample.labels for sample in samples]
        return SmoothLoss(
            labels, lambda index, weights: infer(samples[index].inputs, weights), jobs, config.fit.metrics
        )

    point_loss = create_loss(batch_points(validation.points), infer_point_marginals)
    weights = minimize_loss(
        point_loss, len(validation.points), starts, point_ranges, 2 * config.fit.trials, f"{title} on points"
    )

    # Mean-field smooths best when the scores that it starts from are calibrated.
    scale = min(max(point_loss.fit_exponent(weights), 1), _MAX_SCORE_SCALE)
    weights = {**weights, **{key: scale * weights[key] for key in ("unary", "prior", "theta1")}}

    # Strong kernels can erase a thin class, which leaves no slope to follow, so weak kernels are a second start.
    crop_ranges = {key: limits for key, limits in ranges.items() if limits.fitted_on != "points"}
    weak = {**weights, **{key: weights[key] / 10 for key in without_crop_terms if key in crop_ranges}}
    crop_loss = create_loss(validation.crops, infer_method_marginals)
    crop_starts = [weights, *(start for start in (weak, apply_alternatives(weights, crop_ranges)) if start != weights)]
    return minimize_loss(
        crop_loss, len(validation.crops), crop_starts, crop_ranges, config.fit.trials, f"{title} on crops"
    )


def fit_calibration(samples: Sequence[ValidationSample], weights: Weights, iterations: int, jobs: int) -> Weights:
    """Return `weights` with the exponent of the final marginals that maximizes the labels' likelihood."""
    rng = create_rng(0, "logit")
    indices, labels = _draw_pixels(samples, rng)

    def compute_log_marginals(sample_index: int) -> np.ndarray:
        marginals = infer_marginals(samples[sample_index].inputs, weights, iterations)
        return compute_scaled_logs(marginals.reshape(-1, marginals.shape[2])[indices[sample_index]], 1)

    log_marginals = np.concatenate(list(map_in_parallel(compute_log_marginals, range(len(samples)), jobs)))
    initial = np.array([weights["calibration"]])
    (exponent,) = fit_conditional_logit(log_marginals[..., None], labels, initial, REGULARIZATION / len(samples))
    return {**weights, "calibration": max(float(exponent), 0.05)}

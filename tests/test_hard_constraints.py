"""A label with probability 0, or a score of -inf, is never selected, however strong the other terms are."""

import numpy as np
import pytest
from support import generate_noisy_scene

import segcrf
from segcrf.crf.energy import BiasTerm, Energy, convert_to_scores
from segcrf.crf.mean_field import PottsTerm
from segcrf.crf.pairwise import build_smoothness_filter

SHAPE = (40, 52)
IMAGE = generate_noisy_scene(0, SHAPE)[0]
IS_FORBIDDEN = (np.arange(np.prod(SHAPE)) % 23 == 0).reshape(SHAPE)


def generate_probabilities(label_count):
    """Return float32 (*SHAPE, label_count) that prefer label 0, except that it is impossible at `IS_FORBIDDEN`."""
    probabilities = np.ones((*SHAPE, label_count), np.float32)
    probabilities[..., 0] = np.where(IS_FORBIDDEN, 0, 10 * label_count)
    return probabilities / probabilities.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("label_count", [2, 21])
@pytest.mark.parametrize(
    "settings",
    [
        {"smoothness": 39, "smoothness_sigma": 3},
        {"smoothness": 100, "smoothness_sigma": 1},
        {"smoothness": 35, "smoothness_sigma": 3, "appearance": 35, "colour_sigma": 100},
        {"appearance": 1000, "colour_sigma": 100},
        {"theta1": 1000},
        {"theta2": 1000},
        {"theta2": 30, "coherency": 10},
    ],
)
@pytest.mark.parametrize("kind", ["probabilities", "logits"])
def test_refine_keeps_hard_constraints(kind, settings, label_count):
    scores = generate_probabilities(label_count)
    if kind == "logits":
        with np.errstate(divide="ignore"):
            scores = np.log(scores)
    labels = segcrf.refine(IMAGE, **{kind: scores}, **settings).labels
    assert labels[IS_FORBIDDEN].all()
    assert np.mean(labels[~IS_FORBIDDEN] == 0) > 0.9


@pytest.mark.parametrize("strength", [10, 1000])
def test_energy_keeps_hard_constraints_at_high_temperature(strength):
    scores = convert_to_scores(generate_probabilities(3).reshape(-1, 3), temperature=100)
    marginals = Energy(scores, [PottsTerm(build_smoothness_filter(SHAPE, 3), strength)]).infer_marginals(5)
    assert marginals[IS_FORBIDDEN.ravel(), 0].max() < 1e-6


def test_bias_term_does_not_override_zero_probability():
    probabilities = generate_probabilities(2).reshape(-1, 2)
    regions = np.zeros((1, len(probabilities)), np.uint32)
    bias = BiasTerm(np.float32([[500, 0]]), regions, np.ones(regions.shape, np.float32))
    labels = Energy(probabilities, [bias], unary_is_probabilities=True).infer_marginals(1).argmax(axis=1)
    np.testing.assert_array_equal(labels, IS_FORBIDDEN.ravel())

"""The paper's equations against their literal versions in naive.py."""

import naive
import numpy as np
import pytest
from scipy.special import softmax

from segcrf.crf.coherency import compute_coherency, compute_dissimilarity, count_cooccurrences
from segcrf.crf.fitting import fit_conditional_logit
from segcrf.crf.higher_order import compute_uncertainty
from segcrf.crf.inference import compute_unary_scores, infer_marginals
from segcrf.crf.inputs import CrfInputs, Superpixels
from segcrf.crf.weights import get_initial_weights

pytestmark = pytest.mark.kernels

VOCABULARY_SIZE = 5
SHAPE = (8, 12)


def generate_words_and_regions(rng):
    """Return words on their grid (3, 4, 6) and at each pixel (3, N), and five regions, of which one is one pixel."""
    words = rng.integers(VOCABULARY_SIZE, size=(3, 4, 6), dtype=np.uint8)
    regions = rng.integers(4, size=SHAPE, dtype=np.int32)
    regions[3, 3] = 4
    return words, words.repeat(2, axis=1).repeat(2, axis=2).reshape(3, -1), regions


@pytest.mark.parametrize("seed", range(3))
def test_equation_4_matches_naive_formula(seed):
    rng = np.random.default_rng(seed)
    words, pixel_words, regions = generate_words_and_regions(rng)
    labels = rng.choice(np.uint8([0, 1, 2, 255]), SHAPE)
    expected = naive.compute_equation_4(pixel_words, VOCABULARY_SIZE, regions.ravel(), labels.ravel())
    np.testing.assert_allclose(count_cooccurrences(words, VOCABULARY_SIZE, regions, labels), expected, atol=1e-6)


def test_pure_superpixels_give_uniform_dissimilarities():
    words, _, regions = generate_words_and_regions(np.random.default_rng(0))
    matrices = compute_dissimilarity(count_cooccurrences(words, VOCABULARY_SIZE, regions, regions.astype(np.uint8)))
    np.testing.assert_allclose(compute_coherency(words, regions, matrices), 1, rtol=1e-4)


def test_coherency_is_lowest_at_pixels_of_another_class():
    rng = np.random.default_rng(0)
    grid_labels = np.zeros((20, 20), np.uint8)
    grid_labels[:, :3] = 1
    words = (2 * grid_labels + rng.integers(2, size=(1, 20, 20))).astype(np.uint8)  # two words for each class
    labels = grid_labels.repeat(2, axis=0).repeat(2, axis=1)
    regions = np.zeros(labels.shape, np.int32)
    coherency = compute_coherency(words, regions, compute_dissimilarity(count_cooccurrences(words, 4, regions, labels)))
    assert coherency[labels == 1].max() < 0.5 < coherency[labels == 0].min()


@pytest.mark.parametrize("seed", range(3))
def test_equation_5_matches_naive_formula(seed):
    rng = np.random.default_rng(seed)
    words, pixel_words, regions = generate_words_and_regions(rng)
    matrices = compute_dissimilarity(rng.random((2, 3, VOCABULARY_SIZE, VOCABULARY_SIZE)))
    normalized = compute_coherency(words, regions, matrices) / np.bincount(regions.ravel())[regions]
    expected = naive.compute_equation_5(pixel_words, regions.ravel(), matrices)
    np.testing.assert_allclose(normalized.ravel(), expected, rtol=1e-4)


def test_equation_6_matches_naive_formula():
    distributions = np.array([[1, 0, 0], [0.5, 0.5, 0], [0.7, 0.2, 0.1], [1 / 3] * 3])
    expected = [naive.compute_equation_6(probabilities) / np.log(3) for probabilities in distributions]
    np.testing.assert_allclose(compute_uncertainty(distributions), expected, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        {"theta1": 1.5, "theta2": 0, "uncertainty": 1, "uncertainty_scale": 0.999, "preference_coherency": 0},
        {"theta1": 0, "theta2": 2.5},
        {"theta1": 30, "theta2": 1.8, "coherency": 1.5, "preference_coherency": 2, "size_exponent": 0.2},
    ],
)
def test_equation_14_matches_naive_formula(overrides):
    rng = np.random.default_rng(0)
    levels = np.uint32([generate_words_and_regions(rng)[2] + offset for offset in (0, 5)])
    superpixels = Superpixels(
        levels, rng.normal(0, 3, (10, 4)).astype(np.float32), rng.uniform(0.5, 1.5, levels.shape).astype(np.float32)
    )
    grid_scores = rng.normal(size=(2, 3, 4)).astype(np.float32)
    inputs = CrfInputs(np.zeros((*SHAPE, 3), np.float32), grid_scores, superpixels, np.zeros(4, np.float32))
    weights = get_initial_weights(superpixel=1, smoothness=0, appearance=0, **overrides)
    unary = compute_unary_scores(inputs, weights)

    def update_marginals(marginals, weights):
        probabilities = softmax(superpixels.scores, axis=1)
        coherency = superpixels.coherency.reshape(2, -1)
        costs = naive.compute_equation_14(marginals, superpixels.flat_regions, probabilities, coherency, weights)
        return softmax(unary - costs, axis=1)

    expected = update_marginals(unary, weights | {"theta2": 0})
    for _ in range(3):
        expected = update_marginals(expected, weights)
    np.testing.assert_allclose(infer_marginals(inputs, weights, 3).reshape(-1, 4), expected, atol=1e-3)


def test_equation_17_recovers_the_weights_that_generated_the_labels():
    rng = np.random.default_rng(0)
    expected = np.array([0.8, 2.0, 0.3])
    features = rng.normal(size=(20_000, 5, 3))
    labels = (features @ expected + rng.gumbel(size=(20_000, 5))).argmax(axis=1)
    np.testing.assert_allclose(fit_conditional_logit(features, labels, np.ones(3), 0), expected, atol=0.05)

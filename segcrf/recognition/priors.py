"""Class priors from unlabeled pixels, by the expectation maximization of Saerens, Latinne and Decaestecker (2002).

Strokes say nothing about the classes' areas: a rare class gets as many as a common one, and would come out too large.
"""

import numpy as np

from segcrf.imaging.class_maps import softmax

_SHARPENING = 2
"""Label smoothing and dropout make the network underconfident, which would drive a rare class's prior to 0."""

_ITERATION_COUNT = 10
_MATCHING_ITERATION_COUNT = 15
_MATCHING_STEP = 0.4

_MIN_EXPECTED_COUNT = 3
"""A class that the user drew exists, however few of the sampled pixels resemble it."""


def estimate_priors(probabilities: np.ndarray, training_priors: np.ndarray) -> np.ndarray:
    """Return the class frequencies (L,) among pixels whose class `probabilities` are (N, L).

    The classifier was trained on samples with the class frequencies `training_priors` (L,), which are positive.
    """
    likelihoods = probabilities / training_priors
    priors = training_priors
    for _ in range(_ITERATION_COUNT):
        priors = priors * ((1 / (likelihoods @ priors)) @ likelihoods) / len(likelihoods)
    return priors


def compute_prior_offsets(scores: np.ndarray, sample_counts: np.ndarray) -> np.ndarray:
    """Return the offsets, float32 (L,), with which each class is predicted as often as it is estimated to occur.

    `scores` (N, L) are those of uniformly drawn pixels, and `sample_counts` (L,) counts the training samples. Bayes'
    rule would instead make the fewest errors, by predicting a rare class too seldom.
    """
    is_trained = sample_counts > 0
    probabilities = softmax(np.ascontiguousarray(np.float32(_SHARPENING) * scores[:, is_trained]))
    expected_counts = np.zeros(len(sample_counts))
    expected_counts[is_trained] = len(scores) * estimate_priors(
        probabilities, sample_counts[is_trained] / sample_counts.sum()
    )
    expected_counts[is_trained] = np.maximum(expected_counts[is_trained], _MIN_EXPECTED_COUNT)

    offsets = np.zeros(len(sample_counts), np.float32)
    for _ in range(_MATCHING_ITERATION_COUNT):
        counts = np.bincount((scores + offsets).argmax(axis=1), minlength=len(offsets))
        offsets += _MATCHING_STEP * np.clip(np.log((expected_counts + 1) / (counts + 1)), -1, 1)
    return offsets

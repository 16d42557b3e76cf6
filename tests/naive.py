"""The formulas as literal loops and dense matrices, for tiny inputs."""

import numpy as np
from scipy.spatial.distance import cdist


def build_gaussian_matrix(features):
    """Return the symmetrically normalized kernel (N, N) between `features` (N, D)."""
    kernel = np.exp(-0.5 * cdist(features, features, "sqeuclidean"))
    root = np.sqrt(kernel.sum(axis=1))
    return kernel / root / root[:, None]


def compute_pixel_features(shape, sigma, image=None, color_sigma=None):
    positions = np.indices(shape).reshape(len(shape), -1).T / sigma
    return positions if image is None else np.hstack([positions, image.reshape(len(positions), -1) / color_sigma])


def run_mean_field(probabilities, compute_message, iterations):
    marginals = probabilities
    for _ in range(iterations):
        message = compute_message(marginals)
        marginals = probabilities * np.exp(message - message.max(axis=1, keepdims=True))
        marginals = marginals / marginals.sum(axis=1, keepdims=True)
    return marginals


def compute_equation_4(words, vocabulary_size, regions, labels):
    """Return the false and the true co-occurrences (2, F, V, V). `words` is (F, N); `regions` and `labels` are (N,)."""
    counts = np.zeros((2, len(words), vocabulary_size, vocabulary_size))
    for region in set(regions):
        pixels = np.flatnonzero(regions == region)
        labeled = [i for i in pixels if labels[i] != 255]
        dominant = np.bincount(labels[labeled], minlength=1).argmax()
        for k in range(len(words)):
            for i in (i for i in labeled if labels[i] == dominant):
                for j in labeled:
                    counts[int(labels[j] == dominant), k, words[k, j], words[k, i]] += 1 / len(pixels) ** 2
    return counts


def compute_equation_5(words, regions, matrices):
    """Return M_coh (N,), with the mean over the other pixels in place of their product."""
    response = np.ones(len(regions))
    for i, region in enumerate(regions):
        others = [j for j in np.flatnonzero(regions == region) if j != i]
        if others:
            response[i] = np.mean([[m[v[j], v[i]] for m, v in zip(matrices, words, strict=True)] for j in others])
    return response / np.array([response[regions == region].sum() for region in regions])


def compute_equation_6(probabilities):
    return sum(-p * np.log(p) for p in probabilities if p > 0)


def compute_equation_14(marginals, levels, region_probabilities, coherency, weights):
    """Return φ^Higher (N, L). `levels` and `coherency`, which is N_c M_coh, are (K, N)."""
    gamma_max = np.log(1e4)
    costs = np.zeros(marginals.shape)
    for regions, level_coherency in zip(levels, coherency, strict=True):
        for i, region in enumerate(regions):
            others = [j for j in np.flatnonzero(regions == region) if j != i]
            entropy = compute_equation_6(region_probabilities[region]) / np.log(marginals.shape[1])
            uncertainty = weights["uncertainty_scale"] * entropy ** weights["uncertainty"]
            size_factor = ((len(others) + 1) / 2000) ** weights["size_exponent"]
            theta1 = weights["theta1"] * size_factor * level_coherency[i] ** weights["preference_coherency"]
            theta2 = weights["theta2"] * level_coherency[i] ** weights["coherency"]
            for label in range(marginals.shape[1]):
                gamma = min(-np.log(region_probabilities[region, label]), gamma_max)
                agreement = np.mean(marginals[others, label]) if others else 0
                costs[i, label] += theta1 * gamma_max / (gamma_max - gamma * uncertainty) - theta2 * agreement
    return costs / len(levels)

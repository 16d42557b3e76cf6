"""The methods of Shotton, Kohli, Ladický and Vineet et al., on the same inputs as the paper's method."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from segcrf.baselines.expansion import minimize_energy
from segcrf.baselines.potentials import ContrastPotts, Cooccurrence, RobustPn
from segcrf.baselines.region_edges import find_region_edges
from segcrf.crf.energy import Energy
from segcrf.crf.higher_order import GAMMA_MAX
from segcrf.crf.inference import compute_unary_scores
from segcrf.crf.inputs import CrfInputs, Superpixels
from segcrf.crf.terms import build_terms
from segcrf.crf.terms.definition import Weights
from segcrf.imaging.class_maps import compute_scaled_logs, softmax
from segcrf.superpixels.pooling import compute_region_means

BASELINE_WEIGHTS = {
    "grid_base": 0.5,
    "grid_contrast": 3.0,
    "cliques": 0.15,
    "clique_edges": 2.0,
    "truncation": 0.3,
    "cooccurrence": 1.0,
}
"""The initial values of the weights that only the baselines have."""

ABSENT_LABEL_COST = 1.0
"""Vineet et al.'s K: a pixel's cost for a label that the image is estimated not to contain."""

_LABEL_COST_PER_PIXEL = 1e-3
"""Label costs scale with the pixel count, so that one weight suits any image size."""

_MIN_PEAK_PROBABILITY = 0.02


def _compute_superpixel_rewards(superpixels: Superpixels, weights: Weights) -> np.ndarray:
    """Return the weighted γ_max - γ_ℓ of Eq. 3, per pixel of each superpixel, (S, L)."""
    gamma = compute_scaled_logs(softmax(weights["superpixel"] * superpixels.scores), -1)
    return weights["cliques"] * np.maximum(GAMMA_MAX - gamma, 0) / len(superpixels.regions)


def _build_grid_potential(inputs: CrfInputs, weights: Weights) -> ContrastPotts:
    # Subsampling shrinks areas by the square of the spacing, but boundaries only by the spacing.
    return ContrastPotts(
        inputs.pixels, weights["grid_base"] / inputs.spacing, weights["grid_contrast"] / inputs.spacing
    )


def _encode_one_hot(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return integer `labels` (N,) as float32 marginals (N, L)."""
    return np.eye(class_count, dtype=np.float32)[labels]


def _compute_color_moments(inputs: CrfInputs) -> tuple[np.ndarray, np.ndarray]:
    """Return each superpixel's mean color, float32 (S, B), and the color's total variance, (S,)."""
    region_count = len(inputs.superpixels.scores)
    values = np.concatenate([inputs.pixels, np.square(inputs.pixels)], axis=2)
    moments = sum(compute_region_means(values, level, region_count)[0] for level in inputs.superpixels.regions)
    means, mean_squares = np.hsplit(np.asarray(moments), 2)
    return means, np.maximum(mean_squares - np.square(means), 0).sum(axis=1)


def infer_shotton(inputs: CrfInputs, weights: Weights) -> np.ndarray:
    """Return one-hot labels (N, L) under the contrast-sensitive grid CRF."""
    labels = minimize_energy(-compute_unary_scores(inputs, weights), [_build_grid_potential(inputs, weights)])
    return _encode_one_hot(labels, inputs.class_count)


def infer_kohli(inputs: CrfInputs, weights: Weights) -> np.ndarray:
    """Return one-hot labels (N, L) under the grid CRF with robust P^n superpixels that favor no class.

    A superpixel of uniform color is more likely to have one label, so it earns more.
    """
    regions = inputs.superpixels.flat_regions
    _, variances = _compute_color_moments(inputs)
    quality = np.exp(-variances / (2 * variances.mean() + 1e-9))
    sizes = np.bincount(regions.ravel(), minlength=len(quality))
    rewards = weights["cliques"] * GAMMA_MAX / len(regions) * sizes * quality
    clique_potential = RobustPn(regions, np.tile(rewards[:, None], inputs.class_count), weights["truncation"])
    potentials = _build_grid_potential(inputs, weights), clique_potential
    return _encode_one_hot(minimize_energy(-compute_unary_scores(inputs, weights), potentials), inputs.class_count)


def infer_ladicky(inputs: CrfInputs, weights: Weights, label_costs: np.ndarray) -> np.ndarray:
    """Return one-hot labels (N, L) under the associative hierarchical CRF with co-occurrence costs (L, L)."""
    unary_costs = -compute_unary_scores(inputs, weights)
    regions = inputs.superpixels.flat_regions
    sizes = np.bincount(regions.ravel(), minlength=len(inputs.superpixels.scores))
    rewards = sizes[:, None] * _compute_superpixel_rewards(inputs.superpixels, weights)
    mean_colors, _ = _compute_color_moments(inputs)
    edge_weight = weights["clique_edges"] / (len(regions) * inputs.spacing)
    edges = find_region_edges(inputs.superpixels.regions, mean_colors, edge_weight)
    potentials = (
        _build_grid_potential(inputs, weights),
        RobustPn(regions, rewards, weights["truncation"], edges),
        Cooccurrence(weights["cooccurrence"] * _LABEL_COST_PER_PIXEL * len(unary_costs) * label_costs),
    )
    return _encode_one_hot(minimize_energy(unary_costs, potentials), inputs.class_count)


def infer_vineet(inputs: CrfInputs, weights: Weights, label_costs: np.ndarray, iterations: int) -> np.ndarray:
    """Return marginals (N, L) under the dense CRF with P^n Potts superpixels and co-occurrence costs (L, L)."""
    scores = compute_unary_scores(inputs, weights)
    pixel_count, class_count = scores.shape
    candidates = np.flatnonzero(softmax(scores).max(axis=0) >= min(_MIN_PEAK_PROBABILITY, 1 / class_count))

    regions = inputs.superpixels.flat_regions
    row_starts = np.arange(0, regions.size + 1, len(regions))
    membership = csr_array(
        (np.ones(regions.size, np.float32), regions.T.ravel(), row_starts),
        shape=(pixel_count, len(inputs.superpixels.scores)),
    )
    rewards = _compute_superpixel_rewards(inputs.superpixels, weights)[:, candidates].astype(np.float32)
    costs = weights["cooccurrence"] * _LABEL_COST_PER_PIXEL * pixel_count * label_costs[np.ix_(candidates, candidates)]
    terms = [
        *build_terms(inputs.term_inputs, {**weights, "theta1": 0, "theta2": 0}),
        PnPottsTerm(membership, rewards),
        CooccurrenceTerm(costs, presence=np.ones(len(candidates))),
    ]
    marginals = np.zeros_like(scores)
    marginals[:, candidates] = Energy(np.ascontiguousarray(scores[:, candidates]), terms).infer_marginals(iterations)
    return marginals


@dataclass(frozen=True)
class PnPottsTerm:
    """Superpixel c earns ``rewards[c, l]`` (S, L) if all its pixels have label l. `membership` (N, S) is 0 or 1."""

    membership: csr_array
    rewards: np.ndarray

    def compute_message(self, marginals: np.ndarray) -> np.ndarray:
        """Return Σ_c rewards[c, l] Π_{j ∈ c, j ≠ i} Q_j(l), float32 (N, L)."""
        positive_marginals = np.maximum(marginals, np.float32(1e-12))
        products = np.exp(np.maximum(self.membership.T @ np.log(positive_marginals), -60))
        return self.membership @ (self.rewards * products) / positive_marginals


@dataclass
class CooccurrenceTerm:
    """`presence` (L,) is the marginal of each label's "the image contains it" variable, and `costs` is (L, L)."""

    costs: np.ndarray
    presence: np.ndarray

    def compute_message(self, marginals: np.ndarray) -> np.ndarray:
        """Update `presence`, and return the score that every pixel gets from it, float32 (N, L)."""
        presence_costs = self.costs @ self.presence + np.diag(self.costs) * (1 - self.presence)
        self.presence = expit(ABSENT_LABEL_COST * marginals.sum(axis=0) - presence_costs)
        return np.broadcast_to(np.float32(ABSENT_LABEL_COST * (self.presence - 1)), marginals.shape)

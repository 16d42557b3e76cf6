"""α-expansion and its potentials, compared with brute-force search on tiny images."""

import itertools

import numpy as np
import pytest

from segcrf.baselines.expansion import compute_total_energy, expand_label, minimize_energy
from segcrf.baselines.potentials import ContrastPotts, Cooccurrence, RobustPn, compute_cooccurrence_costs
from segcrf.baselines.region_edges import RegionEdges, find_region_edges

ROUNDING_TOLERANCE = 0.03
"""The energy that a graph cut may lose by rounding its costs to integer capacities."""
TRUNCATION = 0.45


def generate_problem(rng, label_count, shape=(2, 4)):
    """Return random unary costs (N, L), and a `ContrastPotts` and a `RobustPn` potential with three superpixels."""
    pixel_count = np.prod(shape)
    regions = np.stack([np.zeros(pixel_count, int), 1 + rng.integers(2, size=pixel_count)])
    potts = ContrastPotts(rng.uniform(0, 255, (*shape, 3)), base_weight=0.1, contrast_weight=0.8)
    unary = rng.uniform(0, 2, (pixel_count, label_count))
    robust_pn = RobustPn(regions, rng.uniform(0, 3, (3, label_count)), TRUNCATION)
    return unary, [potts, robust_pn]


def compute_brute_force_minimum(unary, potentials, allowed_labels):
    """Return the lowest energy of any labeling in which pixel i has one of ``allowed_labels[i]``."""
    labelings = itertools.product(*allowed_labels)
    return min(compute_total_energy(unary, potentials, np.array(labels)) for labels in labelings)


def test_robust_pn_energy_matches_naive_formula():
    rng = np.random.default_rng(0)
    _, (_, robust_pn) = generate_problem(rng, label_count=3)
    for labels in rng.choice(3, (50, 8), p=[0.8, 0.1, 0.1]):
        expected = 0
        for region, max_rewards in enumerate(robust_pn.max_rewards):
            region_labels = labels[(robust_pn.regions == region).any(axis=0)]
            mismatch_fractions = np.array([np.mean(region_labels != label) for label in range(3)])
            rewards = max_rewards * (1 - mismatch_fractions / TRUNCATION)
            expected -= max(0, rewards.max())
        assert robust_pn.compute_energy(labels) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(25))
def test_expansion_move_matches_brute_force_best_move(seed):
    rng = np.random.default_rng(seed)
    unary, potentials = generate_problem(rng, label_count=3)
    labels = rng.choice(3, 8, p=[0.7, 0.2, 0.1])
    alpha = rng.integers(3)
    free_pixels = np.flatnonzero((labels != alpha) & (rng.random(8) < 0.85))
    if alpha in labels:  # a move is exact for label costs too, unless it introduces a label
        potentials.append(Cooccurrence(np.diag(rng.uniform(0, 3, 3))))
    allowed_labels = [{label, alpha} if pixel in free_pixels else {label} for pixel, label in enumerate(labels)]

    energy = compute_total_energy(unary, potentials, expand_label(unary, potentials, labels, alpha, free_pixels))
    assert energy <= compute_brute_force_minimum(unary, potentials, allowed_labels) + ROUNDING_TOLERANCE


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("potential_count", [1, 2])
def test_two_label_problem_reaches_global_minimum(seed, potential_count):
    unary, potentials = generate_problem(np.random.default_rng(seed), label_count=2)
    potentials = potentials[:potential_count]
    energy = compute_total_energy(unary, potentials, minimize_energy(unary, potentials, max_excess_cost=np.inf))
    assert energy <= compute_brute_force_minimum(unary, potentials, [range(2)] * len(unary)) + ROUNDING_TOLERANCE


def test_three_label_problem_reaches_global_minimum_in_90_percent_of_trials():
    energy_gaps = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        unary, potentials = generate_problem(rng, label_count=3, shape=(2, 3))
        potentials.append(Cooccurrence(0.5 * compute_cooccurrence_costs(rng.random((9, 3)) < 0.5)))
        energy = compute_total_energy(unary, potentials, minimize_energy(unary, potentials, max_excess_cost=np.inf))
        energy_gaps.append(energy - compute_brute_force_minimum(unary, potentials, [range(3)] * len(unary)))
    assert np.mean(np.array(energy_gaps) < ROUNDING_TOLERANCE) >= 0.9


def test_pair_cost_is_zero_for_cooccurring_labels_and_positive_for_exclusive_labels():
    label_presence = np.array([[1, 1, 0]] * 5 + [[0, 0, 1]] * 5, bool)
    costs = compute_cooccurrence_costs(label_presence)
    assert costs[0, 1] == 0
    assert costs[0, 2] > 0


def generate_linked_potential(rng, label_count):
    """Return a `RobustPn` on 8 pixels, with three superpixels in a row that have edges between them."""
    regions = np.array([[0, 0, 0, 1, 1, 2, 2, 2]])
    edges = RegionEdges(np.array([0, 1]), np.array([1, 2]), rng.uniform(0, 3, 2))
    return RobustPn(regions, rng.uniform(0, 3, (3, label_count)), TRUNCATION, edges)


@pytest.mark.parametrize("seed", range(10))
def test_energy_with_region_edges_is_the_minimum_over_superpixel_labels(seed):
    rng = np.random.default_rng(seed)
    potential = generate_linked_potential(rng, label_count=3)
    labels = rng.choice(3, 8, p=[0.6, 0.3, 0.1])
    energies = []
    for region_labels in itertools.product([None, 0, 1, 2], repeat=3):
        energy = 0
        for region, label in enumerate(region_labels):
            if label is not None:
                mismatch_fraction = np.mean(labels[potential.regions[0] == region] != label)
                energy -= potential.max_rewards[region, label] * (1 - mismatch_fraction / TRUNCATION)
        for cost, pair in zip(potential.edges.costs, itertools.pairwise(region_labels), strict=True):
            energy += 0 if pair[0] == pair[1] else cost / 2 if None in pair else cost
        energies.append(energy)
    assert potential.compute_energy(labels) == pytest.approx(min(energies), abs=ROUNDING_TOLERANCE)


@pytest.mark.parametrize("seed", range(20))
def test_expansion_move_with_region_edges_matches_brute_force_best_move(seed):
    rng = np.random.default_rng(seed)
    unary = rng.uniform(0, 1, (8, 2))
    potentials = [generate_linked_potential(rng, label_count=2)]
    labels = np.zeros(8, np.int64)
    free_pixels = np.flatnonzero(rng.random(8) < 0.7)
    allowed_labels = [{0, 1} if pixel in free_pixels else {0} for pixel in range(8)]
    energy = compute_total_energy(unary, potentials, expand_label(unary, potentials, labels, 1, free_pixels))
    assert energy <= compute_brute_force_minimum(unary, potentials, allowed_labels) + ROUNDING_TOLERANCE


def test_region_edges_cost_their_boundary_length_between_equal_colors():
    edges = find_region_edges(np.array([[[0, 0, 1], [0, 2, 1], [2, 2, 1]]]), np.zeros((3, 3)), weight=2)
    np.testing.assert_equal(tuple(edges), ([0, 0, 1], [1, 2, 2], [2, 6, 4]))

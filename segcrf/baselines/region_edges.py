"""Ladický et al.'s pairwise terms between adjacent superpixels of one level."""

from typing import NamedTuple

import numpy as np

from segcrf.baselines.graph_cut import BinaryEnergy


class RegionEdges(NamedTuple):
    """Edge e joins the superpixels ``first[e]`` and ``second[e]``, int64 (E,), with the float ``costs[e]``."""

    first: np.ndarray
    second: np.ndarray
    costs: np.ndarray

    def sum_costs(self, region_count: int) -> np.ndarray:
        """Return the total cost of each superpixel's edges, float64 (region_count,)."""
        return np.bincount(np.concatenate([self.first, self.second]), np.tile(self.costs, 2), region_count)

    def add_mismatch_costs(self, energy: BinaryEnergy, variables: np.ndarray, value_if_absent: int) -> None:
        """Charge half an edge's cost where its two binary variables differ.

        `variables` (S,) has each superpixel's variable, or -1 where that is the constant `value_if_absent`.
        """
        for tails, heads in ((self.first, self.second), (self.second, self.first)):
            has_tail = variables[tails] >= 0
            has_both = has_tail & (variables[heads] >= 0)
            energy.add_edges(variables[tails[has_both]], variables[heads[has_both]], self.costs[has_both] / 2)
            has_only_tail = has_tail & ~has_both
            gains = self.costs[has_only_tail] * (value_if_absent - 0.5)
            np.add.at(energy.gains, variables[tails[has_only_tail]], gains)


NO_EDGES = RegionEdges(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))


def find_region_edges(regions: np.ndarray, mean_colors: np.ndarray, weight: float) -> RegionEdges:
    """Link the adjacent superpixels in `regions` (K, H, W), whose `mean_colors` are (S, B).

    An edge costs ``weight × shared boundary length × exp(-β |Δcolor|²)``, where 1 / β is twice the mean |Δcolor|².
    """
    region_count = len(mean_colors)
    keys = []
    for first, second in ((regions[:, 1:], regions[:, :-1]), (regions[:, :, 1:], regions[:, :, :-1])):
        is_boundary = first != second
        pairs = np.sort([first[is_boundary], second[is_boundary]], axis=0).astype(np.int64)
        keys.append(pairs[0] * region_count + pairs[1])
    unique_keys, boundary_lengths = np.unique(np.concatenate(keys), return_counts=True)
    if len(unique_keys) == 0:
        return NO_EDGES
    first, second = np.divmod(unique_keys, region_count)
    squared_distances = np.square(mean_colors[first] - mean_colors[second]).sum(axis=1)
    similarities = np.exp(-squared_distances / (2 * squared_distances.mean() + 1e-9))
    return RegionEdges(first, second, weight * boundary_lengths * similarities)

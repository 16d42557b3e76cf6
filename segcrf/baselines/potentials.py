"""The potentials of the graph-cut baselines. Each implements `expansion.Potential`.

A potential computes its energy for a labeling, and adds its terms to the binary energy of an α-expansion move. In
shapes, N is the number of pixels, L of labels, K of superpixel levels, and S of superpixels at all levels together.
"""

from dataclasses import dataclass

import numpy as np

from segcrf.baselines.graph_cut import BinaryEnergy
from segcrf.baselines.region_edges import NO_EDGES, RegionEdges

_PSEUDOCOUNT = 0.1
"""Added to co-occurrence counts, so that a pair of labels that is absent from the training set has a finite cost."""


@dataclass(frozen=True)
class ExpansionMove:
    """The variables of one α-expansion move. Binary variable v is 1 if pixel ``free_pixels[v]`` switches to `alpha`.

    Attributes:
        labels: Integer (N,), the labels before the move.
        alpha: The label that expands.
        free_pixels: int64 (n,), the pixels that may switch.
        variable_indices: int64 (N,), each pixel's variable, or -1 if the pixel is not free.
    """

    labels: np.ndarray
    alpha: int
    free_pixels: np.ndarray
    variable_indices: np.ndarray


class ContrastPotts:
    """Shotton et al.'s contrast-sensitive Potts model on the 4-connected grid of `pixels`, float (H, W, bands).

    Two neighbors with different labels cost ``base_weight + contrast_weight * exp(-β |Δcolor|²)``, where 1 / β is twice
    the image's mean of |Δcolor|².
    """

    def __init__(self, pixels: np.ndarray, base_weight: float, contrast_weight: float) -> None:
        height, width, band_count = pixels.shape
        pixel_indices = np.arange(height * width).reshape(height, width)
        colors = pixels.reshape(-1, band_count)
        # Edge e joins first_pixels[e] to its right or lower neighbor, second_pixels[e].
        self.first_pixels = np.concatenate([pixel_indices[:, :-1].ravel(), pixel_indices[:-1].ravel()])
        self.second_pixels = np.concatenate([pixel_indices[:, 1:].ravel(), pixel_indices[1:].ravel()])
        squared_distances = np.square(colors[self.first_pixels] - colors[self.second_pixels]).sum(axis=1)
        similarities = np.exp(-squared_distances / (2 * squared_distances.mean() + 1e-9))
        self.edge_costs = base_weight + contrast_weight * similarities

    def compute_energy(self, labels: np.ndarray) -> float:
        """Return the total cost of the edges whose pixels differ in integer `labels` (N,)."""
        return self.edge_costs[labels[self.first_pixels] != labels[self.second_pixels]].sum(dtype=float)

    def add_move_terms(self, energy: BinaryEnergy, move: ExpansionMove) -> None:
        """Add the terms of every edge that has a free pixel."""
        variable_count = len(move.free_pixels)
        is_free = move.variable_indices >= 0
        edges = np.flatnonzero(is_free[self.first_pixels] | is_free[self.second_pixels])
        first_pixels = self.first_pixels[edges]
        second_pixels = self.second_pixels[edges]
        edge_costs = self.edge_costs[edges]
        current_costs = edge_costs * (move.labels[first_pixels] != move.labels[second_pixels])
        are_both_free = is_free[first_pixels] & is_free[second_pixels]

        for pixels, neighbors in ((first_pixels, second_pixels), (second_pixels, first_pixels)):
            # Two free pixels that both switch save the current cost, so each gains half of it. If only one switches,
            # a graph edge raises the total to the full edge cost. Next to a fixed neighbor, the term is unary.
            switched_costs = edge_costs * (move.labels[neighbors] != move.alpha)
            gains = np.where(are_both_free, current_costs / 2, current_costs - switched_costs)
            # Bin 0 collects the pixels that are not free, and is discarded.
            variable_gains = np.bincount(move.variable_indices[pixels] + 1, gains, variable_count + 1)[1:]
            energy.gains[:variable_count] += variable_gains
            energy.add_edges(
                move.variable_indices[pixels[are_both_free]],
                move.variable_indices[neighbors[are_both_free]],
                (edge_costs - current_costs / 2)[are_both_free],
            )


class RobustPn:
    """Kohli, Ladický and Torr's robust P^n potential on superpixels, shifted so that its maximum is 0.

    The energy of superpixel s is minus its reward for label l. That reward is ``max_rewards[s, l]`` if all its pixels
    have label l, and falls linearly to 0 as the fraction of other pixels rises to `truncation`.

    Args:
        regions: Integer (K, N), each pixel's superpixel at each level. Indices are unique across levels.
        max_rewards: Float (S, L).
        truncation: Below 1/2, so that a superpixel has a positive reward for at most one label.
        edges: Ladický et al.'s costs between adjacent superpixels. A superpixel then takes a label, or none, so as to
            minimize the total. An edge costs its full cost between different labels, and half if one side has none.
    """

    def __init__(
        self, regions: np.ndarray, max_rewards: np.ndarray, truncation: float, edges: RegionEdges = NO_EDGES
    ) -> None:
        self.edges = edges
        self.regions = regions.astype(np.int64)
        self.max_rewards = max_rewards
        self.region_sizes = np.bincount(self.regions.ravel(), minlength=len(max_rewards))
        # The reward that is lost for each pixel with another label, (S, L).
        self.slopes = max_rewards / (truncation * np.maximum(self.region_sizes, 1))[:, None]
        self._cache: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def compute_energy(self, labels: np.ndarray) -> float:
        """Return the energy of integer `labels` (N,), at the best assignment of labels to superpixels."""
        rewards, is_assigned = self._assign_labels(labels)
        mismatch_counts = np.count_nonzero(is_assigned[self.edges.first] != is_assigned[self.edges.second], axis=1)
        return self.edges.costs @ mismatch_counts / 2 - rewards[is_assigned].sum()

    def add_move_terms(self, energy: BinaryEnergy, move: ExpansionMove) -> None:
        """Add a variable for each superpixel that may gain α or lose its label, with edges to its free pixels."""
        rewards, is_assigned = self._assign_labels(move.labels)
        regions = self.regions[:, move.free_pixels]
        pixel_variables = np.broadcast_to(np.arange(len(move.free_pixels)), regions.shape)
        neighbor_costs = self.edges.sum_costs(len(rewards))

        # The first variable is 1 if the superpixel has the label α. Its gain assumes that all free pixels switch,
        # and each one that does not switch costs the slope. A variable that must be 0 needs no edges.
        alpha_slopes = self.slopes[:, move.alpha]
        alpha_rewards = rewards[:, move.alpha] + alpha_slopes * np.bincount(regions.ravel(), minlength=len(rewards))
        alpha_variables = energy.add_variables(alpha_rewards)
        has_edge = (alpha_rewards + neighbor_costs / 2 > 0)[regions]
        edge_regions = regions[has_edge]
        energy.add_edges(alpha_variables[edge_regions], pixel_variables[has_edge], alpha_slopes[edge_regions])
        self.edges.add_mismatch_costs(energy, alpha_variables, value_if_absent=0)

        # The second is 1 if the superpixel loses another label that it has. While it is 0, each pixel that switches
        # away from that label costs the slope.
        for label in np.flatnonzero(is_assigned.any(axis=0)):
            if label == move.alpha:
                continue
            loss_variables = np.full(len(rewards), -1)
            loss_variables[is_assigned[:, label]] = energy.add_variables(-rewards[is_assigned[:, label], label])
            has_edge = is_assigned[regions, label] & (move.labels[move.free_pixels] == label)
            edge_regions = regions[has_edge]
            energy.add_edges(pixel_variables[has_edge], loss_variables[edge_regions], self.slopes[edge_regions, label])
            self.edges.add_mismatch_costs(energy, loss_variables, value_if_absent=1)

    def _assign_labels(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the untruncated rewards, float64 (S, L), and which labels the superpixels have, bool (S, L).

        The last result is cached by the identity of `labels` (N,), so callers must not modify that array in place.
        """
        if self._cache is not None and self._cache[0] is labels:
            return self._cache[1:]
        label_count = self.max_rewards.shape[1]
        pixel_counts = np.bincount((self.regions * label_count + labels).ravel(), minlength=self.max_rewards.size)
        mismatch_counts = self.region_sizes[:, None] - pixel_counts.reshape(self.max_rewards.shape)
        rewards = self.max_rewards - self.slopes * mismatch_counts
        is_assigned = rewards > 0
        if len(self.edges.costs):  # each label's assignment is an independent binary problem
            candidates = np.flatnonzero(is_assigned.any(axis=0))
            energy = BinaryEnergy(np.zeros(0))
            for label in candidates:
                self.edges.add_mismatch_costs(energy, energy.add_variables(rewards[:, label]), value_if_absent=0)
            is_assigned[:, candidates] = energy.find_minimizer().reshape(len(candidates), len(rewards)).T
        self._cache = labels, rewards, is_assigned
        return rewards, is_assigned


class Cooccurrence:
    """Ladický et al.'s cost on the set of labels that are present in the image.

    `costs` is symmetric float (L, L). Each present label l costs ``costs[l, l]``, and each pair costs ``costs[k, l]``.
    """

    def __init__(self, costs: np.ndarray) -> None:
        self.costs = costs

    def compute_energy(self, labels: np.ndarray) -> float:
        """Return the cost of the set of values in integer `labels` (N,)."""
        present_labels = np.flatnonzero(np.bincount(labels))
        return np.triu(self.costs[np.ix_(present_labels, present_labels)]).sum()

    def add_move_terms(self, energy: BinaryEnergy, move: ExpansionMove) -> None:
        """Add an auxiliary variable for each label, which is 1 if the move removes that label from the image.

        The cost of introducing α is omitted. `minimize_energy` includes it when it accepts or rejects the move.
        """
        label_count = len(self.costs)
        free_pixel_labels = move.labels[move.free_pixels]
        pixel_counts = np.bincount(move.labels, minlength=label_count)
        is_present = pixel_counts > 0
        is_removable = is_present & (pixel_counts == np.bincount(free_pixel_labels, minlength=label_count))
        is_present_or_alpha = is_present | (np.arange(label_count) == move.alpha)
        removal_gains = self.costs[:, is_present_or_alpha].sum(axis=1) * is_removable

        # Any pixel that keeps the label cancels the whole gain.
        removal_variables = energy.add_variables(removal_gains)
        pixel_variables = np.flatnonzero(is_removable[free_pixel_labels])
        edge_labels = free_pixel_labels[pixel_variables]
        energy.add_edges(removal_variables[edge_labels], pixel_variables, removal_gains[edge_labels])


def compute_cooccurrence_costs(label_presence: np.ndarray) -> np.ndarray:
    """Return the costs for `Cooccurrence`, float64 (L, L), from the training set's `label_presence`, bool (images, L).

    A label costs the negative logarithm of the fraction of images that have it. A pair costs its negative pointwise
    mutual information, or 0 if the two labels occur together more often than by chance.
    """
    pair_counts = label_presence.T.astype(float) @ label_presence
    joint_probabilities = (pair_counts + _PSEUDOCOUNT) / (len(label_presence) + _PSEUDOCOUNT)
    label_probabilities = np.diag(joint_probabilities)
    costs = np.maximum(-np.log(joint_probabilities / np.outer(label_probabilities, label_probabilities)), 0)
    np.fill_diagonal(costs, -np.log(label_probabilities))
    return costs

"""Approximate minimization of a multi-label energy by α-expansion (Boykov, Veksler and Zabih, 2001).

An expansion move lets each pixel either keep its label or switch to one label α. That choice is binary, so a graph cut
finds the best move. Costs are in nats. In shapes, N is the number of pixels and L of labels.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from segcrf.baselines.graph_cut import BinaryEnergy
from segcrf.baselines.potentials import ExpansionMove

_MAX_EXCESS_COST = 3.0
_MAX_SWEEP_COUNT = 3


class Potential(Protocol):
    """A term of the energy other than the unary costs."""

    def compute_energy(self, labels: np.ndarray) -> float:
        """Return the term's value for integer `labels` (N,)."""

    def add_move_terms(self, energy: BinaryEnergy, move: ExpansionMove) -> None:
        """Add the term to `energy`, as a function of the binary variables of `move`."""


def compute_total_energy(unary: np.ndarray, potentials: Sequence[Potential], labels: np.ndarray) -> float:
    """Return the energy of integer `labels` (N,) under the float costs `unary` (N, L) and the `potentials`."""
    unary_energy = unary[np.arange(len(labels)), labels].sum(dtype=float)
    return unary_energy + sum(potential.compute_energy(labels) for potential in potentials)


def expand_label(
    unary: np.ndarray, potentials: Sequence[Potential], labels: np.ndarray, alpha: int, free_pixels: np.ndarray
) -> np.ndarray:
    """Return a copy of integer `labels` (N,) after the best expansion move for the label `alpha`.

    `unary` is float (N, L). `free_pixels`, int64 (n,), lists the pixels that may switch. None may have `alpha` already.
    """
    variable_indices = np.full(len(labels), -1)
    variable_indices[free_pixels] = np.arange(len(free_pixels))
    move = ExpansionMove(labels, alpha, free_pixels, variable_indices)
    energy = BinaryEnergy(unary[free_pixels, labels[free_pixels]] - unary[free_pixels, alpha])
    for potential in potentials:
        potential.add_move_terms(energy, move)

    is_switched = energy.find_minimizer()[: len(free_pixels)]  # the other variables are auxiliary
    new_labels = labels.copy()
    new_labels[free_pixels[is_switched]] = alpha
    return new_labels


def minimize_energy(
    unary: np.ndarray, potentials: Sequence[Potential], max_excess_cost: float = _MAX_EXCESS_COST
) -> np.ndarray:
    """Return labels, int64 (N,), with a low energy under the float costs `unary` (N, L) and the `potentials`.

    A label's excess cost at a pixel is its unary cost minus the pixel's lowest. To keep the graphs small, a pixel may
    only switch to labels with an excess cost of at most `max_excess_cost`, and a label is only expanded if its excess
    cost is at most a quarter of that at some pixel.
    """
    labels = unary.argmin(axis=1)
    energy = compute_total_energy(unary, potentials, labels)
    excess_costs = (unary - unary.min(axis=1, keepdims=True)).T.copy()
    alphas = np.flatnonzero(excess_costs.min(axis=1) <= max_excess_cost / 4).tolist()
    for _ in range(_MAX_SWEEP_COUNT):
        accepted_alphas = []
        for alpha in alphas:
            free_pixels = np.flatnonzero((excess_costs[alpha] <= max_excess_cost) & (labels != alpha))
            if len(free_pixels) == 0:
                continue
            new_labels = expand_label(unary, potentials, labels, alpha, free_pixels)
            if np.array_equal(new_labels, labels):
                continue
            # The cut rounds its costs and approximates label costs, so its move may raise the true energy.
            new_energy = compute_total_energy(unary, potentials, new_labels)
            if new_energy < energy:
                labels = new_labels
                energy = new_energy
                accepted_alphas.append(alpha)

        # The next sweep retries only the labels that lowered the energy. A single one would just repeat its move.
        if len(accepted_alphas) <= 1:
            break
        alphas = accepted_alphas
    return labels

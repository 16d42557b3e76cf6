"""The energy (Eq. 2) as a unary and a list of terms, and mean-field inference on it (Eq. 8).

A trained model, `refine`, the pydensecrf adapter and the mean-field baselines each build an `Energy`. All arrays here
are float32 (N, L), for N pixels and L labels, and hold scores: negated costs, so that larger is likelier.
A unary score of -inf, or a unary probability of 0, is a *hard constraint*: no term can give that label to that pixel.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from segcrf.crf.higher_order import add_level_mean
from segcrf.crf.marginals import MIN_PROBABILITY
from segcrf.crf.mean_field import PottsTerm, can_run_mean_field, run_mean_field
from segcrf.imaging.class_maps import apply_in_place, compute_scaled_logs, softmax
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup


class MessageTerm(Protocol):
    """A term that couples pixels. `PottsTerm` is the usual one."""

    def compute_message(self, marginals: np.ndarray) -> np.ndarray:
        """Return the scores (N, L) that the term adds in one update, given the current `marginals` (N, L)."""


class BiasTerm(NamedTuple):
    """A term that does not depend on the marginals: each pixel gains the weighted mean score of its regions.

    `region_scores` is float32 (S, L). `regions` is uint32 (K, N), and gives each pixel K rows of `region_scores`,
    which are multiplied by `pixel_weights`, float32 (K, N).
    """

    region_scores: np.ndarray
    regions: np.ndarray
    pixel_weights: np.ndarray


type Term = MessageTerm | BiasTerm


def convert_to_scores(probabilities: np.ndarray, temperature: float = 1) -> np.ndarray:
    """Return ``log(probabilities) / temperature``, float32 (N, L), with -inf where a probability counts as 0."""
    scores = compute_scaled_logs(probabilities, 1 / temperature)
    scores[probabilities < MIN_PROBABILITY] = -np.inf
    return scores


@dataclass
class Energy:
    """`unary` holds scores, or probabilities if `unary_is_probabilities`, which saves a logarithm and a softmax.

    With `overwrite_unary`, inference reuses the memory of `unary`. mean_field.py describes `skip_converged`.
    """

    unary: np.ndarray
    terms: list[Term]
    unary_is_probabilities: bool = False
    overwrite_unary: bool = False
    skip_converged: bool = False

    def infer_marginals(self, iterations: int, threads: ThreadGroup = SINGLE_THREAD) -> np.ndarray:
        """Return Q (N, L) after `iterations` parallel updates. This removes the terms, to free their memory early."""
        if can_run_mean_field([term for term in self.terms if not isinstance(term, BiasTerm)]):
            probabilities = self.compute_initial_marginals()
            overwrite = self.overwrite_unary or probabilities is not self.unary
            return run_mean_field(
                probabilities, self._pop_potts_terms(), iterations, threads, overwrite, self.skip_converged
            )

        # The exact update: every label at every pixel, from unary scores of any range.
        scores = self.compute_static_scores()
        marginals = softmax(scores)
        for _ in range(iterations):
            marginals = softmax(scores + self.sum_messages(marginals))
        self.terms = []
        return marginals

    def compute_static_scores(self) -> np.ndarray:
        """Return the unary scores plus every `BiasTerm`, (N, L)."""
        biases = [term for term in self.terms if isinstance(term, BiasTerm)]
        if self.unary_is_probabilities:
            scores = convert_to_scores(self.unary)
        elif biases and not self.overwrite_unary:
            scores = self.unary.copy()
        else:
            scores = self.unary
        for bias in biases:
            add_level_mean(bias.region_scores, bias.regions, bias.pixel_weights, scores)
        return scores

    def compute_initial_marginals(self) -> np.ndarray:
        """Return the softmax of the static scores, (N, L)."""
        if self.unary_is_probabilities and not any(isinstance(term, BiasTerm) for term in self.terms):
            return self.unary
        scores = self.compute_static_scores()
        if scores is self.unary and not self.overwrite_unary:
            return softmax(scores)
        return apply_in_place(softmax, scores)

    def sum_messages(self, marginals: np.ndarray) -> np.ndarray:
        """Return the sum (N, L) of every `MessageTerm` for these `marginals` (N, L)."""
        total = np.zeros_like(marginals)
        for term in self.terms:
            if not isinstance(term, BiasTerm):
                total += term.compute_message(marginals)
        return total

    def _pop_potts_terms(self) -> list[PottsTerm]:
        potts_terms = [term for term in self.terms if isinstance(term, PottsTerm)]
        self.terms = []
        return potts_terms

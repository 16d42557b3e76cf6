"""Mean-field inference (Eq. 8) over any list of Potts terms.

Each iteration updates the marginals Q of all pixels in parallel::

    Q_i(ℓ) ∝ probabilities[i, ℓ] · exp(Σ_terms strength · filter(Q)[i, ℓ])

Two approximations save work, and marginals.py describes them: labels that are improbable at every pixel are pooled
into one, and a run (16 consecutive pixels) skips some iterations while all its pixels are nearly certain.

`skip_converged` adds a third: work is put off where the marginals have nearly stopped changing. It pays over many
iterations. A trained model does not use it, because its weights are fitted through a loss that must be smooth.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from segcrf.crf.filters import Filter
from segcrf.crf.marginals import Marginals
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup

MAX_TOTAL_STRENGTH = 40
"""The largest sum of the terms' strengths for which `run_mean_field` is valid.

It reads the unary as probabilities, and so treats a label that is 60 nats below a pixel's best one as forbidden. That
is exact only while the messages are too small to make up that difference.
"""


class PottsTerm(NamedTuple):
    """A term with Potts compatibility: it adds `strength` (≥ 0) times a label's filtered marginals to its score.

    `filter` must be normalized, so that an input of ones gives an output of about one.
    """

    filter: Filter
    strength: float

    def compute_message(self, marginals: np.ndarray) -> np.ndarray:
        """Return what this term adds to the scores in Eq. 8, float32 (N, L), for `marginals` (N, L)."""
        return np.float32(self.strength) * self.filter(marginals)


def can_run_mean_field(terms: Sequence[object]) -> bool:
    """Return whether the approximations of `run_mean_field` hold for `terms`."""
    strengths = [term.strength for term in terms if isinstance(term, PottsTerm)]
    return len(strengths) == len(terms) and sum(strengths) <= MAX_TOTAL_STRENGTH


class MeanField:
    """An inference in progress. `run_mean_field` describes the arguments."""

    def __init__(
        self,
        probabilities: np.ndarray,
        terms: Sequence[PottsTerm],
        threads: ThreadGroup = SINGLE_THREAD,
        skip_converged: bool = False,
    ) -> None:
        self.marginals = Marginals(probabilities, sum(term.strength for term in terms), threads, skip_converged)
        self._terms = terms
        self._threads = threads
        self._skip_converged = skip_converged
        self._was_full_update = True
        self._has_filter_sums = False

    def discard_filter_sums(self) -> None:
        """Call this if anything else has used the terms' filters since the last iteration."""
        self._has_filter_sums = False

    def run_iteration(self, is_last: bool = False) -> np.ndarray:
        """Apply Eq. 8 once, and return the runs that were updated, uint32."""
        marginals = self.marginals
        if self._was_full_update:  # pooling moves labels between lanes, so it waits until the filters have no sums
            marginals.pool_improbable_labels()
        active_runs, self._was_full_update = marginals.begin_iteration()
        changes = marginals.pop_block_changes() if self._skip_converged else None
        for term in self._terms:
            term.filter.filter_marginals(marginals.blocks, active_runs, not self._has_filter_sums, changes)

        # After a full update, deltas would cost as much as recomputing the sums. After the last, nothing reads them.
        self._has_filter_sums = not (self._was_full_update or is_last)
        self._threads.map(partial(self._update_partition, active_runs), range(self._threads.size))
        return active_runs

    def _update_partition(self, active_runs: np.ndarray, partition_index: int) -> None:
        """Update those of `active_runs` that are in one thread's partition, its contiguous range of runs."""
        for runs, messages in self.marginals.iterate_chunks(partition_index, active_runs):
            for term in self._terms:
                term.filter.add_output(runs, np.float32(term.strength), messages)
            deltas = self.marginals.update_runs(partition_index, runs, messages)
            if self._has_filter_sums:
                for term in self._terms:
                    term.filter.accumulate_delta(partition_index, runs, deltas)


def run_mean_field(
    probabilities: np.ndarray,
    terms: Sequence[PottsTerm],
    iterations: int,
    threads: ThreadGroup = SINGLE_THREAD,
    overwrite: bool = False,
    skip_converged: bool = False,
) -> np.ndarray:
    """Return the marginals, float32 (N, L), after `iterations` parallel updates of Eq. 8.

    `probabilities` is the softmax of the unary scores: float32 (N, L) in C or Fortran order, with rows that sum to 1.
    The result has the same memory order. If `overwrite` is true, it is written into `probabilities`. The filters of
    `terms` must have been built with the same `threads`, and `can_run_mean_field` must accept them.
    """
    mean_field = MeanField(probabilities, terms, threads, skip_converged)
    for iteration in range(iterations if terms else 0):
        mean_field.run_iteration(is_last=iteration == iterations - 1)
    marginals = mean_field.marginals
    del mean_field, terms  # unless the caller holds a reference, this frees the filters before the result is allocated
    return marginals.unpack_result(overwrite)

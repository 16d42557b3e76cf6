"""The JointBoost training loop, which adds one shared decision stump in each round.

It reads the samples only through uint8 filter responses (see `stumps.py`), so it trains both the pixel and the
superpixel classifier. The samples are divided into blocks, and each round fits its stump to one block, in rotation.
In shapes, N is the number of samples and L of classes. L' is L rounded up to a multiple of `VECTOR_WIDTH`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from segcrf.config import BoostingConfig
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import VECTOR_WIDTH, allocate_aligned, exp, get_lane_indices, view_vectors, where
from segcrf.recognition.stump_search import THRESHOLD_SPACING, find_best_stump
from segcrf.recognition.stumps import Stumps, add_gains, pad_class_axis
from segcrf.runtime.seeds import create_rng

ROUNDS_PER_EPOCH = 250
"""Each epoch draws a new pool of filters, and ends in a state that training can resume from."""

type FilterPool = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Draws F filters. Returns them, int16 (F, K), and their responses at all samples, uint8 (F, N)."""

_MIN_LOG_WEIGHT = -25
_MAX_LOG_WEIGHT = 1
"""Sample weights are capped at e, so that mislabeled samples cannot dominate a round."""


@dataclass(frozen=True)
class BoostingState:
    """A training checkpoint.

    Attributes:
        stumps: The classifier after the completed rounds.
        scores: float32 (N, L), its scores for the training samples.
        errors: float64 (epochs,), the fraction of misclassified training samples after each completed epoch.
    """

    stumps: Stumps
    scores: np.ndarray
    errors: np.ndarray

    def to_tree(self) -> dict[str, Any]:
        return {"stumps": self.stumps.to_tree(), "scores": self.scores, "errors": self.errors}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls(Stumps.from_tree(tree["stumps"]), tree["scores"], tree["errors"])


def draw_sample_order(labels: np.ndarray, block_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the permutation, int64 (N,), that `boost_epochs` requires of samples with the integer `labels` (N,).

    It divides them at random into blocks of about `block_size` samples, and sorts each block by label.
    """
    blocks = np.array_split(rng.permutation(len(labels)), _count_blocks(len(labels), block_size))
    return np.concatenate([indices[np.lexsort((indices, labels[indices]))] for indices in blocks])


def train_boosting_epochs(
    draw_filter_pool: FilterPool,
    labels: np.ndarray,
    class_count: int,
    config: BoostingConfig,
    seed: int,
    checkpoint: BoostingState | None = None,
) -> Iterator[BoostingState]:
    """Train a classifier of `config.rounds` stumps, and yield its state after each epoch.

    The integer `labels` (N,), and the columns of the pool's responses, must be in the order from `draw_sample_order`.
    Resuming from a yielded `checkpoint` gives the same result as uninterrupted training.
    """
    block_class_bounds = _find_class_bounds(labels, class_count, config.block)
    state = checkpoint
    completed_rounds = 0 if checkpoint is None else len(checkpoint.stumps.filters)
    for first_round in range(completed_rounds, config.rounds, ROUNDS_PER_EPOCH):
        rng = create_rng(seed, "epoch", first_round)
        filters, responses = draw_filter_pool(rng)
        scores = pad_class_axis(np.zeros((len(labels), class_count)) if state is None else state.scores)
        round_count = min(ROUNDS_PER_EPOCH, config.rounds - first_round)
        stumps = _train_epoch(filters, responses, block_class_bounds, scores, round_count, config, rng)
        del responses  # frees the largest array before the next pool is allocated

        scores = scores[:, :class_count] + stumps.bias
        error_rate = np.mean(scores.argmax(axis=1) != labels)
        if state is None:
            state = BoostingState(stumps, scores, np.array([error_rate]))
        else:
            state = BoostingState(
                Stumps.concatenate_rounds([state.stumps, stumps]), scores, np.append(state.errors, error_rate)
            )
        yield state


def _count_blocks(sample_count: int, block_size: int) -> int:
    return max(1, round(sample_count / block_size))


def _find_class_bounds(labels: np.ndarray, class_count: int, block_size: int) -> list[np.ndarray]:
    """Return int64 `bounds` (L + 1,) for each block: its class l has the samples ``bounds[l]:bounds[l + 1]``."""
    block_class_bounds = []
    block_start = 0
    for block_labels in np.array_split(labels, _count_blocks(len(labels), block_size)):
        block_class_bounds.append(block_start + np.searchsorted(block_labels, np.arange(class_count + 1)))
        block_start += len(block_labels)
    return block_class_bounds


def _train_epoch(
    filters: np.ndarray,
    responses: np.ndarray,
    block_class_bounds: list[np.ndarray],
    scores: np.ndarray,
    round_count: int,
    config: BoostingConfig,
    rng: np.random.Generator,
) -> Stumps:
    """Return `round_count` new stumps on one pool of `filters` (F, K) with `responses`, uint8 (F, N).

    Their gains are added to `scores`, float32 (N, L'), in place. Their bias is not.
    """
    block_count = len(block_class_bounds)
    class_count = len(block_class_bounds[0]) - 1
    filter_indices = np.empty(round_count, np.int64)
    thresholds = np.empty(round_count, np.uint8)
    gains = pad_class_axis(np.zeros((round_count, class_count)))
    bias = np.zeros(scores.shape[1], np.float32)
    max_block_size = max(class_bounds[-1] - class_bounds[0] for class_bounds in block_class_bounds)
    weights = allocate_aligned((max_block_size, scores.shape[1]))

    # A block's scores are updated only when it is visited, with all stumps since its previous visit. One more visit to
    # each block after the last round completes the scores.
    for round_index in range(round_count + block_count):
        class_bounds = block_class_bounds[round_index % block_count]
        block_scores = scores[class_bounds[0] : class_bounds[-1]]
        pending = slice(max(round_index - block_count, 0), round_index)
        add_gains(
            responses, class_bounds[0], filter_indices[pending], thresholds[pending], gains[pending], block_scores
        )
        if round_index >= round_count:
            continue

        _compute_sample_weights(block_scores, bias, class_bounds, weights)
        candidates = rng.integers(len(responses), size=config.candidates)
        threshold_offsets = rng.integers(THRESHOLD_SPACING, size=config.candidates)
        filter_index, threshold, (outputs_below, outputs_above) = find_best_stump(
            responses, candidates, threshold_offsets, class_bounds, weights[: len(block_scores)]
        )
        filter_indices[round_index] = filter_index
        thresholds[round_index] = threshold
        gains[round_index, :class_count] = config.shrinkage * (outputs_above - outputs_below)
        bias[:class_count] += config.shrinkage * outputs_below
    return Stumps(filters[filter_indices], thresholds, gains[:, :class_count], bias[:class_count])


@compile_kernel
def _compute_sample_weights(
    scores: np.ndarray, bias: np.ndarray, class_bounds: np.ndarray, weights: np.ndarray
) -> None:
    """Set one block's `weights` to exp(-z (scores + bias)), where z is +1 for a sample's class and -1 for the others.

    For a block of n samples, `scores` is float32 (n, L'), `bias` is float32 (L',), `class_bounds` is int64 (L + 1,),
    and `weights` is float32 (n or more, L').
    """
    score_vectors = view_vectors(scores, VECTOR_WIDTH)
    bias_vectors = view_vectors(bias, VECTOR_WIDTH)
    weight_vectors = view_vectors(weights, VECTOR_WIDTH)
    vectors_per_row = len(bias) // VECTOR_WIDTH
    for label in range(len(class_bounds) - 1):
        for vector in range(vectors_per_row):
            minus_z = where(get_lane_indices(VECTOR_WIDTH) == label - vector * VECTOR_WIDTH, -1, 1)
            for sample in range(class_bounds[label] - class_bounds[0], class_bounds[label + 1] - class_bounds[0]):
                index = sample * vectors_per_row + vector
                log_weights = minus_z * (score_vectors[index] + bias_vectors[vector])
                weight_vectors[index] = exp(np.minimum(np.maximum(log_weights, _MIN_LOG_WEIGHT), _MAX_LOG_WEIGHT))

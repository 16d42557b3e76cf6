"""A boosted classifier of decision stumps: its arrays, its evaluation, and the encoding of its inputs.

A filter is a row of K integers that identifies one feature of a sample (see `textonboost.py`). Its response is that
feature's value, as uint8. A decision stump compares one filter's response with a threshold. In shapes, T is the number
of stumps, N of samples and L of classes. L' is L rounded up to a multiple of `VECTOR_WIDTH`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    allocate_aligned,
    astype,
    reinterpret_bits,
    round_up_to_multiple,
    view_vectors,
)

type ResponseFunction = Callable[[np.ndarray], np.ndarray]
"""Maps F filters, integer (F, K), to their responses at all samples, uint8 (F, N)."""

_STUMPS_PER_TABLE = 4
"""The binary outcomes of this many stumps form the index into one lookup table of summed gains."""
_TABLE_SIZE = 2**_STUMPS_PER_TABLE
_TABLES_PER_PASS = 8
"""Lookup tables that are applied in one pass over the scores."""
_STUMPS_PER_PASS = _STUMPS_PER_TABLE * _TABLES_PER_PASS
_RESPONSE_BATCH_BYTES = 2**20
"""The target size of one batch of responses, which should fit in the CPU cache."""


@dataclass(frozen=True)
class Stumps:
    """A sample's scores are `bias` plus ``gains[t]`` for each t where ``filters[t]`` responds above ``thresholds[t]``.

    Attributes:
        filters: int16 (T, K).
        thresholds: uint8 (T,).
        gains: float32 (T, L), each stump's output above its threshold minus its output at or below it.
        bias: float32 (L,), the sum of all stumps' outputs at or below their thresholds.
    """

    filters: np.ndarray
    thresholds: np.ndarray
    gains: np.ndarray
    bias: np.ndarray

    def to_tree(self) -> dict[str, Any]:
        return {"filters": self.filters, "thresholds": self.thresholds, "gains": self.gains, "bias": self.bias}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls(tree["filters"], tree["thresholds"], tree["gains"], tree["bias"])

    @classmethod
    def concatenate_rounds(cls, classifiers: Sequence[Stumps]) -> Self:
        """Return the classifier whose scores are the sum of the scores of `classifiers`."""
        return cls(
            np.concatenate([stumps.filters for stumps in classifiers]),
            np.concatenate([stumps.thresholds for stumps in classifiers]),
            np.concatenate([stumps.gains for stumps in classifiers]),
            np.sum([stumps.bias for stumps in classifiers], axis=0),
        )

    def compute_scores(self, compute_responses: ResponseFunction, sample_count: int) -> np.ndarray:
        """Return the class scores, float32 (N, L). `compute_responses` is called on sorted batches of the filters."""
        unique_filters, filter_indices, thresholds, gains = self._sorted_stumps
        class_count = len(self.bias)
        scores = pad_class_axis(np.broadcast_to(self.bias, (sample_count, class_count)))
        batch_size = _STUMPS_PER_PASS * max(1, _RESPONSE_BATCH_BYTES // (sample_count * _STUMPS_PER_PASS))
        for start in range(0, len(filter_indices), batch_size):
            batch = slice(start, start + batch_size)
            first_filter = filter_indices[start]
            last_filter = filter_indices[batch][-1]
            responses = compute_responses(unique_filters[first_filter : last_filter + 1])
            add_gains(responses, 0, filter_indices[batch] - first_filter, thresholds[batch], gains[batch], scores)
        return scores[:, :class_count]

    @cached_property
    def _sorted_stumps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The stumps sorted by filter, so that stumps with the same filter reuse its responses.

        The arrays are the U sorted unique filters (U, K), each stump's index into them (T,), the thresholds (T,) and
        the padded gains (T, L').
        """
        unique_filters, filter_indices = np.unique(self.filters, axis=0, return_inverse=True)
        filter_indices = filter_indices.ravel()
        order = np.argsort(filter_indices, kind="stable")
        return unique_filters, filter_indices[order], self.thresholds[order], pad_class_axis(self.gains[order])


def pad_class_axis(values: np.ndarray) -> np.ndarray:
    """Return a copy of `values` (N, L) as aligned float32 (N, L'), padded with zeros."""
    row_count, class_count = values.shape
    padded = allocate_aligned((row_count, round_up_to_multiple(class_count, VECTOR_WIDTH)))
    padded[:, class_count:] = 0
    padded[:, :class_count] = values
    return padded


@compile_inline
def encode_fractions(fractions: Any) -> Any:
    """Encode a float32 SIMD vector of `fractions` as uint8, on a nearly logarithmic scale from 2**-10 (0) to 1 (255).

    A float32's bits, read as an integer, are a piecewise linear approximation of 2**23 * (log2(x) + 127).
    """
    bits = reinterpret_bits(np.maximum(fractions, 2.0**-10), np.int32)
    scaled_logs = astype(bits - ((127 - 10) << 23), np.float32)
    return astype(astype(scaled_logs * (25.5 / 2**23), np.int32), np.uint8)  # 25.5 codes for each of 10 octaves


def add_gains(
    responses: np.ndarray,
    first_sample: int,
    filter_indices: np.ndarray,
    thresholds: np.ndarray,
    gains: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Add ``gains[t]`` to ``scores[n]`` wherever ``responses[filter_indices[t], first_sample + n] > thresholds[t]``.

    `responses` is uint8 (F, first_sample + N or more), `filter_indices` is int64 (T,) and `thresholds` is uint8 (T,).
    `gains` (T, L') and `scores` (N, L') come from `pad_class_axis`.
    """
    tables = allocate_aligned((_TABLES_PER_PASS, _TABLE_SIZE, gains.shape[1]))
    table_indices = np.empty((_TABLES_PER_PASS, len(scores)), np.uint8)
    _add_gains_by_lookup(responses, first_sample, filter_indices, thresholds, gains, tables, table_indices, scores)


@compile_kernel
def _add_gains_by_lookup(
    responses: np.ndarray,
    first_sample: int,
    filter_indices: np.ndarray,
    thresholds: np.ndarray,
    gains: np.ndarray,
    tables: np.ndarray,
    table_indices: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Implement `add_gains` by the Method of Four Russians: one table lookup adds the gains of four stumps.

    Two arguments are scratch space. `tables`, float32 (_TABLES_PER_PASS, _TABLE_SIZE, L'), holds the summed gains of
    each subset of a table's stumps. `table_indices`, uint8 (_TABLES_PER_PASS, N), holds each sample's subset as a bit
    mask.
    """
    gain_vectors = view_vectors(gains, VECTOR_WIDTH)
    table_vectors = view_vectors(tables, VECTOR_WIDTH)
    score_vectors = view_vectors(scores, VECTOR_WIDTH)
    vectors_per_row = gains.shape[1] // VECTOR_WIDTH
    for first_stump in range(0, len(filter_indices), _STUMPS_PER_PASS):
        for table in range(_TABLES_PER_PASS):
            bit_masks = table_indices[table]
            table_start = table * _TABLE_SIZE * vectors_per_row
            for sample in range(len(bit_masks)):
                bit_masks[sample] = 0
            for vector in range(vectors_per_row):
                table_vectors[table_start + vector] = 0
            for bit in range(min(_STUMPS_PER_TABLE, len(filter_indices) - first_stump - table * _STUMPS_PER_TABLE)):
                stump = first_stump + table * _STUMPS_PER_TABLE + bit
                stump_responses = responses[filter_indices[stump], first_sample:]
                threshold = thresholds[stump]
                flag = np.uint8(1 << bit)
                for sample in range(len(bit_masks)):
                    bit_masks[sample] |= flag if stump_responses[sample] > threshold else np.uint8(0)
                # Double the table: the subsets with this stump are those without it, plus its gains.
                filled_count = vectors_per_row << bit
                for i in range(filled_count):
                    table_vectors[table_start + filled_count + i] = (
                        table_vectors[table_start + i] + gain_vectors[stump * vectors_per_row + i % vectors_per_row]
                    )

        for vector in range(vectors_per_row):
            for sample in range(len(scores)):
                total = score_vectors[sample * vectors_per_row + vector]
                for table in range(_TABLES_PER_PASS):
                    table_row = table * _TABLE_SIZE + table_indices[table, sample]
                    total += table_vectors[table_row * vectors_per_row + vector]
                score_vectors[sample * vectors_per_row + vector] = total

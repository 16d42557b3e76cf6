"""One round of JointBoost (Torralba, Murphy and Freeman, 2007): the search for the best shared decision stump.

A stump compares one filter's uint8 response with a threshold. The classes in its sharing set all get one output above
the threshold, and another at or below it. Every other class gets a constant output. As in GentleBoost, the filter,
threshold, sharing set and outputs h minimize the weighted squared error Σ w (z - h)² over samples and classes, where
w is a weight, and the target z is +1 for the sample's class and -1 for the others.

Σ w is called a weight sum, and Σ w z a target sum. The best constant output for a set of samples is their quotient.
A stump's error reduction is relative to the best constant output for each class.

In shapes, C is the number of candidate filters, N of samples and L of classes. L' is L rounded up to a multiple of
`VECTOR_WIDTH`.
"""

from typing import Any

import numpy as np

from segcrf.kernels.jit import compile_inline, compile_kernel
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    allocate_aligned,
    full,
    reduce_max,
    round_up_to_multiple,
    view_vectors,
    where,
)

BIN_COUNT = VECTOR_WIDTH
"""Responses are quantized into this many bins, so that a SIMD vector has one lane for each bin's upper threshold."""
THRESHOLD_SPACING = 256 // BIN_COUNT

_FILTERS_PER_PASS = 4
"""Candidate filters whose histograms are accumulated in one pass over the weights."""
_SEED_CLASS_COUNT = 8
"""A sharing set is grown from each of this many classes: those with the largest error reduction when unshared."""
_REFINEMENT_ITERATIONS = 2
_EPSILON = 1e-12

# The search keeps five SIMD vectors for each class, with one lane for each threshold. These are their offsets.
_WEIGHT_BELOW = 0
_TARGET_BELOW = 1
_WEIGHT_ABOVE = 2
_TARGET_ABOVE = 3
_CONSTANT_REDUCTION = 4  # (Σ w z)² / Σ w, by which the best constant output has less error than the output 0
_STATISTIC_COUNT = 5


def find_best_stump(
    responses: np.ndarray,
    candidates: np.ndarray,
    threshold_offsets: np.ndarray,
    class_bounds: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, int, np.ndarray]:
    """Find the shared stump with the lowest weighted squared error on a block of N samples that are sorted by class.

    Args:
        responses: uint8 (filters, all samples).
        candidates: int64 (C,), the rows of `responses` to try.
        threshold_offsets: Integer (C,), each below `THRESHOLD_SPACING`. Candidate c is tried at the thresholds
            ``threshold_offsets[c] + THRESHOLD_SPACING * j`` for j < BIN_COUNT - 1.
        class_bounds: int64 (L + 1,). Class l has the columns ``class_bounds[l]:class_bounds[l + 1]`` of `responses`.
        weights: float32 (N, L'), w for each of the block's samples and each class.

    Returns:
        The stump's row of `responses`, its threshold, and its outputs, float32 (2, L). Row 0 of the outputs applies at
        or below the threshold, and row 1 above it.
    """
    class_count = len(class_bounds) - 1
    candidate_count = round_up_to_multiple(len(candidates), _FILTERS_PER_PASS)
    candidates = np.resize(candidates, candidate_count)  # repeats candidates to fill the last pass
    threshold_offsets = np.resize(threshold_offsets, candidate_count).astype(np.uint8)

    sums = allocate_aligned((candidate_count, 2, class_count, BIN_COUNT))
    histograms = allocate_aligned((_FILTERS_PER_PASS, BIN_COUNT, weights.shape[1]))
    bin_indices = np.empty((_FILTERS_PER_PASS, len(weights)), np.uint8)
    row_vectors = tuple(range(weights.shape[1] // VECTOR_WIDTH))
    _compute_cumulative_sums(
        responses, candidates, threshold_offsets, class_bounds, weights, row_vectors, histograms, bin_indices, sums
    )

    statistics = allocate_aligned((class_count, _STATISTIC_COUNT, BIN_COUNT))
    unshared_reductions = np.empty(class_count, np.float32)
    best_result = allocate_aligned((3, BIN_COUNT))
    best_candidate = _search_candidates(sums, statistics, unshared_reductions, best_result)

    best_bin = int(best_result[0, :-1].argmax())  # no sample is above the last bin, so it has no threshold
    threshold = int(threshold_offsets[best_candidate]) + THRESHOLD_SPACING * best_bin
    outputs = _compute_class_outputs(sums[best_candidate], best_bin, best_result[1:, best_bin])
    return int(candidates[best_candidate]), threshold, outputs


def _compute_class_outputs(sums: np.ndarray, bin_index: int, shared_outputs: np.ndarray) -> np.ndarray:
    """Return each class's outputs, float32 (2, L): `shared_outputs` (2,) if they reduce its error, or else a constant.

    `sums`, float32 (2, L, BIN_COUNT), are one candidate's cumulative sums, and `bin_index` selects the threshold.
    """
    weight_below, target_below = sums[:, :, bin_index]
    weight_total, target_total = sums[:, :, -1]
    constant_outputs = target_total / (weight_total + _EPSILON)
    output_below, output_above = shared_outputs
    reductions = output_below * (2 * target_below - output_below * weight_below) - target_total * constant_outputs
    reductions += output_above * (2 * (target_total - target_below) - output_above * (weight_total - weight_below))
    return np.where(reductions > 0, shared_outputs[:, None], constant_outputs)


@compile_kernel
def _compute_cumulative_sums(
    responses: np.ndarray,
    candidates: np.ndarray,
    threshold_offsets: np.ndarray,
    class_bounds: np.ndarray,
    weights: np.ndarray,
    row_vectors: tuple[int, ...],
    histograms: np.ndarray,
    bin_indices: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Compute each candidate's weight sums and target sums over the samples at or below each threshold.

    The first five arguments are those of `find_best_stump`.

    Args:
        row_vectors: One item for each SIMD vector in a row of `weights`. A tuple's length is a compile-time constant,
            so the loop over it is unrolled.
        histograms: Scratch space, float32 (_FILTERS_PER_PASS, BIN_COUNT, L').
        bin_indices: Scratch space, uint8 (_FILTERS_PER_PASS, N).
        sums: The output, float32 (C, 2, L, BIN_COUNT). Axis 1 has Σ w, then Σ w z. The last bin sums all samples.
    """
    weight_vectors = view_vectors(weights, VECTOR_WIDTH)
    histogram_vectors = view_vectors(histograms, VECTOR_WIDTH)
    for first_candidate in range(0, len(candidates), _FILTERS_PER_PASS):
        for i in range(histograms.size // VECTOR_WIDTH):
            histogram_vectors[i] = 0

        # A sample's bin is ceil((response - offset) / THRESHOLD_SPACING), clamped. The casts keep it in 8-bit lanes.
        for k in range(_FILTERS_PER_PASS):
            filter_responses = responses[candidates[first_candidate + k], class_bounds[0] :]
            offset = threshold_offsets[first_candidate + k]
            filter_bins = bin_indices[k]
            for sample in range(len(filter_bins)):
                excess = np.uint8(max(filter_responses[sample], offset) - offset)
                clamped_excess = min(excess, np.uint8(256 - THRESHOLD_SPACING))
                filter_bins[sample] = np.uint8(clamped_excess + THRESHOLD_SPACING - 1) // THRESHOLD_SPACING

        # Accumulate the weights by bin. The samples with z = +1 for a class are consecutive, so their total weight
        # is the class's histogram after those samples minus its histogram before them.
        for label in range(len(class_bounds) - 1):
            for k in range(_FILTERS_PER_PASS):
                for bin_index in range(BIN_COUNT):
                    sums[first_candidate + k, 1, label, bin_index] = -histograms[k, bin_index, label]
            class_start = np.uint64(class_bounds[label] - class_bounds[0])
            class_stop = np.uint64(class_bounds[label + 1] - class_bounds[0])
            for sample in range(class_start, class_stop):
                for k in range(_FILTERS_PER_PASS):
                    bin_start = (k * BIN_COUNT + bin_indices[k, sample]) * len(row_vectors)
                    row_start = np.int64(sample) * len(row_vectors)
                    for vector in range(len(row_vectors)):
                        histogram_vectors[bin_start + vector] += weight_vectors[row_start + vector]
            for k in range(_FILTERS_PER_PASS):
                for bin_index in range(BIN_COUNT):
                    sums[first_candidate + k, 1, label, bin_index] += histograms[k, bin_index, label]

        # Take prefix sums over the bins. Σ w z is the positive samples' weight minus the other samples' weight.
        for k in range(_FILTERS_PER_PASS):
            for label in range(len(class_bounds) - 1):
                total_weight = 0.0
                positive_weight = 0.0
                for bin_index in range(BIN_COUNT):
                    total_weight += histograms[k, bin_index, label]
                    positive_weight += sums[first_candidate + k, 1, label, bin_index]
                    sums[first_candidate + k, 0, label, bin_index] = total_weight
                    sums[first_candidate + k, 1, label, bin_index] = 2 * positive_weight - total_weight


@compile_kernel
def _search_candidates(
    sums: np.ndarray, statistics: np.ndarray, unshared_reductions: np.ndarray, best_result: np.ndarray
) -> int:
    """Return the index of the candidate with the largest error reduction. All thresholds are tried in parallel.

    Args:
        sums: float32 (C, 2, L, BIN_COUNT), from `_compute_cumulative_sums`.
        statistics: Scratch space, float32 (L, _STATISTIC_COUNT, BIN_COUNT).
        unshared_reductions: Scratch space, float32 (L,).
        best_result: The output, float32 (3, BIN_COUNT). Its rows are the best candidate's error reduction, its shared
            output at or below each threshold, and its shared output above each threshold.
    """
    sum_vectors = view_vectors(sums, BIN_COUNT)
    statistic_vectors = view_vectors(statistics, BIN_COUNT)
    result_vectors = view_vectors(best_result, BIN_COUNT)
    class_count = len(unshared_reductions)
    best_candidate = 0
    best_reduction = np.float32(-1)
    for candidate in range(len(sums)):
        # A shared stump cannot reduce the error by more than a separate stump for each class would.
        upper_bound = full(BIN_COUNT, np.float32(0))
        for label in range(class_count):
            weight_index = candidate * 2 * class_count + label
            target_index = weight_index + class_count
            weight_total = sums[candidate, 0, label, BIN_COUNT - 1]
            target_total = sums[candidate, 1, label, BIN_COUNT - 1]
            start = _STATISTIC_COUNT * label
            statistic_vectors[start + _WEIGHT_BELOW] = sum_vectors[weight_index]
            statistic_vectors[start + _TARGET_BELOW] = sum_vectors[target_index]
            statistic_vectors[start + _WEIGHT_ABOVE] = weight_total - sum_vectors[weight_index]
            statistic_vectors[start + _TARGET_ABOVE] = target_total - sum_vectors[target_index]
            statistic_vectors[start + _CONSTANT_REDUCTION] = target_total * target_total / (weight_total + _EPSILON)
            output_below, output_above = _fit_unshared_outputs(statistic_vectors, label)
            reduction = _compute_error_reduction(statistic_vectors, label, output_below, output_above)
            upper_bound += reduction
            unshared_reductions[label] = reduce_max(reduction)
        if reduce_max(upper_bound) <= best_reduction:
            continue

        for _ in range(min(_SEED_CLASS_COUNT, class_count)):
            seed_class = int(np.argmax(unshared_reductions))
            unshared_reductions[seed_class] = -np.inf
            reduction, output_below, output_above = _grow_sharing_set(statistic_vectors, class_count, seed_class)
            if reduce_max(reduction) > best_reduction:
                best_candidate = candidate
                best_reduction = reduce_max(reduction)
                result_vectors[0] = reduction
                result_vectors[1] = output_below
                result_vectors[2] = output_above
    return best_candidate


# The functions below take and return float32 SIMD vectors with one lane for each threshold.


@compile_inline
def _fit_outputs(weight_below: Any, target_below: Any, weight_above: Any, target_above: Any) -> tuple[Any, Any]:
    """Return the best outputs below and above each threshold, which are the weighted means of z.

    They are clamped to [-1, 1], because the sums for a side without samples are rounding errors.
    """
    output_below = target_below / (weight_below + _EPSILON)
    output_above = target_above / (weight_above + _EPSILON)
    return np.minimum(np.maximum(output_below, -1), 1), np.minimum(np.maximum(output_above, -1), 1)


@compile_inline
def _fit_unshared_outputs(statistics: Any, label: int) -> tuple[Any, Any]:
    """Return the best outputs below and above each threshold for the class `label` alone."""
    start = _STATISTIC_COUNT * label
    return _fit_outputs(
        statistics[start + _WEIGHT_BELOW],
        statistics[start + _TARGET_BELOW],
        statistics[start + _WEIGHT_ABOVE],
        statistics[start + _TARGET_ABOVE],
    )


@compile_inline
def _compute_error_reduction(statistics: Any, label: int, output_below: Any, output_above: Any) -> Any:
    """Return how much less error the class `label` has with these outputs than with its best constant output."""
    start = _STATISTIC_COUNT * label
    return (
        output_below * (2 * statistics[start + _TARGET_BELOW] - output_below * statistics[start + _WEIGHT_BELOW])
        + output_above * (2 * statistics[start + _TARGET_ABOVE] - output_above * statistics[start + _WEIGHT_ABOVE])
        - statistics[start + _CONSTANT_REDUCTION]
    )


@compile_inline
def _grow_sharing_set(statistics: Any, class_count: int, seed_class: int) -> tuple[Any, Any, Any]:
    """Return the error reduction, and the outputs below and above, of a sharing set grown from `seed_class`.

    The search alternates between the best set for the current outputs and the best outputs for that set.
    """
    output_below, output_above = _fit_unshared_outputs(statistics, seed_class)
    zeros = full(BIN_COUNT, np.float32(0))
    for _ in range(_REFINEMENT_ITERATIONS):
        weight_below = zeros
        target_below = zeros
        weight_above = zeros
        target_above = zeros
        for label in range(class_count):
            is_in_set = where(_compute_error_reduction(statistics, label, output_below, output_above) > 0, 1, 0)
            start = _STATISTIC_COUNT * label
            weight_below += is_in_set * statistics[start + _WEIGHT_BELOW]
            target_below += is_in_set * statistics[start + _TARGET_BELOW]
            weight_above += is_in_set * statistics[start + _WEIGHT_ABOVE]
            target_above += is_in_set * statistics[start + _TARGET_ABOVE]
        output_below, output_above = _fit_outputs(weight_below, target_below, weight_above, target_above)

    reduction = zeros
    for label in range(class_count):
        reduction += np.maximum(_compute_error_reduction(statistics, label, output_below, output_above), 0)
    return reduction, output_below, output_above

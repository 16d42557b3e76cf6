"""The marginals during mean-field inference, their update (Eq. 8), and two approximations that save work.

The marginals are in block layout (see blocks.py). A *lane* holds one label, a *block* is 8 lanes, and a *run* is 16
consecutive pixels. Each thread updates one *partition*, a contiguous range of runs. A *message* is what the terms add
to a label's score at a pixel, in nats. It is at most about `strength`, the sum of the terms' strengths, times the
label's *peak*, its largest marginal over all pixels.

Pooled labels: a label with a small peak has small messages everywhere. All such labels share one lane, the *pool*,
which receives no message. At the end, its marginal is divided among them in proportion to their unary probabilities.
The other labels are *active*. Most images contain few of the labels, so the cost depends on the image's content and not
on the size of the label set.

Skipped runs: a pixel's *log-odds* is log(q / (1 - q)), where q is its largest marginal. A run whose smallest log-odds
exceeds `SKIP_LOG_ODDS` skips a number of iterations in proportion to the excess. Its marginals stay constant meanwhile,
and still contribute to the other pixels' messages. With `skip_converged`, a run that has stopped changing skips too.
The runs that an iteration updates are *active*.
"""

import math
from collections.abc import Iterator

import numpy as np

from segcrf.crf.blocks import BLOCK_WIDTH, PIXEL_PAIRS, RUN_LENGTH, count_blocks, count_runs
from segcrf.crf.packing import COST_UNITS_PER_NAT, pack_probabilities, repack_marginals, unpack_marginals
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    allocate_aligned,
    allocate_registers,
    astype,
    exp,
    full,
    get_lane_indices,
    log,
    reduce_group_max,
    reduce_group_sum,
    reduce_max,
    view_vectors,
    where,
)
from segcrf.runtime.thread_group import ThreadGroup

MIN_PROBABILITY = 1e-26
"""A smaller probability counts as 0. `softmax` clamps its exponents at -60, so it returns 9e-27 in place of 0."""

_MIN_UNARY_SCORE = math.log(MIN_PROBABILITY)

POOL_MESSAGE_THRESHOLD = 1 / np.e
"""A label can be pooled if its largest possible message, in nats, is below this. Up to 1/e, its own messages cannot
amplify it without bound: for a peak p, q = p · exp(strength · q) has a fixed point with strength · q ≤ 1."""

POOL_SUPPORT_RATIO = 0.5
"""A label can also be pooled if its peak is below this fraction of the *support*: the mean probability that the locally
most probable label reaches in every part of the image. That label's message then exceeds the pooled label's."""

POOL_MAX_ERROR = 0.004
"""In both cases, the omitted messages may move at most this estimated fraction of all probability. The limit matters
for nearly uniform probabilities, where even a small message decides the label."""

SKIP_LOG_ODDS = 2.5
"""The log-odds that all pixels of a run must exceed before it skips an iteration."""

LOG_ODDS_DECAY_RATE = 0.06
"""The assumed decrease of a skipped pixel's log-odds per iteration, as a fraction of `strength`."""

CONVERGED_CHANGE = 0.03
"""A run has converged if no label's marginals changed by this much in total, at its even or at its odd pixels."""

_CONVERGED_SKIP_COUNT = 2
_MAX_SKIPPED_ITERATIONS = 1000

_FULL_UPDATE_FRACTION = 0.9
"""If more than this fraction of the runs is due for an update, all are updated."""

_SAMPLE_STRIDE = 13
"""Mean probabilities are estimated from one run in this many."""

_RUNS_PER_BAND = 16
"""The number of consecutive sampled runs that form a horizontal band of the image, for estimating the support."""

_CHUNK_CAPACITY = 512
"""The limit on runs × blocks in one chunk. Its messages then take 256 KiB, and stay in the CPU cache."""


class Marginals:
    """The state of one inference, which starts at the unary `probabilities`, float32 (N, L).

    `blocks` holds the marginals, float32 (B, R, RUN_LENGTH, BLOCK_WIDTH). Lane k, counted across blocks, holds the
    label ``active_labels[k]``. If any label is pooled, the next lane is the pool.
    """

    def __init__(
        self, probabilities: np.ndarray, strength: float, threads: ThreadGroup, skip_converged: bool = False
    ) -> None:
        pixel_count = len(probabilities)
        run_count = count_runs(pixel_count)
        self._probabilities = probabilities
        self._strength = max(strength, 1e-6)  # the number of skipped iterations is divided by it
        self._threads = threads
        self._skip_converged = skip_converged
        self._partitions = threads.partition_range(run_count)
        self._iteration = 0  # counts from 1, once the first has begun
        self._next_update_iteration = np.zeros(run_count, np.int32)

        row_groups = [probabilities[rows] for rows in threads.partition_range(pixel_count)]
        peaks = np.max(threads.map(_compute_peaks, row_groups), axis=0)
        means, self._support = _estimate_means_and_support(probabilities)
        labels = np.argsort(-means, kind="stable")  # rare labels then share blocks, which soon stop changing
        self.active_labels = labels[self._select_active_indices(peaks[labels], means[labels])]

        block_count = self._count_required_blocks(len(self.active_labels))
        shape = (block_count, run_count, RUN_LENGTH, BLOCK_WIDTH)
        self._unary_costs = allocate_aligned(shape, np.uint16)
        self.blocks = allocate_aligned(shape)
        buffer_shape = (max(_CHUNK_CAPACITY, block_count), RUN_LENGTH, BLOCK_WIDTH)
        self._partition_changes = np.zeros((threads.size, block_count, VECTOR_WIDTH), np.float32)
        self._message_buffers = [allocate_aligned(buffer_shape) for _ in self._partitions]

        def pack_partition(runs: slice) -> None:
            pack_probabilities(probabilities, self.active_labels, runs.start, runs.stop, self.blocks, self._unary_costs)

        threads.map(pack_partition, self._partitions)

    def _count_required_blocks(self, active_count: int) -> int:
        """Return the number of blocks for `active_count` labels and, unless those are all the labels, the pool."""
        label_count = self._probabilities.shape[1]
        return count_blocks(min(active_count + 1, label_count))

    def _select_active_indices(self, peaks: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Return the sorted int64 indices of the labels to keep active, given each one's peak and mean marginal.

        The subset has the labels that cannot be pooled. A block costs the same however many lanes are in use, so the
        labels with the next largest peaks fill the last block.
        """
        ascending_order = np.argsort(peaks, kind="stable")
        max_messages = peaks[ascending_order] * self._strength
        support_message = self._support * self._strength
        # A small message m scales a marginal by about 1 + m. The competing label's message reduces that effect.
        cumulative_errors = np.cumsum(means[ascending_order] * max_messages) * np.exp(-support_message)
        message_threshold = max(POOL_MESSAGE_THRESHOLD, POOL_SUPPORT_RATIO * support_message)
        can_pool = (max_messages < message_threshold) & (cumulative_errors < POOL_MAX_ERROR)

        lane_count = BLOCK_WIDTH * self._count_required_blocks(int(np.sum(~can_pool)))
        if lane_count >= self._probabilities.shape[1]:
            return np.arange(len(peaks))
        active_count = lane_count - 1  # one lane is the pool
        return np.sort(ascending_order[-active_count:])

    def pool_improbable_labels(self) -> None:
        """Pool more labels, based on the current marginals, if that saves at least one block.

        The previous iteration must have been a full update, because the peaks cover only the runs that it updated.
        Before the first iteration this does nothing.
        """
        if self._iteration == 0 or len(self.blocks) == 1:
            return
        active_count = len(self.active_labels)
        peaks = self._partition_peaks.reshape(self._threads.size, len(self.blocks), -1, BLOCK_WIDTH).max(axis=(0, 2))
        means = self.blocks[:, ::_SAMPLE_STRIDE, 0].mean(axis=1)
        source_lanes = self._select_active_indices(peaks.ravel()[:active_count], means.ravel()[:active_count])
        active_labels = self.active_labels[source_lanes]
        block_count = self._count_required_blocks(len(active_labels))
        if block_count >= len(self.blocks):
            return

        unary_costs = self._unary_costs[:block_count]

        def repack_partition(runs: slice) -> None:
            repack_marginals(
                self._probabilities, active_labels, source_lanes, runs.start, runs.stop, self.blocks, unary_costs
            )

        self._threads.map(repack_partition, self._partitions)
        self.active_labels = active_labels
        self._unary_costs = unary_costs
        self.blocks = self.blocks[:block_count]

    def begin_iteration(self) -> tuple[np.ndarray, bool]:
        """Advance to the next iteration. Returns its active runs, uint32 and sorted, and whether they are all runs."""
        self._iteration += 1
        self._partition_peaks = np.zeros((self._threads.size, len(self.blocks), VECTOR_WIDTH), np.float32)
        run_count = len(self._next_update_iteration)
        active_runs = np.empty(run_count, np.uint32)
        active_count = _list_active_runs(self._next_update_iteration, self._iteration, active_runs)
        # Pooling needs the peaks of a full update, and most labels are pooled after the first two.
        needs_peaks = len(self.blocks) > 1 and self._iteration <= 2
        if needs_peaks or active_count > _FULL_UPDATE_FRACTION * run_count:
            return np.arange(run_count, dtype=np.uint32), True
        return active_runs[:active_count], False

    def pop_block_changes(self) -> np.ndarray:
        """Return the sum of each block's absolute changes since the previous call, float32 (B,)."""
        changes = self._partition_changes[:, : len(self.blocks)].sum(axis=(0, 2))
        self._partition_changes.fill(0)
        return changes

    def iterate_chunks(self, partition_index: int, active_runs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield one partition's `active_runs` in chunks that fit the CPU cache, as (runs, messages) pairs.

        `messages` is float32 zeros (B, len(runs), RUN_LENGTH, BLOCK_WIDTH). The next chunk reuses its memory.
        """
        partition = self._partitions[partition_index]
        start, stop = active_runs.searchsorted(np.array((partition.start, partition.stop), np.uint32))
        partition_runs = active_runs[start:stop]
        block_count = len(self.blocks)
        chunk_size = max(1, _CHUNK_CAPACITY // block_count)
        for chunk_start in range(0, len(partition_runs), chunk_size):
            runs = partition_runs[chunk_start : chunk_start + chunk_size]
            messages = self._message_buffers[partition_index][: block_count * len(runs)]
            messages.fill(0)
            yield runs, messages.reshape(block_count, -1, RUN_LENGTH, BLOCK_WIDTH)

    def update_runs(self, partition_index: int, runs: np.ndarray, messages: np.ndarray) -> np.ndarray:
        """Apply Eq. 8 to a chunk from `iterate_chunks`: set its marginals to softmax(log probabilities + `messages`).

        Returns `messages`, overwritten with the new marginals minus the old ones.
        """
        _update_marginals(
            self._unary_costs,
            len(self.active_labels),
            runs,
            messages,
            self.blocks,
            self._partition_peaks[partition_index],
            self._partition_changes[partition_index],
            np.float32(CONVERGED_CHANGE * self._skip_converged),
            self._iteration,
            np.float32(LOG_ODDS_DECAY_RATE * self._strength),
            self._next_update_iteration,
        )
        return messages

    def unpack_result(self, overwrite: bool) -> np.ndarray:
        """End the inference, and return the marginals of all labels, float32 (N, L).

        The result has the memory order of `probabilities`. If `overwrite` is true, it is that array.
        """
        del self._unary_costs  # lowers the peak memory
        result = self._probabilities if overwrite else np.empty_like(self._probabilities)
        self.unpack_runs(np.arange(self.blocks.shape[1], dtype=np.uint32), result)
        return result

    def unpack_runs(self, runs: np.ndarray, out: np.ndarray) -> None:
        """Write the current marginals of all labels at the uint32 `runs` to `out`, float32 (N, L)."""

        def unpack_span(span: slice) -> None:
            unpack_marginals(self.blocks, self.active_labels, self._probabilities, runs[span], out)

        self._threads.map(unpack_span, self._threads.partition_range(len(runs)))


def _estimate_means_and_support(probabilities: np.ndarray) -> tuple[np.ndarray, float]:
    """Estimate each label's mean, float32 (L,), and the support from a sample of the runs of `probabilities` (N, L).

    The support is the minimum, over image parts of three sizes, of the largest mean probability of a label in that
    part. The parts are each sampled run, each band, and the whole image. An image too small to sample has support 0.
    """
    pixel_count, label_count = probabilities.shape
    pixel_stride = _SAMPLE_STRIDE * RUN_LENGTH
    sample_count = pixel_count // pixel_stride
    if sample_count == 0:
        return probabilities.mean(axis=0), 0.0
    sampled_runs = probabilities[: sample_count * pixel_stride].reshape(-1, pixel_stride, label_count)[:, :RUN_LENGTH]

    # These three are in units of a sum over one run.
    run_sums = np.einsum("rpl->rl", sampled_runs)
    band_count = sample_count // _RUNS_PER_BAND
    band_sums = run_sums[: band_count * _RUNS_PER_BAND].reshape(-1, _RUNS_PER_BAND, label_count).mean(axis=1)
    image_sums = run_sums.mean(axis=0)

    support = float(np.vstack([run_sums, band_sums, image_sums]).max(axis=1).min()) / RUN_LENGTH
    return image_sums / RUN_LENGTH, support


def _compute_peaks(probabilities: np.ndarray) -> np.ndarray:
    """Return ``probabilities.max(axis=0)``, float32 (L,), or zeros if `probabilities` (N, L) has no rows."""
    # NumPy reduces short rows slowly, so in C order each group of pixels is first viewed as one long row.
    group_size = 64
    pixel_count, label_count = probabilities.shape
    grouped_count = pixel_count // group_size * group_size if probabilities.flags.c_contiguous else 0
    long_rows = probabilities[:grouped_count].reshape(-1, group_size * label_count)
    grouped_peaks = long_rows.max(axis=0, initial=0).reshape(group_size, label_count).max(axis=0)
    remainder_peaks = probabilities[grouped_count:].max(axis=0, initial=0)
    return np.maximum(grouped_peaks, remainder_peaks)


@compile_kernel
def _list_active_runs(next_update_iteration: np.ndarray, iteration: int, active_runs: np.ndarray) -> int:
    """Write the runs that are due at `iteration` to the start of `active_runs`, and return their number.

    `next_update_iteration` is int32 (R,), and `active_runs` uint32 (R,).
    """
    active_count = 0
    for run in range(len(next_update_iteration)):
        # Branch-free: every run is stored, and the next store overwrites it unless the count has advanced.
        active_runs[active_count] = run
        active_count += next_update_iteration[run] <= iteration
    return active_count


@compile_kernel
def _update_marginals(
    unary_costs: np.ndarray,
    active_label_count: int,
    runs: np.ndarray,
    messages: np.ndarray,
    blocks: np.ndarray,
    peaks: np.ndarray,
    changes: np.ndarray,
    converged_change: np.float32,
    iteration: int,
    log_odds_decay: np.float32,
    next_update_iteration: np.ndarray,
) -> None:
    """Set `blocks` at `runs` to the softmax of `messages` minus `unary_costs` (Eq. 8), and schedule the next updates.

    - `unary_costs`, `blocks`: uint16 and float32 (B, R, RUN_LENGTH, BLOCK_WIDTH).
    - `messages`: float32 (B, len(runs), RUN_LENGTH, BLOCK_WIDTH). It is also the buffer for the scores, then for their
      exponentials, and on return holds the new marginals minus the old ones.
    - `peaks`: float32 (B, VECTOR_WIDTH), the running maximum of each lane's marginals, for even and for odd pixels.
    - `changes`: like `peaks`, the running sum of the marginals' absolute changes.
    - `next_update_iteration`: int32 (R,).

    A vector holds one block's lanes for a pair of pixels. Each step of the softmax is a separate loop over a run's
    pairs, which are independent, so that the CPU overlaps their latencies.
    """
    costs = view_vectors(unary_costs, VECTOR_WIDTH)
    buffer = view_vectors(messages, VECTOR_WIDTH)
    marginals = view_vectors(blocks, VECTOR_WIDTH)
    peak_vectors = view_vectors(peaks, VECTOR_WIDTH)
    change_vectors = view_vectors(changes, VECTOR_WIDTH)
    columns = astype(get_lane_indices(VECTOR_WIDTH), np.int32) & (BLOCK_WIDTH - 1)
    max_scores = allocate_registers(PIXEL_PAIRS, VECTOR_WIDTH)
    normalizers = allocate_registers(PIXEL_PAIRS, VECTOR_WIDTH)
    pair_count = len(PIXEL_PAIRS)
    for index in range(len(runs)):
        for pair in range(pair_count):
            max_scores[pair] = -np.inf
            normalizers[pair] = 0

        # Compute the scores and each pixel's maximum. The pool and the padding lanes receive no message. Nor does a
        # label whose unary probability counts as 0, so that no message can select it.
        for block in range(len(blocks)):
            buffer_offset = (block * messages.shape[1] + index) * pair_count
            image_offset = (block * blocks.shape[1] + runs[index]) * pair_count
            for pair in range(pair_count):
                unary_score = astype(costs[image_offset + pair], np.float32) * (-1 / COST_UNITS_PER_NAT)
                is_active = columns < active_label_count - block * BLOCK_WIDTH
                message = where(unary_score > _MIN_UNARY_SCORE, buffer[buffer_offset + pair], 0)
                score = where(is_active, unary_score + message, unary_score)
                max_score = np.maximum(max_scores[pair], score)
                buffer[buffer_offset + pair] = score
                max_scores[pair] = max_score
        for pair in range(pair_count):
            max_scores[pair] = reduce_group_max(max_scores[pair], BLOCK_WIDTH)

        # Exponentiate. `normalizers` holds the sum for each lane, and then the reciprocal of the sum for each pixel.
        for block in range(len(blocks)):
            buffer_offset = (block * messages.shape[1] + index) * pair_count
            for pair in range(pair_count):
                exponential = exp(buffer[buffer_offset + pair] - max_scores[pair])
                lane_sum = normalizers[pair] + exponential
                buffer[buffer_offset + pair] = exponential
                normalizers[pair] = lane_sum
        max_pixel_sum = full(VECTOR_WIDTH, np.float32(1))
        for pair in range(pair_count):
            pixel_sum = reduce_group_sum(normalizers[pair], BLOCK_WIDTH)
            normalizers[pair] = 1 / pixel_sum
            max_pixel_sum = np.maximum(max_pixel_sum, pixel_sum)

        # Normalize, and store the marginals, their deltas and their peaks.
        max_change = full(VECTOR_WIDTH, np.float32(0))
        for block in range(len(blocks)):
            buffer_offset = (block * messages.shape[1] + index) * pair_count
            image_offset = (block * blocks.shape[1] + runs[index]) * pair_count
            peak = peak_vectors[block]
            change = full(VECTOR_WIDTH, np.float32(0))
            for pair in range(pair_count):
                marginal = buffer[buffer_offset + pair] * normalizers[pair]
                delta = marginal - marginals[image_offset + pair]
                buffer[buffer_offset + pair] = delta
                change += np.maximum(delta, 0 - delta)
                marginals[image_offset + pair] = marginal
                peak = np.maximum(peak, marginal)
            peak_vectors[block] = peak
            change_vectors[block] += change
            max_change = np.maximum(max_change, change)

        # A pixel's largest marginal is 1 / pixel_sum, so its log-odds is -log(pixel_sum - 1).
        min_log_odds = -reduce_max(log(max_pixel_sum - 1 + 1e-7))
        skip_count = int(min(max((min_log_odds - SKIP_LOG_ODDS) / log_odds_decay, 0), _MAX_SKIPPED_ITERATIONS))
        if reduce_max(max_change) < converged_change:
            skip_count = max(skip_count, _CONVERGED_SKIP_COUNT)
        next_update_iteration[runs[index]] = iteration + 1 + skip_count

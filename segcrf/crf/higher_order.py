"""The higher-order (superpixel) term of the mean-field update: Eq. 6 and Eq. 14 to 16.

The cost of label ℓ at pixel i is::

    φ_higher(i, ℓ) = θ1 · f1(i, ℓ) + θ2 · f2(i, ℓ)                          (Eq. 14)
    f1(i, ℓ) = Σ_{c ∋ i} γ_max / (γ_max - γ_ℓ · M_unc(c))                   (Eq. 15)
    f2(i, ℓ) = -Σ_{c ∋ i} M_coh(c, i) · Σ_{j ∈ c, j ≠ i} Q_j(ℓ)             (Eq. 16)

The superpixel c has N_c pixels and a label distribution P_c, with γ_ℓ = -log P_c(ℓ). M_unc is its uncertainty (Eq. 6),
M_coh is the coherency (Eq. 5, in coherency.py), and Q is the marginals. A pixel is in one superpixel at each of K
levels, and this module takes the mean over the levels where the paper prints Σ_{c ∋ i}.

f1, the preference, does not depend on Q, so `add_level_mean` adds it to the unary scores once. f2, the agreement, is
linear in Q, and `AgreementFilter` computes it in every iteration.

There are N pixels, L labels and S superpixels over all levels. `regions`, uint32 (K, N), gives each pixel's superpixel
index, below S, at each level.
"""

import numpy as np

from segcrf.crf.blocks import (
    BLOCK_WIDTH,
    RUN_LENGTH,
    allocate_zero_blocks,
    convert_to_runs,
    slice_runs,
    splat_runs,
    unroll_range,
)
from segcrf.crf.filters import Filter
from segcrf.imaging.class_maps import compute_normalized_entropy, compute_scaled_logs
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import round_up_to_multiple, view_vectors
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup

GAMMA_MAX = np.log(1e4)
"""γ_max, the upper limit of γ_ℓ. It corresponds to a probability of 1e-4."""

_NO_MINIMUM = np.float32(0)


def compute_uncertainty(probabilities: np.ndarray, power: float = 1, scale: float = 1) -> np.ndarray:
    """Compute M_unc of Eq. 6, the entropy of each superpixel's label distribution, scaled to [0, scale]::

        M_unc(c) = scale · (-Σ_ℓ P_c(ℓ) log P_c(ℓ) / log L) ** power

    The paper prints the entropy alone, which can exceed the pole of Eq. 15 at M_unc = 1. `probabilities` is P, (S, L).
    Returns float32 (S,).
    """
    return scale * compute_normalized_entropy(probabilities) ** power


def compute_preference_costs(probabilities: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
    """Compute the summand of Eq. 15 for every superpixel c and label ℓ::

        γ_max / (γ_max - γ_ℓ · M_unc(c)),    where γ_ℓ = min(-log P_c(ℓ), γ_max)

    `probabilities` is P, (S, L), and `uncertainty` is M_unc, (S,). Returns float32 (S, L).
    """
    gamma = np.minimum(compute_scaled_logs(probabilities, -1), GAMMA_MAX)
    return (GAMMA_MAX / (GAMMA_MAX - gamma * uncertainty[:, None])).astype(np.float32)


def add_level_mean(region_values: np.ndarray, regions: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Add ``(weights[..., None] * region_values[regions]).mean(axis=0)`` to `out`: Eq. 15's sum over the levels.

    `region_values` is (S, L), `regions` uint32 (K, N), `weights` float32 (K, N) and `out` float32 (N, L).
    """
    region_count, label_count = region_values.shape
    padded_values = np.zeros((region_count, round_up_to_multiple(label_count, BLOCK_WIDTH)), np.float32)
    padded_values[:, :label_count] = region_values / len(regions)
    level_range = unroll_range(len(regions))
    _add_level_sum(padded_values, np.ascontiguousarray(regions), np.ascontiguousarray(weights), level_range, out)


@compile_kernel
def _add_level_sum(
    region_values: np.ndarray, regions: np.ndarray, weights: np.ndarray, level_range: tuple[int, ...], out: np.ndarray
) -> None:
    """The arrays are as in `add_level_mean`, but the rows of `region_values` are padded to whole vectors."""
    block_count = region_values.shape[1] // BLOCK_WIDTH
    level_sum = np.empty(region_values.shape[1], np.float32)
    value_blocks = view_vectors(region_values, BLOCK_WIDTH)
    sum_blocks = view_vectors(level_sum, BLOCK_WIDTH)
    for pixel in range(len(out)):
        for block in range(block_count):
            total = weights[0, pixel] * value_blocks[regions[0, pixel] * block_count + block]
            for level in range(1, len(level_range)):
                total += weights[level, pixel] * value_blocks[regions[level, pixel] * block_count + block]
            sum_blocks[block] = total
        for label in range(out.shape[1]):
            out[pixel, label] += level_sum[label]


class AgreementFilter(Filter):
    """-f2 of Eq. 16, as a filter of the marginals Q::

        output(i, ℓ) = (1 / K) Σ_{c ∋ i} N_c · M_coh(c, i) · Σ_{j ∈ c, j ≠ i} Q_j(ℓ) / (N_c - 1)

    That is the mean marginal of the superpixel's other pixels, times this pixel's coherency, averaged over the levels.
    A superpixel of one pixel contributes 0. `regions` is uint32 (K, N), and `coherency` is N_c · M_coh, float32 (K, N).

    The filter sums Q over each superpixel (splat), reads the sums back at each pixel (slice), and subtracts the term
    j = i. Its tables are in run layout (see blocks.py), where a run is 16 consecutive pixels. Each thread sums its
    partition, a contiguous range of runs, into a separate array.
    """

    def __init__(self, regions: np.ndarray, coherency: np.ndarray, threads: ThreadGroup = SINGLE_THREAD) -> None:
        level_count, pixel_count = regions.shape
        self.threads = threads
        self._level_range = unroll_range(level_count)
        self._region_count = int(regions.max()) + 1
        self._regions = convert_to_runs(regions)

        # Every pixel has weight 1, except the padding at the end of the last run.
        self._splat_weights = np.ones(self._regions.shape, np.float32)
        last_run_length = (pixel_count - 1) % RUN_LENGTH + 1
        self._splat_weights[-1].reshape(-1, RUN_LENGTH)[:, last_run_length:] = 0

        self._slice_weights = convert_to_runs(coherency).copy()
        self._diagonal_weights = np.zeros((len(self._regions), RUN_LENGTH), np.float32)
        region_factors = np.zeros(self._region_count, np.float32)
        _normalize_slice_weights(
            self._regions, self._splat_weights, region_factors, self._slice_weights, self._diagonal_weights
        )

    def filter_marginals(
        self, blocks: np.ndarray, runs: np.ndarray, recompute: bool, changes: np.ndarray | None = None
    ) -> None:
        if recompute:
            self._blocks = blocks
            self._partition_sums = allocate_zero_blocks(self.threads.size, len(blocks), self._region_count)
            self.threads.map(self._splat_partition, range(self.threads.size))
        self._region_sums = self._partition_sums.sum(axis=0)

    def _splat_partition(self, partition_index: int) -> None:
        partition = self.threads.partition_range(len(self._regions))[partition_index]
        runs = np.arange(partition.start, partition.stop, dtype=np.uint32)
        # One call per block, because the kernel needs a contiguous array and `blocks[:, partition]` is not one.
        for block, sums in zip(self._blocks, self._partition_sums[partition_index], strict=True):
            splat_runs(
                block[None, partition],
                runs,
                self._regions,
                self._splat_weights,
                self._level_range,
                sums[None],
                _NO_MINIMUM,
            )

    def accumulate_delta(self, partition_index: int, runs: np.ndarray, deltas: np.ndarray) -> None:
        sums = self._partition_sums[partition_index]
        splat_runs(deltas, runs, self._regions, self._splat_weights, self._level_range, sums, _NO_MINIMUM)

    def add_output(self, runs: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
        slice_runs(self._region_sums, runs, self._regions, self._slice_weights, self._level_range, scale, out)
        for block, out_block in zip(self._blocks, out, strict=True):  # subtract the term j = i
            _add_weighted_runs(block, runs, self._diagonal_weights, -scale, out_block)


@compile_kernel
def _normalize_slice_weights(
    regions: np.ndarray,
    splat_weights: np.ndarray,
    region_factors: np.ndarray,
    slice_weights: np.ndarray,
    diagonal_weights: np.ndarray,
) -> None:
    """Divide `slice_weights` by K · (N_c - 1) in place, and add each pixel's K results to `diagonal_weights`.

    `regions` (uint32), `splat_weights` and `slice_weights` (float32) are (R, K * RUN_LENGTH), for R runs.
    `diagonal_weights` is float32 (R, RUN_LENGTH). `region_factors`, float32 zeros (S,), is scratch space: it holds
    N_c after the first loop, and 1 / (K · (N_c - 1)) after the second.
    """
    level_count = regions.shape[1] // RUN_LENGTH
    for run in range(len(regions)):
        for pixel in range(RUN_LENGTH):
            for column in range(pixel, level_count * RUN_LENGTH, RUN_LENGTH):
                region_factors[regions[run, column]] += splat_weights[run, column]
    for region in range(len(region_factors)):
        region_size = region_factors[region]
        region_factors[region] = 1 / (level_count * (region_size - 1)) if region_size > 1 else 0
    for run in range(len(regions)):
        for column in range(level_count * RUN_LENGTH):
            slice_weights[run, column] *= region_factors[regions[run, column]]
            diagonal_weights[run, column % RUN_LENGTH] += slice_weights[run, column]


@compile_kernel
def _add_weighted_runs(
    block: np.ndarray, runs: np.ndarray, weights: np.ndarray, scale: np.float32, out: np.ndarray
) -> None:
    """Add ``scale * weights[runs, :, None] * block[runs]`` to `out`.

    All are float32: `block` (R, RUN_LENGTH, BLOCK_WIDTH), `weights` (R, RUN_LENGTH) and `out` (len(runs), RUN_LENGTH,
    BLOCK_WIDTH).
    """
    source = view_vectors(block, BLOCK_WIDTH)
    target = view_vectors(out, BLOCK_WIDTH)
    for index in range(len(runs)):
        for pixel in range(RUN_LENGTH):
            target[index * RUN_LENGTH + pixel] += (
                scale * weights[runs[index], pixel] * source[runs[index] * RUN_LENGTH + pixel]
            )

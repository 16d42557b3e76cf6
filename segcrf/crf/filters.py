"""The interface of the linear filters that compute mean-field messages from the marginals.

The marginals are in block layout (see blocks.py): B blocks of 8 labels by R runs of 16 consecutive pixels. Each thread
processes one partition, which is a contiguous range of runs.
"""

from abc import ABC, abstractmethod

import numpy as np

from segcrf.crf.blocks import allocate_zero_blocks, convert_from_blocks, convert_to_blocks
from segcrf.runtime.thread_group import ThreadGroup


class Filter(ABC):
    """A linear map over the pixels that is applied to each label: ``output[i] = Σ_j kernel(i, j) * input[j]``.

    To filter one array, call the instance. Mean-field inference uses the other methods, so that an iteration which
    updates few runs is cheap:

    1. `filter_marginals` is called once, and may use all of `threads`.
    2. Each thread calls `add_output` for some runs of its partition, updates their marginals in place, and passes the
       difference to `accumulate_delta`. It repeats this until the end of the partition.

    `runs` is always uint32 and sorted. A filter is stateful, so it serves one inference at a time.
    """

    threads: ThreadGroup

    @abstractmethod
    def filter_marginals(
        self, blocks: np.ndarray, runs: np.ndarray, recompute: bool, changes: np.ndarray | None = None
    ) -> None:
        """Filter `blocks`, float32 (B, R, RUN_LENGTH, BLOCK_WIDTH), so that `add_output` is valid at least at `runs`.

        If `recompute` is false, the filter may reuse its sums from the previous call. The caller must then have
        passed every change of `blocks` since that call to `accumulate_delta`. `recompute` must be true in the first
        call, and in any call that follows one for all R runs.

        `changes`, float32 (B,), sums each block's absolute changes since the previous call. If it is given, the filter
        may ignore values and changes that are negligible.
        """

    def accumulate_delta(self, partition_index: int, runs: np.ndarray, deltas: np.ndarray) -> None:  # noqa: B027
        """Record that `deltas`, float32 (B, len(runs), RUN_LENGTH, BLOCK_WIDTH), were added to the blocks at `runs`.

        All `runs` are in the partition `partition_index`. The output at other runs does not change until the next call
        of `filter_marginals`. A filter that keeps no sums need not override this.
        """

    @abstractmethod
    def add_output(self, runs: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
        """Add `scale` times the output at `runs` to `out`, float32 (B, len(runs), RUN_LENGTH, BLOCK_WIDTH)."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Filter `values` (N, L). Returns float32 (N, L)."""
        blocks = convert_to_blocks(values)
        all_runs = np.arange(blocks.shape[1], dtype=np.uint32)
        output = allocate_zero_blocks(*blocks.shape[:-1])
        self.filter_marginals(blocks, all_runs, recompute=True)
        self.add_output(all_runs, np.float32(1), output)
        return convert_from_blocks(output, values.shape)

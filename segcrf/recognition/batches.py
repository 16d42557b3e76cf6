"""The network's training samples, and the batches that are drawn from them.

In shapes, N is the number of samples, D the number of input channels, G of input groups (see `network_inputs.py`), and
L of classes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from segcrf.kernels.jit import compile_kernel

BATCH_SIZE = 256

CHANNEL_DROPOUT = 0.5
"""The dropout probability of single input channels, in the `dropout_groups`.

All samples of a batch drop the same channels, so those are left out of the matrix products.
"""
GROUP_DROPOUT = 0.2
"""The dropout probability of whole input groups, for each sample."""

_STATISTICS_SAMPLE_COUNT = 4000
"""About this many samples are used to estimate the inputs' means and standard deviations."""


@dataclass(frozen=True)
class TrainingSamples:
    """The network's training set.

    Attributes:
        inputs: uint8 (N, D), the concatenated input groups.
        labels: Integer (N,), each sample's class.
        channel_counts: The number of channels in each of the G groups. Their sum is D.
        group_gains: The factors for the first two groups after standardization.
        class_count: L.
        dropout_groups: The groups that have dropout.
        enabled_channels: bool (D,), or True for all. The other channels get the weight 0.
    """

    inputs: np.ndarray
    labels: np.ndarray
    channel_counts: Sequence[int]
    group_gains: tuple[float, float]
    class_count: int
    dropout_groups: slice = slice(1, None)
    enabled_channels: np.ndarray | bool = True

    @cached_property
    def standardization(self) -> tuple[np.ndarray, np.ndarray]:
        """The `mean` and `scale`, float32 (D,), for which ``(inputs - mean) * scale`` is the standardized input."""
        stride = max(1, len(self.inputs) // _STATISTICS_SAMPLE_COUNT)
        subset = self.inputs[::stride].astype(np.float32)
        channel_stds = np.split(subset.std(axis=0), np.cumsum(self.channel_counts)[:-1])
        scales = []
        for group_index, stds in enumerate(channel_stds):
            if group_index > 0:
                # Averaging with the group's root mean square keeps rare words from being amplified to unit variance.
                stds = (stds + np.sqrt(np.mean(stds**2))) / 2
            gain = self.group_gains[group_index] if group_index < len(self.group_gains) else 1
            scales.append(gain / (stds + 1))
        return subset.mean(axis=0), np.concatenate(scales) * self.enabled_channels


class Batch(NamedTuple):
    """`inputs`, float32 (BATCH_SIZE, C), has only the `channels`, uint32 (C,). `labels` is (BATCH_SIZE,)."""

    channels: np.ndarray
    inputs: np.ndarray
    labels: np.ndarray


def draw_dropout_mask(rng: np.random.Generator, shape: tuple[int, ...], probability: float) -> np.ndarray:
    """Return a float32 array of `shape` that is 0 with `probability`, and otherwise 1 / (1 - `probability`)."""
    return (rng.random(shape, np.float32) >= probability) * np.float32(1 / (1 - probability))


def generate_batches(samples: TrainingSamples, sample_indices: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
    """Yield standardized batches without end, drawn with replacement from the rows `sample_indices` of `samples`."""
    group_has_dropout = np.zeros(len(samples.channel_counts), bool)
    group_has_dropout[samples.dropout_groups] = True
    keep_probabilities = np.where(group_has_dropout, 1 - CHANNEL_DROPOUT, 1).repeat(samples.channel_counts)
    mean, scale = samples.standardization
    scale = (scale / keep_probabilities).astype(np.float32)
    keep_probabilities *= samples.enabled_channels
    group_bounds = np.cumsum([0, *samples.channel_counts])
    while True:
        channels = np.flatnonzero(rng.random(len(mean)) < keep_probabilities).astype(np.uint32)
        rows = sample_indices[rng.integers(len(sample_indices), size=BATCH_SIZE)]
        group_masks = draw_dropout_mask(rng, (len(group_has_dropout), BATCH_SIZE), GROUP_DROPOUT)
        group_masks[~group_has_dropout] = 1
        inputs = np.empty((BATCH_SIZE, len(channels)), np.float32)
        bounds = np.searchsorted(channels, group_bounds).astype(np.uint32)
        _fill_batch(
            samples.inputs, rows, channels, mean.take(channels), scale.take(channels), bounds, group_masks, inputs
        )
        yield Batch(channels, inputs, samples.labels[rows])


@compile_kernel
def _fill_batch(
    inputs: np.ndarray,
    rows: np.ndarray,
    channels: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    group_bounds: np.ndarray,
    group_masks: np.ndarray,
    batch: np.ndarray,
) -> None:
    """Standardize B `rows` and C `channels` of uint8 `inputs` (N, D) into float32 `batch` (B, C).

    `mean` and `scale` are float32 (C,). Group g has the columns ``group_bounds[g]:group_bounds[g + 1]`` of `batch`,
    which are multiplied by its row of `group_masks`, float32 (G, B).
    """
    for row in range(len(batch)):
        source = inputs[rows[row]]
        target = batch[row]
        for group in range(len(group_masks)):
            group_mask = group_masks[group, row]
            # An unsigned index needs no negative-index handling.
            for column in range(np.uint64(group_bounds[group]), np.uint64(group_bounds[group + 1])):
                target[column] = (np.float32(source[channels[column]]) - mean[column]) * scale[column] * group_mask

"""Cross-validation of how much context and position the network may use.

With few labels, a wide view can identify a stroke by where it lies instead of by what it looks like. The network then
fits its strokes, and mislabels the rest. Held-out strokes reveal that.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from segcrf.config import ModelConfig
from segcrf.evaluation.metrics import compute_confusion_matrix, compute_summary_metrics
from segcrf.features.filter_bank import SCALE_COUNT, STRUCTURE_RESPONSE_COUNT
from segcrf.features.lines import LINE_RESPONSE_COUNT
from segcrf.recognition.batches import TrainingSamples
from segcrf.recognition.filter_inputs import find_upright_channels
from segcrf.recognition.optimizer import Schedule, build_network, train_epochs

_TRIAL_STEP_COUNT = 30
_TRIAL_WIDTH = 32
_TRIAL_LEARNING_RATE = 0.03
_SCORED_SAMPLE_COUNT = 1000

_NOISE_SCALE = 2
"""The noise in a class's measured recall is about this, divided by the square root of its labeled pixel count."""

_MIN_CLASS_PIXEL_COUNT = 100
"""A smaller class counts as this large, since the noise in a recall is bounded."""

_MIN_LABELED_COUNT = 1000
"""With fewer labeled pixels, a comparison of levels is too noisy to be worth making."""


class InputLevel(IntEnum):
    """How far from its pixel a channel looks. The network uses all channels up to some level.

    Direction counts as position: both say much in upright photographs, and nothing in micrographs or maps.
    """

    LOCAL = 0
    LINES = 1
    CONTEXT = 2
    DEPTH = 3
    POSITION = 4


def list_channel_levels(config: ModelConfig, band_count: int, channel_counts: Sequence[int]) -> np.ndarray:
    """Return the `InputLevel` of each channel, int64 (D,), for the groups of `compute_network_inputs`."""
    assert config.network is not None
    levels = np.full(sum(channel_counts), InputLevel.CONTEXT)
    scale_size = band_count + STRUCTURE_RESPONSE_COUNT
    levels[: 2 * scale_size] = InputLevel.LOCAL
    position_count = 3 if config.network.depth else 2
    if config.network.context == "filters":
        levels[2 * scale_size : 2 * scale_size + LINE_RESPONSE_COUNT] = InputLevel.LINES
        levels[np.flatnonzero(find_upright_channels(band_count, position_count))] = InputLevel.POSITION
    else:
        start = SCALE_COUNT * scale_size
        stop = start + position_count
        levels[start:stop] = InputLevel.POSITION
        # Each superpixel level has its mean color, its mean y, and three sizes.
        levels[stop + band_count : channel_counts[0] : band_count + 4] = InputLevel.POSITION
    if config.network.depth:
        depth_levels = levels[-channel_counts[-1] :]
        depth_levels[:] = InputLevel.POSITION  # the offsets within a slice have a direction
        depth_levels[: len(depth_levels) // 3] = InputLevel.DEPTH
    return levels


def select_channels(
    samples: TrainingSamples,
    is_held_out: np.ndarray,
    channel_levels: np.ndarray,
    max_level: InputLevel,
    class_pixel_counts: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Return bool (D,): the channels up to the level with the best held-out class-average recall.

    `is_held_out` is bool (folds, N), and `channel_levels` is (D,). Each level is tried with a small, short training.
    A higher level must gain more than the noise that the labeled `class_pixel_counts` (L,) leave. `InputLevel.LINES`
    needs only some gain: it prevents rare false positives, which change a recall little.
    """
    best_channels = channel_levels == InputLevel.LOCAL
    counts = np.maximum(class_pixel_counts[class_pixel_counts > 0], _MIN_CLASS_PIXEL_COUNT)
    min_gain = _NOISE_SCALE * math.sqrt(np.sum(1 / counts)) / len(counts)
    if class_pixel_counts.sum() < _MIN_LABELED_COUNT or not is_held_out.any():
        return best_channels
    best_recall = -np.inf
    for level in np.unique(channel_levels[channel_levels <= max_level]):
        channels = channel_levels <= level
        recall = _cross_validate(replace(samples, enabled_channels=channels), is_held_out, seed)
        if recall > best_recall + (0 if level == InputLevel.LINES else min_gain):
            best_channels = channels
            best_recall = recall
    return best_channels


def _cross_validate(samples: TrainingSamples, is_held_out: np.ndarray, seed: int) -> float:
    """Return the class-average recall on the samples that each row of `is_held_out`, bool (folds, N), selects."""
    schedule = Schedule(_TRIAL_WIDTH, _TRIAL_STEP_COUNT, _TRIAL_LEARNING_RATE)
    confusion_matrix = np.zeros((samples.class_count, samples.class_count), np.int64)
    for fold_index, is_in_fold in enumerate(is_held_out):
        held_out = np.flatnonzero(is_in_fold)
        if len(held_out) == 0:
            continue
        held_out = held_out[:: len(held_out) // _SCORED_SAMPLE_COUNT + 1]
        *_, state = train_epochs(samples, np.flatnonzero(~is_in_fold), schedule, (seed, fold_index))
        scores = build_network(samples, _TRIAL_WIDTH, state).compute_sample_scores(samples.inputs[held_out])
        predicted = scores.argmax(axis=1).astype(np.uint8)
        confusion_matrix += compute_confusion_matrix(samples.labels[held_out], predicted, samples.class_count)
    return float(compute_summary_metrics(confusion_matrix)[1])

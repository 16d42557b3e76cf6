"""Smaller settings for runs with few labels or small volumes, which are faster there and no less accurate."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from segcrf.config import RunConfig, load_preset
from segcrf.datasets.dataset import Item
from segcrf.runtime.config_overrides import flatten_settings, merge_settings

FEW_LABELS = 600
"""Below this label amount, there are too few labels to learn from histograms of visual words."""

_VERY_FEW_LABELS = 25
_SOME_LABELS = 6000

_MAX_SMALL_SLICE_AREA = 128**2
"""A smaller slice has too little texture for histograms of visual words."""

_WITHOUT_WORD_HISTOGRAMS = {
    "network.context": "filters",
    # The coherency model still needs some words.
    "features.names": ["texton"],
    "features.octaves": 1,
    "features.words": 16,
    "features.samples": 1000,
}
# A few held-out images do not show how faint a thin class can be. Recall in the loss keeps a margin for it.
_FEW_IMAGE_FIT = {"fit.trials": 10, "fit.metrics": ["global_accuracy", "class_average_recall", "mean_iou"]}
_FEW_LABEL_SETTINGS = _WITHOUT_WORD_HISTOGRAMS | {
    "superpixels.levels": [{"method": "kmeans", "spacing": 16}, {"method": "kmeans", "spacing": 50}],
    "network.members": 3,
    "network.width": 32,
    "network.steps": 120,
    "network.learning_rate": 0.02,
    "network.samples": 20_000,
    "network.view_pixels": 1,
    **_FEW_IMAGE_FIT,
    "fit.pixels": 150_000,
}
_SOME_LABEL_SETTINGS = {
    "features.words": 48,
    "features.samples": 4000,
    "network.width": 64,
    "network.steps": 500,
    "network.learning_rate": 0.003,
    "network.samples": 40_000,
    "network.view_pixels": 2_000_000,
    **_FEW_IMAGE_FIT,
    "fit.pixels": 300_000,
}
_SMALL_VOLUME_SETTINGS = _WITHOUT_WORD_HISTOGRAMS | {
    "superpixels.levels": [{"method": "kmeans", "spacing": 16}],
    "network.members": 2,
    "network.steps": 3000,
    "network.learning_rate": 0.003,
    "network.view_pixels": 15_000_000,
    "fit.trials": 12,
    "fit.pixels": 300_000,
}


def measure_label_amount(items: Sequence[Item], zoom: float) -> float:
    """Return the sum over the files of the square root of their labeled pixel count, after resizing by `zoom`.

    A new image teaches more than further pixels of the same one. A fully labeled 320 × 240 image counts 277.
    """
    pixel_counts: Counter[str] = Counter()
    for item in items:
        pixel_counts[item.file_name] += sum(item.labels.counts)
    return sum(zoom * math.sqrt(count) for count in pixel_counts.values())


def are_volume_slices(items: Sequence[Item]) -> bool:
    """Return whether every item has other slices along Z."""
    return all(item.pair.plane is not None and item.pair.plane.volume.depth_count > 1 for item in items)


def are_small_slices(items: Sequence[Item]) -> bool:
    median_area = statistics.median(math.prod(item.image.shape) for item in items)
    return are_volume_slices(items) and median_area <= _MAX_SMALL_SLICE_AREA


def scale_config(config: RunConfig, label_amount: float, has_small_slices: bool = False) -> RunConfig:
    """Return `config` for this `label_amount`. A setting that differs from its preset's value is kept."""
    if config.network is None or not config.network.scale_down or config.scores is not None:
        return config
    requested = flatten_settings(config)
    defaults = flatten_settings(RunConfig.model_validate(load_preset(config.preset)))
    settings = _choose_settings(label_amount, has_small_slices)
    scaled = {key: value for key, value in settings.items() if requested.get(key) == defaults.get(key)}
    return RunConfig.model_validate(merge_settings(config.model_dump(exclude_none=True), scaled))


def _choose_settings(label_amount: float, has_small_slices: bool) -> dict[str, Any]:
    if label_amount < _VERY_FEW_LABELS:
        return _FEW_LABEL_SETTINGS | {"network.steps": 60}
    if label_amount < FEW_LABELS:
        return _FEW_LABEL_SETTINGS
    if has_small_slices:
        return _SMALL_VOLUME_SETTINGS
    return _SOME_LABEL_SETTINGS if label_amount < _SOME_LABELS else {}

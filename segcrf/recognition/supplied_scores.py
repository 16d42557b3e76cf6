"""The recognizer of ``--scores``: another model's class probabilities, which come with each image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from segcrf.config import ModelConfig
from segcrf.recognition.region_scores import compute_log_probabilities, pool_region_scores
from segcrf.recognition.tile_features import TileFeatures


@dataclass(frozen=True)
class SuppliedScores:
    """A `Recognizer` without parameters, which reads `TileFeatures.probabilities`."""

    def to_tree(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls()

    def validate_arrays(self, config: ModelConfig, class_count: int, band_count: int) -> None:
        """Do nothing: there are no arrays, and each image's scores are validated when they are read."""

    def compute_scores(self, features: TileFeatures, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 log-probabilities of every pixel, (H, W, L), and of all levels' superpixels, (S, L)."""
        assert features.probabilities is not None
        region_scores = pool_region_scores(features.probabilities, features.regions, features.region_counts)
        return compute_log_probabilities(features.probabilities), region_scores

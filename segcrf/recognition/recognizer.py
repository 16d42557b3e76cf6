"""The interface between a trained recognizer and the model that uses it."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np

from segcrf.config import ModelConfig
from segcrf.recognition.network import Network
from segcrf.recognition.supplied_scores import SuppliedScores
from segcrf.recognition.textonboost import TextonBoost
from segcrf.recognition.tile_features import TileFeatures


class Recognizer(Protocol):
    """A classifier that gives the CRF its unary scores. Larger scores mean likelier classes."""

    def compute_scores(self, features: TileFeatures, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 scores for L classes: (h, w, L) on a regular grid, and (S, L) for all levels' superpixels."""

    def validate_arrays(self, config: ModelConfig, class_count: int, band_count: int) -> None:
        """Raise `SegcrfError` unless every array has the shape and value range that the kernels assume."""

    def to_tree(self) -> dict[str, Any]:
        """Return the arrays to store, in nested dictionaries. The keys are part of the file format."""

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        """Invert `to_tree`."""


RECOGNIZERS: dict[str, type[Recognizer]] = {"network": Network, "textonboost": TextonBoost, "scores": SuppliedScores}
"""The recognizer classes by `ModelConfig.recognizer_name`, which is also the recognizer's group in a model file."""

"""Supplied maps: scores and superpixels that another program computed for an image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from segcrf.config import ModelConfig
from segcrf.imaging.tiling import Tile
from segcrf.model.preprocessor import Preprocessor
from segcrf.runtime.errors import SegcrfError
from segcrf.superpixels.label_maps import convert_label_maps


@dataclass(frozen=True)
class SuppliedMaps:
    """float32 `probabilities` (H, W, L) and int32 `label_maps` (K, H, W). None means the model's own."""

    probabilities: np.ndarray | None = None
    label_maps: np.ndarray | None = None

    def resize_maps(self, preprocessor: Preprocessor) -> SuppliedMaps:
        """Scale the maps of a whole image by the zoom."""
        return SuppliedMaps(
            None if self.probabilities is None else preprocessor.zoom_bands(self.probabilities),
            None if self.label_maps is None else preprocessor.resize_label_maps(self.label_maps),
        )

    def crop_tile(self, tile: Tile) -> SuppliedMaps:
        """Cut `tile` out of resized maps. They are padded like the image, and each level is renumbered from 0."""
        ys, xs = (np.arange(span.start, span.stop) for span in tile.padded_window)

        def crop_map(values: np.ndarray) -> np.ndarray:
            return values[np.ix_(np.minimum(ys, values.shape[0] - 1), np.minimum(xs, values.shape[1] - 1))]

        return SuppliedMaps(
            None if self.probabilities is None else np.ascontiguousarray(crop_map(self.probabilities)),
            None if self.label_maps is None else convert_label_maps(list(map(crop_map, self.label_maps)), tile.shape),
        )


NO_SUPPLIED_MAPS = SuppliedMaps()


def check_supplied_arguments(config: ModelConfig, scores: Any, superpixels: Any) -> None:
    """Raise an error unless exactly those arguments that the model was trained with are not None."""
    for name, value, is_expected in (
        ("scores", scores, config.scores is not None),
        ("superpixels", superpixels, config.superpixels.supplied_levels is not None),
    ):
        if is_expected and value is None:
            raise SegcrfError(
                f"The model was trained with --{name}, so it needs each image's {name}. "
                f"Pass --{name} DIR, or {name}= in Python."
            )
        if value is not None and not is_expected:
            raise SegcrfError(
                f"The model was trained without --{name}, and computes its own {name}. "
                f"Omit them, or train with: segcrf run DATASET RUN --{name} DIR"
            )


def check_class_count(probabilities: np.ndarray, class_count: int, source: object) -> None:
    """Raise an error unless `probabilities` (H, W, L) have `class_count` classes."""
    if probabilities.shape[-1] != class_count:
        raise SegcrfError(
            f"{source} has {probabilities.shape[-1]} classes, but the data set has {class_count}. "
            "Give one channel for each class, in the order that segcrf init prints."
        )


def check_level_count(label_maps: np.ndarray, level_count: int | None, source: object) -> None:
    """Raise an error unless `label_maps` (K, H, W) have `level_count` levels. None allows any number."""
    if level_count not in (None, len(label_maps)):
        raise SegcrfError(
            f"{source} has {len(label_maps)} level(s) of superpixels, but the model has {level_count}. "
            "Give every image the same number."
        )

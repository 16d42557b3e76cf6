"""The features of one image tile that a recognizer reads: visual words, superpixels and the backbone's embedding.

A word map holds one descriptor type's codebook index at each point of the word grid, which has one point for every
`WORD_STRIDE` pixels along each axis. A view is the tile itself (view 0) or its left-right mirror image (view 1).
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from segcrf.config import ModelConfig
from segcrf.features.codebook import Codebook, compute_word_maps
from segcrf.features.depth import DepthContext
from segcrf.imaging.feature_maps import FeatureMap
from segcrf.imaging.tile_image import TileImage


@dataclass(frozen=True)
class TileFeatures:
    """A recognizer's input for a tile of H × W pixels.

    Attributes:
        tile_image: The pixels, and the tile's position in the image.
        words: uint8 (views, F, h, w), F word maps for each view. Those of the finest octave come first.
        regions: int32 (K, H, W), the superpixel index of each pixel at K levels. Each level is numbered from 0.
        embedding: The pretrained backbone's features, or None if the model has no backbone.
        probabilities: float32 (H, W, L), another model's class probabilities, or None if the model takes none.
        depth: The surroundings of a slice in its volume, or None if the model does not use the third axis.
        cache: What a recognizer has derived from the above, for its next call.
    """

    tile_image: TileImage
    words: np.ndarray
    regions: np.ndarray
    embedding: FeatureMap | None = None
    probabilities: np.ndarray | None = None
    depth: DepthContext | None = None
    cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def region_counts(self) -> list[int]:
        """The number of superpixels at each level."""
        return [int(level_regions.max()) + 1 for level_regions in self.regions]


def count_views(config: ModelConfig) -> int:
    """Return 2 if prediction averages over a tile and its mirror image, and otherwise 1.

    Only TextonBoost does so. The network uses mirror images for training augmentation alone.
    """
    return 2 if config.features.mirror and config.pixel_boost else 1


def get_views(tile_image: TileImage, config: ModelConfig) -> list[TileImage]:
    """Return `tile_image`, followed by its mirror image if `count_views` is 2."""
    return [tile_image, tile_image.flip_horizontally()] if count_views(config) == 2 else [tile_image]


def compute_view_words(tile_image: TileImage, config: ModelConfig, codebooks: dict[str, Codebook]) -> np.ndarray:
    """Return the word maps of each view, uint8 (views, F, h, w), in the order of `config.features.names`."""
    ordered_codebooks = {name: codebooks[name] for name in config.features.names}
    views = get_views(tile_image, config)
    return np.stack([compute_word_maps(view, ordered_codebooks, config.features.octaves) for view in views])

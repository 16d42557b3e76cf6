"""The recognizer's probabilities in the slices above and below one, for the CRF's term along Z."""

from collections.abc import Mapping

import numpy as np

from segcrf.config import ModelConfig
from segcrf.features.codebook import Codebook
from segcrf.imaging.class_maps import softmax
from segcrf.imaging.tiling import Tile
from segcrf.io.planes import Plane
from segcrf.model.preprocessor import Preprocessor
from segcrf.model.steps import compute_depth_context, compute_embedding, extract_tile_features
from segcrf.model.supplied import NO_SUPPLIED_MAPS
from segcrf.recognition.recognizer import Recognizer
from segcrf.recognition.tile_features import TileFeatures

_MAX_CACHED_PLANES = 16


class NeighborScorer:
    """Slices are predicted in order, so a small cache lets each be scored once for all its neighbors."""

    def __init__(self, config: ModelConfig, codebooks: Mapping[str, Codebook], recognizer: Recognizer) -> None:
        self._config = config
        self._codebooks = dict(codebooks)
        self._recognizer = recognizer
        self._cache: dict[object, tuple[Plane, dict[object, np.ndarray]]] = {}

    def compute_mean_probabilities(self, features: TileFeatures) -> np.ndarray | None:
        """Return float32 (h, w, L) on the word grid of the tile, or None if it has no nearby slice."""
        # The other slices' superpixels would have to be supplied too.
        if features.depth is None or not features.depth.neighbors or self._config.superpixels.supplied_levels:
            return None
        tile = features.tile_image.tile
        terms = [
            np.float32(weight) * self._get_probabilities(plane, tile) for plane, weight in features.depth.neighbors
        ]
        return np.sum(terms, axis=0)

    def _get_probabilities(self, plane: Plane, tile: Tile) -> np.ndarray:
        key = id(plane.volume), plane.index, plane.window  # the entry holds the plane, so the id stays unique
        entry = self._cache.get(key)
        if entry is None:
            entry = self._cache[key] = plane, self._score_plane(plane)
            for oldest_key in list(self._cache)[:-_MAX_CACHED_PLANES]:
                self._cache.pop(oldest_key, None)  # another thread may have removed it
        return entry[1][tile.padded_window]

    def _score_plane(self, plane: Plane) -> dict[object, np.ndarray]:
        """Return float32 (h, w, L) for each tile, by its padded window."""
        config = self._config
        preprocessor = Preprocessor.from_config(config)
        pixels = plane.read_image().pixels
        resized = preprocessor.resize_image(pixels)
        embedding = compute_embedding(resized, config)
        depth = compute_depth_context(plane, pixels, config)
        probabilities: dict[object, np.ndarray] = {}
        for tile in preprocessor.list_tiles(pixels.shape):
            tile_image = preprocessor.crop_tile(resized, tile)
            features = extract_tile_features(tile_image, config, self._codebooks, embedding, depth, NO_SUPPLIED_MAPS)
            probabilities[tile_image.tile.padded_window] = softmax(self._recognizer.compute_scores(features, config)[0])
        return probabilities

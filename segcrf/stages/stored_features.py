"""An image's stored words, superpixels and embedding, in the form that a recognizer takes."""

from functools import cached_property

import numpy as np

from segcrf.datasets.dataset import Item
from segcrf.features.depth import DepthContext
from segcrf.imaging.feature_maps import FeatureMap
from segcrf.imaging.tile_image import TileImage
from segcrf.model.steps import compute_depth_context, crop_depth_context, crop_embedding
from segcrf.model.supplied import SuppliedMaps
from segcrf.recognition.tile_features import TileFeatures
from segcrf.stages.codebook import plan_words
from segcrf.stages.extract import load_embedding, plan_embeddings
from segcrf.stages.run import TrainingPlan
from segcrf.stages.superpixels import plan_superpixels
from segcrf.stages.task import Task


def plan_words_and_superpixels(plan: TrainingPlan, items: list[Item]) -> list[Task]:
    return [task for item in items for task in (plan_words(plan, item), plan_superpixels(plan.run, item))]


def plan_tile_features(plan: TrainingPlan, items: list[Item]) -> list[Task]:
    """Return the tasks whose artifacts `StoredTileFeatures` reads.

    It also reads any supplied scores, which have no task: the caller's inputs must include their digests.
    """
    return plan_words_and_superpixels(plan, items) + plan_embeddings(plan.run, items)


class StoredTileFeatures:
    def __init__(self, plan: TrainingPlan, item: Item) -> None:
        self._run = plan.run
        self._item = item
        self._fingerprints = [task.fingerprint for task in plan_tile_features(plan, [item])]
        self._words = plan_words(plan, item).open_artifact()
        self._superpixels = plan_superpixels(plan.run, item).open_artifact()

    def read_words(self, tile_index: int) -> np.ndarray:
        """Return uint8 (views, F, h, w)."""
        return self._words.read_array(str(tile_index))

    def read_regions(self, tile_index: int) -> np.ndarray:
        """Return int32 (K, H, W)."""
        return self._superpixels.read_array(str(tile_index)).astype(np.int32)

    def read_tile(self, tile_index: int, tile_image: TileImage) -> TileFeatures:
        cache = self._run.feature_cache
        if cache is None:
            return self._load_tile(tile_index, tile_image)
        key = *self._fingerprints, tile_index
        if key not in cache:
            cache[key] = self._load_tile(tile_index, tile_image)
        return cache[key]

    def _load_tile(self, tile_index: int, tile_image: TileImage) -> TileFeatures:
        embedding = crop_embedding(self._embedding, tile_image)
        probabilities = self._supplied_scores.crop_tile(tile_image.tile).probabilities
        depth = crop_depth_context(self._depth_context, tile_image)
        return TileFeatures(
            tile_image, self.read_words(tile_index), self.read_regions(tile_index), embedding, probabilities, depth
        )

    @cached_property
    def _supplied_scores(self) -> SuppliedMaps:
        return self._run.read_supplied_scores(self._item)

    @cached_property
    def _embedding(self) -> FeatureMap | None:
        return load_embedding(self._run, self._item)

    @cached_property
    def _depth_context(self) -> DepthContext | None:
        config = self._run.config
        if config.network is None or not config.network.depth:
            return None
        return compute_depth_context(self._item.pair.plane, self._item.pair.image.read().pixels, config)

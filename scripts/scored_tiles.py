"""A trained run's pixel probabilities before the CRF, which are realistic input for the benchmarks of CRFs."""

from typing import NamedTuple

import numpy as np

from segcrf.crf.inference import compute_unary_scores
from segcrf.crf.inputs import CrfInputs
from segcrf.datasets.dataset import Item
from segcrf.imaging.class_maps import softmax
from segcrf.model.model import Model
from segcrf.recognition.tile_features import TileFeatures
from segcrf.stages.run import TrainingPlan
from segcrf.stages.stored_features import StoredTileFeatures


class ScoredTile(NamedTuple):
    """`image` is uint8 (H, W, 3), and `probabilities` is the softmax of the unary scores, float32 (H, W, L)."""

    image: np.ndarray
    probabilities: np.ndarray
    features: TileFeatures
    crf_inputs: CrfInputs


def score_first_tile(plan: TrainingPlan, item: Item, model: Model) -> ScoredTile:
    """Run the recognizer of `model` on the first tile of an image, from the features that the run has stored."""
    tile_image = next(plan.run.iterate_tile_images(item))
    features = StoredTileFeatures(plan, item).read_tile(0, tile_image)
    crf_inputs = model.compute_crf_inputs(features)
    probabilities = softmax(compute_unary_scores(crf_inputs, model.weights)).reshape(*tile_image.shape, -1)
    return ScoredTile(tile_image.pixels.astype(np.uint8), probabilities, features, crf_inputs)

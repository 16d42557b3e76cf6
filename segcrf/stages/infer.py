"""Stage 7, `infer`: mean-field inference for each image of a split."""

from dataclasses import replace

import numpy as np

from segcrf.datasets.dataset import Item
from segcrf.imaging.feature_maps import round_to_uint8
from segcrf.io.png import write_labels
from segcrf.model.digest import compute_model_digest
from segcrf.model.model import Model
from segcrf.runtime.limits import UNLABELED
from segcrf.stages.fit_weights import load_model, plan_model
from segcrf.stages.run import Run, TrainingPlan
from segcrf.stages.stored_features import StoredTileFeatures, plan_tile_features
from segcrf.stages.task import ImageTask, Task, cache_plan
from segcrf.stages.train_boost import get_trainer
from segcrf.store.trees import Tree

VERSION = 1


def predict_item(plan: TrainingPlan, item: Item, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Return an image's labels, and their probabilities from 0 to 255, each uint8 (H, W)."""
    stored = StoredTileFeatures(plan, item)
    windows = model.predict_windows(
        item.pair.image.read().pixels, item.pair.image.label, stored_features=stored.read_tile
    )
    labels = np.empty(item.image.shape, np.uint8)
    confidence = np.empty(item.image.shape, np.uint8)
    for window, probabilities in windows:
        best = probabilities.argmax(axis=2, keepdims=True)
        labels[window] = best[..., 0]
        confidence[window] = round_to_uint8(255 * np.take_along_axis(probabilities, best, axis=2)[..., 0])
    return labels, confidence


def predict_held_out_blocks(plan: TrainingPlan, item: Item) -> tuple[np.ndarray, np.ndarray]:
    """Like `predict_item`, but each block is predicted by the member that held it out. Other pixels are unlabeled."""
    folds = plan.read_folds(item)
    labels = np.full(folds.shape, UNLABELED, np.uint8)
    confidence = np.zeros(folds.shape, np.uint8)
    for member_index, member in enumerate(get_trainer(plan.run).load_members(plan)):
        if (is_held_out := folds == member_index).any():
            member_labels, member_confidence = predict_item(plan, item, replace(load_model(plan), recognizer=member))
            labels[is_held_out] = member_labels[is_held_out]
            confidence[is_held_out] = member_confidence[is_held_out]
    return labels, confidence


@cache_plan
def _get_model_digest(plan: TrainingPlan) -> str:
    return compute_model_digest(load_model(plan))


@cache_plan
def plan_inference(plan: TrainingPlan, item: Item) -> Task:
    png_path = plan.directory.get_prediction_path(item.name)

    def compute_tree() -> Tree:
        model = load_model(plan)
        labels, confidence = predict_item(plan, item, model)
        write_labels(png_path, labels, model.legend, _get_model_digest(plan))
        return {"labels": labels, "confidence": confidence}

    dependencies = [plan_model(plan), *plan_tile_features(plan, [item])]
    path = plan.directory.get_artifact_path("inference", item.name)
    score_digests = plan.run.supplied.list_score_digests([item])
    inputs = (VERSION, *score_digests) if score_digests else VERSION
    return ImageTask("inference", path, inputs, dependencies, compute_tree, png_paths=[png_path])


def list_tasks(run: Run, split: str | None = None) -> list[Task]:
    return [plan_inference(plan, item) for plan, item in run.list_evaluation_items(split)]

"""The tasks of `compare`: every method on the same scores, each with weights fitted on the validation images."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from segcrf.baselines.methods import BASELINE_WEIGHTS
from segcrf.baselines.potentials import compute_cooccurrence_costs
from segcrf.baselines.table import BASELINE_METHODS, InferenceOptions
from segcrf.crf.fitting import ValidationSet, fit_energy_weights
from segcrf.crf.inputs import CrfInputs
from segcrf.crf.terms.definition import Weights
from segcrf.datasets.dataset import Item
from segcrf.evaluation.metrics import compute_confusion_matrix
from segcrf.imaging.tiling import Tile
from segcrf.model.steps import compute_coherency_levels
from segcrf.runtime.errors import SegcrfError
from segcrf.stages.fit_weights import load_model, plan_model
from segcrf.stages.run import BLOCKS, Run, TrainingPlan
from segcrf.stages.steps import Step
from segcrf.stages.stored_features import StoredTileFeatures, plan_tile_features
from segcrf.stages.task import ImageTask, Task, cache_plan
from segcrf.stages.train_boost import get_trainer
from segcrf.stages.validation_samples import collect_validation_set
from segcrf.store.trees import Tree

VERSION = 2


@dataclass(frozen=True)
class Outcome:
    """One method on one image: its int64 `confusion` (L, L), its CPU time, and its first tile's uint8 `labels`."""

    confusion: np.ndarray
    seconds: float
    labels: np.ndarray

    def to_tree(self) -> Tree:
        return {"confusion": self.confusion, "seconds": self.seconds, "labels": self.labels}

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return cls(tree["confusion"], tree["seconds"], tree["labels"])


def list_compare_steps(method_names: Sequence[str], split: str | None) -> list[Step]:
    def list_items(run: Run) -> list[tuple[TrainingPlan, Item]]:
        if run.resolve_split(split) == BLOCKS:
            raise SegcrfError("compare needs held-out images, and this run has none. Add a test split, or use --folds.")
        return run.list_evaluation_items(split)

    def list_tuning_tasks(run: Run) -> list[Task]:
        plans = dict.fromkeys(plan for plan, _ in list_items(run))
        return [plan_baseline_weights(plan, name) for plan in plans for name in method_names]

    def list_inference_tasks(run: Run) -> list[Task]:
        return [plan_outcomes(plan, item, tuple(method_names)) for plan, item in list_items(run)]

    return [
        Step("compare", "compare tune", list_tuning_tasks),
        Step("compare", "compare infer", list_inference_tasks, per_image=True),
    ]


@cache_plan
def _get_inference_options(plan: TrainingPlan) -> InferenceOptions:
    has_class = np.array([plan.run.dataset.has_class[item.name] for item in plan.splits["train"]])
    return InferenceOptions(plan.run.config.crf.iterations, compute_cooccurrence_costs(has_class))


@cache_plan
def _get_validation_set(plan: TrainingPlan) -> ValidationSet:
    return collect_validation_set(plan, load_model(plan))


@cache_plan
def plan_baseline_weights(plan: TrainingPlan, method_name: str) -> Task:
    run, method = plan.run, BASELINE_METHODS[method_name]
    if not plan.has_held_out_labels:
        raise SegcrfError("compare tunes each method on validation images, and this split's model has none.")

    def compute_tree() -> Tree:
        return fit_energy_weights(
            _get_validation_set(plan),
            get_trainer(run).initial_weights | BASELINE_WEIGHTS | method.fixed_weights,
            method.search_ranges,
            lambda inputs, weights: method.infer_marginals(inputs, weights, _get_inference_options(plan)),
            run.config,
            run.jobs,
            f"tune {method_name}",
        )

    dependencies = [plan_model(plan), *plan_model(plan).dependencies]
    path = plan.directory.get_artifact_path("compare/weights", method_name)
    return Task("weights", path, (VERSION, method_name), dependencies, compute_tree)


def load_baseline_weights(plan: TrainingPlan, method_name: str) -> Weights:
    keys = [*load_model(plan).weights, *BASELINE_WEIGHTS]
    return plan_baseline_weights(plan, method_name).load_cached(lambda tree: {key: tree[key] for key in keys})


@cache_plan
def plan_outcomes(plan: TrainingPlan, item: Item, method_names: tuple[str, ...]) -> Task:
    def compute_tree() -> Tree:
        model = load_model(plan)
        stored = StoredTileFeatures(plan, item)
        outcomes: dict[str, Outcome] = {}
        for tile_index, tile_image, truth in plan.run.iterate_labeled_tiles(item):
            features = stored.read_tile(tile_index, tile_image)
            inputs = model.compute_crf_inputs(features)
            start_time = time.thread_time()
            compute_coherency_levels(features.words[0], features.regions, model.dissimilarity)  # only to time Eq. 5
            coherency_seconds = time.thread_time() - start_time
            for name in method_names:
                labels, seconds = _infer_tile(plan, name, tile_image.tile, inputs)
                if BASELINE_METHODS[name].uses_coherency:
                    seconds += coherency_seconds
                confusion = compute_confusion_matrix(truth, labels, inputs.class_count)
                total = outcomes.get(name) or Outcome(np.zeros_like(confusion), 0.0, labels)
                outcomes[name] = Outcome(total.confusion + confusion, total.seconds + seconds, total.labels)
        return {name: outcome.to_tree() for name, outcome in outcomes.items()}

    weight_tasks = [plan_baseline_weights(plan, name) for name in method_names]
    dependencies = [plan_model(plan), *weight_tasks, *plan_tile_features(plan, [item])]
    path = plan.directory.get_artifact_path("compare/images", item.name)
    inputs = VERSION, item.labels.digest, *plan.run.supplied.list_score_digests([item])
    return ImageTask("outcomes", path, inputs, dependencies, compute_tree)


def load_outcomes(plan: TrainingPlan, item: Item, method_names: Sequence[str]) -> dict[str, Outcome]:
    artifact = plan_outcomes(plan, item, tuple(method_names)).open_artifact()
    return artifact.read_value(lambda tree: {name: Outcome.from_tree(tree[name]) for name in method_names})


def _infer_tile(plan: TrainingPlan, method_name: str, tile: Tile, inputs: CrfInputs) -> tuple[np.ndarray, float]:
    """Return one method's uint8 labels (H, W) for a tile, and the CPU time that it took."""
    weights = load_baseline_weights(plan, method_name)
    start_time = time.thread_time()
    labels = np.zeros(tile.shape, np.uint8)
    for window in load_model(plan).split_into_crf_windows(tile):
        window_inputs = inputs.crop_window(tile.to_local_window(window.padded_window))
        marginals = BASELINE_METHODS[method_name].infer_marginals(window_inputs, weights, _get_inference_options(plan))
        labels[tile.to_local_window(window.core)] = marginals.argmax(axis=-1).reshape(window.shape)[window.local_core]
    return labels, time.thread_time() - start_time

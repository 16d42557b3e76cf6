"""Stage 6, `fit-weights`: fit the CRF's weights on held-out images, and assemble ``model.h5``."""

from dataclasses import replace
from functools import partial

import numpy as np

from segcrf.config import ModelConfig
from segcrf.crf.fitting import fit_calibration, fit_energy_weights
from segcrf.crf.inference import infer_marginals
from segcrf.crf.smoothing import choose_smoothing
from segcrf.crf.terms.definition import Weights
from segcrf.crf.weights import get_search_ranges
from segcrf.model.model import Model
from segcrf.stages.codebook import load_codebooks, plan_codebooks
from segcrf.stages.learn_dissim import plan_dissimilarity
from segcrf.stages.run import Run, TrainingPlan
from segcrf.stages.stored_features import plan_tile_features
from segcrf.stages.task import Task, cache_plan
from segcrf.stages.train_boost import get_trainer
from segcrf.stages.validation_samples import collect_crops, collect_validation_set
from segcrf.store.trees import Tree

VERSION = 4


@cache_plan
def plan_model(plan: TrainingPlan) -> Task:
    run = plan.run
    trainer = get_trainer(run)
    model_config = ModelConfig(**{name: getattr(run.config, name) for name in ModelConfig.model_fields})
    validation_items = [item for items in plan.held_out_items for item in items]
    # If the final model has no held-out image, it takes the median of the folds' weights.
    uses_fold_weights = plan is run.final_plan and not validation_items
    folds = [fold for fold in run.fold_plans if any(fold.held_out_items)] if uses_fold_weights else []

    def compute_tree() -> Tree:
        model = Model(
            model_config,
            run.dataset.legend,
            load_codebooks(plan),
            trainer.load_recognizer(plan),
            plan_dissimilarity(plan).open_artifact().read_array("matrices"),
            _compute_log_prior(plan.class_pixel_counts),
            trainer.initial_weights,
        )
        weights = model.weights
        if run.warm_start is not None:
            weights = run.warm_start.weights
        elif validation_items:
            weights = _fit_weights(plan, model)
        elif folds:
            weights = {key: float(np.median([load_model(fold).weights[key] for fold in folds])) for key in weights}
        return replace(model, weights=weights).to_tree()

    label_digests = [item.labels.digest for item in validation_items]
    score_digests = run.supplied.list_score_digests(validation_items)
    inputs = VERSION, model_config, run.dataset.legend, run.config.fit, label_digests, *score_digests
    dependencies = [
        plan_codebooks(plan),
        *trainer.plan_tasks(plan),
        plan_dissimilarity(plan),
        *plan_tile_features(plan, validation_items),
        *map(plan_model, folds),
    ]
    return Task(
        "model",
        plan.directory.get_artifact_path("model"),
        inputs,
        dependencies,
        compute_tree,
        earlier_inputs=(1, *inputs[1:]),
    )


def load_model(plan: TrainingPlan) -> Model:
    return plan_model(plan).load_cached(Model.from_tree)


def list_fold_tasks(run: Run) -> list[Task]:
    return [plan_model(plan) for plan in run.fold_plans]


def list_tasks(run: Run) -> list[Task]:
    return [plan_model(run.final_plan)]


def _compute_log_prior(pixel_counts: np.ndarray) -> np.ndarray:
    """Return each class's log frequency, float32 (L,), from its `pixel_counts` (L,).

    A class without pixels counts as the most frequent one, so that a negative exponent does not favor it.
    """
    counts = np.where(pixel_counts > 0, pixel_counts, pixel_counts.max())
    return np.log((counts + 1) / pixel_counts.sum()).astype(np.float32)


def _fit_weights(plan: TrainingPlan, model: Model) -> Weights:
    config = plan.run.config
    jobs = plan.run.jobs
    if plan.has_sparse_labels or not plan.has_held_out_labels:
        model = replace(model, weights={**model.weights, "depth": 0.0})  # nothing here can show that it pays
        return choose_smoothing(collect_crops(plan, model), model.weights, config.crf.iterations)
    validation = collect_validation_set(plan, model)
    infer = partial(infer_marginals, iterations=config.crf.iterations)
    weights = fit_energy_weights(validation, model.weights, get_search_ranges(), infer, config, jobs, "fit-weights")
    return fit_calibration(validation.crops, weights, config.crf.iterations, jobs)

"""Stage 8, `evaluate`: a confusion matrix for each image of a split, and ``metrics.json`` from their sum."""

import json
from typing import Any, NamedTuple

import numpy as np

from segcrf.datasets.dataset import Item
from segcrf.evaluation.metrics import (
    SUMMARY_METRICS,
    compute_confusion_matrix,
    compute_summary_metrics,
    summarize_confusion,
)
from segcrf.evaluation.quality import (
    compute_boundary_iou,
    compute_calibration_error,
    count_boundary_overlap,
    count_by_confidence,
)
from segcrf.runtime.files import write_text
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import map_in_parallel
from segcrf.stages.fit_weights import plan_model
from segcrf.stages.infer import plan_inference, predict_held_out_blocks
from segcrf.stages.run import BLOCKS, CROSS_VALIDATION, HELD_OUT_SPLITS, Run, TrainingPlan
from segcrf.stages.task import Task, cache_plan
from segcrf.stages.train_boost import get_trainer
from segcrf.store.trees import Tree

VERSION = 1


class EvaluationCounts(NamedTuple):
    """int64 counts for P images, in the order of `Run.list_evaluation_items`: (P, L, L), (P, 2, L) and (P, 2, 256)."""

    confusions: np.ndarray
    boundaries: np.ndarray
    confidences: np.ndarray


@cache_plan
def plan_evaluation(run: Run, split: str) -> Task:
    images = run.list_evaluation_items(split)
    names = [item.name for _, item in images]
    class_count = len(run.dataset.legend.names)

    def count_in_image(image: tuple[TrainingPlan, Item]) -> tuple[np.ndarray, ...]:
        plan, item = image
        truth = item.read_labels()
        if split == BLOCKS:
            labels, confidence = predict_held_out_blocks(plan, item)
            truth[labels == UNLABELED] = UNLABELED
        else:
            artifact = plan_inference(plan, item).open_artifact()
            labels, confidence = artifact.read_value(lambda tree: (tree["labels"], tree["confidence"]))
        return (
            compute_confusion_matrix(truth, labels, class_count),
            count_boundary_overlap(truth, labels, class_count),
            count_by_confidence(truth, labels, confidence),
        )

    def compute_tree() -> Tree:
        if split == BLOCKS:
            get_trainer(run).load_members(run.final_plan)  # trains them once, before the threads need them
        counts = map_in_parallel(count_in_image, images, run.jobs, "evaluate")
        confusions, boundaries, confidences = map(np.array, zip(*counts, strict=True))
        return {
            "names": np.array([name.encode(errors="backslashreplace") for name in names]),
            "confusions": confusions,
            "boundaries": boundaries,
            "confidences": confidences,
        }

    inputs = VERSION, [item.labels.digest for _, item in images]
    dependencies = [plan_inference(plan, item) for plan, item in images]
    if split == BLOCKS:
        dependencies += [plan_model(run.final_plan), *plan_model(run.final_plan).dependencies]
    path = run.directory.get_artifact_path("evaluation", split)
    return Task("evaluation", path, (*inputs, names), dependencies, compute_tree, earlier_inputs=inputs)


def list_tasks(run: Run, split: str | None = None) -> list[Task]:
    return [plan_evaluation(run, run.resolve_split(split))]


def load_counts(run: Run, split: str) -> EvaluationCounts:
    task = plan_evaluation(run, split)
    return task.load_cached(lambda tree: EvaluationCounts(tree["confusions"], tree["boundaries"], tree["confidences"]))


def write_metrics(run: Run, split: str | None = None) -> dict[str, Any]:
    """Write the metrics of an evaluated split to ``metrics.json``, and return them."""
    split = run.resolve_split(split)
    counts = load_counts(run, split)
    confusion_matrix = counts.confusions.sum(axis=0)
    metrics = {
        "split": split,
        "held_out": split in HELD_OUT_SPLITS,
        "images": len(counts.confusions),
        **summarize_confusion(confusion_matrix, run.dataset.legend.names),
        "boundary_iou": compute_boundary_iou(counts.boundaries.sum(axis=0), confusion_matrix),
        "calibration_error": compute_calibration_error(counts.confidences.sum(axis=0)),
    }
    if split == CROSS_VALIDATION:
        plans = [plan for plan, _ in run.list_evaluation_items(split)]
        fold_matrices = [counts.confusions[[plan is fold for plan in plans]].sum(axis=0) for fold in run.fold_plans]
        metrics["folds"] = [
            dict(zip(SUMMARY_METRICS, compute_summary_metrics(matrix).tolist(), strict=True))
            for matrix in fold_matrices
        ]
    write_text(run.directory.metrics_path, json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")
    return metrics

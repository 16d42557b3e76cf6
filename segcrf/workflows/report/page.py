"""`report`: one self-contained HTML page about a run."""

import itertools
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from segcrf.evaluation.metrics import SUMMARY_METRICS, format_percent, summarize_confusion
from segcrf.io.colors import format_color
from segcrf.runtime.files import write_text
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.stages.evaluate import load_counts, plan_evaluation
from segcrf.stages.fit_weights import load_model, plan_model
from segcrf.stages.run import HELD_OUT_SPLITS, Run
from segcrf.stages.runner import call_with_repair
from segcrf.stages.status import check_prerequisites
from segcrf.stages.train_boost import get_trainer
from segcrf.store.artifact import compute_fingerprint
from segcrf.workflows.report.examples import ReportExample
from segcrf.workflows.report.figures import draw_heatmap, scale_curves

VERSION = 2
_MAX_EXAMPLE_COUNT = 4
"""The number of best images, and of worst images."""

_MAX_TABLE_CLASS_COUNT = 60
"""A larger confusion matrix is shown as a heatmap."""


def write_report(run: Run, split: str | None = None) -> Path:
    """Write ``report.html`` unless it is up to date, and return its path."""
    split = run.resolve_split(split)
    evaluation = plan_evaluation(run, split)
    tasks = [evaluation, *evaluation.dependencies, plan_model(run.final_plan)]
    check_prerequisites(run, {task: task.get_state() for task in tasks}, split)
    image_names = [item.name for _, item in run.list_evaluation_items(split)]
    fingerprint = compute_fingerprint(VERSION, [task.fingerprint for task in tasks], image_names)
    path = run.directory.report_path
    if path.is_file() and fingerprint.encode() in path.read_bytes()[:200]:
        return path

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"percent": format_percent, "hex": format_color}
    repairable_tasks = [*tasks, *(dependency for task in tasks for dependency in task.dependencies)]
    with limit_library_threads():
        context = call_with_repair(repairable_tasks, lambda: _build_context(run, split))
    write_text(path, environment.get_template("page.html").render(context, fingerprint=fingerprint))
    return path


def _choose_item_noun(run: Run) -> str:
    """Return what each item of the data set is: an "image", a stack's "slice", or a scene's "window"."""
    planes = [item.pair.plane for item in run.dataset.items]
    if all(plane is not None and plane.volume.plane_count > 1 for plane in planes):
        return "slice"
    return "window" if all(plane is not None and plane.window is not None for plane in planes) else "image"


def _build_context(run: Run, split: str) -> dict[str, Any]:
    """Return the variables of ``page.html``."""
    model = load_model(run.final_plan)
    images = run.list_evaluation_items(split)
    matrices = load_counts(run, split).confusions
    is_scored = matrices.any(axis=(1, 2))  # an image may have no held-out block
    images = list(itertools.compress(images, is_scored))
    matrices = matrices[is_scored]
    accuracies = np.einsum("pii->p", matrices) / matrices.sum(axis=(1, 2))
    # An image with one class is easy and uninformative, so it ranks last among the best.
    has_one_class = np.count_nonzero(matrices.sum(axis=2), axis=1) <= 1
    worst = np.argsort(accuracies, kind="stable")[: min(_MAX_EXAMPLE_COUNT, len(images) // 2)].tolist()
    ranking = np.lexsort((-accuracies, has_one_class)).tolist()
    best = [index for index in ranking if index not in worst][:_MAX_EXAMPLE_COUNT]

    def create_example(index: int) -> ReportExample:
        plan, item = images[index]
        return ReportExample(plan, item, accuracies[index])

    examples = list(map_in_parallel(create_example, best + worst, run.jobs))
    total = matrices.sum(axis=0)
    row_fractions = total / np.maximum(total.sum(axis=1, keepdims=True), 1)
    curves = get_trainer(run).load_error_curves(run.final_plan)
    return {
        "title": run.directory.root.resolve().name,
        "config": run.config,
        "split": split,
        "held_out": split in HELD_OUT_SPLITS,
        "item_noun": _choose_item_noun(run),
        "image_count": len(images),
        "train_count": len(run.final_plan.training_items),
        "summary_titles": SUMMARY_METRICS,
        "metrics": summarize_confusion(total, model.classes),
        "legend": model.legend,
        "confusion_fractions": row_fractions.tolist() if len(total) <= _MAX_TABLE_CLASS_COUNT else None,
        "confusion_heatmap": draw_heatmap(row_fractions, 0, 1),
        "curves": scale_curves(curves) if curves else None,
        "best": examples[: len(best)],
        "worst": examples[len(best) :],
        "levels": examples[len(best) if worst else 0].draw_levels(),
        "dissimilarity": {
            name: draw_heatmap(np.log2(matrix * len(matrix)), -3, 3)
            for name, matrix in zip(model.config.features.names, model.dissimilarity, strict=False)
        },
        "weights": model.weights,
    }

"""The steps of the eight stages, in order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from segcrf.stages import codebook, evaluate, extract, fit_weights, infer, learn_dissim, superpixels, train_boost
from segcrf.stages.run import Run
from segcrf.stages.task import Task


@dataclass(frozen=True)
class Step:
    """Tasks that do not depend on each other. Those of a `per_image` step can be sharded."""

    stage: str
    name: str
    list_tasks: Callable[[Run], list[Task]]
    per_image: bool = False


def list_training_steps() -> list[Step]:
    """Return the steps up to ``model.h5``."""
    return [step for step in list_steps() if step.stage not in ("infer", "evaluate")]


def list_steps(split: str | None = None) -> list[Step]:
    return [
        Step("extract", "extract", extract.list_tasks, per_image=True),
        Step("codebook", "codebook fit", codebook.list_fit_tasks),
        Step("codebook", "codebook assign", codebook.list_assign_tasks, per_image=True),
        Step("superpixels", "superpixels", superpixels.list_tasks, per_image=True),
        Step("train-boost", "train-boost", train_boost.list_tasks),
        Step("learn-dissim", "learn-dissim", learn_dissim.list_tasks),
        Step("fit-weights", "fit-weights folds", fit_weights.list_fold_tasks),
        Step("fit-weights", "fit-weights", fit_weights.list_tasks),
        Step("infer", "infer", partial(infer.list_tasks, split=split), per_image=True),
        Step("evaluate", "evaluate", partial(evaluate.list_tasks, split=split)),
    ]

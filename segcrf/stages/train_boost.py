"""Stage 4, `train-boost`: train the recognizer that the settings select."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from segcrf.crf.weights import get_initial_weights
from segcrf.recognition.recognizer import Recognizer
from segcrf.recognition.supplied_scores import SuppliedScores
from segcrf.stages import train_network, train_stumps
from segcrf.stages.run import Run, TrainingPlan
from segcrf.stages.task import Task


class Trainer(NamedTuple):
    """How one kind of recognizer is trained.

    `load_members` returns one recognizer for each entry of `TrainingPlan.held_out_items`.
    `load_error_curves` returns, for each task's name, the rounds (E,) at the end of each epoch and the training
    error (E,) at that point. `weight_overrides` adapt the CRF's initial weights to the scale of the scores.
    """

    plan_tasks: Callable[[TrainingPlan], list[Task]]
    load_recognizer: Callable[[TrainingPlan], Recognizer]
    load_members: Callable[[TrainingPlan], Sequence[Recognizer]]
    load_error_curves: Callable[[TrainingPlan], dict[str, tuple[np.ndarray, np.ndarray]]]
    weight_overrides: dict[str, float]

    @property
    def initial_weights(self) -> dict[str, float]:
        return get_initial_weights(**self.weight_overrides)


_LOG_PROBABILITY_WEIGHTS = {
    "unary": 1,
    "superpixel": 1,
    "theta1": 4,
    "theta2": 0.5,
    "smoothness": 0.5,
    "appearance": 1,
    "calibration": 0.7,
}
"""For a network's scores, which are log-probabilities and are already smooth."""

TRAINERS = {
    "network": Trainer(
        train_network.plan_tasks,
        train_network.load_recognizer,
        train_network.load_members,
        train_network.load_error_curves,
        _LOG_PROBABILITY_WEIGHTS,
    ),
    "textonboost": Trainer(
        train_stumps.plan_tasks,
        train_stumps.load_recognizer,
        train_stumps.load_members,
        train_stumps.load_error_curves,
        {},
    ),
    "scores": Trainer(
        plan_tasks=lambda plan: [],
        load_recognizer=lambda plan: SuppliedScores(),
        load_members=lambda plan: [SuppliedScores()],
        load_error_curves=lambda plan: {},
        weight_overrides=_LOG_PROBABILITY_WEIGHTS,
    ),
}


def get_trainer(run: Run) -> Trainer:
    return TRAINERS[run.config.recognizer_name]


def list_tasks(run: Run) -> list[Task]:
    return [task for plan in run.all_plans for task in get_trainer(run).plan_tasks(plan)]

"""Training that resumes from its last checkpoint."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from segcrf.recognition.jointboost import BoostingState
from segcrf.recognition.optimizer import AdamState
from segcrf.runtime.parallel import raise_if_cancelled
from segcrf.runtime.progress import create_progress_bar, log_message
from segcrf.runtime.signals import register_shutdown_hook
from segcrf.stages.task import Task
from segcrf.store.artifact import Artifact, write_artifact
from segcrf.store.errors import DamagedArtifactError
from segcrf.store.trees import Tree

CHECKPOINT_INTERVAL_SECONDS = 10.0
_MIN_SAVED_SECONDS = 0.3
"""A shorter training is repeated after an interruption, since saving it would add much to its time."""


def train_with_checkpoints[State: (AdamState, BoostingState)](
    path: Path,
    fingerprint: str,
    parse_state: Callable[[Tree], State],
    iterate_epochs: Callable[[State | None], Iterator[State]],
    title: str,
    round_count: int,
    rounds_per_epoch: int,
) -> State:
    """Return the last state of `iterate_epochs`, which starts from the checkpoint at `path` if there is one."""
    state = _load_checkpoint(path, fingerprint, parse_state)

    def save_checkpoint() -> None:
        if state is not None:
            write_artifact(path, "checkpoint", fingerprint, state.to_tree())

    start_time = save_time = time.monotonic()
    initial_round = 0 if state is None else min(rounds_per_epoch * len(state.errors), round_count)
    progress_bar = create_progress_bar(title, round_count, " rounds", initial_round)
    with register_shutdown_hook(save_checkpoint), progress_bar:
        for next_state in iterate_epochs(state):
            state = next_state
            raise_if_cancelled()
            if time.monotonic() - save_time >= CHECKPOINT_INTERVAL_SECONDS:
                save_checkpoint()
                save_time = time.monotonic()
            progress_bar.update(min(rounds_per_epoch, round_count - progress_bar.n))
    if time.monotonic() - start_time > _MIN_SAVED_SECONDS:
        save_checkpoint()  # the task is stored only after its other members have finished
    assert state is not None
    return state


def _load_checkpoint[State](path: Path, fingerprint: str, parse_state: Callable[[Tree], State]) -> State | None:
    try:
        checkpoint = Artifact(path, "checkpoint")
        return checkpoint.read_value(parse_state) if checkpoint.fingerprint == fingerprint else None
    except FileNotFoundError:
        return None
    except DamagedArtifactError as error:
        log_message(f"{error} Training restarts.")
        return None


def load_error_curve(task: Task, rounds_per_epoch: int, round_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rounds (E,) at the end of each epoch of a finished `task`, and its training errors (E,) there."""
    errors = task.open_artifact().read_array("errors")
    return np.minimum(rounds_per_epoch * np.arange(1, len(errors) + 1), round_count), errors

"""The state of each step of a run, and the command that continues it."""

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.progress import log_message
from segcrf.runtime.shards import Shard, find_unfinished_shards
from segcrf.stages.run import Run
from segcrf.stages.steps import Step, list_steps
from segcrf.stages.task import Task
from segcrf.store.artifact import ArtifactState


@dataclass(frozen=True)
class StepStatus:
    state_counts: Counter[ArtifactState]
    unfinished_shards: list[Shard]

    @property
    def is_done(self) -> bool:
        return self.state_counts[ArtifactState.DONE] == self.state_counts.total()

    def to_json(self) -> dict[str, object]:
        counts = {state.value: self.state_counts[state] for state in ArtifactState}
        return {**counts, "shards": [shard.shard_index for shard in self.unfinished_shards]}

    def __str__(self) -> str:
        text = ", ".join(f"{self.state_counts[state]} {state}" for state in ArtifactState if self.state_counts[state])
        if self.unfinished_shards:
            text += f"; unfinished shards: {format_list(self.unfinished_shards, 100)}"
        return text


def get_step_status(run: Run, step: Step, shard_count: int | None = None) -> StepStatus:
    """`shard_count` defaults to that of the step's last sharded command."""
    states = [task.get_state() for task in step.list_tasks(run)]
    shard_count = shard_count or run.directory.read_shard_count(step.name)
    if not (shard_count and step.per_image):
        return StepStatus(Counter(states), [])
    done_flags = [state is ArtifactState.DONE for state in states]
    return StepStatus(Counter(states), find_unfinished_shards(done_flags, shard_count))


def get_run_status(run: Run, shard_count: int | None = None) -> dict[Step, StepStatus]:
    """Return the status of each step that has tasks in this run."""
    statuses = {step: get_step_status(run, step, shard_count) for step in list_steps()}
    return {step: status for step, status in statuses.items() if status.state_counts}


def format_command(run: Run, stage: str) -> str:
    return f"segcrf {stage} {shlex.quote(str(run.directory.root))}"


def log_stale_steps(run: Run) -> None:
    stale_steps = [
        f"{step.name} ({status.state_counts[ArtifactState.STALE]} of {status.state_counts.total()})"
        for step, status in get_run_status(run).items()
        if status.state_counts[ArtifactState.STALE]
    ]
    if stale_steps:
        log_message(f"The changes mean redoing: {', '.join(stale_steps)}.")


def check_prerequisites(
    run: Run, states: Mapping[Task, ArtifactState], split: str | None = None, is_shard: bool = False
) -> None:
    """Raise an error that names the command to run first, unless every task in `states` is done or repairable.

    A shard repairs only per-image artifacts.
    """

    def is_usable(task: Task) -> bool:
        is_repairable = states[task] is ArtifactState.DAMAGED and (task.per_image or not is_shard)
        return states[task] is ArtifactState.DONE or is_repairable

    unusable = {task for task in states if not is_usable(task)}
    if not unusable:
        return
    upstream = set(unusable)
    frontier = unusable
    while frontier := {dependency for task in frontier for dependency in task.dependencies} - upstream:
        upstream |= frontier
    for step in list_steps(split):
        required = [task for task in step.list_tasks(run) if task in upstream]
        if unfinished := [task for task in required if task.get_state() is not ArtifactState.DONE]:
            raise SegcrfError(_describe_unfinished_step(run, step, unfinished, split))
    # Only the tuning tasks of `compare` belong to none of the eight stages.
    path = min(task.path for task in unusable)
    raise SegcrfError(f"{path} is not ready. Run first: {format_command(run, 'compare')} --tune-only")


def _describe_unfinished_step(run: Run, step: Step, tasks: list[Task], split: str | None) -> str:
    message = f"The {step.name} step is not done: {tasks[0].path} is {tasks[0].get_state()}"
    if len(tasks) > 1:
        message += f", and {len(tasks) - 1} more are not ready"
    shards = get_step_status(run, step).unfinished_shards
    if shards:
        message += f". Missing shards: {format_list(shards, 100)}"
    message += f". Run first: {format_command(run, step.stage)}"
    if split and step.stage in ("infer", "evaluate"):
        message += f" --split {split}"
    if len(shards) == 1:
        message += f" --shard {shards[0]}"
    return message

"""The one loop that executes a step: resuming, jobs, shards, clusters, progress and repair."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.files import remove_stale_temporary_files
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.progress import log_message
from segcrf.runtime.shards import Shard, select_shard
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.runtime.workers import LazyValue, Workers
from segcrf.stages.run import Run
from segcrf.stages.setup import open_run
from segcrf.stages.status import check_prerequisites
from segcrf.stages.steps import Step
from segcrf.stages.task import Task
from segcrf.store.artifact import ArtifactState
from segcrf.store.errors import DamagedArtifactError

type _TaskKey = tuple[Path, str]


def execute_step(
    run: Run, step: Step, shard: Shard | None = None, split: str | None = None, workers: Workers | None = None
) -> int:
    """Execute the step's unfinished tasks, or those of one `shard`, and return their number."""
    is_shard = shard is not None
    if shard is not None:
        run.directory.record_shard(step.name, shard)
    states = {task: task.get_state(run.is_temporary) for task in select_shard(step.list_tasks(run), shard)}
    pending = [task for task, state in states.items() if state is not ArtifactState.DONE]
    if not pending:
        return 0
    if damaged_paths := [task.find_damaged_path() for task in pending if states[task] is ArtifactState.DAMAGED]:
        log_message(f"Rebuilding damaged files: {format_list(damaged_paths)}.")
    dependencies = dict.fromkeys(dependency for task in pending for dependency in task.dependencies)
    dependency_states = {task: task.get_state(run.is_temporary) for task in dependencies}
    check_prerequisites(run, dependency_states, split, is_shard)
    remove_stale_temporary_files(path for task in pending for path in (task.path, *task.png_paths))
    stale_count = sum(state is ArtifactState.STALE for state in states.values())
    stale_note = f", {stale_count} of them stale" if stale_count else ""
    log_message(f"{step.name}: {len(pending)} of {len(states)} to do{stale_note}")

    title = step.name if step.per_image else None
    with limit_library_threads():
        for task, state in dependency_states.items():  # repair shared artifacts here, not in every worker
            if not task.per_image and state is ArtifactState.DAMAGED:
                log_message(f"Rebuilding damaged files: {task.path}.")
                _execute_task(task)
        if workers is not None and workers.is_remote:
            # A task holds closures and caches, so a remote worker gets its key and plans the run again.
            remote_plan = LazyValue(partial(_plan_step, run.directory.root.absolute(), step))
            list(workers.map(partial(_execute_remotely, remote_plan), [_get_key(run, task) for task in pending], title))
        else:
            jobs = run.jobs if step.per_image else 1  # the other tasks are parallel internally
            list(map_in_parallel(partial(_execute_task, is_shard=is_shard), pending, jobs, title))
    return len(pending)


def call_with_repair[Value](dependencies: Sequence[Task], action: Callable[[], Value], is_shard: bool = False) -> Value:
    """Call `action`. If it finds the artifact of one of its `dependencies` damaged, rebuild that and retry."""
    repairable = {task.path: task for task in dependencies}
    while True:
        try:
            return action()
        except DamagedArtifactError as error:
            if error.path not in repairable:
                raise
            log_message(f"{error} Rebuilding it.")
            _execute_task(repairable.pop(error.path), is_shard)


def _execute_task(task: Task, is_shard: bool = False) -> None:
    if is_shard and not task.per_image:
        raise SegcrfError(f"A shard cannot rebuild {task.path}. Run segcrf status for the command that does.")
    call_with_repair(task.dependencies, task.write_artifact, is_shard)


def _get_key(run: Run, task: Task) -> _TaskKey:
    return task.path.relative_to(run.directory.root), task.fingerprint


def _plan_step(root: Path, step: Step) -> tuple[Run, dict[_TaskKey, Task]]:
    run = open_run(root, jobs=1, read_only=True)
    return run, {_get_key(run, task): task for task in step.list_tasks(run)}


def _execute_remotely(plan: LazyValue[tuple[Run, dict[_TaskKey, Task]]], key: _TaskKey, thread_count: int) -> None:
    run, tasks = plan()
    if key not in tasks:
        raise SegcrfError(f"A worker reads other settings or data in {run.directory.root}. Run the command again.")
    run.jobs = thread_count
    _execute_task(tasks[key])

"""The commands on a run directory: one stage, all stages, and `compare`."""

from collections.abc import Sequence
from typing import Any

from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.progress import log_message
from segcrf.runtime.shards import Shard
from segcrf.runtime.workers import Workers
from segcrf.stages import evaluate
from segcrf.stages.run import Run
from segcrf.stages.runner import call_with_repair, execute_step
from segcrf.stages.seeds import open_seed_run
from segcrf.stages.steps import list_steps, list_training_steps


def execute_stage(run: Run, name: str, workers: Workers, shard: Shard | None = None, split: str | None = None) -> None:
    """Execute the stage or the single step `name`. A shard executes only its per-image steps."""
    steps = [step for step in list_steps(split) if name in (step.stage, step.name)]
    if shard is not None:
        steps = [step for step in steps if step.per_image]
    if not steps:
        raise SegcrfError(f"{name} needs all the images at once. Run it without --shard.")
    if sum(execute_step(run, step, shard, split, workers) for step in steps) == 0:
        log_message(f"{name}: up to date")


def execute_all_stages(run: Run, workers: Workers) -> dict[str, Any]:
    """Execute what is unfinished, and return the metrics."""
    for step in list_steps():
        execute_step(run, step, workers=workers)
    return publish_metrics(run)


def publish_metrics(run: Run, split: str | None = None) -> dict[str, Any]:
    """Write ``metrics.json`` for an evaluated split, and return its content."""
    return call_with_repair(evaluate.list_tasks(run, split), lambda: evaluate.write_metrics(run, split))


def compare_methods(
    run: Run,
    method_names: Sequence[str],
    workers: Workers,
    split: str | None,
    shard: Shard | None,
    tune_only: bool,
    seed_count: int = 1,
) -> dict[str, Any] | None:
    """Tune and score each method, and return the table. A shard only scores; it and `tune_only` return None.

    The run's own seed is the first of `seed_count` consecutive seeds. A model is trained for each of the others.
    """
    # These import scipy.sparse, which the eight stages do not need.
    from segcrf.stages.compare import list_compare_steps
    from segcrf.workflows.report.comparison import write_comparison

    tuning_step, inference_step = list_compare_steps(method_names, split)
    runs = []
    for seed in range(run.config.seed, run.config.seed + seed_count):
        seed_run = run
        if seed != run.config.seed:
            log_message(f"Seed {seed}:")
            seed_run = open_seed_run(run, seed, read_only=shard is not None)
            if shard is None:
                for step in list_training_steps():
                    execute_step(seed_run, step, workers=workers)
        if shard is None:
            execute_step(seed_run, tuning_step, workers=workers)
        if not tune_only:
            execute_step(seed_run, inference_step, shard, workers=workers)
        runs.append(seed_run)
    if shard is not None or tune_only:
        return None
    tasks = [task for seed_run in runs for step in (tuning_step, inference_step) for task in step.list_tasks(seed_run)]
    return call_with_repair(tasks, lambda: write_comparison(runs, method_names, split))

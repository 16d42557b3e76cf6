"""One command for each of the eight stages."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from segcrf.cli.options import (
    JobsOption,
    JsonOption,
    RunArgument,
    SchedulerOption,
    ShardOption,
    SplitOption,
    parse_shard,
)
from segcrf.cli.printing import print_metrics

if TYPE_CHECKING:
    from segcrf.stages.run import Run

app = typer.Typer()


def _run_stage(
    name: str, root: Path, jobs: int | None, scheduler: str | None, shard: str | None = None, split: str | None = None
) -> Run:
    from segcrf.runtime.workers import open_workers
    from segcrf.stages.setup import open_run
    from segcrf.workflows.run import execute_stage

    run = open_run(root, jobs, read_only=shard is not None)
    with open_workers(scheduler, jobs) as workers:
        execute_stage(run, name, workers, parse_shard(shard), split)
    return run


@app.command("extract")
def extract_descriptors(
    root: RunArgument, jobs: JobsOption = None, scheduler: SchedulerOption = None, shard: ShardOption = None
) -> None:
    """Stage 1: sample the training images' descriptors, and run any backbone."""
    _run_stage("extract", root, jobs, scheduler, shard)


@app.command("codebook")
def build_codebooks(
    root: RunArgument,
    step: Annotated[
        Literal["fit", "assign"] | None, typer.Option("--step", help="Only this step. A shard only assigns.")
    ] = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    shard: ShardOption = None,
) -> None:
    """Stage 2: learn visual words, and map every image to them."""
    _run_stage(f"codebook {step}" if step else "codebook", root, jobs, scheduler, shard)


@app.command("superpixels")
def segment_superpixels(
    root: RunArgument, jobs: JobsOption = None, scheduler: SchedulerOption = None, shard: ShardOption = None
) -> None:
    """Stage 3: divide every image into superpixels at several levels."""
    _run_stage("superpixels", root, jobs, scheduler, shard)


@app.command("train-boost")
def train_recognizer(root: RunArgument, jobs: JobsOption = None, scheduler: SchedulerOption = None) -> None:
    """Stage 4: train the recognizer."""
    _run_stage("train-boost", root, jobs, scheduler)


@app.command("learn-dissim")
def learn_dissimilarities(root: RunArgument, jobs: JobsOption = None, scheduler: SchedulerOption = None) -> None:
    """Stage 5: learn the codeword dissimilarities."""
    _run_stage("learn-dissim", root, jobs, scheduler)


@app.command("fit-weights")
def fit_weights(root: RunArgument, jobs: JobsOption = None, scheduler: SchedulerOption = None) -> None:
    """Stage 6: fit the CRF's weights, and write RUN/model.h5."""
    _run_stage("fit-weights", root, jobs, scheduler)


@app.command("infer")
def infer_labels(
    root: RunArgument,
    split: SplitOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    shard: ShardOption = None,
) -> None:
    """Stage 7: label a split's images, into RUN/predictions."""
    _run_stage("infer", root, jobs, scheduler, shard, split)


@app.command("evaluate")
def evaluate_predictions(
    root: RunArgument,
    split: SplitOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stage 8: score a split's predictions, and write RUN/metrics.json."""
    from segcrf.workflows.run import publish_metrics

    run = _run_stage("evaluate", root, jobs, scheduler, split=split)
    print_metrics(publish_metrics(run, split), as_json)

"""Commands on a whole run."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segcrf.cli import options
from segcrf.cli.printing import print_metrics, print_paths

if TYPE_CHECKING:
    from segcrf.stages.setup import SettingsLayer

app = typer.Typer()

DatasetArgument = Annotated[
    Path,
    typer.Argument(
        metavar="DATASET", help="A directory of labeled images, a TOML file that describes one, or one image file."
    ),
]
LabelsOption = Annotated[
    Path | None,
    typer.Option("--labels", metavar="FILE", help="The mask, label stack or polygons of one image, stack or scene."),
]
FieldOption = Annotated[str | None, typer.Option("--field", metavar="NAME", help="The polygons' class column.")]
PresetOption = Annotated[str | None, typer.Option("--preset", metavar="NAME", help="default, deep or paper.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings.")]
FoldsOption = Annotated[
    int | None, typer.Option("--folds", metavar="K", help="Cross-validate, then train on every label.")
]
GroupOption = Annotated[
    str | None,
    typer.Option("--group", metavar="REGEX", help="Images whose names give the same match stay in one split."),
]
BaseRunOption = Annotated[
    Path | None, typer.Option("--from", metavar="RUN", help="Start from this run's settings and artifacts.")
]


def _list_settings_layers(
    config_path: Path | None, assignments: list[str] | None, score_settings: dict[str, object], **data_settings: object
) -> list[SettingsLayer]:
    """`data_settings` are the keys of the ``data`` section that have options. None means that one was not given."""
    from segcrf.io.text import read_toml
    from segcrf.runtime.config_overrides import parse_overrides

    flags = {f"scores.{key}": value for key, value in score_settings.items()}
    for key, value in data_settings.items():
        if value is not None:
            flags[f"data.{key}"] = str(value) if isinstance(value, Path) else value
    return [
        (config_path, read_toml(config_path) if config_path else {}),
        ("--set", parse_overrides(assignments or [])),
        ("the options", flags),
    ]


@app.command("demo")
def show_demo(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="The output directory.")] = Path("segcrf-demo"),
    preset: PresetOption = None,
    jobs: options.JobsOption = None,
) -> None:
    """Generate scenes, then train, evaluate and report. Only the preset deep downloads anything."""
    from segcrf.workflows.demo import run_demo

    metrics, paths = run_demo(directory, jobs, preset)
    print_metrics(metrics, as_json=False)
    print_paths(paths)


@app.command("run")
def run_all_stages(
    dataset_path: DatasetArgument,
    root: options.RunArgument,
    labels_path: LabelsOption = None,
    field: FieldOption = None,
    preset: PresetOption = None,
    config_path: ConfigOption = None,
    assignments: options.SetOption = None,
    folds: FoldsOption = None,
    group: GroupOption = None,
    base_run: BaseRunOption = None,
    scores_path: options.ScoresOption = None,
    kind: options.KindOption = None,
    key: options.KeyOption = None,
    class_ids_key: options.ClassIdsKeyOption = None,
    class_axis: options.ClassAxisOption = None,
    is_resized: options.ResizedOption = False,
    superpixels_path: options.SuperpixelsOption = None,
    jobs: options.JobsOption = None,
    scheduler: options.SchedulerOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Run init, the eight stages and report. Resumes."""
    from segcrf.datasets.summary import format_dataset_summary
    from segcrf.runtime.progress import log_message
    from segcrf.runtime.workers import open_workers
    from segcrf.stages.setup import initialize_run
    from segcrf.stages.status import log_stale_steps
    from segcrf.workflows.report.page import write_report
    from segcrf.workflows.run import execute_all_stages

    score_settings = options.collect_score_settings(kind, key, class_ids_key, class_axis, is_resized)
    layers = _list_settings_layers(
        config_path,
        assignments,
        score_settings,
        labels=labels_path,
        field=field,
        folds=folds,
        group=group,
        scores=scores_path,
        superpixels=superpixels_path,
    )
    run = initialize_run(dataset_path, root, preset, layers, jobs, base_run)
    log_message(format_dataset_summary(run.dataset) + "\n")
    log_stale_steps(run)
    with open_workers(scheduler, run.jobs) as workers:
        print_metrics(execute_all_stages(run, workers), as_json)
    print_paths({"Model": run.directory.get_artifact_path("model"), "Report": write_report(run)}, as_json)


@app.command("init")
def create_run(
    dataset_path: DatasetArgument,
    root: options.RunArgument,
    labels_path: LabelsOption = None,
    field: FieldOption = None,
    preset: PresetOption = None,
    config_path: ConfigOption = None,
    assignments: options.SetOption = None,
    folds: FoldsOption = None,
    group: GroupOption = None,
    base_run: BaseRunOption = None,
    scores_path: options.ScoresOption = None,
    kind: options.KindOption = None,
    key: options.KeyOption = None,
    class_ids_key: options.ClassIdsKeyOption = None,
    class_axis: options.ClassAxisOption = None,
    is_resized: options.ResizedOption = False,
    superpixels_path: options.SuperpixelsOption = None,
    jobs: options.JobsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Check and index the data, and write RUN/config.toml."""
    from segcrf.datasets.summary import format_dataset_summary, summarize_dataset
    from segcrf.stages.setup import initialize_run
    from segcrf.stages.status import log_stale_steps

    score_settings = options.collect_score_settings(kind, key, class_ids_key, class_axis, is_resized)
    layers = _list_settings_layers(
        config_path,
        assignments,
        score_settings,
        labels=labels_path,
        field=field,
        folds=folds,
        group=group,
        scores=scores_path,
        superpixels=superpixels_path,
    )
    run = initialize_run(dataset_path, root, preset, layers, jobs, base_run)
    print(json.dumps(summarize_dataset(run.dataset)) if as_json else format_dataset_summary(run.dataset))
    log_stale_steps(run)


@app.command("status")
def show_status(
    root: options.RunArgument,
    shard_count: Annotated[
        int | None, typer.Option("--shards", min=1, metavar="N", help="List which of N shards are unfinished.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show what is done, stale or missing, and the next command."""
    from segcrf.stages.setup import open_run
    from segcrf.stages.status import format_command, get_run_status

    run = open_run(root, read_only=True)
    statuses = get_run_status(run, shard_count)
    next_step = next((step for step, status in statuses.items() if not status.is_done), None)
    next_command = None if next_step is None else format_command(run, next_step.stage)
    if as_json:
        steps = {step.name: status.to_json() for step, status in statuses.items()}
        print(json.dumps({"steps": steps, "next": next_command}))
        return
    for step, status in statuses.items():
        print(f"{step.name:<18}{status}")
    print(f"\nNext: {next_command}" if next_command else "\nEverything is done.")


@app.command("report")
def create_report(
    root: options.RunArgument, split: options.SplitOption = None, jobs: options.JobsOption = None
) -> None:
    """Write RUN/report.html: the scores, and figures of what the model does."""
    from segcrf.stages.setup import open_run
    from segcrf.workflows.report.page import write_report

    print(write_report(open_run(root, jobs), split))


@app.command("compare")
def compare_baselines(
    root: options.RunArgument,
    methods: Annotated[
        str | None, typer.Option("--methods", metavar="A,B", help="Only these methods. [default: all]")
    ] = None,
    split: options.SplitOption = None,
    seed_count: Annotated[
        int, typer.Option("--seeds", min=1, metavar="N", help="Retrain, for the mean and deviation over N seeds.")
    ] = 1,
    tune_only: Annotated[
        bool, typer.Option("--tune-only", help="Stop after tuning, so that shards can follow.")
    ] = False,
    jobs: options.JobsOption = None,
    scheduler: options.SchedulerOption = None,
    shard: options.ShardOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Print the paper's table: each method on the same scores. Resumes."""
    from segcrf.baselines.table import parse_method_names
    from segcrf.runtime.workers import open_workers
    from segcrf.stages.setup import open_run
    from segcrf.workflows.report.comparison import format_markdown
    from segcrf.workflows.run import compare_methods

    method_names = parse_method_names(methods)
    run = open_run(root, jobs, read_only=shard is not None)
    with open_workers(scheduler, jobs) as workers:
        table = compare_methods(run, method_names, workers, split, options.parse_shard(shard), tune_only, seed_count)
    if table is not None:
        print(json.dumps(table) if as_json else format_markdown(table))
        print(f"Written to {run.directory.get_comparison_path('.md')}, .csv, .tex, .json and .png", file=sys.stderr)

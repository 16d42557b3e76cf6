"""`refine` and `tune`, which work on another model's scores."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from segcrf.cli import options
from segcrf.cli.printing import print_batch_summary
from segcrf.runtime.errors import SegcrfError

if TYPE_CHECKING:
    from segcrf.config import DatasetConfig

app = typer.Typer()

ImagesArgument = Annotated[Path, typer.Argument(metavar="IMAGES", help="An image, or a directory of them.")]
ScoresArgument = Annotated[
    Path, typer.Argument(metavar="SCORES", help=".npy, .npz, .h5, .tif or .png, named like the images.")
]
ConfidenceOption = Annotated[float, typer.Option("--confidence", help="The probability that a hard label is correct.")]
UnlabeledOption = Annotated[
    int | None, typer.Option("--unlabelled", help="The hard label that prefers no class. [default: 255 among indices]")
]
SpacingOption = Annotated[
    str | None, typer.Option("--spacing", metavar="Z,Y,X", help="The images are volumes with this voxel spacing.")
]


def _parse_spacing(text: str | None) -> list[float] | None:
    try:
        return [float(distance) for distance in text.split(",")] if text else None
    except ValueError:
        raise SegcrfError(f"--spacing must be comma-separated numbers, such as 2.5,1,1, got {text}.") from None


def _parse_assignments(assignments: list[str] | None) -> tuple[dict[str, Any], DatasetConfig]:
    """Split the values of ``--set`` into the CRF's settings and the ``data`` section, which describes masks."""
    from segcrf.config import DatasetConfig
    from segcrf.runtime.config_overrides import parse_overrides, validate_settings

    overrides = parse_overrides(assignments or [])
    dataset_config = validate_settings(DatasetConfig, overrides.pop("data", {}), "--set")
    return overrides, dataset_config


@app.command("refine")
def refine_scores(
    images: ImagesArgument,
    scores: ScoresArgument,
    output_directory: options.OutputDirectoryOption,
    params_path: Annotated[
        Path | None, typer.Option("--params", metavar="FILE", help="Settings from segcrf tune.")
    ] = None,
    assignments: options.SetOption = None,
    kind: options.KindOption = None,
    key: options.KeyOption = None,
    class_ids_key: options.ClassIdsKeyOption = None,
    class_axis: options.ClassAxisOption = None,
    is_resized: options.ResizedOption = False,
    confidence: ConfidenceOption = 0.7,
    unlabeled: UnlabeledOption = None,
    spacing_text: SpacingOption = None,
    overlays: options.OverlaysOption = False,
    probabilities: options.ProbabilitiesOption = False,
    uncertainty: options.UncertaintyOption = False,
    jobs: options.JobsOption = None,
    scheduler: options.SchedulerOption = None,
    shard: options.ShardOption = None,
) -> None:
    """Refine another model's scores with the CRF."""
    from segcrf.datasets.score_files import ScoreFileOptions
    from segcrf.io.scores import ScoreOptions
    from segcrf.runtime.workers import open_workers
    from segcrf.workflows.refinement.batch import refine_files
    from segcrf.workflows.refinement.params import resolve_params

    overrides, dataset_config = _parse_assignments(assignments)
    params = resolve_params(params_path, overrides)
    spacing = _parse_spacing(spacing_text)
    conversion = ScoreOptions(class_axis, confidence, unlabeled, params.classes, params.background, is_resized)
    kinds = options.list_output_kinds(overlay=overlays, probabilities=probabilities, uncertainty=uncertainty)
    with open_workers(scheduler, jobs) as workers:
        outcomes = refine_files(
            images,
            scores,
            output_directory,
            kinds,
            workers,
            options=ScoreFileOptions(kind, key, class_ids_key, len(spacing or ()) == 3, conversion),
            params=params,
            dataset_config=dataset_config,
            spacing=spacing,
            shard=options.parse_shard(shard),
        )
    print_batch_summary(outcomes, output_directory)


@app.command("tune")
def tune_params(
    images: ImagesArgument,
    scores: ScoresArgument,
    masks: Annotated[Path, typer.Argument(metavar="MASKS", help="A directory of true masks, named like the images.")],
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="The TOML file for refine --params.")],
    metric: Annotated[
        Literal["mean_iou", "global_accuracy", "class_average_recall"],
        typer.Option("--metric", help="What to maximize."),
    ] = "mean_iou",
    trials: Annotated[int, typer.Option("--trials", min=1, help="The number of settings to try.")] = 30,
    class_source: Annotated[
        Path | None,
        typer.Option("--classes", metavar="FILE|RUN", help="The model's classes in order: a file, a run or a model."),
    ] = None,
    params_path: Annotated[
        Path | None, typer.Option("--params", metavar="FILE", help="Settings to start from.")
    ] = None,
    assignments: options.SetOption = None,
    kind: options.KindOption = None,
    key: options.KeyOption = None,
    class_ids_key: options.ClassIdsKeyOption = None,
    class_axis: options.ClassAxisOption = None,
    is_resized: options.ResizedOption = False,
    confidence: ConfidenceOption = 0.7,
    unlabeled: UnlabeledOption = None,
    spacing_text: SpacingOption = None,
    jobs: options.JobsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Fit refine's settings to a few labeled images."""
    from segcrf.datasets.score_files import ScoreFileOptions
    from segcrf.io.score_values import DEFAULT_BACKGROUND
    from segcrf.io.scores import ScoreOptions
    from segcrf.runtime.parallel import get_job_count
    from segcrf.workflows.refinement.labeled_files import find_labeled_files
    from segcrf.workflows.refinement.params import Params, check_params_file, resolve_params
    from segcrf.workflows.refinement.tuning import format_tuning_result, tune_and_check
    from segcrf.workflows.stored_classes import resolve_class_source

    check_params_file(output_path)
    jobs = get_job_count(jobs)
    overrides, dataset_config = _parse_assignments(assignments)
    class_file, dataset_config = resolve_class_source(class_source, dataset_config)
    initial = resolve_params(params_path, overrides)
    spacing = _parse_spacing(spacing_text)
    # CAMs are read at the default threshold, which the search then changes. Other kinds refuse a threshold.
    refused_background = None if kind == "cams" else overrides.get("background")
    conversion = ScoreOptions(
        class_axis, confidence, unlabeled, overrides.get("classes"), refused_background, is_resized
    )
    file_options = ScoreFileOptions(kind, key, class_ids_key, len(spacing or ()) == 3, conversion)
    loaders, class_count = find_labeled_files(images, scores, masks, file_options, class_file, dataset_config, jobs)
    background = (initial.background or DEFAULT_BACKGROUND) if kind == "cams" else None
    initial = resolve_params(initial, {"classes": class_count, "background": background})
    result = tune_and_check(loaders, initial, metric, trials, spacing, jobs, fixed_keys=overrides)
    Params(**result["params"]).save(output_path)
    print(json.dumps(result) if as_json else f"{format_tuning_result(result)}\n\nSettings: {output_path}")

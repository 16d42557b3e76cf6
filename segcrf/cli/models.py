"""`predict`, `suggest` and `score`, which need no run directory."""

from pathlib import Path
from typing import Annotated

import typer

from segcrf.cli import options
from segcrf.cli.printing import print_batch_summary, print_metrics, print_suggestions

app = typer.Typer()

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model.h5, or its run directory.")]
InputsArgument = Annotated[list[Path], typer.Argument(metavar="INPUT", help="Images, or directories of them.")]
BackboneOption = Annotated[
    Path | None, typer.Option("--backbone", metavar="DIR", help="A copy of a deep model's backbone.")
]


@app.command("predict")
def predict_images(
    model_path: ModelArgument,
    inputs: InputsArgument,
    output_directory: options.OutputDirectoryOption,
    masks: Annotated[bool, typer.Option("--masks", help="Also write NAME.mask.png, in your own mask values.")] = False,
    overlays: options.OverlaysOption = False,
    probabilities: options.ProbabilitiesOption = False,
    uncertainty: options.UncertaintyOption = False,
    areas: Annotated[bool, typer.Option("--areas", help="Also write areas.csv: each class's size.")] = False,
    objects: Annotated[bool, typer.Option("--objects", help="Also write objects.csv: a row for each object.")] = False,
    export_format: Annotated[
        str | None,
        typer.Option("--export", metavar="FORMAT", help="Also write pre-labels: coco, labelme, yolo or geojson."),
    ] = None,
    backbone_directory: BackboneOption = None,
    scores_path: options.ScoresOption = None,
    kind: options.KindOption = None,
    key: options.KeyOption = None,
    class_ids_key: options.ClassIdsKeyOption = None,
    class_axis: options.ClassAxisOption = None,
    is_resized: options.ResizedOption = False,
    superpixels_path: options.SuperpixelsOption = None,
    jobs: options.JobsOption = None,
    scheduler: options.SchedulerOption = None,
    shard: options.ShardOption = None,
) -> None:
    """Label images with a trained model."""
    from segcrf.runtime.workers import open_workers
    from segcrf.workflows.measuring.batch_outputs import BatchOutputRequest
    from segcrf.workflows.predict import predict_files

    kinds = options.list_output_kinds(
        mask=masks, overlay=overlays, probabilities=probabilities, uncertainty=uncertainty
    )
    with open_workers(scheduler, jobs) as workers:
        outcomes = predict_files(
            model_path,
            inputs,
            output_directory,
            kinds,
            workers,
            request=BatchOutputRequest(areas, objects, export_format),
            backbone_directory=backbone_directory,
            shard=options.parse_shard(shard),
            scores_path=scores_path,
            score_settings=options.collect_score_settings(kind, key, class_ids_key, class_axis, is_resized),
            superpixels_path=superpixels_path,
        )
    print_batch_summary(outcomes, output_directory)


@app.command("suggest")
def suggest_images(
    model_path: ModelArgument,
    inputs: InputsArgument,
    count: Annotated[int, typer.Option("--top", min=1, metavar="N", help="The number of suggestions.")] = 10,
    backbone_directory: BackboneOption = None,
    jobs: options.JobsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Rank the images, slices or windows to label next."""
    from segcrf.runtime.parallel import get_job_count
    from segcrf.workflows.suggestion.suggest import suggest_candidates

    suggestions, failure_count = suggest_candidates(model_path, inputs, count, get_job_count(jobs), backbone_directory)
    print_suggestions(suggestions, failure_count, as_json)


@app.command("score")
def score_predictions(
    predictions: Annotated[
        Path, typer.Argument(metavar="PREDICTIONS", help="A directory of predicted masks, or of scores.")
    ],
    masks: Annotated[Path, typer.Argument(metavar="MASKS", help="A directory of true masks with the same names.")],
    class_source: Annotated[
        Path | None,
        typer.Option("--classes", metavar="FILE|RUN", help="A class file, a TOML description, a run or a model."),
    ] = None,
    assignments: options.SetOption = None,
    kind: options.KindOption = None,
    key: options.KeyOption = None,
    class_ids_key: options.ClassIdsKeyOption = None,
    class_axis: options.ClassAxisOption = None,
    is_resized: options.ResizedOption = False,
    background: Annotated[
        float | None, typer.Option("--background", min=0.01, max=1, help="The threshold of --kind cams. [default: 0.2]")
    ] = None,
    jobs: options.JobsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Score any directory of predictions, as evaluate does."""
    from segcrf.config import DatasetConfig
    from segcrf.datasets.score_files import ScoreFileOptions
    from segcrf.io.scores import ScoreOptions
    from segcrf.runtime.config_overrides import parse_overrides, validate_settings
    from segcrf.runtime.parallel import get_job_count
    from segcrf.workflows.score import evaluate_score_files, has_only_score_files, score_directories
    from segcrf.workflows.stored_classes import resolve_class_source

    overrides = parse_overrides(assignments or [])
    dataset_config = validate_settings(DatasetConfig, overrides.pop("data", {}) | overrides, "--set")
    class_file, dataset_config = resolve_class_source(class_source, dataset_config)
    jobs = get_job_count(jobs)
    conversion = ScoreOptions(class_axis, background=background, is_resized=is_resized)
    file_options = ScoreFileOptions(kind, key, class_ids_key, conversion=conversion)
    if file_options != ScoreFileOptions() or has_only_score_files(predictions):
        metrics = evaluate_score_files(predictions, masks, file_options, class_file, dataset_config, jobs)
    else:
        metrics = score_directories(predictions, masks, class_file, dataset_config, jobs)
    print_metrics(metrics, as_json)

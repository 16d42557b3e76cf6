"""`demo`: generate scenes, then train, evaluate and predict."""

from pathlib import Path
from typing import Any

from segcrf.config import load_preset
from segcrf.io.text import read_lines
from segcrf.runtime.workers import LocalWorkers
from segcrf.stages.setup import initialize_run
from segcrf.store.directory import RunDirectory
from segcrf.workflows.predict import predict_files
from segcrf.workflows.report.page import write_report
from segcrf.workflows.run import execute_all_stages
from segcrf.workflows.synthetic_scenes import CLASSES, write_scenes

_NETWORK_SETTINGS = {"network.steps": 500, "network.samples": 30_000, "network.view_pixels": 4_000_000}
_BOOSTING_SETTINGS = {"pixel_boost.rounds": 500, "pixel_boost.samples": 30_000, "superpixel_boost.rounds": 200}
"""The scenes are simple, so training stops early."""


def run_demo(directory: Path, jobs: int | None, preset: str | None = None) -> tuple[dict[str, Any], dict[str, Path]]:
    """Work in `directory`, which must be new, empty or an earlier demo's. Return the metrics and the output paths."""
    preset = preset or "default"
    settings = (_NETWORK_SETTINGS if "network" in load_preset(preset) else _BOOSTING_SETTINGS) | {"fit.trials": 20}
    dataset_path = directory / "scenes"
    class_file = dataset_path / "classes.txt"
    if not (class_file.is_file() and read_lines(class_file) == list(CLASSES)):
        RunDirectory(directory).check_available()
    write_scenes(dataset_path, {"train": 30, "val": 6, "test": 10})

    run = initialize_run(dataset_path, directory / "run", preset, layers=[("the demo", settings)], jobs=jobs)
    workers = LocalWorkers(run.jobs)
    metrics = execute_all_stages(run, workers)
    paths = {
        "Model": run.directory.get_artifact_path("model"),
        "Report": write_report(run),
        "Pictures": directory / "pictures",
    }
    predict_files(paths["Model"], [dataset_path / "test/images"], paths["Pictures"], ["labels", "overlay"], workers)
    return metrics, paths

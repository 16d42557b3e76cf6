"""Measure the time and peak memory of every command, each in a new process, for each preset on one data set.

The runs are created from scratch under --runs, and are kept for the other benchmarks.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from benchmarking import (
    MOSAIC_SIDE,
    STAGES,
    CommandCost,
    build_mosaic,
    get_cpu_name,
    measure_command,
    print_table_header,
    print_table_row,
    read_rgb_image,
)
from PIL import Image

from segcrf.io.png import write_labels
from segcrf.stages.setup import open_run
from segcrf.store.directory import RunDirectory

type Measurements = Iterator[tuple[str, CommandCost]]
"""The title and the cost of each command."""

TEST_IMAGE_COUNT = 20


def measure_training(dataset: Path, run_directory: Path, preset: str, settings: Sequence[str]) -> Measurements:
    """Replace any run in `run_directory` with a new one, stage by stage. `settings` are values for ``--set``."""
    if RunDirectory(run_directory).is_run():
        shutil.rmtree(run_directory)
    set_options = [f"--set={setting}" for setting in settings]
    costs = {"init": measure_command("init", dataset, run_directory, "--preset", preset, *set_options)}
    for stage in (*STAGES, "report"):
        costs[stage] = measure_command(stage, run_directory)
    yield from costs.items()
    total_seconds = sum(cost.seconds for cost in costs.values())
    yield "**All of these**", CommandCost(total_seconds, max(cost.peak_gigabytes for cost in costs.values()))
    yield "status", measure_command("status", run_directory, repeat_count=2)
    yield "run, with nothing to do", measure_command("run", dataset, run_directory, repeat_count=2)


class UsageBenchmark:
    """The commands that follow training, on copies in `directory` of a run's test images and on a mosaic of them."""

    def __init__(self, run_directory: Path, directory: Path, mosaic_side: int) -> None:
        self._run_directory = run_directory
        self._directory = directory
        self._mosaic_side = mosaic_side
        self._mosaic_size = f"{mosaic_side**2 / 1e6:g} megapixels"
        self._images = directory / "images"
        self._masks = directory / "masks"
        self._predictions = directory / "predictions"
        self._first_image = self._images / "0.png"
        self._mosaic = directory / "mosaic.bmp"

        run = open_run(run_directory, read_only=True)
        items = run.final_plan.splits["test"][:TEST_IMAGE_COUNT]
        self._image_count = len(items)
        images = [read_rgb_image(item) for item in items]
        self._images.mkdir()
        self._masks.mkdir()
        for index, item in enumerate(items):
            Image.fromarray(images[index]).save(self._images / f"{index}.png")
            write_labels(self._masks / f"{index}.png", item.read_labels(), run.dataset.legend)
        Image.fromarray(build_mosaic(images, mosaic_side)).save(self._mosaic)

    def _create_empty_directory(self) -> str:
        return tempfile.mkdtemp(dir=self._directory)

    def _measure_with_output(self, *arguments: object, repeat_count: int = 1, **environment: str) -> CommandCost:
        """Measure a command with an empty --out directory for each repeat, so that it finds no finished work."""
        return min(
            measure_command(*arguments, "--out", self._create_empty_directory(), repeat_count=1, **environment)
            for _ in range(repeat_count)
        )

    def measure_prediction(self) -> Measurements:
        predict = "predict", self._run_directory
        yield "predict, one image", self._measure_with_output(*predict, self._first_image, repeat_count=3)
        cost = self._measure_with_output(*predict, self._first_image, NUMBA_CACHE_DIR=self._create_empty_directory())
        yield "The same, with compiling", cost
        cost = measure_command(*predict, self._images, "--out", self._predictions, "--probabilities")
        yield f"predict, {self._image_count} images", cost
        yield f"predict, {self._mosaic_size}", self._measure_with_output(*predict, self._mosaic)

    def measure_other_commands(self) -> Measurements:
        """Measure the commands whose cost does not depend on the preset. They read `measure_prediction`'s output."""
        scores = Path(self._create_empty_directory())
        for path in self._predictions.glob("*.npy"):
            shutil.copy(path, scores / f"{path.name.partition('.')[0]}.npy")
        mosaic_scores = self._mosaic.with_suffix(".npy")
        probabilities = [np.load(scores / f"{index}.npy") for index in range(self._image_count)]
        np.save(mosaic_scores, build_mosaic(probabilities, self._mosaic_side))

        cost = self._measure_with_output("refine", self._first_image, scores / "0.npy", repeat_count=3)
        yield "refine, one image", cost
        yield f"refine, {self._mosaic_size}", self._measure_with_output("refine", self._mosaic, mosaic_scores)
        cost = measure_command("tune", self._images, scores, self._masks, "--out", self._directory / "crf.toml")
        yield f"tune, {self._image_count} images", cost
        yield f"score, {self._image_count} images", measure_command("score", self._predictions, self._masks)
        yield "compare, unary and dense", measure_command("compare", self._run_directory, "--methods=unary,dense")
        cost = measure_command("demo", self._directory / "demo", NUMBA_CACHE_DIR=self._create_empty_directory())
        yield "demo, with compiling", cost
        yield "--help", measure_command("--help", repeat_count=3)


def print_measurements(measurements: Measurements) -> None:
    for title, cost in measurements:
        seconds = f"{cost.seconds:.2f}" if cost.seconds < 10 else f"{cost.seconds:.0f}"
        print_table_row(title, seconds, f"{cost.peak_gigabytes:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--presets", nargs="+", default=["paper", "default", "deep"])
    parser.add_argument("--runs", type=Path, default=Path("runs/bench"), help="the directory for the runs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for segcrf init")
    parser.add_argument("--mosaic-side", type=int, default=MOSAIC_SIDE, help="the large image's side in pixels")
    options = parser.parse_args()

    print(get_cpu_name())
    for preset in options.presets:
        run_directory = options.runs / preset
        print_table_header(f"`{preset}`", "Seconds", "Peak memory, GB")
        print_measurements(measure_training(options.dataset, run_directory, preset, options.set))
        with tempfile.TemporaryDirectory() as directory:
            benchmark = UsageBenchmark(run_directory, Path(directory), options.mosaic_side)
            print_measurements(benchmark.measure_prediction())
            if preset == "default":
                print_measurements(benchmark.measure_other_commands())


if __name__ == "__main__":
    main()

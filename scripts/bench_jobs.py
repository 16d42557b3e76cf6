"""Measure the speedup of two jobs over one in each per-image stage of finished runs.

A stage's artifacts are deleted before each measurement, and the stage writes them again.
"""

import argparse
import shutil
from pathlib import Path

from benchmarking import measure_command, print_table_header, print_table_row

OUTPUT_DIRECTORIES = {
    "extract": ("descriptors", "embeddings"),
    "codebook": ("words",),
    "superpixels": ("superpixels",),
    "infer": ("inference",),
}


def time_stage(stage: str, run_directory: Path, jobs: int) -> float:
    """Delete the stage's per-image artifacts, and return the seconds that it takes to rebuild them."""
    for name in OUTPUT_DIRECTORIES[stage]:
        shutil.rmtree(run_directory / name, ignore_errors=True)
    return measure_command(stage, run_directory, "--jobs", jobs).seconds


def compare_job_counts(stage: str, run_directory: Path, repeat_count: int) -> None:
    """Print one row. The startup time is that of the same command with nothing left to do."""
    serial_times = []
    parallel_times = []
    startup_times = []
    for _ in range(repeat_count):
        serial_times.append(time_stage(stage, run_directory, jobs=1))
        parallel_times.append(time_stage(stage, run_directory, jobs=2))
        startup_times.append(measure_command(stage, run_directory).seconds)
    serial_seconds = min(serial_times)
    parallel_seconds = min(parallel_times)
    startup_seconds = min(startup_times)
    print_table_row(
        run_directory.name,
        stage,
        f"{serial_seconds:.1f}",
        f"{parallel_seconds:.1f}",
        f"{startup_seconds:.1f}",
        f"{serial_seconds / parallel_seconds:.2f}×",
        f"{(serial_seconds - startup_seconds) / (parallel_seconds - startup_seconds):.2f}×",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--stages", nargs="+", choices=OUTPUT_DIRECTORIES, default=list(OUTPUT_DIRECTORIES))
    parser.add_argument("--repeats", type=int, default=2, help="the number of measurements; the shortest counts")
    options = parser.parse_args()

    print_table_header("Run", "Stage", "One job, s", "Two jobs, s", "Startup, s", "Speedup", "Without startup")
    for run_directory in options.runs:
        for stage in options.stages:
            compare_job_counts(stage, run_directory, options.repeats)


if __name__ == "__main__":
    main()

"""Submit a run's unfinished steps to Slurm, as jobs that wait for each other. Each per-image step is a job array.

    segcrf init DATASET RUN
    python scripts/submit_slurm.py RUN --shards 16 --cpus-per-task=4 --mem=8G --time=2:00:00

Other options are passed to sbatch. After a failure or a timeout, run the script again. The logs are in RUN/logs.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

SEGCRF = [sys.executable, "-m", "segcrf"]
JOB_NAME_PREFIX = "segcrf-"
DEFAULT_SHARD_COUNT = 4


class Step(NamedTuple):
    """A step's segcrf command, and the names of the steps that it waits for."""

    command: str
    prerequisites: tuple[str, ...] = ()


STEPS = {
    "extract": Step("extract"),
    "superpixels": Step("superpixels"),
    "codebook fit": Step("codebook --step fit", ("extract",)),
    "codebook assign": Step("codebook --step assign", ("codebook fit",)),
    "train-boost": Step("train-boost", ("codebook assign", "superpixels")),
    "learn-dissim": Step("learn-dissim", ("codebook assign", "superpixels")),
    "fit-weights": Step("fit-weights", ("train-boost", "learn-dissim")),
    "infer": Step("infer", ("fit-weights",)),
    "evaluate": Step("evaluate", ("infer",)),
}
"""The steps by their names in `segcrf status`, each after its prerequisites."""


def run_command(*command: str) -> str:
    """Return the standard output of `command`. If it fails, exit with its status."""
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if process.returncode:
        sys.exit(process.returncode)
    return process.stdout


def check_no_queued_jobs(run_directory: Path) -> None:
    for line in run_command("squeue", "--me", "--noheader", "--format=%j %Z").splitlines():
        job_name, _, working_directory = line.partition(" ")
        if job_name.startswith(JOB_NAME_PREFIX) and working_directory == str(run_directory):
            sys.exit(
                f"Jobs of {run_directory} are still queued or running. Wait for them, or cancel them with scancel."
            )


def limit_shard_count(requested_count: int) -> int:
    """Return `requested_count`, or the size of the cluster's largest job array if that is smaller."""
    config = run_command("scontrol", "show", "config")
    # MaxArraySize bounds an array's indices, and max_array_tasks in SchedulerParameters bounds their number.
    limits = re.findall(r"\b(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.IGNORECASE)
    shard_count = max(1, min([requested_count, *map(int, limits)]))
    if shard_count < requested_count:
        print(f"Using {shard_count} shard(s), not {requested_count}: that is this cluster's limit.", file=sys.stderr)
    return shard_count


def is_unfinished(step_name: str, statuses: dict[str, Any]) -> bool:
    """Return whether a step has work left, including the work for cross-validation folds that its command does."""
    for status in (statuses[step_name], statuses.get(f"{step_name} folds", {})):
        if any(status.get(state) for state in ("missing", "stale", "damaged")):
            return True
    return False


def list_dependency_options(prerequisite_job_ids: set[str], user_dependency: str | None) -> list[str]:
    """Return the sbatch options that make a job wait.

    Only the jobs that start the chain get `user_dependency`, and the others inherit it by waiting for those. The two
    cannot share one list, because a list that uses "?" (any) may not also use "," (all).
    """
    dependency = f"afterok:{':'.join(sorted(prerequisite_job_ids))}" if prerequisite_job_ids else user_dependency
    return [f"--dependency={dependency}", "--kill-on-invalid-dep=yes"] if dependency else []


def submit_job(run_directory: Path, step_name: str, shard_list: str, shard_count: int, options: list[str]) -> str:
    """Submit one step, as a job array if `shard_list` (such as "0,2") is not empty. Returns the job's ID."""
    shell_command = f"exec {shlex.join(SEGCRF)} {STEPS[step_name].command} ."
    job_name = JOB_NAME_PREFIX + step_name.replace(" ", "-")
    # The options that identify the run's jobs come after the user's, because sbatch keeps the last value.
    identity_options = [f"--job-name={job_name}", f"--chdir={run_directory}"]
    if shard_list:
        shell_command += f" --shard $SLURM_ARRAY_TASK_ID/{shard_count}"
        identity_options.append(f"--array={shard_list}")
    log_pattern = "logs/%x-%A_%a.log" if shard_list else "logs/%x-%j.log"
    default_options = ["--parsable", "--requeue", "--open-mode=append", f"--output={log_pattern}"]
    output = run_command("sbatch", *default_options, *options, *identity_options, f"--wrap={shell_command}")
    return output.strip().partition(";")[0]  # a cluster name may follow the ID


def submit_run(run_directory: Path, shard_count: int, user_dependency: str | None, sbatch_options: list[str]) -> None:
    check_no_queued_jobs(run_directory)
    shard_count = limit_shard_count(shard_count)
    statuses = json.loads(run_command(*SEGCRF, "status", str(run_directory), f"--shards={shard_count}", "--json"))
    (run_directory / "logs").mkdir(exist_ok=True)

    # For each step, the jobs after which that step and all its prerequisites are done.
    final_job_ids: dict[str, set[str]] = {}
    for step_name, step in STEPS.items():
        final_job_ids[step_name] = {job_id for name in step.prerequisites for job_id in final_job_ids[name]}
        if not is_unfinished(step_name, statuses["steps"]):
            continue
        # One shard needs no array, and a cluster may have arrays disabled.
        shard_list = ",".join(map(str, statuses["steps"][step_name]["shards"])) if shard_count > 1 else ""
        options = list_dependency_options(final_job_ids[step_name], user_dependency) + sbatch_options
        job_id = submit_job(run_directory, step_name, shard_list, shard_count, options)
        final_job_ids[step_name] = {job_id}
        print(f"{step_name}: job {job_id}, shards {shard_list}" if shard_list else f"{step_name}: job {job_id}")
    if not any(final_job_ids.values()):
        print("Everything is done.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("--shards", type=int, default=DEFAULT_SHARD_COUNT, help="the size of each job array")
    # sbatch accepts any unambiguous prefix of a long option. One that reached it would replace the chain's dependency.
    dependency_flags = ["--dependency"[:length] for length in range(len("--dep"), len("--dependency") + 1)]
    parser.add_argument("-d", *reversed(dependency_flags), metavar="LIST", help="jobs to wait for, as in sbatch")
    parser.add_argument("-a", "--array", help=argparse.SUPPRESS)
    arguments, sbatch_options = parser.parse_known_args()
    if arguments.shards < 1:
        parser.error(f"--shards must be at least 1, got {arguments.shards}")
    if arguments.array is not None:
        parser.error("the script chooses each job's --array; use --shards to set its size")
    try:
        submit_run(arguments.run.resolve(), arguments.shards, arguments.dependency, sbatch_options)
    except FileNotFoundError as error:
        sys.exit(f"Cannot find {error.filename}. Run this on a machine that has Slurm's commands.")


if __name__ == "__main__":
    main()

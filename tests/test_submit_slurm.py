"""The sbatch calls of scripts/submit_slurm.py, with Slurm's commands mocked. test_clusters.py uses a real Slurm."""

import json
import runpy
import subprocess
from unittest import mock

import pytest
from support import SCRIPTS_DIRECTORY

PER_IMAGE_STEPS = ("extract", "superpixels", "codebook assign", "infer")
ALL_STEPS = (*PER_IMAGE_STEPS, "codebook fit", "train-boost", "learn-dissim", "fit-weights", "evaluate")


@pytest.fixture
def submit(tmp_path):
    """A function that runs the script, and returns each job's sbatch options by its name. Job IDs start at 1."""

    def run_script(*arguments, config="MaxArraySize            = 1001\n", unfinished_steps=ALL_STEPS):
        jobs = {}

        def run_mocked_command(command, **_):
            if command[0] == "sbatch":
                options = dict(option.partition("=")[::2] for option in command[1:])  # the last value wins
                jobs[options["--job-name"].removeprefix("segcrf-")] = options
                output = f"{len(jobs)};cluster\n"
            elif "status" in command:
                shards = list(range(int(command[-2].removeprefix("--shards="))))
                steps = {
                    name: {
                        "missing": int(name in unfinished_steps),
                        "shards": shards if name in PER_IMAGE_STEPS else [],
                    }
                    for name in ALL_STEPS
                }
                output = json.dumps({"steps": steps})
            else:
                output = {"squeue": "", "scontrol": config}[command[0]]
            return subprocess.CompletedProcess(command, 0, output)

        with mock.patch("subprocess.run", run_mocked_command), mock.patch("sys.argv", ["", str(tmp_path), *arguments]):
            runpy.run_path(SCRIPTS_DIRECTORY / "submit_slurm.py", run_name="__main__")
        return jobs

    return run_script


@pytest.mark.parametrize("dependency", ["afterok:77", "afterok:77:78,afterany:79", "afterok:77?afterany:79"])
@pytest.mark.parametrize("template", ["--dependency={}", "--dependency {}", "-d {}", "-d{}", "--depend={}"])
def test_user_dependency_delays_first_jobs_and_keeps_the_chain(submit, template, dependency):
    jobs = submit(*template.format(dependency).split(), "--mem=8G")
    assert {name: options["--dependency"] for name, options in jobs.items()} == {
        "extract": dependency,
        "superpixels": dependency,
        "codebook-fit": "afterok:1",
        "codebook-assign": "afterok:3",
        "train-boost": "afterok:2:4",
        "learn-dissim": "afterok:2:4",
        "fit-weights": "afterok:5:6",
        "infer": "afterok:7",
        "evaluate": "afterok:8",
    }
    assert {options["--mem"] for options in jobs.values()} == {"8G"}


def test_user_dependency_delays_first_unfinished_step(submit):
    jobs = submit("--dependency=afterany:77", unfinished_steps=("infer", "evaluate"))
    assert [options["--dependency"] for options in jobs.values()] == ["afterany:77", "afterok:1"]


@pytest.mark.parametrize(
    "config",
    [
        "MaxArraySize            = 3\nSchedulerParameters     = (null)\n",
        "MaxArraySize            = 1001\nSchedulerParameters     = bf_continue,max_array_tasks=3,defer\n",
    ],
)
def test_shard_count_is_reduced_to_array_limit(submit, capsys, config):
    options = submit("--shards=2000", config=config)["extract"]
    assert options["--array"] == "0,1,2"
    assert options["--wrap"].endswith("--shard $SLURM_ARRAY_TASK_ID/3")
    assert "Using 3 shard(s), not 2000" in capsys.readouterr().err


def test_cluster_without_arrays_gets_plain_jobs(submit):
    jobs = submit(config="MaxArraySize            = 0\n")
    assert len(jobs) == len(ALL_STEPS)
    assert not [name for name, options in jobs.items() if "--array" in options or "--shard" in options["--wrap"]]


@pytest.mark.parametrize("argument", ["--shards=0", "--array=0-3"])
def test_invalid_array_option_is_refused(submit, capsys, argument):
    with pytest.raises(SystemExit):
        submit(argument)
    assert "--shards" in capsys.readouterr().err.splitlines()[-1]

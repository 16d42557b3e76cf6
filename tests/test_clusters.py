"""Dask and Slurm, with real schedulers on the loopback interface."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest
from support import SCRIPTS_DIRECTORY, SEGCRF_COMMAND, read_files, read_run_results, wait_until

pytestmark = pytest.mark.slow


class DaskCluster(NamedTuple):
    address: str
    scheduler: subprocess.Popen
    workers: list[subprocess.Popen]


@contextmanager
def start_process(*command, stderr=subprocess.DEVNULL, **options):
    """Yield the running process, and kill it when the block ends."""
    with subprocess.Popen(command, stderr=stderr, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_dask_cluster(directory, worker_count):
    """Yield a cluster that fails a task only after it has lost the task on every worker."""
    pytest.importorskip("distributed")
    dask = [sys.executable, "-m", "dask"]
    scheduler_file = directory / "scheduler.json"
    options = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    options.append(f"--scheduler-file={scheduler_file}")
    environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": str(worker_count - 1)}
    with ExitStack() as stack:
        scheduler = stack.enter_context(start_process(*dask, "scheduler", "--port=0", *options, env=environment))
        worker_command = [*dask, "worker", "--nthreads=1", "--no-nanny", *options]
        workers = [stack.enter_context(start_process(*worker_command, cwd=directory)) for _ in range(worker_count)]
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        yield DaskCluster(json.loads(scheduler_file.read_text())["address"], scheduler, workers)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster of two workers. One test kills the first, and the other tests need only one."""
    with start_dask_cluster(tmp_path_factory.mktemp("dask"), 2) as cluster:
        yield cluster


def test_predict_and_refine_on_dask_report_a_bad_file_and_match_local_results(
    cli, cluster, default_run, refinement_directory
):
    (refinement_directory / "images/3.png").write_bytes(b"not an image")
    for command in (("predict", default_run, "images", "--areas"), ("refine", "images", "scores", "--kind=logits")):
        local_directory = refinement_directory / command[0] / "local"
        remote_directory = refinement_directory / command[0] / "remote"
        assert "1 of 8" in cli.get_error_message(*command, "--out", local_directory)
        # The path is relative, and the workers have another working directory.
        options = "--out", remote_directory.relative_to(refinement_directory), "--scheduler", cluster.address
        assert "1 of 8" in cli.get_error_message(*command, *options)
        assert "3.png" in cli.stderr
        assert read_files(remote_directory) == read_files(local_directory)


def test_compare_on_dask_matches_local_results(cli, cluster, minimal_run, tmp_path):
    run = shutil.copytree(minimal_run, tmp_path / "run")
    remote_table = cli.get_json("compare", run, "--methods=unary,dense", "--scheduler", cluster.address)
    shutil.rmtree(run / "compare")
    local_table = cli.get_json("compare", run, "--methods=unary,dense")
    assert remote_table["methods"]["dense"]["confusion_matrix"] == local_table["methods"]["dense"]["confusion_matrix"]


def test_dask_run_with_a_killed_worker_matches_a_single_process(cluster, shared_scenes, new_run, default_run):
    with start_process(*SEGCRF_COMMAND, "run", shared_scenes, new_run, "--scheduler", cluster.address) as process:
        wait_until(lambda: any(new_run.glob("words/*/*.h5")))
        cluster.workers[0].kill()
        assert len(list(new_run.glob("words/*/*.h5"))) < 13
        assert process.wait(120) == 0
    assert read_run_results(new_run) == read_run_results(default_run)


@pytest.mark.parametrize("killed_role", ["worker", "scheduler"])
def test_lost_dask_task_terminates_the_command_with_a_message(new_run, tmp_path, killed_role):
    with start_dask_cluster(tmp_path, 1) as cluster:
        command = [*SEGCRF_COMMAND, "superpixels", new_run, "--scheduler", cluster.address]
        with start_process(*command, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: any(new_run.glob("superpixels/*/*.h5")))
            killed_process = cluster.workers[0] if killed_role == "worker" else cluster.scheduler
            killed_process.kill()
            _, stderr = process.communicate(timeout=60)
    assert "segcrf: The Dask cluster lost a task" in stderr
    assert "Traceback" not in stderr


@pytest.mark.skipif(not (shutil.which("slurmctld") and os.geteuid() == 0), reason="needs Slurm, and root to start it")
def test_slurm_run_matches_a_single_process_and_resubmits_only_unfinished_shards(new_minimal_run, minimal_run):
    # Each array element starts an interpreter, so only the resubmission has more than one shard.
    script = """
        python=$0 submit_script=$1 run=$2
        submit_jobs() { "$python" "$submit_script" "$run" --shards "$1" --cpus-per-task=1; }
        wait_for_jobs() { while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done; }
        submit_jobs 1; submit_jobs 1; wait_for_jobs
        rm "$run"/inference/test/scene0[01].h5 "$run/evaluation/test.h5"
        echo resubmission; submit_jobs 3; wait_for_jobs; submit_jobs 3
    """
    script_arguments = sys.executable, SCRIPTS_DIRECTORY / "submit_slurm.py", new_minimal_run
    command = [SCRIPTS_DIRECTORY / "local_slurm.sh", "bash", "-c", script, *script_arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=400, check=True)
    submission_lines, resubmission_lines = map(str.splitlines, process.stdout.split("resubmission\n"))
    assert len(submission_lines) == 9
    assert "still queued" in process.stderr
    assert [line.partition(":")[0] for line in resubmission_lines] == ["infer", "evaluate", "Everything is done."]
    assert re.search(r"shards \d,\d$", resubmission_lines[0])
    assert read_run_results(new_minimal_run) == read_run_results(minimal_run)

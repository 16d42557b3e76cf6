"""Commands that each process a subset of the images."""

import shutil
import subprocess

import pytest
from support import SEGCRF_COMMAND, read_files, read_run_results

from segcrf.runtime.parallel import get_job_count

SHARD_OPTIONS = [f"--shard={index}/4" for index in range(4)]


def test_four_shards_match_a_single_process(cli, new_minimal_run, minimal_run):
    def run_shards(stage, shard_options=SHARD_OPTIONS):
        for option in shard_options:
            cli.run_successfully(stage, new_minimal_run, option)

    run_shards("extract")
    cli.run_successfully("codebook", new_minimal_run, "--step=fit")
    run_shards("codebook")
    run_shards("superpixels")
    for stage in ("train-boost", "learn-dissim", "fit-weights"):
        cli.run_successfully(stage, new_minimal_run)
    processes = [subprocess.Popen([*SEGCRF_COMMAND, "infer", new_minimal_run, option]) for option in SHARD_OPTIONS[:2]]
    run_shards("infer", SHARD_OPTIONS[2:])
    assert [process.wait() for process in processes] == [0, 0]
    cli.run_successfully("evaluate", new_minimal_run)
    assert read_run_results(new_minimal_run) == read_run_results(minimal_run)


def test_shards_write_disjoint_files(cli, new_minimal_run):
    written_paths = []
    for shard in SHARD_OPTIONS:
        previous_mtimes = {path: path.stat().st_mtime_ns for path in new_minimal_run.rglob("*")}
        cli.run_successfully("superpixels", new_minimal_run, shard)
        written_paths += [
            path
            for path in new_minimal_run.rglob("*")
            if path.is_file() and path.stat().st_mtime_ns != previous_mtimes.get(path)
        ]
    assert len(written_paths) == len(set(written_paths)) == 13 + 4


def test_dependent_step_reports_the_missing_shards(cli, run):
    shutil.rmtree(run / "words")
    (run / "dissimilarity.h5").unlink()
    cli.run_successfully("codebook", run, "--shard", "0/4")
    cli.run_successfully("codebook", run, "--shard", "2/4")
    assert "Missing shards: 1/4, 3/4." in cli.get_error_message("learn-dissim", run)
    assert "unfinished shards: 1/4, 3/4" in cli.run_successfully("status", run)
    assert cli.get_json("status", run, "--shards", 2)["steps"]["codebook assign"]["shards"] == [1]
    cli.run_successfully("codebook", run, "--shard", "1/4")
    assert cli.get_error_message("learn-dissim", run).endswith(f"segcrf codebook {run} --shard 3/4")


def test_shard_never_executes_a_step_on_all_images(cli, run):
    assert "without --shard" in cli.get_error_message("codebook", run, "--step", "fit", "--shard", "0/2")
    damaged_content = (run / "codebook.h5").read_bytes()[:-1] + b"?"
    (run / "codebook.h5").write_bytes(damaged_content)
    shutil.rmtree(run / "inference")
    (run / "words/test/scene00.h5").write_bytes(b"")
    assert "A shard cannot rebuild" in cli.get_error_message("infer", run, "--shard", "0/1")
    shutil.rmtree(run / "words")
    assert "codebook.h5 is damaged. Run first" in cli.get_error_message("codebook", run, "--shard", "0/2")
    assert (run / "codebook.h5").read_bytes() == damaged_content


def test_sharded_predict_matches_a_single_process(cli, shared_scenes, minimal_run, tmp_path):
    for shard in SHARD_OPTIONS:
        cli.run_successfully("predict", minimal_run, shared_scenes / "test/images", "--out", tmp_path, shard)
    assert read_files(tmp_path) == read_files(minimal_run / "predictions/test")


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_job_count_is_the_minimum_of_slurm_allocation_and_core_count(monkeypatch, variable):
    core_count = get_job_count(None)
    monkeypatch.setenv(variable, "1")
    assert (get_job_count(None), get_job_count(3)) == (1, 3)
    monkeypatch.setenv(variable, "9999")
    assert get_job_count(None) == core_count

"""Signals, concurrent commands, damaged files, and directories that move or are read-only."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import QUICK_OPTIONS, SCRIPTS_DIRECTORY, SEGCRF_COMMAND, read_run_results

import segcrf
from segcrf.stages import codebook
from segcrf.stages.runner import call_with_repair
from segcrf.stages.setup import open_run


@pytest.mark.skipif(sys.platform != "linux", reason="the script needs os.fork")
@pytest.mark.slow
def test_runs_recover_from_injected_kills_damage_and_full_disks():
    # These are the smallest counts at which each kind of fault reaches both presets.
    command = [sys.executable, SCRIPTS_DIRECTORY / "faults.py", "--kills=9", "--damages=2", "--full-disks=2"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.stdout.count("Survived") == 4, process.stderr


@pytest.mark.parametrize(("signal_number", "jobs"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_stop_signal_saves_a_checkpoint_and_terminates_the_process(cli, scenes, run, signal_number, jobs):
    cli.run_successfully("init", scenes, run, "--set", "pixel_boost.rounds=10000000")
    # The program prints a line after each epoch, when it has a state to save. Periodic checkpoints are disabled.
    program = """if True:
        import signal
        from segcrf.cli import main
        from segcrf.stages import checkpoints
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        checkpoints.CHECKPOINT_INTERVAL_SECONDS = 1e9
        checkpoints.raise_if_cancelled = lambda: print(flush=True)
        main()"""
    command = [sys.executable, "-c", program, "train-boost", run, f"--jobs={jobs}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        try:
            _, stderr = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == -signal_number
    assert stderr.endswith(b"Stopped. Run the same command to resume.\n")
    assert any(run.glob("boost/pixels*.checkpoint.h5"))


@pytest.mark.slow
def test_two_concurrent_identical_commands_match_a_single_run(shared_scenes, default_run, tmp_path):
    processes = [
        subprocess.Popen([*SEGCRF_COMMAND, "run", shared_scenes, tmp_path, *QUICK_OPTIONS, "--jobs=1"])
        for _ in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_run_results(tmp_path) == read_run_results(default_run)


@pytest.mark.parametrize("name", ["words/test/scene00.h5", "model.h5", "index.json", "predictions/test/scene00.png"])
@pytest.mark.parametrize("damage", ["truncate", "flip"])
def test_damaged_file_of_a_finished_run_is_reported_and_rebuilt(cli, scenes, run, paper_run, name, damage):
    content = bytearray((run / name).read_bytes())
    content[len(content) // 2] ^= 1
    (run / name).write_bytes(content[: len(content) // 2] if damage == "truncate" else content)
    cli.run_successfully("run", scenes, run)
    assert str(run / name) in cli.stderr
    assert read_run_results(run) == read_run_results(paper_run)


def test_damage_with_an_old_modification_time_is_detected_on_read(cli, run, paper_run):
    path = run / "words/test/scene00.h5"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    os.utime(path, (0, 0))
    shutil.rmtree(run / "inference")
    cli.run_successfully("infer", run)
    assert f"{path} is damaged" in cli.stderr
    assert read_run_results(run) == read_run_results(paper_run)


def test_task_with_outdated_settings_does_not_overwrite_newer_artifacts(cli, scenes, run):
    outdated_task = codebook.plan_codebooks(open_run(run).final_plan)
    cli.run_successfully("init", scenes, run, "--set", "features.words=9")
    cli.run_successfully("codebook", run, "--step", "fit")
    expected = read_run_results(run)
    with pytest.raises(segcrf.SegcrfError, match="other settings"):
        call_with_repair([outdated_task], outdated_task.open_artifact)
    assert read_run_results(run) == expected


def test_stale_temporary_files_are_removed_and_recent_ones_are_kept(cli, run):
    stale_path = run / f".{'0' * 32}.partial"
    recent_path = run / f".{'1' * 32}.partial"
    for path, age_seconds in ((stale_path, 7200), (recent_path, 60)):
        path.touch()
        os.utime(path, (time.time() - age_seconds,) * 2)
    (run / "dissimilarity.h5").unlink()
    cli.run_successfully("learn-dissim", run)
    assert list(run.glob(".*")) == [recent_path]


def test_run_and_data_set_can_be_moved_separately_or_together(cli, scenes, run, tmp_path):
    (tmp_path / "project").mkdir()
    run = run.rename(tmp_path / "project/run")
    assert cli.get_json("status", run)["next"] is None
    assert "does not exist" in cli.get_error_message("init", tmp_path / "mistyped", run)
    scenes = scenes.rename(tmp_path / "project/data")
    assert "If it has moved, run: segcrf init" in cli.get_error_message("status", run)
    cli.run_successfully("init", scenes, run)
    assert cli.get_json("status", (tmp_path / "project").rename(tmp_path / "elsewhere") / "run")["next"] is None
    assert f"Using {tmp_path / 'elsewhere/data'}" in cli.stderr


KERNEL_PROGRAM = """if True:
    import sys, numpy as np
    from segcrf.superpixels.pooling import compute_region_means
    print(compute_region_means(np.ones((4, 1)), np.arange(4, dtype=sys.argv[1]) // 2, 2)[1])"""


@pytest.mark.slow
def test_kernel_cache_accepts_concurrent_writers_and_recompiles_damaged_entries(tmp_path):
    def detect_compilations(*dtypes):
        """Call the kernel in one concurrent process for each dtype, and return whether each had to compile."""
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes = [subprocess.Popen([sys.executable, "-c", KERNEL_PROGRAM, dtype], **options) for dtype in dtypes]
        outputs = [process.communicate() for process in processes]
        assert [stdout.strip() for stdout, _ in outputs] == [b"[2. 2.]"] * len(dtypes)
        return [b"Compiling" in stderr for _, stderr in outputs]

    assert any(detect_compilations("int32", "int64", "int64"))
    assert not any(detect_compilations("int32", "int64"))
    for path in tmp_path.rglob("*.kernel"):
        path.write_bytes(path.read_bytes()[:-100])
    assert all(detect_compilations("int32"))


def test_kernel_cache_uses_the_temporary_directory_if_install_and_home_are_read_only(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    read_only_directory = tmp_path / "read-only"
    shutil.copytree(
        Path(segcrf.__file__).parent, read_only_directory / "segcrf", ignore=shutil.ignore_patterns("__pycache__")
    )
    environment = {"PATH": os.environ["PATH"], "HOME": str(read_only_directory), "TMPDIR": str(tmp_path)}
    script = 'mount --bind -o ro "$0" "$0" && cd "$0" && "$@" && "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, read_only_directory, sys.executable, "-c", KERNEL_PROGRAM, "int32"]
    process = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert (process.stdout.count(b"[2. 2.]"), process.stderr.count(b"Compiling")) == (2, 1)
    assert any(tmp_path.glob("segcrf-*/*.kernel"))

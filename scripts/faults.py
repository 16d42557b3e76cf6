"""Inject faults into runs: SIGKILL, damaged files and a full disk. Linux only.

After each fault the run is resumed, and its results must equal those of a reference run that had no fault. Each command
is forked from this process, which has already loaded the kernels, so that a fault hits the work and not the startup.
"""

import argparse
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Literal

import h5py
import numpy as np
from benchmarking import STAGES
from tqdm import tqdm

from segcrf import cli
from segcrf.stages import checkpoints
from segcrf.workflows.synthetic_scenes import write_scenes

type Damage = Literal["truncated", "bit-flipped"]

SHARED = ("features.words=12", "features.samples=600", "fit.trials=2")
"""The settings that make a run of either preset short."""

SETTINGS = {
    "default": (
        "network.members=2",
        "network.width=16",
        "network.steps=200",
        "network.samples=3000",
        "network.view_pixels=30000",
    ),
    "paper": (
        "pixel_boost.rounds=300",
        "pixel_boost.pool=50",
        "pixel_boost.samples=1000",
        "superpixel_boost.rounds=50",
        "superpixel_boost.samples=1000",
    ),
}
"""Each preset's further settings. Training still has two epochs, so it can resume from a checkpoint."""

HEADER_BYTES = 100
PNG_TRAILER_BYTES = 12
"""A PNG's last chunk has no content, and no reader checks it."""


def run_in_process(log_path: Path, *arguments: object) -> int:
    """Run a segcrf command with its output in `log_path`, and return its exit status."""
    sys.argv = ["segcrf", *map(str, arguments)]
    with log_path.open("w") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            cli.main()
        except SystemExit as exit_request:
            print(exit_request.code or "")
            return 1 if exit_request.code else 0
    return 0


def read_hdf5_content(path: Path) -> dict[str, object]:
    """Return every dataset and attribute of an HDF5 file, by its name."""
    with h5py.File(path) as file:
        nodes = [file]
        file.visititems(lambda _, node: nodes.append(node))
        content = {f"{node.name}@{key}": value for node in nodes for key, value in node.attrs.items()}
        return content | {node.name: node[()] for node in nodes if isinstance(node, h5py.Dataset)}


def list_results(run_directory: Path) -> list[Path]:
    return sorted([*run_directory.rglob("*.h5"), *run_directory.rglob("*.png")])


class FaultInjector:
    """The reference run of one preset, and the faults that other runs with the same settings must survive."""

    def __init__(self, directory: Path, preset: str, rng: random.Random) -> None:
        self._directory = directory
        self._rng = rng
        self._dataset = directory / "scenes"
        self._log_path = directory / "log"
        self._options = [f"--preset={preset}", *(f"--set={setting}" for setting in SHARED + SETTINGS[preset])]

        # This loads the kernels and the libraries into this process. It has one job, because a fork copies no threads.
        warm_up_run = directory / f"{preset}-warm-up"
        if run_in_process(self._log_path, "run", self._dataset, warm_up_run, *self._options, "--jobs=1"):
            sys.exit(self._log_path.read_text())

        self._reference_run = self._create_run(directory / preset)
        self._stage_seconds = {}
        for stage in STAGES:
            start_time = time.monotonic()
            self._run_successfully(stage, self._reference_run, "--jobs=1")
            self._stage_seconds[stage] = time.monotonic() - start_time

    def _run_forked(self, *arguments: object, max_file_size: int | None = None, timeout: float | None = None) -> int:
        """Run a command in a child process, and return its exit status. After `timeout` seconds it gets SIGKILL."""
        sys.stdout.flush()
        child_id = os.fork()
        if child_id == 0:
            try:
                if max_file_size is not None:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
                os._exit(run_in_process(self._log_path, *arguments))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(os.EX_SOFTWARE)  # the child must never return to the parent's code
        if timeout is not None:
            time.sleep(timeout)
            os.kill(child_id, signal.SIGKILL)
        _, wait_status = os.waitpid(child_id, 0)
        return os.waitstatus_to_exitcode(wait_status)

    def _run_successfully(self, *arguments: object) -> None:
        if status := self._run_forked(*arguments):
            sys.exit(f"segcrf {' '.join(map(str, arguments))} exited with {status}:\n{self._log_path.read_text()}")

    def _create_run(self, run_directory: Path) -> Path:
        shutil.rmtree(run_directory, ignore_errors=True)
        self._run_successfully("init", self._dataset, run_directory, *self._options)
        return run_directory

    def _check_results(self, run_directory: Path, fault: str, excluded_path: Path | None = None) -> None:
        """Exit unless each result but `excluded_path` equals the reference run's, byte for byte."""
        for reference_path in (*list_results(self._reference_run), self._reference_run / "metrics.json"):
            path = run_directory / reference_path.relative_to(self._reference_run)
            if path != excluded_path and not (path.exists() and path.read_bytes() == reference_path.read_bytes()):
                sys.exit(f"After {fault}, {path} differs from the reference run's.")

    def kill_each_stage(self) -> Counter[str]:
        """Send SIGKILL to each stage of one run at a random time. Returns the kills that came before a stage ended."""
        run_directory = self._create_run(self._directory / "killed")
        kill_counts: Counter[str] = Counter()
        for stage in STAGES:
            timeout = self._rng.uniform(0, self._stage_seconds[stage])
            if self._run_forked(stage, run_directory, "--jobs=2", timeout=timeout) == -signal.SIGKILL:
                kill_counts[stage] += 1
            self._run_successfully(stage, run_directory)
        self._check_results(run_directory, "SIGKILL")
        return kill_counts

    def _choose_file(self, run_directory: Path) -> Path:
        """Choose a kind of file and then a file, so that the many per-image files do not crowd out the others."""
        paths_by_kind: dict[str, list[Path]] = {}
        for path in (*list_results(run_directory), run_directory / "index.json"):
            paths_by_kind.setdefault(path.relative_to(run_directory).parts[0], []).append(path)
        return self._rng.choice(self._rng.choice(list(paths_by_kind.values())))

    def damage_file(self, damage: Damage) -> None:
        """Damage one file, in a run that is finished or else lacks the results of its last stages."""
        run_directory = self._directory / "damaged"
        shutil.rmtree(run_directory, ignore_errors=True)
        shutil.copytree(self._reference_run, run_directory)
        if self._rng.random() < 0.5:
            for name in ("boost", "inference", "predictions"):
                shutil.rmtree(run_directory / name)

        path = self._choose_file(run_directory)
        content = bytearray(path.read_bytes())
        offset = self._rng.randrange(self._rng.choice([HEADER_BYTES, len(content) - PNG_TRAILER_BYTES]))
        if damage == "truncated":
            del content[offset:]
        else:
            content[offset] ^= 1 << self._rng.randrange(8)
        path.write_bytes(content)
        fault = f"{path} was {damage} at byte {offset}"

        self._run_successfully("run", self._dataset, run_directory)
        log = self._log_path.read_text()
        if str(path) in log:
            self._check_results(run_directory, fault)
        elif damage == "bit-flipped" and path.suffix == ".h5":
            # No checksum covers HDF5's padding. A flipped bit there is harmless if the content is the same.
            reference_path = self._reference_run / path.relative_to(run_directory)
            np.testing.assert_equal(read_hdf5_content(path), read_hdf5_content(reference_path), err_msg=fault)
            self._check_results(run_directory, fault, excluded_path=path)
        else:
            sys.exit(f"{fault}, but the command did not name it:\n{log}")

    def fill_disk(self, mount_point: Path | None) -> None:
        """Run with too little free space at `mount_point`. Without one, limit the size of each file instead."""
        run_directory = self._create_run((mount_point or self._directory) / "full")
        artifact_sizes = [path.stat().st_size for path in self._reference_run.rglob("*.h5")]
        fraction = self._rng.random()
        filler_path = run_directory.with_name("filler")
        max_file_size = None
        if mount_point is None:
            max_file_size = max(4096, int(fraction * max(artifact_sizes)))  # the log must still fit
        else:
            filler_path.write_bytes(bytes(shutil.disk_usage(mount_point).free - int(fraction * sum(artifact_sizes))))

        status = self._run_forked("run", self._dataset, run_directory, max_file_size=max_file_size)
        log = self._log_path.read_text()
        if status != 1 or f"segcrf: {run_directory}" not in log:
            sys.exit(f"A full disk must give status 1 and name the file, but gave status {status}:\n{log}")
        filler_path.unlink(missing_ok=True)
        self._run_successfully("run", self._dataset, run_directory)
        self._check_results(run_directory, "a full disk")
        shutil.rmtree(run_directory)


@contextmanager
def mount_small_disk(mount_point: Path) -> Iterator[Path | None]:
    """Mount a 16 MB file system and yield `mount_point`, or yield None if this user may not mount one."""
    mount_point.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", str(mount_point)]
    if subprocess.run(mount_command, capture_output=True, check=False).returncode:
        yield None
        return
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", mount_point], capture_output=True, check=False)


def inject_faults(directory: Path, options: argparse.Namespace) -> None:
    # These two have no setting.
    checkpoints.CHECKPOINT_INTERVAL_SECONDS = 0
    tqdm.monitor_interval = 0  # its monitor thread could hold a lock during a fork

    write_scenes(directory / "scenes", {"train": 3, "val": 1, "test": 2}, shape=(61, 70))
    rng = random.Random(options.seed)
    injectors = itertools.cycle([FaultInjector(directory, preset, rng) for preset in SETTINGS])

    kill_counts: Counter[str] = Counter()
    while kill_counts.total() < options.kills:
        kill_counts += next(injectors).kill_each_stage()
    counts_by_stage = ", ".join(f"{kill_counts[stage]} in {stage}" for stage in STAGES)
    print(f"Survived {kill_counts.total()} SIGKILLs: {counts_by_stage}.")

    for damage in ("truncated", "bit-flipped"):
        for injector in itertools.islice(injectors, options.damages):
            injector.damage_file(damage)
        print(f"Survived {options.damages} {damage} files.")

    with mount_small_disk(directory / "disk") as mount_point:
        for injector in itertools.islice(injectors, options.full_disks):
            injector.fill_disk(mount_point)
    print(f"Survived {options.full_disks} {'full disks' if mount_point else 'limits on file size'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="the minimum number of stages to kill")
    parser.add_argument("--damages", type=int, default=30, help="the number of files to truncate, and to flip a bit in")
    parser.add_argument("--full-disks", type=int, default=10, help="the number of runs that fill their disk")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        inject_faults(Path(directory), options)


if __name__ == "__main__":
    main()

"""What the benchmarks share: measurements of time and memory, Markdown tables, and test images."""

import ctypes
import itertools
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segcrf.datasets.dataset import Item
from segcrf.stages.steps import list_steps

STAGES = tuple(dict.fromkeys(step.stage for step in list_steps()))

MOSAIC_SIDE = 2000
"""The default side in pixels of the large test image, which then has 4 megapixels."""

# A child's peak memory starts at its parent's, so a small process starts each command.
_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.monotonic()
subprocess.run(sys.argv[1:], check=True)
print(time.monotonic() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class CommandCost(NamedTuple):
    """The wall time of a command, and its peak resident memory."""

    seconds: float
    peak_gigabytes: float


def get_cpu_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        for line in cpu_info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.processor()


def time_calls[Value](calls: Sequence[Callable[[], Value]], repeat_count: int) -> tuple[list[float], list[Value]]:
    """Return each call's shortest time in seconds, and its result.

    The calls alternate, so that a change in the machine's load affects all of them.
    """
    min_seconds = [math.inf] * len(calls)
    results: list[Value] = []
    for _ in range(repeat_count):
        results.clear()
        for index, call in enumerate(calls):
            start_time = time.perf_counter()
            results.append(call())
            min_seconds[index] = min(min_seconds[index], time.perf_counter() - start_time)
    return min_seconds, results


def measure_added_megabytes(call: Callable[[], object]) -> float:
    """Return the peak resident memory during `call`, minus that before it. Linux only."""

    def read_kilobytes(key: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])

    ctypes.CDLL(None).malloc_trim(0)  # otherwise the call could reuse freed memory that is still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, VmHWM
    initial_kilobytes = read_kilobytes("VmRSS")
    call()
    return (read_kilobytes("VmHWM") - initial_kilobytes) / 1024


def measure_command(*arguments: object, repeat_count: int = 1, **environment: str) -> CommandCost:
    """Run a segcrf command in a new process, with extra `environment` variables. Returns the fastest repeat's cost."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "segcrf", *map(str, arguments)]
    costs = []
    for _ in range(repeat_count):
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
        if process.returncode:
            sys.exit(process.stderr)
        seconds, kilobytes = map(float, process.stdout.split()[-2:])
        costs.append(CommandCost(seconds, kilobytes * 1024 / 1e9))
    return min(costs)


def print_table_header(*titles: str) -> None:
    """Start a Markdown table whose columns, after the first, are right-aligned."""
    print()
    print_table_row(*titles)
    print_table_row("---", *["---:"] * (len(titles) - 1))


def print_table_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def format_megapixels(image: np.ndarray) -> str:
    """Return the size of `image` (H, W, ...), such as "4 megapixels"."""
    return f"{image.shape[0] * image.shape[1] / 1e6:g} megapixels"


def read_rgb_image(item: Item) -> np.ndarray:
    """Return a data set's image without any alpha band, as writable and contiguous uint8 (H, W, 3)."""
    return item.pair.image.read().pixels[..., :3].copy()


def build_mosaic(images: Sequence[np.ndarray], side: int) -> np.ndarray:
    """Tile a square (side, side, C) with `images` (H, W, C), each cropped to the size of the smallest."""
    height = min(image.shape[0] for image in images)
    width = min(image.shape[1] for image in images)
    crops = itertools.cycle(image[:height, :width] for image in images)
    rows = [np.hstack([next(crops) for _ in range(0, side, width)]) for _ in range(0, side, height)]
    return np.ascontiguousarray(np.vstack(rows)[:side, :side])

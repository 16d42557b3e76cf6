"""The parallel map, on joblib's threading backend.

Kernels release the GIL, so threads scale without copying a model or loading its kernels once for each process.
joblib is imported on first use, because a single job does not need it.
"""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar

from segcrf.runtime.progress import track_progress

_SLURM_CPU_VARIABLES = "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"
_EARLY_EXIT_WARNINGS = r"\d+ tasks .*(not used|cancelled)|A generator .* in an unexpected thread"


def get_job_count(jobs: int | None) -> int:
    """Return `jobs`, or else the number of cores that CPU affinity, cgroup limits and a Slurm allocation allow."""
    if jobs:
        return jobs
    import joblib

    slurm_counts = [int(text) for name in _SLURM_CPU_VARIABLES if (text := os.environ.get(name, "")).isdecimal()]
    return min([joblib.cpu_count(), *filter(None, slurm_counts)])


def map_in_parallel[Input, Output](
    function: Callable[[Input], Output], inputs: Sequence[Input], jobs: int, title: str | None = None
) -> Iterator[Output]:
    """Yield `function` of each input, in order. With a `title`, show the progress."""
    thread_count = min(jobs, len(inputs))
    if thread_count > 1:
        results = _map_on_threads(function, inputs, thread_count)
    else:
        results = (function(value) for value in inputs)  # `map` would end silently on a task's StopIteration
    return track_progress(results, title, len(inputs))


def raise_if_cancelled() -> None:
    """End a long task of `map_in_parallel` early, if another task has failed or the caller was interrupted."""
    scope = _current_scope.get()
    if scope is not None and scope.is_cancelled():
        raise CancelledError


class _CancellationScope:
    """Lets one map cancel its running tasks and wait for them. joblib would leave them running after an error."""

    def __init__(self) -> None:
        self._parent = _current_scope.get()
        self._is_closed = False
        self._running_count = 0
        self._condition = threading.Condition()

    def is_cancelled(self) -> bool:
        return self._is_closed or (self._parent is not None and self._parent.is_cancelled())

    def run_task[Input, Output](self, function: Callable[[Input], Output], value: Input) -> Output:
        with self._condition:
            self._running_count += 1
        try:
            with _current_scope.set(self):
                raise_if_cancelled()
                return function(value)
        finally:
            with self._condition:
                self._running_count -= 1
                self._condition.notify_all()

    def cancel_and_wait(self) -> None:
        if sys.is_finalizing():  # joblib's daemon threads are suspended, so their tasks never end
            return
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: self._running_count == 0)


_current_scope: ContextVar[_CancellationScope | None] = ContextVar("current_scope", default=None)


def _map_on_threads[Input, Output](
    function: Callable[[Input], Output], inputs: Sequence[Input], thread_count: int
) -> Iterator[Output]:
    import joblib

    scope = _CancellationScope()
    parallel = joblib.Parallel(thread_count, backend="threading", return_as="generator")
    # A caller that stops early has an error of its own to report.
    warnings.filterwarnings("ignore", _EARLY_EXIT_WARNINGS, module="joblib")
    try:
        yield from parallel(joblib.delayed(scope.run_task)(function, value) for value in inputs)
    finally:
        scope.cancel_and_wait()

"""Threads that work on one image in lockstep.

The CRF has about a hundred parallel steps of a few milliseconds each, and `joblib.Parallel` polls for results every
10 ms. All steps therefore run inside one `Parallel` call, and a barrier separates them.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class ThreadGroup:
    """`size` threads, of which the caller is number 0. Get one from `open_thread_group`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._barrier = threading.Barrier(size)
        self._step: Callable[[int], None] | None = None

    def map[Output](self, function: Callable[[Any], Output], inputs: Iterable[Any]) -> list[Output]:
        """Return `function` of each input. Thread i takes the inputs i, i + size, ...

        A call from inside `function` runs serially, because the other threads are busy.
        """
        if self.size == 1 or self._step is not None:
            return [function(value) for value in inputs]
        values = list(inputs)
        results: list[Any] = [None] * len(values)
        errors: list[BaseException] = []

        def run_step(thread_index: int) -> None:
            try:
                results[thread_index :: self.size] = map(function, values[thread_index :: self.size])
            except BaseException as error:  # the thread must still reach the barrier
                errors.append(error)

        self._step = run_step
        self._join_step(0)
        self._step = None  # its closure holds large arrays
        if errors:
            raise errors[0]
        return results

    def partition_range(self, count: int) -> list[slice]:
        """Split ``range(count)`` into one contiguous slice for each thread."""
        boundaries = [count * index // self.size for index in range(self.size + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(boundaries)))

    def run_steps(self, thread_index: int) -> None:
        """Take part in every `map` until `stop_threads` is called."""
        with suppress(threading.BrokenBarrierError):
            while True:
                self._join_step(thread_index)

    def stop_threads(self) -> None:
        self._barrier.abort()

    def _join_step(self, thread_index: int) -> None:
        self._barrier.wait()
        assert self._step is not None
        self._step(thread_index)
        self._barrier.wait()


SINGLE_THREAD = ThreadGroup(1)


@contextmanager
def open_thread_group(size: int) -> Iterator[ThreadGroup]:
    if size > 1:
        import joblib

        with joblib.parallel_config(backend="threading"):
            size = joblib.effective_n_jobs(size)  # 1 where joblib cannot start workers
    if size == 1:
        yield SINGLE_THREAD
        return
    threads = ThreadGroup(size)
    parallel = joblib.Parallel(size, backend="threading", return_as="generator")
    results = parallel(joblib.delayed(threads.run_steps)(index) for index in range(1, size))
    try:
        yield threads
    finally:
        threads.stop_threads()
        list(results)

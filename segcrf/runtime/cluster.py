"""Workers on other machines, through joblib's Dask backend. They must see the same files under the same paths."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import joblib
from distributed import Client, Future, get_worker

from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.progress import log_message, track_progress
from segcrf.runtime.thread_limits import limit_library_threads

_VERSION = version("segcrf")


class _MonitoredClient(Client):
    """A Dask client that corrects two behaviors of joblib's Dask backend."""

    report_error: Callable[[BaseException], None]

    def ncores(self, workers: Any = None, **options: Any) -> dict[str, int]:
        """Report an extra thread. Given only one, joblib would run the tasks in this process."""
        return {**self.nthreads(workers, **options), "": 1}

    def submit(self, *arguments: Any, **options: Any) -> Future:
        """Report a task that Dask cancels or gives up on, for which joblib would wait forever."""
        future = super().submit(*arguments, **options)
        future.add_done_callback(partial(_report_if_lost, self.report_error))
        return future


def _report_if_lost(report_error: Callable[[BaseException], None], future: Future) -> None:
    # joblib returns a task's own exception as its result, so any other status is a failure of the cluster.
    if future.status in ("error", "cancelled"):
        cause = str(future.exception()).partition(". ")[0] if future.status == "error" else "it was cancelled"
        report_error(SegcrfError(f"The Dask cluster lost a task: {cause}. See its logs, then run the command again."))


class DaskWorkers:
    is_remote = True

    def __init__(self, client: _MonitoredClient) -> None:
        self._client = client

    def map[Input, Output](
        self, function: Callable[[Input, int], Output], inputs: Sequence[Input], title: str | None = None
    ) -> Iterator[Output]:
        if not self._client.nthreads():
            log_message("Waiting for a Dask worker.")
            self._client.wait_for_workers(1)
        # The calls take no arguments: joblib would scatter large ones, and they would be lost with their worker.
        calls = [joblib.delayed(partial(_run_on_worker, function, value, len(inputs), _VERSION))() for value in inputs]
        return track_progress(self._run_calls(calls), title, len(calls))

    def _run_calls(self, calls: list[Any]) -> Iterator[Any]:
        """Wait for joblib on a daemon thread, so that this one can also receive the error of a lost task."""
        events: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._client.report_error = lambda error: events.put((None, error))

        def collect_results() -> None:
            try:
                with joblib.parallel_config(backend="dask", client=self._client):
                    for result in joblib.Parallel(-1, return_as="generator", batch_size=1, pre_dispatch="all")(calls):
                        events.put((result, None))
            except BaseException as error:
                events.put((None, error))

        collector = threading.Thread(target=collect_results, daemon=True)
        collector.start()
        for _ in calls:
            result, error = events.get()
            if error is not None:
                raise error
            yield result
        collector.join()


def _run_on_worker[Input, Output](
    function: Callable[[Input, int], Output], value: Input, input_count: int, expected_version: str
) -> Output:
    if expected_version != _VERSION:
        raise SegcrfError(f"A Dask worker has segcrf {_VERSION}, not {expected_version}. Install one version on all.")
    with limit_library_threads():
        return function(value, max(1, get_worker().state.nthreads // input_count))


@contextmanager
def connect_to_cluster(address: str) -> Iterator[DaskWorkers]:
    for name in ("distributed", "distributed.client", "tornado.application"):  # they would repeat our error messages
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = _MonitoredClient(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise SegcrfError(f"No Dask scheduler responds at {address}: {error}. Check --scheduler.") from None
    with client:
        yield DaskWorkers(client)

"""The parallel map and the thread group."""

import ast
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import CancelledError, Future
from pathlib import Path

import pytest
from support import wait_until

import segcrf
from segcrf.runtime.parallel import map_in_parallel, raise_if_cancelled
from segcrf.runtime.thread_group import open_thread_group

TIMEOUT_SECONDS = 20


def call_with_timeout(function):
    """Call `function` on a daemon thread, so that a deadlock fails the test instead of blocking the suite."""
    future = Future()

    def store_result():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=store_result, daemon=True).start()
    return future.result(TIMEOUT_SECONDS)


def run_program(source, **environment):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60, check=True)


class CancellableTask:
    """A task that runs until its map cancels it."""

    def __init__(self):
        self.has_started = threading.Event()
        self.was_cancelled = False

    def run_until_cancelled(self):
        self.has_started.set()
        try:
            wait_until(raise_if_cancelled, TIMEOUT_SECONDS)
        except CancelledError:
            time.sleep(0.05)  # a map that did not wait for its tasks would return first
            self.was_cancelled = True
            raise


def test_map_yields_results_in_input_order_when_tasks_finish_in_reverse():
    finished = [threading.Event() for _ in range(3)]

    def wait_for_next_task(index):
        assert all(event.wait(TIMEOUT_SECONDS) for event in finished[index + 1 :])
        finished[index].set()
        return index

    assert list(map_in_parallel(wait_for_next_task, range(3), 3)) == [0, 1, 2]


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("input_count", [0, 1, 50])
def test_map_yields_one_result_for_each_input(input_count, jobs):
    assert list(map_in_parallel(str, range(input_count), jobs)) == [str(index) for index in range(input_count)]


def test_nested_maps_run_concurrently_at_every_depth():
    barrier = threading.Barrier(2**3, timeout=TIMEOUT_SECONDS)

    def list_leaves(prefix):
        if len(prefix) == 3:
            barrier.wait()
            return [prefix]
        left, right = map_in_parallel(list_leaves, [prefix + "0", prefix + "1"], 2)
        return left + right

    assert list_leaves("") == [f"{index:03b}" for index in range(8)]


@pytest.mark.parametrize("is_nested", [False, True])
def test_error_in_one_task_is_raised_after_running_tasks_are_cancelled(is_nested):
    task = CancellableTask()

    def fail_or_run(index):
        if index == 1:
            task.has_started.wait(TIMEOUT_SECONDS)
            raise ValueError("task 1 failed")
        if is_nested:
            list(map_in_parallel(lambda function: function(), [task.run_until_cancelled, int], 2))
        else:
            task.run_until_cancelled()

    with pytest.raises(ValueError, match="task 1 failed"):
        list(map_in_parallel(fail_or_run, range(2), 2))
    assert task.was_cancelled


@pytest.mark.parametrize("jobs", [1, 2])
def test_stop_iteration_in_a_task_does_not_truncate_the_results(jobs):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map_in_parallel(next, [iter("a"), iter("")], jobs))


@pytest.mark.parametrize("closes_on_other_thread", [False, True])
@pytest.mark.parametrize("title", [None, "progress"])
def test_closing_a_map_early_emits_no_warning_and_leaves_no_running_task(title, closes_on_other_thread):
    tasks = [CancellableTask() for _ in range(20)]
    with warnings.catch_warnings(record=True, action="always") as emitted:
        results = map_in_parallel(lambda task: task is tasks[0] or task.run_until_cancelled(), tasks, 2, title)
        next(results)
        assert tasks[1].has_started.wait(TIMEOUT_SECONDS)
        if closes_on_other_thread:
            call_with_timeout(results.close)
        else:
            results.close()
        assert all(task.was_cancelled for task in tasks if task.has_started.is_set())
        time.sleep(0.05)  # joblib cleans up on a thread of its own
    assert not emitted
    assert not any(task.has_started.is_set() for task in tasks[3:])


def test_interpreter_exits_while_an_unfinished_map_is_referenced():
    source = """if True:
        import time
        from segcrf.runtime.parallel import map_in_parallel
        results = map_in_parallel(time.sleep, [0.1, 600, 600], 2)
        next(results)"""
    assert run_program(source).stderr == ""


def test_disabled_joblib_multiprocessing_runs_serially_without_deadlock():
    source = """if True:
        from segcrf.runtime.parallel import map_in_parallel
        from segcrf.runtime.thread_group import open_thread_group
        with open_thread_group(3) as threads:
            print(threads.size, *threads.map(abs, [-2, -3]), *map_in_parallel(abs, [-4, -5], 3))"""
    assert run_program(source, JOBLIB_MULTIPROCESSING="0").stdout == "1 2 3 4 5\n"


@pytest.mark.parametrize("size", [1, 3])
def test_thread_group_returns_results_in_input_order_and_uses_every_thread(size):
    with open_thread_group(size) as threads:
        for input_count in (0, 2, 10):
            assert threads.map(str, range(input_count)) == [str(index) for index in range(input_count)]
        thread_ids = threads.map(lambda _: threading.get_ident(), range(size))
        assert [index for span in threads.partition_range(10) for index in range(10)[span]] == list(range(10))
    assert thread_ids[0] == threading.get_ident()
    assert len(set(thread_ids)) == size


@pytest.mark.parametrize("error_type", [ValueError, SystemExit])
@pytest.mark.parametrize("failing_index", [0, 1])
def test_thread_group_raises_the_error_of_one_thread_and_stays_usable(failing_index, error_type):
    def fail_at_index(index):
        if index == failing_index:
            raise error_type

    def map_after_error():
        with open_thread_group(2) as threads:
            with pytest.raises(error_type):
                threads.map(fail_at_index, range(2))
            return threads.map(abs, [-1, -2])

    assert call_with_timeout(map_after_error) == [1, 2]


def test_thread_groups_nest_in_a_parallel_map_and_in_their_own_map():
    def compute_ranges(size):
        with open_thread_group(size) as threads:
            return threads.map(lambda length: threads.map(int, range(length)), [1, 2])

    assert call_with_timeout(lambda: list(map_in_parallel(compute_ranges, [2, 3], 2))) == [[[0], [0, 1]]] * 2


def test_error_in_the_block_of_a_thread_group_emits_no_warning_and_stops_its_threads(recwarn):
    with pytest.raises(KeyboardInterrupt), open_thread_group(3) as threads:  # noqa: PT012
        _, *workers = threads.map(lambda _: threading.current_thread(), range(3))
        raise KeyboardInterrupt
    wait_until(lambda: not any(worker.is_alive() for worker in workers), TIMEOUT_SECONDS)
    assert not recwarn


def find_private_joblib_names(source):
    """Return the imported or accessed names under `joblib` that have an underscore prefix or are vendored."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                names += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute() if node.attr != "__version__":
                names.append(ast.unparse(node))
    return [name for name in names if name.startswith("joblib.") and ("._" in name or ".externals" in name)]


def test_no_source_file_uses_a_private_name_of_joblib():
    for source in ("import joblib._dask", "from joblib.parallel import _backend", "joblib.externals.loky"):
        assert find_private_joblib_names(source)
    package_directory = Path(segcrf.__file__).parent
    for path in (*package_directory.rglob("*.py"), *package_directory.parent.glob("scripts/*.py")):
        assert not find_private_joblib_names(path.read_bytes()), path

"""Exit promptly on SIGTERM or SIGINT, after running shutdown hooks.

The handler raises no exception: numba's compiler can swallow one, and worker threads would not receive it.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_shutdown_hooks: list[Callable[[], object]] = []


@contextmanager
def register_shutdown_hook(hook: Callable[[], object]) -> Iterator[None]:
    """Have `hook` called, from another thread, if a stop signal arrives during the block."""
    _shutdown_hooks.append(hook)
    try:
        yield
    finally:
        _shutdown_hooks.remove(hook)


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Install the handler; call this on the main thread. A second signal exits without waiting for the hooks."""

    def start_shutdown(signal_number: int, _frame: object) -> None:
        for number in previous_handlers:
            signal.signal(number, signal.SIG_DFL)
        shutdown_threads.append(threading.Thread(target=_shut_down, args=(signal_number,)))
        shutdown_threads[0].start()

    shutdown_threads: list[threading.Thread] = []
    handled = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, start_shutdown) for number in handled}
    try:
        yield
    finally:
        for thread in shutdown_threads:  # an error during the shutdown is caused by it, and is not reported
            thread.join()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _shut_down(signal_number: int) -> None:
    try:
        called_hooks = set()
        # Workers are still running, and may register further hooks.
        while hook := next((hook for hook in list(_shutdown_hooks) if hook not in called_hooks), None):
            called_hooks.add(hook)
            with suppress(OSError):
                hook()
        print("\nsegcrf: Stopped. Run the same command to resume.", file=sys.stderr, flush=True)
        signal.raise_signal(signal_number)  # a shell loop or make stops only if the signal ends the process
    finally:
        os._exit(128 + signal_number)  # PID 1 of a container ignores the signal

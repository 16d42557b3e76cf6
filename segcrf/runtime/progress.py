"""Messages and progress bars, on stderr."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_COUNTERS_FORMAT = "{n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left"

tqdm.set_lock(threading.RLock())  # the default is a named semaphore, which starts a resource tracker process


_is_silent = ContextVar("is_silent", default=False)


def log_message(message: str) -> None:
    if not _is_silent.get():
        tqdm.write(message, file=sys.stderr)


def silence_messages() -> AbstractContextManager[object]:
    """Return a context in which this thread's `log_message` prints nothing."""
    return _is_silent.set(True)


class _LineWriter:
    """A file-like object that prints each redraw of a progress bar as its own line, for log files."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def create_progress_bar(title: str, total: int, unit: str = "", initial: int = 0) -> tqdm:
    """Show a bar on a terminal, and otherwise a line every ten seconds. The first second shows nothing."""
    options: dict[str, Any] = {"bar_format": "{l_bar}{bar}| " + _COUNTERS_FORMAT}
    if not sys.stderr.isatty():
        options = {"bar_format": "{desc}: " + _COUNTERS_FORMAT, "file": _LineWriter(), "mininterval": 10, "position": 0}
    return tqdm(desc=title, total=total, initial=initial, unit=unit, delay=1, miniters=1, **options)


def track_progress[Output](results: Iterable[Output], title: str | None, total: int) -> Iterator[Output]:
    """Yield `results`, with a progress bar unless `title` is None."""
    if title is None:
        yield from results
        return
    with create_progress_bar(title, total) as progress_bar:
        for result in results:
            progress_bar.update()
            yield result

"""Keep BLAS and OpenCV single-threaded, so that results do not depend on the core count."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_active_limits = ExitStack()
_caller_count = 0


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Apply the limits. They are process-wide, so they last from the first caller's entry to the last one's exit."""
    import cv2

    global _caller_count
    with _LOCK:
        if _caller_count == 0:
            _active_limits.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(1)
            _active_limits.enter_context(_get_controller().limit(limits=1))
        _caller_count += 1
    try:
        yield
    finally:
        with _LOCK:
            _caller_count -= 1
            if _caller_count == 0:
                _active_limits.close()


@functools.cache
def _get_controller() -> ThreadpoolController:
    import numpy  # noqa: F401  (the controller finds only a BLAS that is already loaded)

    return ThreadpoolController()

"""The errors of loading a backbone."""

from collections.abc import Iterator
from contextlib import contextmanager

from segcrf.runtime.errors import SegcrfError


class BackboneError(Exception):
    """The reason why a backbone is refused. `features/backbone.py` adds the backbone's name."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's `error`, without its final period."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


@contextmanager
def convert_library_errors(reason: str) -> Iterator[None]:
    """Raise any error that the model causes as a `BackboneError`. The libraries' errors share no base class."""
    try:
        yield
    except BackboneError, MemoryError:
        raise
    except Exception as error:
        raise BackboneError(f"{reason} ({summarize_error(error)}).") from error


@contextmanager
def report_missing_extra(extra: str, subject: str) -> Iterator[None]:
    """Turn an `ImportError` into the command that installs `extra`. `subject` is what needs it."""
    try:
        yield
    except ImportError as error:
        raise SegcrfError(
            f"{subject} needs {error.name or extra}. In segcrf's checkout, run: uv pip install '.[{extra}]'"
        ) from None

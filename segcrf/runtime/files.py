"""Atomic writes: a file is replaced completely or not at all."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from segcrf.runtime.signals import register_shutdown_hook

TEMPORARY_SUFFIX = ".partial"
_TEMPORARY_PATTERN = f".{'[0-9a-f]' * 32}{TEMPORARY_SUFFIX}"
_STALE_AGE_SECONDS = 3600


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with register_shutdown_hook(temporary_path.unlink):
            yield temporary_path
            temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):  # ENOSPC has no filename
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def remove_stale_temporary_files(output_paths: Iterable[Path]) -> None:
    """Delete what killed commands left beside `output_paths`. A recent file may belong to a running command."""
    for directory in {path.parent for path in output_paths}:
        for temporary_path in directory.glob(_TEMPORARY_PATTERN):
            with suppress(OSError):
                if time.time() - temporary_path.stat().st_mtime > _STALE_AGE_SECONDS:
                    temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 atomically. A file that already has this content is not touched."""
    content = text.encode(errors="backslashreplace")
    if not (path.is_file() and path.read_bytes() == content):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

"""A disk cache for compiled code. Each entry is one checksummed file, so any number of processes may write at once."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

import numba

from segcrf.runtime.files import write_atomically

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM_BYTES = 4

# Every process scans the kernels' modules at startup, and a regular expression is much faster than parsing them.
# Indented imports are lazy or for type checking, so they supply nothing to a kernel.
_PLAIN_IMPORT_PATTERN = re.compile(r"^import (segcrf\b[\w.]*)", re.MULTILINE)
_FROM_IMPORT_PATTERN = re.compile(r"^from ((?:segcrf\b|\.)[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class _ModuleSource(NamedTuple):
    """The SHA-256 of a module's source file, and the segcrf modules that it imports directly."""

    digest: str
    imported_modules: frozenset[str]


def read_cached(file_name: str) -> bytes | None:
    """Return the content of the entry `file_name`, or None if no cache directory has it with a valid checksum."""
    for directory in _iterate_cache_directories():
        with contextlib.suppress(OSError), (directory / file_name).open("rb", buffering=0) as file:
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read()
            if checksum == _compute_checksum(content):
                return content
    return None


def write_cached(file_name: str, content: bytes) -> None:
    """Store `content` as the entry `file_name` in the first writable cache directory, if there is one."""
    for directory in _iterate_cache_directories():
        with contextlib.suppress(OSError):
            with write_atomically(directory / file_name) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(content) + content)
            return


@functools.cache
def announce_compilation() -> None:
    """Explain the delay of compilation on stderr, once per process."""
    print("Compiling for this CPU. Later commands reuse the result.", file=sys.stderr, flush=True)


def compute_source_digest(module_name: str) -> str:
    """Hash the source of a module and of all its dependencies, whose functions and constants its kernels inline."""
    digests = [_scan_module(name).digest for name in list_source_modules(module_name)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def list_source_modules(module_name: str) -> list[str]:
    """Return `module_name` and the segcrf modules that it imports, directly or transitively, sorted by name."""
    visited = {module_name}
    pending = [module_name]
    while pending:
        unvisited = _scan_module(pending.pop()).imported_modules - visited
        visited |= unvisited
        pending.extend(unvisited)
    return sorted(visited)


@functools.cache
def _scan_module(module_name: str) -> _ModuleSource:
    """Hash a module's source and find its top-level imports from segcrf, without executing it."""
    spec = find_spec(module_name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"Cannot find the source file of {module_name}.", name=module_name)
    source = Path(spec.origin).read_bytes()
    text = source.decode()
    imported_modules = set(_PLAIN_IMPORT_PATTERN.findall(text))
    for written_name, import_list in _FROM_IMPORT_PATTERN.findall(text):
        absolute_name = resolve_name(written_name, spec.parent)
        imported_modules.add(absolute_name)
        imported_modules.update(_find_submodules(absolute_name, re.findall(r"\w+", import_list)))
    return _ModuleSource(hashlib.sha256(source).hexdigest(), frozenset(imported_modules))


def _find_submodules(module_name: str, imported_names: list[str]) -> list[str]:
    """Return the full names of the submodules that ``from module_name import imported_names`` imports."""
    spec = find_spec(module_name)
    if spec is None or spec.submodule_search_locations is None:
        return []
    return [f"{module_name}.{name}" for name in imported_names if find_spec(f"{module_name}.{name}")]


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _iterate_cache_directories() -> Iterator[Path]:
    """Yield the cache directories in order of preference. The last one is created only if the caller reaches it."""
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "segcrf")
    else:
        yield _PACKAGE_DIRECTORY / "__pycache__"
        with contextlib.suppress(RuntimeError):  # the user has no home directory
            yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "segcrf")
    with contextlib.suppress(OSError, AttributeError):  # Windows has no os.getuid
        temporary_directory = Path(tempfile.gettempdir(), f"segcrf-{os.getuid()}")
        temporary_directory.mkdir(0o700, exist_ok=True)
        # Entries are executable code, so a directory that another user can write to must not be read.
        status = temporary_directory.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield temporary_directory

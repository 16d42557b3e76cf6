"""Arrays that are too large for memory, backed by a file: a temporary one, or a user's that NumPy maps."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_MAX_IN_MEMORY_BYTES = 2**24
_ROWS_PER_COPY = 128


def create_scratch_array(shape: tuple[int, ...], dtype: DTypeLike, directory: Path) -> np.ndarray:
    """Return zeros of `shape` and `dtype`. A large array maps an unnamed file in `directory`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= _MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        file.truncate(byte_count)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an OSError here, and no SIGBUS later
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), byte_count))


def _find_shared_mapping(array: np.ndarray) -> mmap.mmap | None:
    """Return the mapping that holds `array`. A copy-on-write one does not count, since its changes are in no file."""
    base: object = array
    while isinstance(base, np.ndarray) and getattr(base, "mode", None) != "c":
        base = base.base
    return base if isinstance(base, mmap.mmap) else None


def is_memory_mapped(array: np.ndarray) -> bool:
    return _find_shared_mapping(array) is not None


def release_pages(array: np.ndarray) -> None:
    """Take a memory-mapped `array`, or a view of one, out of this process's resident memory. Its values are kept."""
    mapping = _find_shared_mapping(array)
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def read_mapped_array(array: np.ndarray) -> np.ndarray:
    """Copy a memory-mapped `array` (N, ...), and leave no page resident. Any other array is returned as it is."""
    if not is_memory_mapped(array):
        return array
    copy = np.empty_like(array, subok=False)
    # Reading a narrow window makes its whole rows resident.
    for start in range(0, len(array), _ROWS_PER_COPY):
        copy[start : start + _ROWS_PER_COPY] = array[start : start + _ROWS_PER_COPY]
        release_pages(array)
    return copy


def iterate_strips(array: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Yield views of `array` (N, ...) that are `length` long on the first axis, in bounded memory."""
    for start in range(0, len(array), length):
        yield array[start : start + length]
        release_pages(array)

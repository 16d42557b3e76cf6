"""Aligned allocation and size rounding, for the Python code that prepares a kernel's arrays."""

import math

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return an uninitialized C-contiguous array that starts on a cache line, so that no vector spans two lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def round_up_to_multiple(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple

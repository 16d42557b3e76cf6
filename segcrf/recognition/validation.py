"""Checks on a trained model's arrays. Kernels do no bounds checking, so a model is validated before its first use."""

import numpy as np

from segcrf.runtime.errors import SegcrfError

ANY_LENGTH = -1
"""In an expected shape, matches an axis of any length."""


def check_model_part(name: str, is_valid: object, expected: str) -> None:
    """Raise `SegcrfError` unless `is_valid`. The message names the array or group, and says what was `expected`."""
    if not is_valid:
        raise SegcrfError(f"{name}: expected {expected}")


def check_model_array(name: str, array: np.ndarray, dtype: type[np.generic], shape: tuple[int, ...]) -> None:
    """Raise `SegcrfError` unless `array` is finite, has `dtype`, and matches `shape`, which may hold `ANY_LENGTH`."""
    check_model_part(
        name,
        array.dtype == dtype and _matches_shape(array, shape),
        f"{np.dtype(dtype)} of shape {_format_shape(shape)}, got {array.dtype} of shape {_format_shape(array.shape)}",
    )
    check_model_part(name, np.isfinite(array).all(), "finite values, got NaN or infinity")


def _matches_shape(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    if array.ndim != len(shape):
        return False
    return all(expected in (ANY_LENGTH, actual) for expected, actual in zip(shape, array.shape, strict=True))


def _format_shape(shape: tuple[int, ...]) -> str:
    lengths = ", ".join("any" if length == ANY_LENGTH else str(length) for length in shape)
    return f"({lengths})"

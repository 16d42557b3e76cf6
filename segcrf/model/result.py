"""`Result`, which `Model.predict` and `refine` return."""

import copy
import math
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np

from segcrf.imaging.class_maps import compute_normalized_entropy

type ProbabilityWindows = Iterable[tuple[tuple[slice, ...], np.ndarray]]
"""Windows that partition an image, each with its float32 probabilities (h, w, L)."""

_MAX_STORED_BYTES = 2**29


class Result:
    """The segmentation of one image. `probabilities` is float32 (H, W, L), for L classes.

    `class_values` has each class's value in the user's masks, and is by default its index.
    """

    def __init__(self, probabilities: np.ndarray, class_values: Sequence[int] | None = None) -> None:
        self.probabilities = probabilities
        self._class_values = class_values

    @cached_property
    def mask(self) -> np.ndarray:
        """`labels` as the training masks' own values, (H, W), in the smallest integer type that holds them."""
        if self._class_values is None:
            return self.labels.copy()
        dtype = np.result_type(*map(np.min_scalar_type, self._class_values))
        return np.array(self._class_values, dtype).take(self.labels)

    @cached_property
    def labels(self) -> np.ndarray:
        """The most probable class, (H, W): uint8, or uint16 for more than 256 classes."""
        return self.probabilities.argmax(axis=-1).astype(np.min_scalar_type(self.probabilities.shape[-1] - 1))

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """The normalized entropy, float32 (H, W), from 0 (certain) to 1 (uniform)."""
        return compute_normalized_entropy(self.probabilities)


class _LargeResult(Result):
    """Stores only the labels and the uncertainty, and recomputes the probabilities on request."""

    def __init__(
        self, shape: tuple[int, ...], compute_windows: partial[ProbabilityWindows], class_values: Sequence[int] | None
    ) -> None:
        self._shape = shape
        self._class_values = class_values
        # The arguments include the caller's image, which the caller may change before the probabilities are read.
        self._compute_windows = partial(
            compute_windows.func, *copy.deepcopy(compute_windows.args), **copy.deepcopy(compute_windows.keywords)
        )
        self.labels = np.empty(shape[:-1], np.min_scalar_type(shape[-1] - 1))
        self.uncertainty = np.empty(shape[:-1], np.float32)
        for window, probabilities in compute_windows():
            window_result = Result(probabilities)
            self.labels[window] = window_result.labels
            self.uncertainty[window] = window_result.uncertainty

    @cached_property
    def probabilities(self) -> np.ndarray:  # type: ignore[override]
        return _join_windows(self._shape, self._compute_windows())


def _join_windows(shape: tuple[int, ...], windows: ProbabilityWindows) -> np.ndarray:
    """Return the float32 array of `shape` (H, W, L) that `windows` partition."""
    joined = np.empty(shape, np.float32)
    for window, probabilities in windows:
        if probabilities.shape == shape:
            is_class_major = np.moveaxis(probabilities, -1, 0).flags.c_contiguous  # as a network's output is
            joined = probabilities if is_class_major else np.ascontiguousarray(probabilities)
        else:
            joined[window] = probabilities
    return joined


def assemble_result(
    shape: tuple[int, ...],
    compute_windows: partial[ProbabilityWindows],
    class_values: Sequence[int] | None = None,
    input_bytes: int = 0,
) -> Result:
    """Return the result with probabilities of `shape` (..., L), in bounded memory.

    Large probabilities are recomputed on request, unless a copy of the `input_bytes` would save little.
    """
    if math.prod(shape) * np.dtype(np.float32).itemsize > max(_MAX_STORED_BYTES, 2 * input_bytes):
        return _LargeResult(shape, compute_windows, class_values)
    return Result(_join_windows(shape, compute_windows()), class_values)

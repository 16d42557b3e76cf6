"""An image whose pixels are read only where it is sliced."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np

from segcrf.imaging.tiling import Window
from segcrf.io.planes import Plane


@dataclass(frozen=True)
class LazyImage:
    """Stands in for an array of `shape` (H, W, B). It takes the indices ``[rows, columns]`` and ``[..., bands]``.

    `samples` is (B, N), in the image's dtype: pixels from all over the volume that its `plane` belongs to.
    """

    plane: Plane
    shape: tuple[int, int, int]
    samples: np.ndarray
    read_window: Callable[[Window], np.ndarray]

    @property
    def dtype(self) -> np.dtype:
        return self.samples.dtype

    def __getitem__(self, index: Window | tuple[EllipsisType, slice]) -> np.ndarray | LazyImage:
        first, second = index
        if isinstance(first, slice):
            return self.read_window(
                (slice(*first.indices(self.shape[0])[:2]), slice(*second.indices(self.shape[1])[:2]))
            )
        samples = self.samples[second]
        shape = *self.shape[:2], len(samples)
        return replace(
            self, shape=shape, samples=samples, read_window=lambda window: self.read_window(window)[..., second]
        )

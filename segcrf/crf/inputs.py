"""The data that an energy is built from, before any weight is applied."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from segcrf.imaging.class_maps import compute_scaled_logs, get_pixel_centers, resample_bilinear
from segcrf.imaging.grid import to_grid_window


@dataclass(frozen=True)
class Superpixels:
    """K levels of superpixels, S in total, each with its class scores and its pixels' coherency.

    `regions` is uint32 (K, H, W), numbered from 0 to S - 1 across all levels. `scores` is float32 (S, L).
    `coherency` is float32 (K, H, W): N_c M_coh of Eq. 5, whose mean over a superpixel is 1. `sizes` is N_c, (S,), in
    the uncropped image.
    """

    regions: np.ndarray
    scores: np.ndarray
    coherency: np.ndarray
    uncropped_sizes: np.ndarray | None = None

    @cached_property
    def sizes(self) -> np.ndarray:
        if self.uncropped_sizes is not None:
            return self.uncropped_sizes
        return np.bincount(self.regions.ravel(), minlength=len(self.scores))

    def raise_coherency(self, exponent: float) -> np.ndarray:
        """Return `coherency` to the power `exponent`, float32 (K, N)."""
        powers = compute_scaled_logs(self.coherency.reshape(len(self.regions), -1), exponent)
        return np.exp(powers, out=powers)

    @property
    def flat_regions(self) -> np.ndarray:
        """uint32 (K, N), for N = H × W."""
        return self.regions.reshape(len(self.regions), -1)

    @classmethod
    def stack_vertically(cls, parts: Sequence[Superpixels]) -> Self:
        """Join the superpixels of images of equal width. No superpixel spans two of the images."""
        offsets = np.cumsum([0, *(len(part.scores) for part in parts[:-1])], dtype=np.uint32)
        return cls(
            np.concatenate([part.regions + offset for part, offset in zip(parts, offsets, strict=True)], axis=1),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.coherency for part in parts], axis=1),
            np.concatenate([part.sizes for part in parts]),
        )

    def crop_window(self, window: tuple[slice | np.ndarray, ...]) -> Self:
        """Copy the part inside `window`, and renumber its superpixels."""
        regions = self.regions[:, *window]
        is_present = np.zeros(len(self.scores), bool)
        is_present[regions] = True
        new_indices = np.cumsum(is_present, dtype=np.uint32) - 1
        return type(self)(
            new_indices.take(regions),
            self.scores[is_present],
            self.coherency[:, *window].copy(),
            self.sizes[is_present],
        )


@dataclass(frozen=True)
class TermInputs:
    """What the terms in `terms/` read.

    `pixels` is an image (H, W, B) or a volume (D, H, W, B), from 0 to 255. `spacing` is the distance between pixels
    along each axis, in the unit of the kernel widths. `neighbor_probabilities`, float32 (H, W, L), is the mean over the
    nearby slices of a volume.
    """

    pixels: np.ndarray
    superpixels: Superpixels | None = None
    spacing: Sequence[float] | float = 1
    neighbor_probabilities: np.ndarray | None = None

    def get_superpixels(self) -> Superpixels:
        assert self.superpixels is not None, "a superpixel term needs superpixels"
        return self.superpixels


@dataclass(frozen=True)
class CrfInputs:
    """A recognizer's output for one tile.

    `pixels` is float32 (H, W, B). `grid_scores` is float32 (h, w, L), on a regular grid that is coarser than the
    pixels. `log_prior` is float32 (L,), the logarithm of each class's frequency in training. `spacing` is the
    distance between the pixels, which is above 1 for a subsampled tile. `grid_neighbor_probabilities`, like
    `grid_scores`, is the mean over the nearby slices of a volume.
    """

    pixels: np.ndarray
    grid_scores: np.ndarray
    superpixels: Superpixels
    log_prior: np.ndarray
    spacing: int = 1
    grid_neighbor_probabilities: np.ndarray | None = None

    @property
    def class_count(self) -> int:
        return len(self.log_prior)

    @property
    def grid_step(self) -> int:
        """The distance in pixels between the points of `grid_scores`."""
        return len(self.pixels) // len(self.grid_scores)

    @property
    def term_inputs(self) -> TermInputs:
        neighbors = self.grid_neighbor_probabilities
        return TermInputs(
            self.pixels, self.superpixels, self.spacing, None if neighbors is None else self.interpolate_grid(neighbors)
        )

    def interpolate_grid(self, values: np.ndarray) -> np.ndarray:
        """Return float32 (H, W, L) for `values` (h, w, L) on the grid."""
        ys, xs = (get_pixel_centers(0, length, 1 / self.grid_step) for length in self.pixels.shape[:2])
        return resample_bilinear(values, ys, xs)

    def crop_window(self, window: tuple[slice, ...]) -> Self:
        """Copy the part inside `window`, whose bounds are multiples of `grid_step`."""
        if self.pixels[window].shape == self.pixels.shape:
            return self
        grid_window = to_grid_window(window, self.grid_step)
        neighbors = self.grid_neighbor_probabilities
        return type(self)(
            self.pixels[window].copy(),
            self.grid_scores[grid_window].copy(),
            self.superpixels.crop_window(window),
            self.log_prior,
            self.spacing,
            None if neighbors is None else neighbors[grid_window].copy(),
        )

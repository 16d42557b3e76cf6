"""uint8 feature vectors that are defined at every pixel of an image, but stored on a coarse grid or per region."""

from dataclasses import dataclass, replace

import numpy as np

from segcrf.kernels.jit import compile_kernel


@dataclass(frozen=True)
class FeatureMap:
    """Feature vectors on a regular grid of cells, interpolated bilinearly between the cells' centers.

    `values` is uint8 (h, w, D). `step` is a cell's height and width in pixels. The first cell starts `offset` pixels
    above and to the left of the image. In the methods, `axis` is 0 for rows and 1 for columns.
    """

    values: np.ndarray
    step: tuple[float, float]
    offset: tuple[float, float] = (0, 0)

    def to_grid_coordinates(self, axis: int, pixel_coordinates: np.ndarray) -> np.ndarray:
        """Convert `pixel_coordinates` (N,) along `axis` to fractional indices (N,) into `values`."""
        return (pixel_coordinates + 0.5 + self.offset[axis]) / self.step[axis] - 0.5

    def get_centers(self, axis: int) -> np.ndarray:
        """Return the pixel coordinates of the cells' centers along `axis`: float64 (h,) or (w,)."""
        return (np.arange(self.values.shape[axis]) + 0.5) * self.step[axis] - self.offset[axis] - 0.5

    def crop_window(self, origin: tuple[int, int], shape: tuple[int, int]) -> FeatureMap:
        """Return the feature map of the window of `shape` pixels at `origin`, in that window's pixel coordinates."""
        slices = []
        offsets = []
        for axis, (start, length) in enumerate(zip(origin, shape, strict=True)):
            grid_bounds = self.to_grid_coordinates(axis, np.array([start, start + length]))
            first_cell, last_cell = np.maximum(grid_bounds, 0).astype(int).tolist()
            slices.append(slice(first_cell, last_cell + 2))  # interpolation also reads the cell after `last_cell`
            offsets.append(self.offset[axis] + start - first_cell * self.step[axis])
        return replace(self, values=self.values[*slices], offset=(offsets[0], offsets[1]))

    def sample_pixels(self, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """Return the interpolated features, uint8 (P, D), at the pixel coordinates `ys` (P,) and `xs` (P,)."""
        height, width, channel_count = self.values.shape
        grid_ys = np.clip(self.to_grid_coordinates(0, ys), 0, height - 1)
        grid_xs = np.clip(self.to_grid_coordinates(1, xs), 0, width - 1)
        out = np.empty((len(ys), channel_count), np.uint8)
        _interpolate_points(np.ascontiguousarray(self.values), grid_ys, grid_xs, out)
        return out


@dataclass(frozen=True)
class RegionFeatureMap:
    """One feature vector per region: `values` is uint8 (S, D), and `regions` (H, W) holds each pixel's row in it."""

    values: np.ndarray
    regions: np.ndarray

    def sample_pixels(self, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """Return the features, uint8 (P, D), of the regions at the pixels nearest to `ys` (P,) and `xs` (P,)."""
        return self.values[self.regions[np.rint(ys).astype(int), np.rint(xs).astype(int)]]


def round_to_uint8(values: np.ndarray) -> np.ndarray:
    """Round and clip the float array `values` to a uint8 array of the same shape. `values` is overwritten."""
    values += 0.5
    return np.clip(values, 0, 255, out=values).astype(np.uint8)


@compile_kernel
def _interpolate_points(values: np.ndarray, ys: np.ndarray, xs: np.ndarray, out: np.ndarray) -> None:
    """Interpolate uint8 `values` (h, w, D) at the in-bounds coordinates `ys` and `xs` (P,) into uint8 `out` (P, D)."""
    for point in range(len(out)):
        y = int(ys[point])
        x = int(xs[point])
        next_y = min(y + 1, values.shape[0] - 1)
        next_x = min(x + 1, values.shape[1] - 1)
        y_weight = np.float32(ys[point] - y)
        x_weight = np.float32(xs[point] - x)
        top_left = values[y, x]
        top_right = values[y, next_x]
        bottom_left = values[next_y, x]
        bottom_right = values[next_y, next_x]
        out_row = out[point]
        for i in range(len(out_row)):
            top = np.float32(top_left[i]) + x_weight * (np.float32(top_right[i]) - np.float32(top_left[i]))
            bottom = np.float32(bottom_left[i]) + x_weight * (np.float32(bottom_right[i]) - np.float32(bottom_left[i]))
            out_row[i] = np.int32(top + y_weight * (bottom - top) + np.float32(0.5))

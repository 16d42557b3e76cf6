"""Mean-shift segmentation (Comaniciu and Meer, 2002), with flat kernels in position and color.

Each pixel starts a point in the joint space of position and color. The point repeatedly moves to the mean of the pixels
in its window, until it converges to a mode of their density. Adjacent pixels with similar modes form a region.
"""

import numpy as np

from segcrf.imaging.tile_image import TileImage
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    allocate_registers,
    full,
    get_lane_indices,
    reduce_sum,
    view_sliding_vectors,
    where,
)
from segcrf.superpixels.regions import label_connected_regions, pad_planes

MIN_REGION_AREA = 100
"""In pixels. A smaller region is merged into a neighbor."""

MAX_ITERATIONS = 20

CONVERGENCE_THRESHOLD = 0.01
"""A point has converged when its squared shift, in units of the radius and the bandwidth, is below this."""


def segment_meanshift(image: TileImage, radius: float, bandwidth: float) -> np.ndarray:
    """Segment `image`, and return region indices, int32 (H, W), from 0.

    `radius` is the window's radius in pixels, and `bandwidth` is its radius in the units of `TileImage.color_planes`.
    """
    mode_colors = find_modes(image.color_planes, radius, bandwidth)
    return label_connected_regions(mode_colors, bandwidth / 4, MIN_REGION_AREA)


def find_modes(color_planes: np.ndarray, radius: float, bandwidth: float) -> np.ndarray:
    """Return the color, float32 (H, W, B), of the mode that each pixel of float32 `color_planes` (B, H, W) reaches."""
    band_count, height, width = color_planes.shape
    padding = int(radius + 0.5)
    planes = pad_planes(color_planes, padding, VECTOR_WIDTH)
    planes /= np.float32(bandwidth)
    bands = tuple(range(band_count))  # a tuple's length is a compile-time constant, so loops over bands are unrolled
    points = np.empty((width, 2 + band_count), np.float32)
    active_points = np.empty(width, np.uint32)
    mode_colors = np.empty((height, width, band_count), np.float32)
    _shift_to_modes(planes, bands, padding, np.float32(radius**2), points, active_points, mode_colors)
    mode_colors *= np.float32(bandwidth)
    return mode_colors


@compile_kernel
def _shift_to_modes(
    planes: np.ndarray,
    bands: tuple[int, ...],
    padding: int,
    squared_radius: np.float32,
    points: np.ndarray,
    active_points: np.ndarray,
    out: np.ndarray,
) -> None:
    """Run mean shift from every pixel, and write the modes' colors to float32 `out` (H, W, B).

    float32 `planes` (B, H', W') is in units of the bandwidth. It has `padding`, the rounded radius, on each side, and
    one more vector on the right. There are two work buffers for one image row: float32 `points` (W, 2 + B) holds y, x
    and color, and uint32 `active_points` (W,) lists the points that have not converged.

    Each iteration shifts all of a row's active points. Those shifts are independent, so the CPU pipelines them.
    """
    _, padded_height, padded_width = planes.shape
    color_vectors = view_sliding_vectors(planes, VECTOR_WIDTH)
    color_offset_sums = allocate_registers(bands, VECTOR_WIDTH)
    for y in range(out.shape[0]):
        active_count = out.shape[1]
        for x in range(active_count):
            active_points[x] = x
            points[x, 0] = y + padding
            points[x, 1] = x + padding
            for band in range(len(bands)):
                points[x, 2 + band] = planes[band, y + padding, x + padding]
        for _ in range(MAX_ITERATIONS):
            next_active_count = 0
            for index in range(active_count):
                point = active_points[index]

                # Count the pixels in the point's window, and sum their offsets from the point.
                top = int(points[point, 0] + 0.5) - padding
                left = int(points[point, 1] + 0.5) - padding
                pixel_counts = full(VECTOR_WIDTH, np.float32(0))
                dy_sums = full(VECTOR_WIDTH, np.float32(0))
                dx_sums = full(VECTOR_WIDTH, np.float32(0))
                for band in range(len(bands)):
                    color_offset_sums[band] = 0
                for column in range(left, left + 2 * padding + 1, VECTOR_WIDTH):
                    dx = get_lane_indices(VECTOR_WIDTH) + (column - points[point, 1])
                    dy = full(VECTOR_WIDTH, np.float32(top) - points[point, 0])
                    max_squared_dy = squared_radius - dx * dx
                    for row in range(top, top + 2 * padding + 1):
                        squared_color_distance = full(VECTOR_WIDTH, np.float32(0))
                        for band in range(len(bands)):
                            color = color_vectors[(band * padded_height + row) * padded_width + column]
                            color_offset = color - points[point, 2 + band]
                            squared_color_distance += color_offset * color_offset
                        in_window = where((squared_color_distance < 1) & (dy * dy <= max_squared_dy), 1, 0)
                        pixel_counts += in_window
                        dy_sums += in_window * dy
                        dx_sums += in_window * dx
                        for band in range(len(bands)):
                            color = color_vectors[(band * padded_height + row) * padded_width + column]
                            color_offset_sums[band] += in_window * (color - points[point, 2 + band])
                        dy += 1

                # Move the point by the mean offset.
                inverse_count = np.float32(1) / max(reduce_sum(pixel_counts), np.float32(1))
                y_shift = reduce_sum(dy_sums) * inverse_count
                x_shift = reduce_sum(dx_sums) * inverse_count
                points[point, 0] += y_shift
                points[point, 1] += x_shift
                squared_shift = (y_shift * y_shift + x_shift * x_shift) / squared_radius
                for band in range(len(bands)):
                    color_shift = reduce_sum(color_offset_sums[band]) * inverse_count
                    points[point, 2 + band] += color_shift
                    squared_shift += color_shift * color_shift

                # Compact the list without a branch: the next point overwrites one that has converged.
                active_points[next_active_count] = point
                next_active_count += squared_shift >= CONVERGENCE_THRESHOLD
            active_count = next_active_count
        for x in range(out.shape[1]):
            for band in range(len(bands)):
                out[y, x, band] = points[x, 2 + band]

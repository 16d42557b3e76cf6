"""Superpixels from k-means on position and color.

Each square of a regular seed grid initializes one cluster. As in SLIC, a pixel is compared only with nearby clusters:
those of its own square and of the eight adjacent ones.
"""

import numpy as np

from segcrf.imaging.tile_image import TileImage
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import VECTOR_WIDTH, full, get_lane_indices, view_sliding_vectors, where
from segcrf.superpixels.regions import pad_planes

COMPACTNESS = 40.0
"""The color distance that costs as much as a spatial distance of one seed spacing."""

ITERATION_COUNT = 5

_ROW_STRIDE = 3
"""Cluster centers are estimated from every third row. Only the final assignment covers all rows."""


def segment_kmeans(image: TileImage, spacing: float) -> np.ndarray:
    """Segment `image` into regions about `spacing` pixels across. Returns region indices, int32 (H, W), from 0."""
    height, width = image.shape
    top, left = image.tile.origin
    seed_spacing = max(round(spacing), _ROW_STRIDE)
    planes = pad_planes(image.color_planes, 0, VECTOR_WIDTH)

    row_edges = _compute_seed_edges(top, height, seed_spacing)
    column_edges = _compute_seed_edges(left, width, seed_spacing)
    seed_row_count = len(row_edges) - 1
    seed_column_count = len(column_edges) - 1
    seed_rows = np.repeat(np.arange(seed_row_count, dtype=np.int32), np.diff(row_edges))
    seed_columns = np.repeat(np.arange(seed_column_count, dtype=np.int32), np.diff(column_edges))
    assignments = np.zeros(planes.shape[1:], np.int32)
    assignments[:, :width] = seed_rows[:, None] * seed_column_count + seed_columns

    centers = np.zeros((seed_row_count * seed_column_count, 2 + len(planes)), np.float32)
    bands = tuple(range(len(planes)))  # a tuple's length is a compile-time constant, so loops over bands are unrolled
    spatial_weight = np.float32((COMPACTNESS / seed_spacing) ** 2)
    first_row = -top % _ROW_STRIDE % height  # overlapping tiles sample the same image rows
    for iteration in range(ITERATION_COUNT):
        sums = np.zeros((len(centers), 1 + centers.shape[1]))
        _accumulate_cluster_sums(planes, bands, assignments, width, first_row, sums)
        pixel_counts = sums[:, :1]
        centers = np.where(pixel_counts > 0, sums[:, 1:] / np.maximum(pixel_counts, 1), centers).astype(np.float32)
        ys = np.arange(height) if iteration == ITERATION_COUNT - 1 else np.arange(first_row, height, _ROW_STRIDE)
        _assign_clusters(planes, bands, centers, spatial_weight, ys, seed_rows, column_edges, assignments)

    is_nonempty = np.bincount(assignments[:, :width].ravel()) > 0
    region_by_cluster = np.cumsum(is_nonempty, dtype=np.int32) - 1
    return region_by_cluster.take(assignments[:, :width])


def _compute_seed_edges(tile_start: int, length: int, seed_spacing: int) -> np.ndarray:
    """Return the boundaries of the seed squares along one axis of a tile: int64, ascending from 0 to `length`.

    The seed grid is aligned with the whole image, so that overlapping tiles find the same clusters.
    """
    edges = np.arange(-(tile_start % seed_spacing), length + seed_spacing, seed_spacing)
    return np.unique(np.clip(edges, 0, length))


@compile_kernel
def _accumulate_cluster_sums(
    planes: np.ndarray, bands: tuple[int, ...], assignments: np.ndarray, width: int, first_row: int, sums: np.ndarray
) -> None:
    """Add each cluster's pixel count and its sums of y, x and color to float64 `sums` (K, 3 + B).

    float32 `planes` (B, H, W') and int32 `assignments` (H, W') are padded on the right of their `width` columns.
    """
    for y in range(first_row, len(assignments), _ROW_STRIDE):
        for x in range(width):
            cluster = np.uint32(assignments[y, x])  # an unsigned index skips numba's handling of negative indices
            sums[cluster, 0] += 1
            sums[cluster, 1] += y
            sums[cluster, 2] += x
            for band in range(len(bands)):
                sums[cluster, 3 + band] += planes[band, y, x]


@compile_kernel
def _assign_clusters(
    planes: np.ndarray,
    bands: tuple[int, ...],
    centers: np.ndarray,
    spatial_weight: np.float32,
    ys: np.ndarray,
    seed_rows: np.ndarray,
    column_edges: np.ndarray,
    assignments: np.ndarray,
) -> None:
    """Assign each pixel in the rows `ys` to the nearest of the clusters that were seeded in the 3×3 squares around it.

    float32 `planes` (B, H, W') and int32 `assignments` (H, W') are padded on the right by one vector. Each row of
    float32 `centers` (K, 2 + B) is y, x and color. `seed_rows` (H,) holds each pixel row's row in the seed grid, and
    `column_edges` holds the boundaries of that grid's columns.
    """
    _, height, padded_width = planes.shape
    color_vectors = view_sliding_vectors(planes, VECTOR_WIDTH)
    assignment_vectors = view_sliding_vectors(assignments, VECTOR_WIDTH)
    column_count = len(column_edges) - 1
    for y in ys:
        for column in range(column_count):
            # A square's last vector overruns into the next square, which is written afterward.
            for x in range(column_edges[column], column_edges[column + 1], VECTOR_WIDTH):
                nearest_cluster = full(VECTOR_WIDTH, np.int32(0))
                min_distance = full(VECTOR_WIDTH, np.float32(np.inf))
                for row in range(max(seed_rows[y] - 1, 0), min(seed_rows[y] + 2, seed_rows[-1] + 1)):
                    start_cluster = row * column_count + max(column - 1, 0)
                    stop_cluster = row * column_count + min(column + 2, column_count)
                    for cluster in range(start_cluster, stop_cluster):
                        dy = y - centers[cluster, 0]
                        dx = get_lane_indices(VECTOR_WIDTH) + (x - centers[cluster, 1])
                        distance = spatial_weight * (dx * dx + dy * dy)
                        for band in range(len(bands)):
                            color = color_vectors[(band * height + y) * padded_width + x]
                            difference = color - centers[cluster, 2 + band]
                            distance += difference * difference
                        nearest_cluster = where(distance < min_distance, cluster, nearest_cluster)
                        min_distance = np.minimum(distance, min_distance)
                assignment_vectors[y * padded_width + x] = nearest_cluster

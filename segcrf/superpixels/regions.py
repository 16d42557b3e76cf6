"""Connected regions of similar color with a minimum area, and the padding that the superpixel kernels need.

Regions are built with union-find. In each `parents` array, int32 (N,), a root is its own parent, and every other node
has a parent with a smaller index.
"""

import numpy as np

from segcrf.kernels.jit import compile_inline, compile_kernel

_PADDING_COLOR = 1e6
"""Far from every real color, so that no mean-shift window includes a padding pixel."""


def pad_planes(planes: np.ndarray, padding: int, extra_right_padding: int) -> np.ndarray:
    """Pad float32 `planes` (B, H, W) by `padding` pixels on each side, so that vector loads stay in bounds.

    The right side gets `extra_right_padding` more.
    """
    pad_widths = (0, 0), (padding, padding), (padding, padding + extra_right_padding)
    return np.pad(planes, pad_widths, constant_values=_PADDING_COLOR)


def label_connected_regions(colors: np.ndarray, tolerance: float, min_area: int) -> np.ndarray:
    """Group 4-connected pixels whose float32 `colors` (H, W, B) are less than `tolerance` apart.

    A region of fewer than `min_area` pixels is merged into the adjacent region with the nearest mean color. Returns
    region indices, int32 (H, W), from 0.
    """
    height, width, band_count = colors.shape
    pixel_colors = colors.reshape(-1, band_count)
    regions = np.arange(height * width, dtype=np.int32)
    _merge_similar_pixels(pixel_colors, width, np.float32(tolerance**2), regions)
    region_count = _relabel_sets(regions)

    region_sums = np.zeros((region_count, 1 + band_count))
    edges = np.empty((2 * len(regions), 2), np.int32)
    edge_count = _build_adjacency_graph(pixel_colors, width, regions, region_sums, edges)

    merged_regions = np.arange(region_count, dtype=np.int32)
    while edge_count:
        nearest_regions = np.full(region_count, -1)
        min_distances = np.full(region_count, np.inf)
        edge_count = _merge_small_regions(
            edges[:edge_count], min_area, region_sums, nearest_regions, min_distances, merged_regions
        )
    _relabel_sets(merged_regions)
    return merged_regions.take(regions).reshape(height, width)


@compile_inline
def _find_root(parents: np.ndarray, node: int) -> int:
    """Return the root of the set that contains `node`, with path halving."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@compile_inline
def _merge_sets(parents: np.ndarray, first_node: int, second_node: int) -> None:
    """Merge the sets of two nodes. The root with the smaller index becomes the root of the union."""
    first_root = _find_root(parents, first_node)
    second_root = _find_root(parents, second_node)
    parents[max(first_root, second_root)] = min(first_root, second_root)


@compile_kernel
def _relabel_sets(parents: np.ndarray) -> int:
    """Overwrite `parents` with each node's set index, numbered consecutively from 0, and return the set count."""
    set_count = 0
    for node in range(len(parents)):
        if parents[node] == node:
            parents[node] = set_count
            set_count += 1
        else:
            parents[node] = parents[parents[node]]  # the parent has a smaller index, so it is already relabeled
    return set_count


@compile_kernel
def _merge_similar_pixels(colors: np.ndarray, width: int, squared_tolerance: np.float32, parents: np.ndarray) -> None:
    """Merge the sets of adjacent pixels whose float32 `colors` (H * W, B) are within the tolerance."""
    for row_start in range(0, len(colors), width):
        for pixel in range(row_start, row_start + width):
            # The left and the upper neighbor. At the image's edge, the pixel itself is used instead.
            for neighbor in (max(pixel - 1, row_start), pixel - width if row_start else pixel):
                squared_distance = np.float32(0)
                for band in range(colors.shape[1]):
                    squared_distance += (colors[pixel, band] - colors[np.uint64(neighbor), band]) ** 2
                if squared_distance < squared_tolerance and parents[pixel] != parents[neighbor]:
                    _merge_sets(parents, pixel, neighbor)


@compile_kernel
def _build_adjacency_graph(
    colors: np.ndarray, width: int, regions: np.ndarray, region_sums: np.ndarray, edges: np.ndarray
) -> int:
    """Build the adjacency graph of int32 `regions` (H * W,), and return its edge count, which includes duplicates.

    Adds each region's area and its sums of float32 `colors` (H * W, B) to float64 `region_sums` (S, 1 + B). Writes the
    pairs of adjacent regions to the start of int32 `edges` (2 * H * W, 2).
    """
    edge_count = 0
    for row_start in range(0, len(colors), width):
        for pixel in range(row_start, row_start + width):
            region = regions[pixel]
            region_sums[region, 0] += 1
            for band in range(colors.shape[1]):
                region_sums[region, 1 + band] += colors[pixel, band]
            for neighbor in (max(pixel - 1, row_start), pixel - width if row_start else pixel):
                # Append without a branch: the next pair overwrites one that lies within a single region.
                edges[edge_count, 0] = region
                edges[edge_count, 1] = regions[neighbor]
                edge_count += regions[neighbor] != region
    return edge_count


@compile_kernel
def _merge_small_regions(
    edges: np.ndarray,
    min_area: int,
    region_sums: np.ndarray,
    nearest_regions: np.ndarray,
    min_distances: np.ndarray,
    parents: np.ndarray,
) -> int:
    """Run one round that merges each region below `min_area` into the adjacent region with the nearest mean color.

    `edges` (E, 2) and `region_sums` (S, 1 + B) come from `_build_adjacency_graph`, and are updated in place. The edges
    that touch a small region are moved to the front, and their count is returned. `nearest_regions` (S,) and
    `min_distances` (S,) are work buffers that must start at -1 and infinity.
    """
    edge_count = 0
    for index in range(len(edges)):
        first = _find_root(parents, edges[index, 0])
        second = _find_root(parents, edges[index, 1])
        if first == second or min(region_sums[first, 0], region_sums[second, 0]) >= min_area:
            continue
        edges[edge_count, 0] = first
        edges[edge_count, 1] = second
        edge_count += 1

        # The squared distance between the mean colors, over a common denominator so that it takes one division.
        first_area = region_sums[first, 0]
        second_area = region_sums[second, 0]
        distance = 0.0
        for column in range(1, region_sums.shape[1]):
            distance += (region_sums[first, column] * second_area - region_sums[second, column] * first_area) ** 2
        distance /= (first_area * second_area) ** 2
        for region, neighbor in ((first, second), (second, first)):
            if region_sums[region, 0] < min_area and distance < min_distances[region]:
                nearest_regions[region] = neighbor
                min_distances[region] = distance

    for region in range(len(nearest_regions)):
        if nearest_regions[region] >= 0:
            first = _find_root(parents, region)
            second = _find_root(parents, nearest_regions[region])
            if first != second:
                _merge_sets(parents, first, second)
                for column in range(region_sums.shape[1]):
                    region_sums[min(first, second), column] += region_sums[max(first, second), column]
    return edge_count

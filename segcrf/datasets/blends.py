"""Separate a mask's principal values, which stand for classes, from blends of them.

JPEG compression, anti-aliasing and interpolation create blends at the boundaries between classes. A pixel is interior
if its four neighbors have its value; blends have almost no interior pixels.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from segcrf.io.colors import unpack_rgb
from segcrf.io.masks import RawMask, count_values, find_interior_pixels, find_run_starts

LOSSY_TOLERANCE = 24.0
"""The RGB distance by which lossy compression shifts a color inside a region."""

_LOSSY_NEIGHBOR_TOLERANCE = 4
"""How much a channel differs between neighbors inside a compressed region."""
_MIN_PRINCIPAL_DISTANCE = 32.0
"""Values that are closer than this in RGB, such as class indices, are never assumed to have blends between them."""
_MAX_BLEND_DISTANCE = 4.0
"""The RGB distance of a lossless blend from the line between its two principal values."""
_MIN_INTERIOR_FRACTION = 0.1
_MAX_REGION_VALUES = 300
_MIN_REGION_PIXELS = 20
_SEARCH_RADIUS = 3
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

_MIN_PHOTOGRAPH_VALUES = 24
_MIN_PHOTOGRAPH_FRACTION = 0.2
_MAX_TRANSITION_WIDTH = 3
_SAMPLED_LINE_COUNT = 256


@dataclass(frozen=True)
class MaskAnalysis:
    """Statistics of a mask's K values: int64 `pixel_counts` and `interior_counts` (K,), and float32 `rgb` (K, 3).

    `principal_indices` is int64 (P,). If `has_blends`, all other values are blends. `has_photograph` says that a large
    part of the mask is texture, which is neither a region nor a blend.
    """

    pixel_counts: np.ndarray
    interior_counts: np.ndarray
    rgb: np.ndarray
    principal_indices: np.ndarray
    has_blends: bool = False
    has_photograph: bool = False


def analyze_mask(mask: RawMask) -> MaskAnalysis:
    rgb = _compute_rgb_coordinates(mask)
    if mask.is_lossy:
        channels = (channel.astype(np.int16)[mask.indices] for channel in rgb.T)
        is_interior = np.all([find_interior_pixels(channel, _LOSSY_NEIGHBOR_TOLERANCE) for channel in channels], axis=0)
    else:
        is_interior = find_interior_pixels(mask.indices)
    pixel_counts = count_values(mask.indices, len(mask.values))
    interior_counts = count_values(mask.indices[is_interior], len(mask.values))

    region_indices = np.flatnonzero(interior_counts > pixel_counts * _MIN_INTERIOR_FRACTION)
    region_indices = region_indices[np.argsort(-interior_counts[region_indices], kind="stable")]
    if mask.is_lossy:
        region_indices = _select_cluster_centers(region_indices[: 10 * _MAX_REGION_VALUES], rgb, interior_counts)
    has_photograph = _has_photograph(region_indices, pixel_counts, rgb)
    if not has_photograph and 0 < len(region_indices) <= _MAX_REGION_VALUES:
        principal_indices = _find_principal_values(region_indices, pixel_counts, rgb, mask.is_lossy)
        if principal_indices is not None:
            return MaskAnalysis(pixel_counts, interior_counts, rgb, principal_indices, has_blends=True)
    return MaskAnalysis(pixel_counts, interior_counts, rgb, np.flatnonzero(pixel_counts), has_photograph=has_photograph)


def _compute_rgb_coordinates(mask: RawMask) -> np.ndarray:
    """Return float32 (K, 3). Integers without a color lie on the gray axis, and nodata far from every color."""
    if all(value.color is not None for value in mask.values):
        return unpack_rgb(np.array([value.color for value in mask.values])).astype(np.float32)
    levels = np.array([value.value or 0 for value in mask.values], np.float32)
    scale = np.float32(255 / 65535 if levels.max() == 65535 else 1)
    rgb = np.repeat(levels[:, None] * scale, 3, axis=1)
    for index, value in enumerate(mask.values):
        if value.is_nodata:
            rgb[index] = -255, 255, -255
        elif value.value is None and value.color is not None:
            rgb[index] = unpack_rgb(np.array(value.color))
    return rgb


def _select_cluster_centers(indices: np.ndarray, rgb: np.ndarray, interior_counts: np.ndarray) -> np.ndarray:
    """Return the first of int64 `indices` (N,) in each cluster of similar colors that is large enough for a region."""
    centers = []
    while len(indices):
        distances = np.linalg.norm(rgb[indices] - rgb[indices[0]], axis=1)
        if interior_counts[indices[distances <= LOSSY_TOLERANCE / 2]].sum() >= _MIN_REGION_PIXELS:
            centers.append(indices[0])
        indices = indices[distances > LOSSY_TOLERANCE]
    return np.array(centers, np.int64)


def _has_photograph(region_indices: np.ndarray, pixel_counts: np.ndarray, rgb: np.ndarray) -> bool:
    """Return whether many pixels have many values that are no blends of the int64 `region_indices` (R,)."""
    min_pixel_count = _MIN_PHOTOGRAPH_FRACTION * pixel_counts.sum()
    texture = np.setdiff1d(np.flatnonzero(pixel_counts), region_indices)
    if len(region_indices) == 0:
        return len(texture) > 4 * _MIN_PHOTOGRAPH_VALUES
    for start, end in itertools.combinations_with_replacement(rgb[region_indices[:16]], 2):
        if pixel_counts[texture].sum() < min_pixel_count:
            return False
        texture = texture[_compute_segment_distances(rgb[texture], start, end) > 2 * LOSSY_TOLERANCE]
    return len(texture) >= _MIN_PHOTOGRAPH_VALUES and bool(pixel_counts[texture].sum() >= min_pixel_count)


def _find_principal_values(
    region_indices: np.ndarray, pixel_counts: np.ndarray, rgb: np.ndarray, is_lossy: bool
) -> np.ndarray | None:
    """Return int64 `region_indices` (R,) and the values of thin strokes, or None if the mask has no blends."""
    principal = list(region_indices)
    thin = np.setdiff1d(np.flatnonzero(pixel_counts), region_indices)
    if len(thin) < 3 and not is_lossy:
        return None
    segment_distances = np.full(len(thin), np.inf, np.float32)
    point_distances = np.full(len(thin), np.inf, np.float32)
    for position, index in enumerate(principal):  # also visits the strokes that the loop appends
        point_distances = np.minimum(point_distances, np.linalg.norm(rgb[thin] - rgb[index], axis=1))
        for other_index in principal[: position + 1]:
            distances = _compute_segment_distances(rgb[thin], rgb[index], rgb[other_index])
            segment_distances = np.minimum(segment_distances, distances)
        # JPEG's subsampled chroma moves blends off the line between two colors, so it can show only one stroke color.
        if position + 1 == len(principal) and len(thin) and (len(principal) == 1 or not is_lossy):
            stroke_distances = np.where(pixel_counts[thin] >= _MIN_REGION_PIXELS, segment_distances, 0)
            if stroke_distances.max() > 2 * LOSSY_TOLERANCE:
                principal.append(thin[stroke_distances.argmax()])

    blend_count = np.count_nonzero((segment_distances < _MAX_BLEND_DISTANCE) & (point_distances > LOSSY_TOLERANCE / 2))
    pair_distances = np.linalg.norm(rgb[principal, None] - rgb[principal], axis=2)
    are_well_separated = np.count_nonzero(pair_distances < _MIN_PRINCIPAL_DISTANCE) == len(principal)
    return np.array(principal) if is_lossy or (blend_count >= 3 and are_well_separated) else None


def _compute_segment_distances(points: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the distance (N,) from float32 `points` (N, 3) to the line segment between `start` and `end` (3,)."""
    direction = end - start
    fractions = np.clip((points - start) @ direction / max(float(direction @ direction), 1e-6), 0, 1)
    return np.linalg.norm(points - start - fractions[:, None] * direction, axis=1)


def find_transition_values(mask: RawMask) -> list[int]:
    """Return the integers that mostly form narrow bands between a lower and a higher one, as interpolation leaves."""
    if len(mask.values) < 3 or any(value.color is not None and value.value is None for value in mask.values):
        return []
    levels = np.array([np.nan if value.value is None else value.value for value in mask.values])
    run_counts = np.zeros(len(levels), np.int64)
    transition_counts = np.zeros(len(levels), np.int64)
    for lines in (mask.indices, mask.indices.T):
        flat = lines[:: max(len(lines) // _SAMPLED_LINE_COUNT, 1)].ravel()
        run_starts = find_run_starts(flat)
        run_indices = flat[run_starts]
        steps = np.diff(levels[run_indices])
        is_transition = (steps[:-1] * steps[1:] > 0) & (np.diff(run_starts)[1:] <= _MAX_TRANSITION_WIDTH)
        run_counts += count_values(run_indices, len(levels))
        transition_counts += count_values(run_indices[1:-1][is_transition], len(levels))
    return [int(level) for level in levels[transition_counts > 0.6 * run_counts]]


def remove_blends(indices: np.ndarray, analysis: MaskAnalysis, is_lossy: bool) -> np.ndarray:
    """Return a mask's unsigned `indices` (H, W), with each blend replaced by a principal value."""
    principal = analysis.principal_indices
    coordinates = analysis.rgb
    if is_lossy:  # JPEG keeps brightness at full resolution, and color at half
        coordinates = np.column_stack([coordinates, 4 * coordinates @ _LUMA_WEIGHTS])
    nearest = principal[np.linalg.norm(coordinates[:, None] - coordinates[principal], axis=2).argmin(axis=1)]
    nearest_indices = nearest.astype(indices.dtype)[indices]
    if len(principal) <= 2:
        return nearest_indices
    # A blend of two classes may be nearest to a third, but such pixels are not interior.
    is_close = np.linalg.norm(analysis.rgb - analysis.rgb[nearest], axis=1) <= LOSSY_TOLERANCE
    is_thin = analysis.interior_counts <= analysis.pixel_counts * _MIN_INTERIOR_FRACTION
    is_stroke = np.isin(np.arange(len(coordinates)), principal) & is_thin
    is_reliable = (is_close[indices] & find_interior_pixels(nearest_indices)) | is_stroke[indices]
    return fill_from_neighbors(indices, nearest_indices, is_reliable, coordinates)


def fill_from_neighbors(
    indices: np.ndarray, assigned_indices: np.ndarray, is_reliable: np.ndarray, coordinates: np.ndarray
) -> np.ndarray:
    """Return `assigned_indices`, with each unreliable pixel set to the most similar reliable one nearby.

    `indices` (the stored values) and `assigned_indices` are unsigned (H, W), and `is_reliable` is bool (H, W).
    Similarity is the distance between the values' float32 `coordinates` (K, D).
    """
    height, width = indices.shape
    ys, xs = np.nonzero(~is_reliable)
    own_coordinates = coordinates[indices[ys, xs]]
    best_indices = assigned_indices[ys, xs]
    best_distances = np.full(len(ys), np.inf, np.float32)
    offsets = itertools.product(range(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1), repeat=2)
    for dy, dx in sorted(offsets, key=np.linalg.norm):
        neighbors = np.clip(ys + dy, 0, height - 1), np.clip(xs + dx, 0, width - 1)
        distances = np.square(coordinates[assigned_indices[neighbors]] - own_coordinates).sum(axis=1)
        distances = np.where(is_reliable[neighbors], distances, np.inf)
        best_indices = np.where(distances < best_distances, assigned_indices[neighbors], best_indices)
        best_distances = np.minimum(distances, best_distances)
    filled = assigned_indices.copy()
    filled[ys, xs] = best_indices
    return filled

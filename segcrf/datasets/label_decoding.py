"""Translate a mask's values to labels, by a data set's legend."""

import numpy as np

from segcrf.datasets.blends import LOSSY_TOLERANCE, analyze_mask, fill_from_neighbors, remove_blends
from segcrf.io.colors import TRANSPARENT, compute_color_distances
from segcrf.io.legend import Legend, MaskEncoding
from segcrf.io.masks import MaskValue, RawMask
from segcrf.runtime.limits import UNLABELED

LOSSLESS_TOLERANCE = 6.0
"""The RGB distance by which rounding, as in a color profile's conversion, shifts a color in a lossless file."""

_MAX_STRAY_FRACTION = 1e-3
_UNKNOWN = -1


def is_stray(pixel_count: np.ndarray | int, interior_count: np.ndarray | int, mask_size: int) -> np.ndarray | bool:
    """Return whether a value has only a few scattered pixels. The counts are integers, or int64 arrays (K,)."""
    return (interior_count == 0) & (pixel_count <= max(_MAX_STRAY_FRACTION * mask_size, 10))


def look_up_labels(
    legend: Legend, values: list[MaskValue], pixel_counts: list[int], is_lossy: bool
) -> list[int | None]:
    """Return the label of each of one mask's `values`, or None, in the encoding that explains most of its pixels."""
    color_tolerance = LOSSY_TOLERANCE if is_lossy else LOSSLESS_TOLERANCE
    labels_by_encoding: dict[MaskEncoding, list[int | None]] = {
        "value": [_look_up_integer(legend, value, is_lossy) for value in values],
        "colour": [_look_up_color(legend, value, color_tolerance) for value in values],
        "name": [_look_up_name(legend, value) for value in values],
    }

    def count_explained_pixels(labels: list[int | None]) -> int:
        return sum(count for label, count in zip(labels, pixel_counts, strict=True) if label is not None)

    main_labels = labels_by_encoding.pop(legend.encoding)
    labels = max([main_labels, *labels_by_encoding.values()], key=count_explained_pixels)
    for index, value in enumerate(values):
        if value.is_nodata:
            labels[index] = legend.label_by_name.get(value.name or "", UNLABELED)
    return [legend.default_label if label is None else label for label in labels]


def _look_up_integer(legend: Legend, value: MaskValue, is_lossy: bool) -> int | None:
    integer = value.value
    if value.color == TRANSPARENT and (integer is None or integer < 0):
        return legend.label_by_color.get(TRANSPARENT)
    if integer is None:
        return None
    if is_lossy:
        candidates = ((abs(known - integer), label) for known, label in legend.label_by_value.items())
        distance, label = min(candidates, default=(255, 0))
        return label if distance <= LOSSY_TOLERANCE / 2 else None
    return legend.label_by_value.get(integer, UNLABELED if integer < 0 else None)


def _look_up_color(legend: Legend, value: MaskValue, tolerance: float) -> int | None:
    if value.color is None:
        return None
    if value.color in legend.label_by_color or value.color == TRANSPARENT:
        return legend.label_by_color.get(value.color)
    if tolerance == LOSSLESS_TOLERANCE and value.is_plain_integer and value.color < 0x101010:
        return None  # a class index, not an inexact black
    colors = [color for color in legend.label_by_color if color != TRANSPARENT]
    distances = compute_color_distances(colors, value.color)
    return legend.label_by_color[colors[distances.argmin()]] if (distances <= tolerance).any() else None


def _look_up_name(legend: Legend, value: MaskValue) -> int | None:
    if value.name is not None:
        return None if value.is_nodata else legend.label_by_name.get(value.name)
    return UNLABELED if _look_up_integer(legend, value, is_lossy=False) == UNLABELED else None


def decode_labels(legend: Legend, mask: RawMask) -> np.ndarray:
    """Return uint8 (H, W). Blends and stray pixels take a neighbor's label; other unknown values are unlabeled."""
    analysis = analyze_mask(mask)
    principal = analysis.principal_indices
    principal_values = [mask.values[index] for index in principal]
    labels = look_up_labels(legend, principal_values, analysis.pixel_counts[principal].tolist(), mask.is_lossy)
    label_by_index = np.full(len(mask.values), _UNKNOWN)
    label_by_index[principal] = [_UNKNOWN if label is None else label for label in labels]
    indices = mask.indices
    is_stray_value = is_stray(analysis.pixel_counts, analysis.interior_counts, indices.size) & (
        label_by_index == _UNKNOWN
    )
    if analysis.has_blends:
        indices = remove_blends(indices, analysis, mask.is_lossy)
    elif is_stray_value.any():
        indices = fill_from_neighbors(indices, indices, ~is_stray_value[indices], analysis.rgb)
    return np.where(label_by_index == _UNKNOWN, UNLABELED, label_by_index).astype(np.uint8)[indices]

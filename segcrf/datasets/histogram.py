"""The values of all the masks in a set, and how to write them in messages."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from segcrf.datasets.blends import LOSSY_TOLERANCE
from segcrf.datasets.label_decoding import LOSSLESS_TOLERANCE, is_stray
from segcrf.datasets.statistics import MaskStatistics
from segcrf.io.colors import GRAY_STEP, TRANSPARENT, compute_color_distances, format_color
from segcrf.io.masks import MaskValue
from segcrf.runtime.limits import MAX_CLASSES

SATURATED_VALUES = (65535, 255)
"""White in 16 and 8 bits: the brightest class among gray levels, and unlabeled among class indices."""

MAX_DARK_INDEX = 31
"""A color no brighter than this is too dark to have been chosen for display, so it stores a class index."""

_MIN_CANVAS_FRACTION = 0.9


class MaskValueHistogram:
    """The pixel counts of each value in `masks`, which are keyed by a name for messages.

    `values` lists the candidates for classes, without nodata, stray pixels and inexact copies of other colors. Those
    from lossless files come first, and then the more frequent ones. `volume_names` has the stack or scene of
    each mask that is only a part of one.
    """

    def __init__(self, masks: Mapping[str, MaskStatistics], volume_names: Mapping[str, str] | None = None) -> None:
        self.masks = masks
        self.volume_names = volume_names or {}
        self.pixel_counts: Counter[MaskValue] = Counter()
        self.interior_counts: Counter[MaskValue] = Counter()
        candidates = set()
        lossless_values = set()
        for mask in masks.values():
            for value, pixel_count, interior_count in mask.value_counts:
                self.pixel_counts[value] += pixel_count
                self.interior_counts[value] += interior_count
                if not (value.is_nodata or is_stray(pixel_count, interior_count, mask.pixel_count)):
                    candidates.add(value)
                if not mask.is_lossy:
                    lossless_values.add(value)
        # An index next to another class's is a class, however few pixels it has.
        integers = {value.value for value in candidates} | {0}
        for value in lossless_values:
            if value.value is not None and {value.value - 1, value.value + 1} & integers:
                candidates.add(value)
        if self._are_index_strokes(lossless_values):
            candidates |= {value for value in lossless_values if not value.is_nodata}

        self.index_by_color = _find_single_channel_indices(candidates)
        self.values: list[MaskValue] = []
        for value in sorted(candidates, key=lambda v: (v not in lossless_values, -self.pixel_counts[v], repr(v))):
            if value not in lossless_values:
                is_copy = self._is_near_listed_color(value, LOSSY_TOLERANCE)
            else:
                is_exact = value.value is not None or bool(self.index_by_color)
                is_copy = not is_exact and self._is_near_listed_color(value, LOSSLESS_TOLERANCE)
            if not is_copy:
                self.values.append(value)

    def _are_index_strokes(self, lossless_values: set[MaskValue]) -> bool:
        """Return whether the masks are a mostly empty canvas with class indices, where even a click counts."""
        is_index = [value.value in (*range(MAX_DARK_INDEX + 1), *SATURATED_VALUES) for value in self.pixel_counts]
        canvas_count = max(self.pixel_counts.values(), default=0)
        is_mostly_empty = canvas_count >= _MIN_CANVAS_FRACTION * self.pixel_counts.total()
        return all(is_index) and lossless_values == self.pixel_counts.keys() and is_mostly_empty

    def _is_near_listed_color(self, value: MaskValue, tolerance: float) -> bool:
        if value.color is None or value.color == TRANSPARENT or len(self.values) > MAX_CLASSES + 1:
            return False
        colors = {other.color for other in self.values if other.color is not None} - {TRANSPARENT, value.color}
        return bool((compute_color_distances(list(colors), value.color) <= tolerance).any())

    @cached_property
    def is_color_coded(self) -> bool:
        """Whether the masks have true colors, or palettes that give one color different indices in different files."""
        if any(value.value is None and value.color not in (None, TRANSPARENT) for value in self.values):
            return True
        entries = [value for value in self.values if value.value is not None and not value.is_plain_integer]
        if entries and all(value.color is not None and value.color % GRAY_STEP == 0 for value in self.values):
            entries = self.values  # gray palettes are compared with the grayscale masks too
        color_count = len({value.color for value in entries})
        index_count = len({value.value for value in entries})
        return max(color_count, index_count) < len(entries)

    @property
    def is_one_based(self) -> bool:
        return all(mask.is_one_based for mask in self.masks.values())

    def occur_together(self, first: Iterable[MaskValue], second: Iterable[MaskValue]) -> bool:
        """Return whether any one mask has a value from `first` and a value from `second`."""
        first = set(first)
        second = set(second)
        for mask in self.masks.values():
            if not (first.isdisjoint(mask.values) or second.isdisjoint(mask.values)):
                return True
        return False

    def find_mask_with_most_values(self) -> str:
        return max(self.masks, key=lambda name: len(self.masks[name].value_counts))


def _find_single_channel_indices(values: set[MaskValue]) -> dict[int, int]:
    """Return each color's class index if the masks keep indices in one RGB channel, and 0 in the others."""
    colors = [value.color for value in values if value.value is None and value.color and value.color > 0]
    for shift in (16, 8, 0):
        index_by_color = {color: color >> shift for color in colors if color == color & (255 << shift)}
        if colors and len(index_by_color) == len(colors) and min(index_by_color.values()) <= MAX_DARK_INDEX:
            return index_by_color | {0: 0}
    return {}


def list_integers(values: Iterable[MaskValue]) -> list[int]:
    """Return the distinct non-negative integers of `values`, sorted."""
    return sorted({value.value for value in values if value.value is not None and value.value >= 0})


def are_gray_levels(integers: Sequence[int], class_count: int = 0) -> bool:
    """Return whether sorted `integers` are spread out for display, as 0, 127, 255, rather than class indices."""
    unsaturated = [integer for integer in integers if integer not in SATURATED_VALUES]
    return len(unsaturated) > 1 and bool(np.diff(integers).min() >= 5) and unsaturated[-1] >= max(class_count, 40)


def format_mask_value(value: MaskValue, prefer_color: bool) -> str:
    """Format `value` as a TOML value."""
    if value.color is not None and (prefer_color or value.value is None):
        return f'"{format_color(value.color)}"'
    return json.dumps(value.name, ensure_ascii=False) if value.name else str(value.value)


def format_class_options(classes: Mapping[str, int | list[int]], histogram: MaskValueHistogram) -> str:
    """Return the options that give each class its integers, and leave the masks' other integers unlabeled."""
    entries = [f"{json.dumps(name, ensure_ascii=False)}={integers}" for name, integers in classes.items()]
    options = "--set " + shlex.quote(f"data.classes={{{', '.join(entries)}}}")
    assigned = set(np.hstack(list(classes.values())).tolist())
    if unassigned := [integer for integer in list_integers(histogram.values) if integer not in assigned]:
        options += f" --set 'data.unlabelled={unassigned}'"
    return options


def format_description_template(histogram: MaskValueHistogram) -> str:
    """Return instructions for a TOML description, with a line for each of the masks' values."""
    pixel_counts: Counter[str] = Counter()
    for value in histogram.values:
        if value.color != TRANSPARENT:
            pixel_counts[format_mask_value(value, histogram.is_color_coded)] += histogram.pixel_counts[value]
    lines = [
        "Write a TOML file in the data set's directory. Pass it as DATASET, or to `score` and `tune` as --classes.",
        "Name each class in it, in the order of your choice, and move the values of no class to `unlabelled`:",
        "  unlabelled = []",
        "  [classes]",
    ]
    total = histogram.pixel_counts.total()
    for index, (text, pixel_count) in enumerate(pixel_counts.most_common(30)):
        lines.append(f"  name{index} = {text}  # {pixel_count / total:.1%} of the pixels")
    return "\n".join(lines)

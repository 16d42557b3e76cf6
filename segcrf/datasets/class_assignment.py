"""Assign the masks' values to classes, where the declaration does not. See `legend_inference` for the whole rule."""

import re

from segcrf.datasets.classes import ClassDeclaration, is_unlabeled_name, matches_any
from segcrf.datasets.histogram import (
    MAX_DARK_INDEX,
    SATURATED_VALUES,
    MaskValueHistogram,
    are_gray_levels,
    format_class_options,
    format_description_template,
    list_integers,
)
from segcrf.io.colors import BLACK, TRANSPARENT, format_color, get_voc_color
from segcrf.io.masks import MaskValue, create_nodata_value
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_CLASSES

type Classes = dict[str, list[MaskValue]]
"""The mask values of each class, in the order of the labels."""

_NAME_OF_ZERO = re.compile(r"_*(back ?ground|bg|none|no ?data|unknown|unclassified|empty|class 0)_*", re.IGNORECASE)


def assign_classes(histogram: MaskValueHistogram, declaration: ClassDeclaration) -> tuple[Classes, list[MaskValue]]:
    """Return the classes, and the values that are unlabeled."""
    unlabeled = list(declaration.unlabelled or [])
    values = [value for value in histogram.values if value.color != TRANSPARENT and not matches_any(value, unlabeled)]
    has_transparency = any(value.color == TRANSPARENT for value in histogram.values)
    if has_transparency and not matches_any(MaskValue(0, BLACK), [*unlabeled, *histogram.values]):
        values.append(MaskValue(None if histogram.is_color_coded else 0, BLACK))

    if declaration.has_values:
        classes = dict(declaration.classes)
    elif any(value.name for value in histogram.values):
        classes = _assign_names(histogram, declaration)
    elif histogram.is_color_coded:
        classes = _assign_colors(histogram, values, declaration)
    else:
        classes, unlabeled = _assign_integers(histogram, values, declaration)

    for name, class_values in list(classes.items()):
        if is_unlabeled_name(name) or (class_values and all(matches_any(value, unlabeled) for value in class_values)):
            unlabeled += classes.pop(name)
    return classes, unlabeled


def _assign_names(histogram: MaskValueHistogram, declaration: ClassDeclaration) -> Classes:
    """Make a class of each shape name. The background has the integer 0, and comes first unless it is declared."""
    names = list(declaration.classes)
    if not names:
        shape_names = {value.name for value in histogram.pixel_counts if value.name and not value.is_nodata}
        names = sorted(shape_names - {"background"})
    if "background" not in names:
        names.insert(0, "background")
    return {name: [MaskValue(0 if name == "background" else None, name=name)] for name in names}


def _assign_integers(
    histogram: MaskValueHistogram, values: list[MaskValue], declaration: ClassDeclaration
) -> tuple[Classes, list[MaskValue]]:
    """Return the classes of binary masks, gray levels or class indices, and the unlabeled values."""
    names = list(declaration.classes)
    unlabeled = list(declaration.unlabelled or [])
    integers = list_integers(values)
    indices = [integer for integer in integers if integer not in SATURATED_VALUES]
    if indices != integers and indices in ([0], [0, 1]) and len(names) in (0, 2):
        ones = [value for value in values if value.value == 1]
        if not histogram.occur_together(ones, [value for value in values if value.value in SATURATED_VALUES]):
            background, foreground = names or ("background", "foreground")
            return {background: [MaskValue(0)], foreground: [MaskValue(v) for v in reversed(integers[1:])]}, unlabeled

    has_gray_levels = are_gray_levels(integers, len(names))
    if not has_gray_levels and declaration.unlabelled != []:
        integers = indices
        unlabeled += [MaskValue(integer) for integer in SATURATED_VALUES]
    is_zero_unlabeled = matches_any(MaskValue(0, BLACK), unlabeled)
    if not names:
        # Small indices keep their numbers as labels, even where no mask has some of them.
        if integers and integers[-1] < min(2 * len(integers) + 8, MAX_CLASSES):
            is_zero_reserved = histogram.is_one_based or create_nodata_value(0) in histogram.pixel_counts
            starts_at_one = is_zero_unlabeled or (is_zero_reserved and integers[0] > 0)
            integers = list(range(1 if starts_at_one else 0, integers[-1] + 1))
        names = [f"class {integer}" for integer in integers]
    elif not (has_gray_levels and len(integers) == len(names)):
        first_index = _find_first_index(histogram, integers, declaration)
        integers = list(range(first_index, first_index + len(names)))
    return {name: [MaskValue(integer)] for name, integer in zip(names, integers, strict=True)}, unlabeled


def _find_first_index(histogram: MaskValueHistogram, integers: list[int], declaration: ClassDeclaration) -> int:
    """Return the value of the first declared name, 0 or 1, given the sorted `integers` that are not unlabeled."""
    names = list(declaration.classes)
    if not integers or integers[0] == 0 or integers[-1] > len(names):
        return 0
    if integers[-1] == len(names) or histogram.is_one_based:
        return 1
    if _NAME_OF_ZERO.fullmatch(names[0]) or is_unlabeled_name(names[0]):
        return 0
    from_zero, from_one = (
        format_class_options({name: index for index, name in enumerate(names, start)}, histogram) for start in (0, 1)
    )
    raise SegcrfError(
        f"{declaration.source} has {len(names)} names, and the masks' classes are {format_list(integers, 10)}, so "
        f"the names may be numbered from 0 or from 1. Write each value before its name, or pass one of these.\n"
        f"If {names[0]} is 0: {from_zero}\nIf {names[0]} is 1: {from_one}"
    )


def _assign_colors(histogram: MaskValueHistogram, values: list[MaskValue], declaration: ClassDeclaration) -> Classes:
    """Make a class of each color. Names, and index masks in the same set, need an index for each color."""
    indices = set()
    color_set = set()
    for value in values:
        if value.is_plain_integer and value.value and (value.value <= MAX_DARK_INDEX or value.color is None):
            indices.add(value.value)
        elif value.color is not None:
            color_set.add(value.color)
    colors = sorted(color_set)
    index_by_color = _find_color_indices(histogram, colors, len(declaration.classes))
    if not (declaration.classes or indices):
        if index_by_color:
            colors.sort(key=index_by_color.__getitem__)
        return {format_color(color): [MaskValue(color=color)] for color in colors}
    if index_by_color is None:
        reason = "some masks hold indices and others colors, and no palette links the two"
        if declaration.classes:
            reason = f"{declaration.source} names the classes but not their colors"
        raise SegcrfError(f"Cannot tell which color is which class: {reason}. {format_description_template(histogram)}")
    color_by_index = {index: color for color, index in index_by_color.items()}
    class_count = max([*(index_by_color[color] for color in colors), *indices]) + 1
    names = list(declaration.classes) or [f"class {index}" for index in range(min(class_count, MAX_CLASSES + 1))]
    return {name: [MaskValue(index, color_by_index.get(index))] for index, name in enumerate(names)}


def _find_color_indices(histogram: MaskValueHistogram, colors: list[int], class_count: int) -> dict[int, int] | None:
    """Return the first table that has an index for all the sorted `colors`."""
    entries = set()
    for value in histogram.values:
        if value.value is not None and value.color is not None and not value.is_plain_integer:
            entries.add((value.color, value.value))
    palette = dict(entries)
    if not len(entries) == len(palette) == len(set(palette.values())):  # the masks' palettes disagree
        palette = {}
    if 0 not in palette.values():
        palette[BLACK] = 0
    voc_index_count = min(max(class_count, len(colors) + 2), 256)
    tables = [histogram.index_by_color, palette, {get_voc_color(index): index for index in range(voc_index_count)}]
    if len(colors) == 2 and colors[0] == BLACK:
        tables.append({BLACK: 0, colors[1]: 1})
    return next((table for table in tables if table and set(colors) <= table.keys()), None)

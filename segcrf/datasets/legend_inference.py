"""`infer_legend` decides what the values of a set of masks mean, for `init`, `refine`, `tune` and `score`."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from segcrf.datasets import ambiguities
from segcrf.datasets.class_assignment import Classes, assign_classes
from segcrf.datasets.classes import ClassDeclaration, matches_any
from segcrf.datasets.histogram import SATURATED_VALUES, MaskValueHistogram, format_mask_value, list_integers
from segcrf.datasets.statistics import MaskStatistics
from segcrf.io.colors import BLACK, TRANSPARENT, get_display_color
from segcrf.io.legend import Legend, MaskEncoding
from segcrf.io.masks import MaskValue, create_nodata_value
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_CLASSES, UNLABELED


def infer_legend(
    masks: Mapping[str, MaskStatistics],
    declaration: ClassDeclaration,
    instances: bool | None,
    is_painted: bool = False,
    volume_names: Mapping[str, str] | None = None,
) -> tuple[Legend, list[str]]:
    """Return the legend of `masks`, which are keyed by a name for messages, and notes for the user.

    `instances` is the setting ``data.instances``. If the masks are ambiguous, the error names the option that decides.
    `is_painted` is true for the file of ``--labels``, in which 0 is often a brush's empty canvas. `volume_names` has
    the stack or scene of each mask that is only a part of one.
    """
    histogram = MaskValueHistogram(masks, volume_names)
    if instances:
        return _create_instance_legend(declaration), []
    if instances is None or histogram.is_color_coded:
        ambiguities.check_photographs(histogram)
    has_shape_names = any(value.name for value in histogram.values)
    if not (declaration.has_values or has_shape_names or histogram.is_color_coded):
        ambiguities.check_interpolation(histogram, declaration)
        ambiguities.check_rounded_gray_levels(histogram, declaration)
    if instances is None and not (declaration.classes or has_shape_names):
        ambiguities.check_instance_ids(histogram)

    if is_painted and not declaration.unlabelled and _is_zero_undeclared(histogram, declaration):
        declaration = replace(declaration, unlabelled=[_get_zero(histogram)])
    classes, unlabeled = assign_classes(histogram, declaration)
    if is_painted and not declaration.classes:  # no other file could hold the indices that this one skips
        classes = {name: values for name, values in classes.items() if _has_pixels(histogram, values)}
    _check_class_count(histogram, classes, declaration)
    legend = _create_legend(histogram, classes, unlabeled, declaration)
    notes = ambiguities.check_undeclared_values(histogram, legend, declaration)
    may_have_scribbles = declaration.unlabelled is None and not declaration.classes
    if may_have_scribbles and ambiguities.check_scribbles(histogram, legend, is_painted):
        zero = _get_zero(histogram)
        classes = {name: values for name, values in classes.items() if not matches_any(zero, values)}
        legend = _create_legend(histogram, classes, [*unlabeled, zero], declaration)
        notes.append(
            "The labels are brush strokes, so the pixels between them are unlabeled. If those are a background class, "
            "pass --set 'data.unlabelled=[]'."
        )
    return legend, notes


def _has_pixels(histogram: MaskValueHistogram, class_values: list[MaskValue]) -> bool:
    """Transparent pixels may count as 0 or black."""
    values = [MaskValue(0, BLACK) if value.color == TRANSPARENT else value for value in histogram.values]
    return any(matches_any(value, class_values) for value in values)


def _get_zero(histogram: MaskValueHistogram) -> MaskValue:
    """Return the value of an empty canvas: black among colors, and otherwise 0."""
    return MaskValue(color=BLACK) if histogram.is_color_coded else MaskValue(0)


def _is_zero_undeclared(histogram: MaskValueHistogram, declaration: ClassDeclaration) -> bool:
    """Return whether the masks hold 0, and the declared classes are all taken by the other values."""
    zeros = [value for value in histogram.values if value.value == 0 or value.color in (BLACK, TRANSPARENT)]
    if not zeros or not declaration.classes:
        return False
    if declaration.has_values:
        return not any(matches_any(MaskValue(0, BLACK), values) for values in declaration.classes.values())
    return list_integers(histogram.values) == list(range(len(declaration.classes) + 1))


def _create_instance_legend(declaration: ClassDeclaration) -> Legend:
    """Return a legend in which 0 is the background, and every other value is one class."""
    if len(declaration.classes) not in (0, 2):
        raise SegcrfError("With data.instances = true there are two classes: name the background, then the object.")
    unlabeled = declaration.unlabelled or []
    return Legend(
        names=list(declaration.classes) or ["background", "object"],
        colors=[BLACK, get_display_color(1)],
        values=[0, 1],
        encoding="value",
        label_by_value={0: 0} | {value.value: UNLABELED for value in unlabeled if value.value is not None},
        label_by_color={BLACK: 0, TRANSPARENT: 0}
        | {value.color: UNLABELED for value in unlabeled if value.color is not None},
        label_by_name={},
        default_label=1,
    )


def _check_class_count(histogram: MaskValueHistogram, classes: Classes, declaration: ClassDeclaration) -> None:
    if len(classes) > MAX_CLASSES and declaration.classes:
        raise SegcrfError(f"{declaration.source} has {len(classes)} classes; the limit is {MAX_CLASSES}. Merge some.")
    if len(classes) > MAX_CLASSES:
        raise SegcrfError(
            f"The masks hold more than {MAX_CLASSES} classes, which is the limit; "
            f"{histogram.find_mask_with_most_values()} has the most. If they number objects rather than classes, "
            "pass --set data.instances=true; if they are blurred, list the classes in data.classes."
        )
    has_nodata = any(value.is_nodata for value in histogram.pixel_counts)
    if has_nodata and len(histogram.values) < 2 and not declaration.has_values:
        raise SegcrfError(
            "The masks hold fewer than two classes besides nodata, which is unlabeled. If the nodata value is a class, "
            "declare it, as in --set 'data.classes={background=0, object=1}'."
        )
    if len(classes) < 2:
        message = (
            f"At least two classes are needed, but the masks hold only {format_list(classes) or 'unlabeled pixels'}."
        )
        if any(mask.is_lossy for mask in histogram.masks.values()):
            message += " JPEG cannot keep class indices apart: save masks as PNG."
        raise SegcrfError(message)


def _create_legend(
    histogram: MaskValueHistogram, classes: Classes, unlabeled: list[MaskValue], declaration: ClassDeclaration
) -> Legend:
    label_by_value, label_by_color, label_by_name = _create_label_tables(classes, declaration.source)
    encoding: MaskEncoding = "value"
    if label_by_name:
        encoding = "name"
    elif label_by_color and (histogram.is_color_coded or not label_by_value):
        encoding = "colour"

    if declaration.has_values:  # an explicit class takes precedence over a file's nodata tag
        for integer, label in label_by_value.items():
            if (nodata := create_nodata_value(integer)) in histogram.pixel_counts:
                label_by_name[nodata.name] = label
    if encoding == "colour" and not label_by_value:  # index masks, such as predictions, hold the labels
        label_by_value = {label: label for label in [*range(len(classes)), UNLABELED]}
    elif encoding == "value" and declaration.unlabelled is None:
        for integer in SATURATED_VALUES:
            label_by_value.setdefault(integer, UNLABELED)
    for value in unlabeled:
        if value.value is not None and not (encoding == "colour" and value.value in label_by_value):
            label_by_value[value.value] = UNLABELED
        if value.color is not None:
            label_by_color[value.color] = UNLABELED
        if value.name is not None:
            label_by_name[value.name] = UNLABELED
    # Declaring 0 or black unlabeled covers both.
    if encoding == "colour" and label_by_value.get(0) == 0 and matches_any(MaskValue(0), unlabeled):
        label_by_color[BLACK] = UNLABELED
    if encoding == "value" and matches_any(MaskValue(color=BLACK), unlabeled):
        label_by_value[0] = UNLABELED

    # Transparent pixels are unlabeled if any mask has both black and transparent pixels, and otherwise count as black.
    transparent_values = [value for value in histogram.values if value.color == TRANSPARENT]
    if histogram.occur_together(transparent_values, [value for value in histogram.values if value.color == BLACK]):
        label_by_color[TRANSPARENT] = UNLABELED
    else:
        label_by_color[TRANSPARENT] = (label_by_color if encoding == "colour" else label_by_value).get(0, UNLABELED)

    integers = _list_class_integers(classes)
    return Legend(
        names=list(classes),
        colors=_list_class_colors(classes, integers, histogram.values if encoding == "value" else []),
        values=integers,
        encoding=encoding,
        label_by_value=label_by_value,
        label_by_color=label_by_color,
        label_by_name=label_by_name,
        default_label=None,
    )


def _create_label_tables(classes: Classes, source: str) -> tuple[dict, dict, dict]:
    """Return the label of each integer, of each color and of each name."""
    tables: tuple[dict, dict, dict] = {}, {}, {}
    for label, (name, values) in enumerate(classes.items()):
        for value in values:
            for table, key in zip(tables, value, strict=True):
                if key is not None and table.setdefault(key, label) != label:
                    raise SegcrfError(
                        f"{source} gives {list(classes)[table[key]]} and {name} the same value, "
                        f"{format_mask_value(value, table is tables[1])}. Change one."
                    )
    return tables


def _list_class_integers(classes: Classes) -> list[int]:
    """Return the value of each class in index masks: its own, or else the lowest one that is free."""
    own_integers = [next((v.value for v in values if v.value is not None), None) for values in classes.values()]
    free_integers = (integer for integer in itertools.count() if integer not in own_integers)
    return [next(free_integers) if integer is None else integer for integer in own_integers]


def _list_class_colors(classes: Classes, integers: list[int], mask_values: list[MaskValue]) -> list[int]:
    """Return the color of each class: its own, or that of its integer in the masks' palettes, or a default."""
    palette = {v.value: v.color for v in reversed(mask_values) if not v.is_plain_integer and v.color != TRANSPARENT}
    colors = []
    for label, (values, integer) in enumerate(zip(classes.values(), integers, strict=True)):
        color = next((value.color for value in values if value.color is not None), palette.get(integer))
        colors.append(get_display_color(label) if color is None else color)
    return colors

"""Checks that stop where the masks have two meanings. Each error names the option that decides."""

import itertools
import math
from collections import Counter

from segcrf.datasets.classes import ClassDeclaration, matches_any
from segcrf.datasets.histogram import (
    SATURATED_VALUES,
    MaskValueHistogram,
    format_class_options,
    format_description_template,
    format_mask_value,
    list_integers,
)
from segcrf.datasets.label_decoding import is_stray, look_up_labels
from segcrf.io.colors import BLACK, TRANSPARENT
from segcrf.io.legend import Legend
from segcrf.io.masks import MaskValue
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import UNLABELED

_MAX_UNDECLARED_COLOR_FRACTION = 0.01
"""The fraction of all pixels that an undeclared color may have and still count as unlabeled."""
_MAX_ROUNDING_ERROR = 2
_MIN_GRAY_LEVEL_STEP = 16


def check_photographs(histogram: MaskValueHistogram) -> None:
    """Stop if a mask contains a photograph."""
    for name, mask in histogram.masks.items():
        if mask.has_photograph:
            raise SegcrfError(
                f"The mask {name} looks like a photograph, or like labels painted on top of one. Export the labels "
                "alone, on a plain or transparent background. If the file is no mask, select the masks with data.masks."
            )


def check_interpolation(histogram: MaskValueHistogram, declaration: ClassDeclaration) -> None:
    """Stop if some integers occur only in narrow bands between a lower and a higher one."""
    pixel_counts: Counter[int | None] = Counter()
    transition_counts: Counter[int | None] = Counter()
    for mask in histogram.masks.values():
        for value, pixel_count, _ in mask.value_counts:
            pixel_counts[value.value] += pixel_count
            if value.value in mask.transition_values:
                transition_counts[value.value] += pixel_count
    integers = list_integers(histogram.values)
    transitions = [integer for integer in integers if transition_counts[integer] > 0.8 * pixel_counts[integer]]
    transitions = [
        integer for integer in transitions if not matches_any(MaskValue(integer), declaration.unlabelled or [])
    ]
    # One named class between two others is an outline.
    if len(transitions) > (1 if len(declaration.classes) >= len(set(integers) - {*SATURATED_VALUES}) else 0):
        integers = [integer for integer in integers if integer not in SATURATED_VALUES]
        names = dict(enumerate(declaration.classes))
        classes = {names.get(integer, f"class {integer}"): integer for integer in integers}
        raise SegcrfError(
            f"The mask values {format_list(transitions, 10)} occur only in narrow bands between other values, as if "
            "the masks were resized with interpolation. Resize the originals with nearest-neighbor interpolation, or "
            f"pass --set 'data.unlabelled={transitions}'. If each value is a class, pass "
            f"{format_class_options(classes, histogram)}"
        )


def check_rounded_gray_levels(histogram: MaskValueHistogram, declaration: ClassDeclaration) -> None:
    """Stop if widely spaced gray levels have near copies, as in 0, 127, 128, 255."""
    values = [value for value in histogram.values if not matches_any(value, declaration.unlabelled or [])]
    integers = list_integers(values)
    clusters: list[list[int]] = []
    for integer in integers:
        if clusters and integer - clusters[-1][0] <= _MAX_ROUNDING_ERROR:
            clusters[-1].append(integer)
        else:
            clusters.append([integer])
    steps = [upper[0] - lower[-1] for lower, upper in itertools.pairwise(clusters)]
    has_bright_level = any(integer >= _MIN_GRAY_LEVEL_STEP and integer not in SATURATED_VALUES for integer in integers)
    if min(steps, default=0) < _MIN_GRAY_LEVEL_STEP or not has_bright_level:
        return
    for cluster in (cluster for cluster in clusters if len(cluster) > 1):
        # Two values in one mask are two classes, unless that leaves open whether white is a class too.
        is_white_ambiguous = cluster[0] >= _MIN_GRAY_LEVEL_STEP and integers[-1] in SATURATED_VALUES
        first, second = ([value for value in values if value.value == integer] for integer in cluster[:2])
        if is_white_ambiguous or not histogram.occur_together(first, second):
            names = list(declaration.classes)
            if len(names) != len(clusters):
                names = [f"class {levels[0]}" for levels in clusters]
            raise SegcrfError(
                f"The masks hold the gray levels {cluster[0]} and {cluster[1]}, which may be one class, rounded "
                f"differently. If so, pass {format_class_options(dict(zip(names, clusters, strict=True)), histogram)}"
                "\nIf they are two classes, give each its own entry in that option."
            )


def check_instance_ids(histogram: MaskValueHistogram) -> None:
    """Stop if the masks number objects: from 1 to n in each mask, or with numbers that no other mask has."""
    ids_by_file: dict[str, set[MaskValue]] = {}
    for name, mask in histogram.masks.items():
        if ids := {value for value in mask.values if value.value != 0 and value.color != BLACK and not value.is_nodata}:
            ids_by_file.setdefault(histogram.volume_names.get(name, name), set()).update(ids)
    id_sets = list(ids_by_file.values())
    if not id_sets:
        return
    set_sizes = Counter(len(ids) for ids in id_sets)
    has_varied_sizes = len(set_sizes) >= 3 and max(set_sizes.values()) <= 0.7 * len(id_sets)
    min_object_count = 12
    if has_varied_sizes:
        min_object_count = 3 if len(id_sets) >= 6 else 5
    consecutive_count = sum({value.value for value in ids} == set(range(1, len(ids) + 1)) for ids in id_sets)
    are_consecutive = max(set_sizes) >= min_object_count and consecutive_count >= 0.9 * len(id_sets)

    candidates = set(histogram.values)
    mask_counts = Counter(value for ids in id_sets for value in ids & candidates)
    unique_count = list(mask_counts.values()).count(1)
    are_unique = len(mask_counts) >= 12 and len(id_sets) > 1 and unique_count > 0.8 * len(mask_counts)
    if are_consecutive or are_unique:
        raise SegcrfError(
            f"The masks, such as {histogram.find_mask_with_most_values()}, seem to number objects (instance ids) "
            "rather than classes. Pass --set data.instances=true to learn object against background, or "
            "--set data.instances=false if each number is a class."
        )


def check_scribbles(histogram: MaskValueHistogram, legend: Legend, is_painted: bool) -> bool:
    """Stop if several classes are thin or sparse strokes on 0, which may then be background or unlabeled.

    Return whether 0 is plainly a brush's empty canvas: if the masks are `is_painted` and the strokes thin and sparse.
    """
    stroke_labels = set()
    stroke_area = 0
    boundary_area = 0
    has_zero = False
    for value in histogram.values:
        (label,) = look_up_labels(legend, [value], [1], is_lossy=False)
        if label == UNLABELED:
            return False
        if value.value == 0 or value.color in (BLACK, TRANSPARENT):
            has_zero = True
        elif label is not None:
            stroke_labels.add(label)
            stroke_area += histogram.pixel_counts[value]
            boundary_area += histogram.pixel_counts[value] - histogram.interior_counts[value]
    if not has_zero or len(stroke_labels) < 2:
        return False
    total = histogram.pixel_counts.total()
    thickness = 2 * stroke_area / max(boundary_area, 1)
    is_thin = thickness < 0.06 * math.sqrt(total / len(histogram.masks))
    is_sparse = stroke_area < 0.25 * total
    if is_painted and is_thin and is_sparse:
        return True
    is_tiny = stroke_area < 0.05 * total and not histogram.volume_names  # an organ fills little of a volume
    if (is_thin and is_sparse) or is_tiny or (is_painted and (is_thin or is_sparse)):
        zero = '"#000000"' if legend.encoding == "colour" else "0"
        raise SegcrfError(
            f"{1 - stroke_area / total:.0%} of the masks' pixels are {zero}, and the rest look like scribbles. "
            f"If {zero} means unlabeled, pass --set 'data.unlabelled=[{zero}]'. "
            "If it is a background class, pass --set 'data.unlabelled=[]'."
        )
    return False


def check_undeclared_values(histogram: MaskValueHistogram, legend: Legend, declaration: ClassDeclaration) -> list[str]:
    """Stop if an integer, a name or a frequent color has no class. Return notes on rare colors and stray pixels."""
    pixel_counts: Counter[str] = Counter()
    mask_names: dict[str, list[str]] = {}
    region_values = set()
    for name, mask in histogram.masks.items():
        labels = look_up_labels(legend, mask.values, [count.pixel_count for count in mask.value_counts], mask.is_lossy)
        for (value, pixel_count, interior_count), label in zip(mask.value_counts, labels, strict=True):
            if label is None:
                text = format_mask_value(value, legend.encoding == "colour")
                pixel_counts[text] += pixel_count
                mask_names.setdefault(text, []).append(name)
                if not is_stray(pixel_count, interior_count, mask.pixel_count):
                    region_values.add(text)

    max_pixel_count = (
        _MAX_UNDECLARED_COLOR_FRACTION * histogram.pixel_counts.total() if legend.encoding == "colour" else 0
    )
    for text, pixel_count in pixel_counts.most_common():
        if text in region_values and pixel_count > max_pixel_count:
            raise SegcrfError(
                f"The mask {mask_names[text][0]} holds {text}, which is none of the {len(legend.names)} classes in "
                f"{declaration.source or 'the other masks'}. Add its class, or pass --set 'data.unlabelled=[{text}]'."
                f"{_format_numbering_hint(text, legend, declaration)}\n"
                f"To declare every value instead:\n{format_description_template(histogram)}"
            )
    notes = [
        f"{text} is no class, so it is unlabeled: in {format_list(mask_names[text], 3)}."
        for text in sorted(region_values)
    ]
    if stray_values := sorted(pixel_counts.keys() - region_values):
        notes.append(f"Stray pixels of {format_list(stray_values)} take the class beside them.")
    return notes


def _format_numbering_hint(undeclared_value: str, legend: Legend, declaration: ClassDeclaration) -> str:
    """Return a sentence for an undeclared value that suggests that the classes are numbered from another start."""
    if not declaration.has_values and undeclared_value == str(len(declaration.classes)):
        return (
            " If the names are for the values from 1, add a first name for 0, such as background, or pass "
            "--set 'data.unlabelled=[0]' instead."
        )
    if declaration.has_values and undeclared_value == "0" and legend.values[0] == 1:
        return f" The classes are numbered from 1: if {legend.names[0]} is 0 in the masks, number them from 0 instead."
    return ""

"""Decide which column of a polygon file holds the classes, and which label value each class has."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from segcrf.config import DataConfig
from segcrf.datasets.classes import ClassDeclaration, parse_mask_values
from segcrf.datasets.regions import BACKGROUND
from segcrf.io.masks import MaskValue
from segcrf.io.text import normalize_class_name
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_CLASSES

type Column = list[int | str | None]
"""One value for each polygon. None is an empty cell."""

_CLASS_COLUMN = re.compile(r"class|label|categor|code|value|cover|type", re.IGNORECASE)
_MAX_UNREPEATED_CLASSES = 12
"""A column with more values than this, and none twice, numbers the polygons."""
_MAX_LABEL_VALUE = 65535


def assign_polygon_classes(
    columns: Mapping[str, np.ndarray], path: Path, data: DataConfig
) -> tuple[np.ndarray, ClassDeclaration]:
    """Return each polygon's label value, int32 (N,), and the classes. `columns` has the file's values, each (N,)."""
    parsed = {name: column for name, values in columns.items() if (column := _parse_column(values))}
    field = _find_field(data.field, parsed, path) if data.field else _choose_field(parsed, path)
    keys = parsed[field]
    if None in keys:
        raise SegcrfError(
            f"{keys.count(None)} polygon(s) in {path} have no value in the column {field}, such as number "
            f"{keys.index(None) + 1}. Give each a class, or choose another column with --field."
        )
    class_keys = sorted({key for key in keys if key is not None})
    if len(class_keys) > MAX_CLASSES:
        raise SegcrfError(f"The column {field} of {path} has over {MAX_CLASSES} classes. Choose another with --field.")
    value_by_key, name_by_key = _number_classes(class_keys, field, parsed, data)
    classes = {
        name_by_key[key]: [MaskValue(value_by_key[key])] for key in sorted(class_keys, key=value_by_key.__getitem__)
    }
    if data.unlabelled == [] and 0 not in value_by_key.values():
        classes = {BACKGROUND: []} | classes
        classes[BACKGROUND].insert(0, MaskValue(0))
    if isinstance(data.classes, dict):
        classes = {name: parse_mask_values(values) for name, values in data.classes.items()}
    if len(classes) < 2:
        raise SegcrfError(
            f"Every polygon in {path} has the same {field}, but at least two classes are needed. Add polygons of "
            "another class. If everything outside them is background, pass --set 'data.unlabelled=[]'."
        )
    unlabeled = [] if data.unlabelled is None else parse_mask_values(data.unlabelled)
    values = np.array([value_by_key[key] for key in keys if key is not None], np.int32)
    return values, ClassDeclaration(classes, f"the column {field} of {path}", unlabeled)


def _parse_column(values: np.ndarray) -> Column:
    """Return integers if all `values` (N,) are label values, or else texts. Measurements and dates give nothing."""
    if values.dtype.kind not in "biufO":
        return []
    texts: list[str | None] = []
    for value in values.tolist():
        if value is None or (isinstance(value, float) and math.isnan(value)):
            texts.append(None)
        elif isinstance(value, str):
            texts.append(normalize_class_name(value) or None)
        elif isinstance(value, int | float) and float(value).is_integer():
            texts.append(str(int(value)))
        else:
            return []
    if all(text is None or (text.isdecimal() and int(text) <= _MAX_LABEL_VALUE) for text in texts):
        return [None if text is None else int(text) for text in texts]
    return list(texts)


def _find_field(field: str, columns: Mapping[str, Column], path: Path) -> str:
    for name in (field, *(name for name in columns if name.casefold() == field.casefold())):
        if name in columns:
            return name
    raise SegcrfError(
        f"{path} has no column {field} of integers or names. Pass --field with one of: {format_list(columns, 20)}."
    )


def _choose_field(columns: Mapping[str, Column], path: Path) -> str:
    """Return the class column, unless several columns would group or number the polygons differently."""
    counts = {name: len(set(column) - {None}) for name, column in columns.items() if set(column) != {None}}
    if not counts:
        raise SegcrfError(f"{path} has no column of integers or names. Add one with each polygon's class.")
    varying = [name for name, count in counts.items() if count > 1]
    repeating = [name for name in varying if counts[name] < len(columns[name])]
    candidates = repeating or [name for name in varying if counts[name] <= _MAX_UNREPEATED_CLASSES]
    named = [name for name in counts if _CLASS_COLUMN.search(name)]
    if not repeating and any(counts[name] == 1 for name in named):  # one class, beside the polygons' numbers
        candidates = named
    candidates = candidates or ([] if varying else list(counts))
    if candidates and all(_are_equivalent(columns[candidates[0]], columns[name]) for name in candidates):
        for choices in (candidates, [name for name in candidates if name in named]):
            integer_choices = [name for name in choices if _has_integers(columns[name])]
            if len(integer_choices or choices) == 1:
                return (integer_choices or choices)[0]
    descriptions = [
        f"\n  --field {name}  ({format_list(dict.fromkeys(columns[name]), 6)})" for name in candidates or counts
    ]
    reason = "they disagree about which polygons share a class" if len(candidates) > 1 else "no value is repeated"
    raise SegcrfError(
        f"Cannot tell which column of {path} has the classes: {reason}. Pass one of:{''.join(descriptions)}"
    )


def _has_integers(column: Column) -> bool:
    return not any(isinstance(value, str) for value in column)


def _are_equivalent(first: Column, second: Column) -> bool:
    """Return whether the columns divide the polygons into the same groups."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _number_classes(
    class_keys: list[int | str], field: str, columns: Mapping[str, Column], data: DataConfig
) -> tuple[dict[int | str, int], dict[int | str, str]]:
    """Return the value and the name of each of the sorted `class_keys`.

    Names take their values, and values their names, from ``data.classes`` or else from an equivalent column.
    """
    keys = columns[field]
    has_integers = _has_integers(keys)
    partners = [
        name
        for name, column in columns.items()
        if _has_integers(column) != has_integers and None not in column and _are_equivalent(keys, column)
    ]
    partners.sort(key=lambda name: not _CLASS_COLUMN.search(name))
    partner = dict(zip(keys, columns[partners[0]], strict=True)) if partners and len(class_keys) > 1 else {}
    if has_integers:
        names = [str(partner.get(key, f"class {key}")) for key in class_keys]
        if isinstance(data.classes, list):
            if len(data.classes) != len(class_keys):
                raise SegcrfError(f"data.classes needs one name for each {field}: {format_list(class_keys, 20)}.")
            names = data.classes
        return {key: int(key) for key in class_keys}, dict(zip(class_keys, names, strict=True))

    value_by_name = {
        str(key): int(partner.get(key) or 0) if partner else index for index, key in enumerate(class_keys, 1)
    }
    if isinstance(data.classes, list):
        value_by_name = {name: index for index, name in enumerate(data.classes, 1)}
    elif data.classes:
        value_by_name = {name: value for name, value in data.classes.items() if isinstance(value, int)}
    if missing := [key for key in class_keys if key not in value_by_name]:
        raise SegcrfError(f"data.classes has no entry with one integer for {format_list(missing)}. Add one for each.")
    return {key: value_by_name[str(key)] for key in class_keys}, {key: str(key) for key in class_keys}

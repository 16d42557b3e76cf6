"""Files of hard labels: another model's predictions as masks. Their values have one meaning for the whole set."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.histogram import SATURATED_VALUES
from segcrf.datasets.label_decoding import decode_labels
from segcrf.datasets.standalone_masks import infer_legend_from_files
from segcrf.io.arrays import ARRAY_SUFFIXES, read_array
from segcrf.io.legend import Legend
from segcrf.io.masks import MaskValue, RawMask, as_mask, read_mask
from segcrf.io.score_axes import Shape, drop_batch_axes
from segcrf.io.scores import ScoreOptions, check_class_index
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import UNLABELED

NO_CLASS = -1
"""The decoded label of an unlabeled pixel."""

_WHITE_VALUES = set(SATURATED_VALUES)
"""The brightest class in a mask of gray levels, and unlabeled in a mask of class indices."""


@dataclass(frozen=True)
class LabelContext:
    """What is known about the classes besides the label files. `true_masks` use the same values as those."""

    declaration: ClassDeclaration = field(default_factory=ClassDeclaration)
    instances: bool | None = None
    true_masks: Sequence[Path] = ()


@dataclass(frozen=True)
class LabelEncoding:
    """How one set's stored values map to `class_count` class indices.

    Without a `legend`, each value is its own index, except for `unlabeled_values`. With one, the classes are the
    legend's, in its order if `is_renumbered`, and otherwise each at the index of its value.
    """

    class_count: int
    unlabeled_values: Collection[int] = ()
    legend: Legend | None = None
    is_renumbered: bool = False

    def decode_mask(self, mask: RawMask) -> np.ndarray:
        """Return int32 class indices in the shape of `mask`, with `NO_CLASS` at unlabeled pixels."""
        if self.legend is None:
            values = np.array([entry.value for entry in mask.values], np.int64)
            is_unlabeled = (values < 0) | np.isin(values, list(self.unlabeled_values))
            return np.where(is_unlabeled, NO_CLASS, values).astype(np.int32)[mask.indices]
        class_indices = range(len(self.legend.names)) if self.is_renumbered else self.legend.values
        table = np.full(UNLABELED + 1, NO_CLASS, np.int32)
        table[: len(class_indices)] = class_indices
        return table[decode_labels(self.legend, mask)]


def read_label_file(path: Path, key: str | None = None, is_volume: bool = False) -> tuple[RawMask, Shape]:
    """Return a file's mask and its spatial shape. A volume's slices are stacked into one mask (D × H, W)."""
    if not is_volume and path.suffix.lower() not in ARRAY_SUFFIXES:
        mask = read_mask(path)
        return mask, mask.indices.shape
    array = read_array(path, key)
    array = array.reshape(drop_batch_axes(array.shape, 3 if is_volume else 2))
    try:
        mask = as_mask(array.reshape(-1, array.shape[2]) if is_volume and array.ndim == 3 else array)
    except SegcrfError as error:
        raise SegcrfError(f"{path}: {error}") from None
    return mask, array.shape if is_volume else mask.indices.shape


def check_label_values(mask: RawMask, options: ScoreOptions, context: LabelContext) -> None:
    """Raise an error if one file has a value that is too large for a class index or a gray level."""
    class_entries = [entry for entries in context.declaration.classes.values() for entry in entries]
    declared_values = {entry.value for entry in (*class_entries, *(context.declaration.unlabelled or ()))}
    allowed_values = {options.unlabeled, *_WHITE_VALUES, *declared_values}
    values = [entry.value for entry in mask.values if entry.value is not None and entry.value not in allowed_values]
    if max(values, default=0) > UNLABELED and not context.instances:
        check_class_index(max(values), options.class_count)


def infer_label_encoding(
    paths: Sequence[Path],
    mask_values: Collection[MaskValue],
    options: ScoreOptions,
    context: LabelContext,
    key: str | None,
    is_volume: bool,
    jobs: int,
) -> LabelEncoding:
    """Decide what `mask_values`, the distinct values of all the files at `paths`, mean."""
    values = {entry.value for entry in mask_values if entry.value is not None}
    unlabeled_values = set() if options.unlabeled is None else {options.unlabeled}
    class_values = values - unlabeled_values - _WHITE_VALUES
    max_value = max(class_values, default=0)
    if not _needs_legend(mask_values, class_values, options, context):
        class_count = options.class_count or max(2, max_value + 1)
        white_values = _WHITE_VALUES if options.unlabeled is None else {v for v in _WHITE_VALUES if v >= class_count}
        return LabelEncoding(class_count, unlabeled_values | white_values)

    declaration = context.declaration
    has_colors = any(entry.value is None and entry.color is not None for entry in mask_values)
    if unlabeled_values or (has_colors and declaration.unlabelled is None):  # in predictions, black is a class
        unlabeled_entries = [*(declaration.unlabelled or ()), *map(MaskValue, unlabeled_values)]
        declaration = replace(declaration, unlabelled=unlabeled_entries)
    key_by_path = dict.fromkeys(context.true_masks) | dict.fromkeys(paths, key)
    read_file = partial(_read_mask_by_key, key_by_path, is_volume)
    legend = infer_legend_from_files(list(key_by_path), read_file, declaration, bool(context.instances), jobs)
    has_ascending_values = legend.encoding == "value" and legend.values == sorted(legend.values)
    if has_ascending_values and max(legend.values) < (options.class_count or UNLABELED):
        return LabelEncoding(options.class_count or max(legend.values) + 1, legend=legend)
    return LabelEncoding(max(options.class_count or 0, len(legend.names)), legend=legend, is_renumbered=True)


def _needs_legend(
    mask_values: Collection[MaskValue], class_values: set[int], options: ScoreOptions, context: LabelContext
) -> bool:
    """Return whether the set could be anything but class indices. `class_values` are the values that are not white."""
    values = [entry.value for entry in mask_values]
    if None in values or len(set(values)) < len(values):  # colors, nodata, or palettes that differ between files
        return True
    if context.instances or context.declaration.unlabelled is not None or context.declaration.has_values:
        return True
    if options.class_count is not None:
        if max(class_values, default=0) >= options.class_count:
            return len(class_values) <= options.class_count  # gray levels; more values than classes are an error
        if options.class_count > 2:
            return False
    return len(values) > 1 and any(value in _WHITE_VALUES and value != options.unlabeled for value in values)


def _read_mask_by_key(key_by_path: dict[Path, str | None], is_volume: bool, path: Path) -> RawMask:
    return read_label_file(path, key_by_path[path], is_volume)[0]

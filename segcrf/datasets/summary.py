"""How `init` read a data set, for the user to check."""

import math
from typing import Any

import numpy as np

from segcrf.config import SPLITS
from segcrf.datasets.dataset import Dataset
from segcrf.io.colors import TRANSPARENT, format_color
from segcrf.io.legend import Legend
from segcrf.runtime.limits import UNLABELED


def format_dataset_summary(dataset: Dataset) -> str:
    legend = dataset.legend
    file_count = len({item.file_name for item in dataset.items})
    has_parts = any(item.name != item.file_name for item in dataset.items)
    parts = f", as {len(dataset.items)} slices or windows" if has_parts else ""
    lines = [f"Layout: {dataset.layout}", f"Pairs: {file_count}{parts}; {_format_split_sizes(dataset)}", ""]
    lines += _format_class_table(dataset)
    if legend.names[0] == format_color(legend.colors[0]):
        lines += ["", f"To name the classes: --set 'data.classes={{ one = \"{legend.names[0]}\", another = ... }}'"]
    if dataset.notes:
        lines += ["", *dataset.notes]
    if dataset.unpaired:
        lines += ["", f"Not used, since they have no image or no mask ({len(dataset.unpaired)}):"]
        lines += [f"  {path}" for path in dataset.unpaired]
    return "\n".join(lines)


def _format_split_sizes(dataset: Dataset) -> str:
    stated_splits = {"train"} | {item.pair.split for item in dataset.items}
    parts = []
    for split in SPLITS:
        if item_count := len(dataset.get_split_items(split)):
            parts.append(f"{item_count} {split}" + ("" if split in stated_splits else " (drawn from the seed)"))
    return ", ".join(parts)


def _format_class_table(dataset: Dataset) -> list[str]:
    legend = dataset.legend
    counts_by_split = {
        split: np.sum([item.labels.counts for item in items], axis=0)
        for split in SPLITS
        if (items := dataset.get_split_items(split))
    }
    fractions, unlabeled_fraction = _compute_class_fractions(dataset)
    name_width = max(len(name) for name in [*legend.names, "unlabeled"])
    lines = [f"  #  {'class':<{name_width}}  color    pixels  in the masks"]
    for label, name in enumerate(legend.names):
        color = format_color(legend.colors[label])
        line = (
            f"{label:>3}  {name:<{name_width}}  {color}  {fractions[label]:6.1%}  {_format_mask_values(legend, label)}"
        )
        if absent_from := [split for split, counts in counts_by_split.items() if not counts[label]]:
            line += f"  (absent from {', '.join(absent_from)})"
        lines.append(line)
    unlabeled_values = _format_mask_values(legend, UNLABELED)
    lines.append(f"     {'unlabeled':<{name_width}}           {unlabeled_fraction:6.1%}  {unlabeled_values}")
    return lines


def _compute_class_fractions(dataset: Dataset) -> tuple[list[float], float]:
    """Return the fraction of all pixels that each class has, and the fraction that is unlabeled."""
    pixel_count = sum(math.prod(item.image.shape) for item in dataset.items)
    class_counts = np.sum([item.labels.counts for item in dataset.items], axis=0).tolist()
    return [count / pixel_count for count in class_counts], 1 - sum(class_counts) / pixel_count


def _format_mask_values(legend: Legend, label: int) -> str:
    """List the mask values of `label`, without transparent and an unlabeled 65535, which most legends have."""
    if legend.encoding == "colour":
        colors = [color for color, own_label in legend.label_by_color.items() if own_label == label]
        texts = [format_color(color) for color in colors if color != TRANSPARENT]
    elif legend.encoding == "value":
        integers = [integer for integer, own_label in legend.label_by_value.items() if own_label == label]
        texts = [str(integer) for integer in integers if (integer, label) != (65535, UNLABELED)]
    else:
        texts = [name for name, own_label in legend.label_by_name.items() if own_label == label]
    if legend.default_label == label:
        texts.append("any other")
    return ", ".join(texts) or "none"


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return what ``init --json`` prints. Fractions are of all pixels."""
    fractions, unlabeled_fraction = _compute_class_fractions(dataset)
    return {
        "layout": dataset.layout,
        "classes": [
            {"name": name, "fraction": fraction} for name, fraction in zip(dataset.legend.names, fractions, strict=True)
        ],
        "unlabelled": unlabeled_fraction,
        "splits": {item.file_name: dataset.index.splits[item.name] for item in dataset.items},
    }

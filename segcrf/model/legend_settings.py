"""A legend as the settings with which a user would state it."""

from typing import Any

from segcrf.io.colors import TRANSPARENT, format_color
from segcrf.io.legend import Legend
from segcrf.runtime.limits import UNLABELED


def convert_legend_to_settings(legend: Legend) -> dict[str, Any]:
    if legend.encoding == "name":
        return {"classes": legend.names}
    labels: dict[int | str, int] = {
        format_color(color): label for color, label in legend.label_by_color.items() if color != TRANSPARENT
    }
    if legend.encoding == "value":
        labels.update(legend.label_by_value.items())
        # Predictions are usually class indices, so accept those too, unless one has another meaning as a mask value.
        indices = range(len(legend.names))
        if all(labels.get(index, index) == index for index in indices):
            labels.update((index, index) for index in indices)
    unlabeled_values = [value for value, label in labels.items() if label == UNLABELED]
    if legend.default_label is not None:
        return {"classes": legend.names, "instances": True, "unlabelled": unlabeled_values}
    classes: dict[str, list[int | str]] = {name: [] for name in legend.names}
    for value, label in labels.items():
        if label != UNLABELED:
            classes[legend.names[label]].append(value)
    return {"classes": classes, "unlabelled": unlabeled_values}

"""Match the axes of a score array to an image.

The class axis has one entry for each class, and is the first or the last. The other axes are spatial.
"""

import numpy as np

from segcrf.runtime.errors import SegcrfError

type Shape = tuple[int, ...]


_MIN_RESIZING_FACTOR = 1.05
"""A size that is closer to the image's than this may come from padding or cropping."""

_TIE_BREAKING_RATIO = 1.2
_OVERRULING_RATIO = 2
"""How much more the values must vary along an axis to choose it of two possible ones, or to doubt the only one."""

_MAX_SAMPLED_ROWS = 64


def drop_batch_axes(score_shape: Shape, max_axis_count: int) -> Shape:
    """Remove leading and trailing axes of length 1, while there are more than `max_axis_count`."""
    while len(score_shape) > max_axis_count and 1 in (score_shape[0], score_shape[-1]):
        score_shape = score_shape[1:] if score_shape[0] == 1 else score_shape[:-1]
    return score_shape


def check_spatial_shape(score_shape: Shape, image_shape: Shape, is_resized: bool = False) -> None:
    """Raise an error unless scores without a class axis cover the image. `is_resized` states that they do."""
    problem = f"The scores' size {score_shape} does not fit the image's size {image_shape}"
    if len(score_shape) != len(image_shape) or 0 in score_shape:
        raise SegcrfError(f"{problem}. They must have its axes, with the classes first or last.")
    if not is_resized and (cause := _find_ambiguity(score_shape[-2:], image_shape[-2:])):
        raise SegcrfError(
            f"{problem}, and suggests {cause}. Undo that, or pass resized=True (--resized) if the whole image was "
            "resized to this size."
        )


def list_class_axes(score_shape: Shape, image_shape: Shape, class_axis: int | None = None) -> list[int]:
    """Return the one or two axes that the shapes suggest as the class axis. A stated `class_axis` is the only one."""
    if class_axis is not None:
        if not -len(score_shape) <= class_axis < len(score_shape):
            raise SegcrfError(f"class_axis is {class_axis}, but the scores have shape {score_shape}.")
        return [class_axis]
    spatial_shapes = {axis: _remove_axis(score_shape, axis) for axis in (0, -1)}
    exact_axes = [axis for axis, shape in spatial_shapes.items() if shape == image_shape]
    single_axes = [axis for axis in spatial_shapes if score_shape[axis] == 1]
    usual_axes = [axis for axis, shape in spatial_shapes.items() if _is_usual_size(shape[-2:], image_shape[-2:])]
    return exact_axes or single_axes or usual_axes or list(spatial_shapes)


def infer_class_axis(scores: np.ndarray, image_shape: Shape, default_axis: int | None = None) -> int:
    """Return the class axis of `scores`, 0 or -1. `default_axis` is the one that the rest of their set uses.

    An exact match of the spatial axes decides. Resized scores can match by coincidence, as (21, 28, 28) matches a
    4:3 image with its classes last, so their values must agree: scores vary more between classes than between pixels.
    """
    axes = list_class_axes(scores.shape, image_shape)
    is_exact = _remove_axis(scores.shape, axes[0]) == image_shape
    if len(axes) == 1 and (is_exact or scores.shape[axes[0]] == 1):
        return axes[0]
    if default_axis is not None and default_axis in axes:
        return default_axis
    if not is_exact:
        varying_axis = _find_most_varying_axis(scores, _OVERRULING_RATIO if len(axes) == 1 else _TIE_BREAKING_RATIO)
        if varying_axis is not None:
            return varying_axis
        if len(axes) == 1:
            return axes[0]
    raise SegcrfError(
        f"The classes could be on the first or the last axis of scores of shape {scores.shape}, for an image of size "
        f"{image_shape}. State which, with class_axis=0 or -1 (--class-axis)."
    )


def _find_most_varying_axis(scores: np.ndarray, min_ratio: float) -> int | None:
    """Return 0 or -1 if adjacent values differ `min_ratio` times more along that axis of `scores` than the other."""
    if 1 in (scores.shape[0], scores.shape[-1]):
        return None
    sample = scores[:, :: 1 + scores.shape[1] // _MAX_SAMPLED_ROWS].astype(np.float32)
    sample = np.nan_to_num(sample, posinf=1e4, neginf=-1e4)
    first_variation = np.abs(np.diff(sample, axis=0)).mean()
    last_variation = np.abs(np.diff(sample, axis=-1)).mean()
    if first_variation > min_ratio * last_variation:
        return 0
    if last_variation > min_ratio * first_variation:
        return -1
    return None


def _remove_axis(shape: Shape, axis: int) -> Shape:
    return tuple(length for index, length in enumerate(shape) if index != axis % len(shape))


def _find_ambiguity(plane: Shape, image_plane: Shape) -> str | None:
    """Return what else than resizing may have turned `image_plane` (H, W) into `plane`, or None."""
    if plane == image_plane:
        return None
    factors = [max(side / image_side, image_side / side) for side, image_side in zip(plane, image_plane, strict=True)]
    if _is_proportional(plane, image_plane):
        return "padding or cropping" if max(factors) < _MIN_RESIZING_FACTOR else None
    if plane[0] != plane[1] and _is_proportional(plane[::-1], image_plane):
        return "transposing"
    return "padding or cropping" if min(factors) == 1 or max(factors) < _MIN_RESIZING_FACTOR else None


def _is_proportional(plane: Shape, image_plane: Shape) -> bool:
    """Return whether one factor scales both sides of `image_plane` to `plane`, within a network's rounding by 1."""
    sides = list(zip(plane, image_plane, strict=True))
    min_factor = max(image_side / (side + 1) for side, image_side in sides)
    max_factor = min(image_side / max(side - 1, 1e-9) for side, image_side in sides)
    return min_factor <= max_factor


def _is_usual_size(plane: Shape, image_plane: Shape) -> bool:
    """Return whether `plane` has the image's aspect ratio, or is the square that many networks resize it to."""
    return _is_proportional(plane, image_plane) or plane[0] == plane[1]

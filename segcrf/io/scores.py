"""Read another model's output as probabilities (..., L) at the image's size, for L classes, window by window.

Scores are probabilities, logits, class activation maps (CAMs) or hard labels, which are one class index for each pixel.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from segcrf.config import ScoreKind
from segcrf.imaging import class_maps
from segcrf.io import score_axes, score_values
from segcrf.io.score_axes import Shape
from segcrf.io.scratch import is_memory_mapped, read_mapped_array
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_CLASSES, MAX_LABELS

_MAX_VALUE_COUNT = 2**33
"""The limit on pixels × classes: 32 GiB of float32."""


@dataclass(frozen=True)
class ScoreOptions:
    """What the user states about the scores. None means that the value is inferred.

    A hard label is correct with probability `confidence`, among `class_count` classes. Pixels with the label
    `unlabeled` prefer no class. `background` is the threshold of CAMs. With `is_resized`, scores of any shape cover the
    whole image.
    """

    class_axis: int | None = None
    confidence: float = 0.7
    unlabeled: int | None = None
    class_count: int | None = None
    background: float | None = None
    is_resized: bool = False


@dataclass(frozen=True)
class ScoreMap:
    """One image's scores. `channels` (..., C) are as stored, at their own resolution, and may be memory-mapped.

    `class_ids` gives the class of each decoded channel, where those are a subset of the `class_count` classes.
    """

    channels: np.ndarray
    kind: ScoreKind
    decode: score_values.Decoder
    image_shape: Shape
    class_count: int
    class_ids: np.ndarray | None = None
    background: float = score_values.DEFAULT_BACKGROUND

    def read_probabilities(self, window: tuple[slice, ...] | None = None) -> np.ndarray:
        """Return float32 (..., L) for a `window` of the image, or for all of it.

        The result may be a view of `channels`, with the classes first in memory.
        """
        values = self._read_values(window or tuple(slice(0, length) for length in self.image_shape))
        if self.kind == "logits":
            values = class_maps.softmax(values)
        elif self.kind == "cams":
            values = score_values.add_background(values, self.background)
        if self.class_ids is None:
            return values
        probabilities = np.zeros((*values.shape[:-1], self.class_count), np.float32)
        probabilities[..., self.class_ids] = values
        return probabilities

    @property
    def resident_bytes(self) -> int:
        return 0 if is_memory_mapped(self.channels) else self.channels.nbytes

    def __deepcopy__(self, _memo: dict) -> Self:
        """A memory-mapped file may be larger than memory, so it is not copied."""
        return replace(self, channels=self.channels.copy("K")) if self.resident_bytes else self

    def _read_values(self, window: tuple[slice, ...]) -> np.ndarray:
        """Decode a window. Resized scores are interpolated between pixel centers, as ``align_corners=False`` does."""
        if self.channels.shape[:-1] == self.image_shape:
            return self.decode(read_mapped_array(self.channels[window]))
        source_window = []
        coordinates = []
        for span, length, image_length in zip(window, self.channels.shape, self.image_shape, strict=False):
            centers = class_maps.get_pixel_centers(span.start, span.stop, length / image_length)
            start = max(math.floor(centers[0]), 0)
            source_window.append(slice(start, math.floor(centers[-1]) + 2))
            coordinates.append(centers - start)
        return _interpolate_values(self.decode(read_mapped_array(self.channels[*source_window])), coordinates)


def create_score_map(
    scores: np.ndarray, kind: ScoreKind, image_shape: Shape, options: ScoreOptions, class_ids: np.ndarray | None = None
) -> ScoreMap:
    """Match `scores` of any layout to an image. `class_ids` (C,) gives the class of each of C channels."""
    if scores.dtype.kind not in "buif":
        raise SegcrfError(f"The scores must be numbers, got dtype {scores.dtype}.")
    if options.background is not None and kind != "cams":
        raise SegcrfError("The setting background is for class activation maps. Pass those as cams= (--kind cams).")
    scores = scores.reshape(score_axes.drop_batch_axes(scores.shape, len(image_shape) + (kind != "labels")))
    if kind == "labels":
        if class_ids is not None:
            raise SegcrfError("class_ids describes channels, which hard labels do not have.")
        score_axes.check_spatial_shape(scores.shape, image_shape, options.is_resized)
        return _create_label_map(scores, image_shape, options)

    check_score_shape(scores.shape, image_shape, options)
    if scores.ndim == len(image_shape):
        channels = scores[..., None]
    elif options.class_axis is None:
        channels = np.moveaxis(scores, score_axes.infer_class_axis(scores, image_shape), -1)
    else:
        channels = np.moveaxis(scores, options.class_axis, -1)
    score_axes.check_spatial_shape(channels.shape[:-1], image_shape, options.is_resized)

    channel_count = channels.shape[-1]
    has_implicit_background = kind == "cams" or channel_count == 1  # one channel is a sigmoid's
    class_count = channel_count + has_implicit_background
    if class_ids is not None:
        class_ids = _validate_class_ids(class_ids, channel_count, has_implicit_background, options.class_count)
        class_count = options.class_count or int(class_ids.max()) + 1
    _check_class_count(class_count, image_shape)

    if kind == "cams":
        decode = score_values.plan_cams(channels, are_all_present=class_ids is not None)
    elif kind == "logits":
        decode = score_values.plan_logits(channels)
    else:
        decode = score_values.plan_probabilities(channels)
    background = options.background or score_values.DEFAULT_BACKGROUND
    return ScoreMap(channels, kind, decode, image_shape, class_count, class_ids, background)


def check_score_shape(score_shape: Shape, image_shape: Shape, options: ScoreOptions) -> None:
    """Raise an error if channels of `score_shape` cannot fit the image, or have too many classes."""
    score_shape = score_axes.drop_batch_axes(score_shape, len(image_shape) + 1)
    if len(score_shape) != len(image_shape) + 1:
        score_axes.check_spatial_shape(score_shape, image_shape, options.is_resized)
        return
    axes = score_axes.list_class_axes(score_shape, image_shape, options.class_axis)
    _check_class_count(min(score_shape[axis] for axis in axes), image_shape)


def check_class_index(class_index: int, class_count: int | None) -> None:
    """Raise an error for an index that is not below `class_count`, or that implies too many classes without it."""
    if class_count is None and class_index > MAX_CLASSES:
        raise SegcrfError(
            f"The label {class_index} implies {class_index + 1} classes, and the limit is {MAX_CLASSES + 1}. "
            f"If it means unlabeled, pass unlabelled={class_index} (--unlabelled). If there are more classes, up to "
            f"{MAX_LABELS}, state their number with classes=N (--set classes=N)."
        )
    if class_index < 0 or (class_count is not None and class_index >= class_count):
        raise SegcrfError(
            f"The label {class_index} is outside 0 to {(class_count or MAX_CLASSES + 1) - 1}. If it means unlabeled, "
            f"pass unlabelled={class_index} (--unlabelled). Otherwise, correct the setting classes."
        )


def _check_class_count(class_count: int, image_shape: Shape) -> None:
    if not 0 < class_count <= MAX_LABELS:
        raise SegcrfError(f"The scores have {class_count} classes; the limit is {MAX_LABELS}.")
    if class_count * math.prod(image_shape) > _MAX_VALUE_COUNT:
        raise SegcrfError(
            f"{class_count} classes at the image's size {image_shape} exceed the limit of {_MAX_VALUE_COUNT:,} "
            "values. Cut the image into parts."
        )


def _create_label_map(labels: np.ndarray, image_shape: Shape, options: ScoreOptions) -> ScoreMap:
    """`labels` are class indices (...) of any dtype."""
    values = np.unique(labels).astype(np.float64)
    if not (np.isfinite(values) & (values == np.rint(values))).all():
        raise SegcrfError("The labels contain fractions or NaN. Pass a sigmoid's output as probabilities.")
    class_indices = values[values != options.unlabeled]
    max_index = int(class_indices.max(initial=0))
    check_class_index(int(class_indices.min(initial=0)), options.class_count)
    check_class_index(max_index, options.class_count)
    class_count = options.class_count or max(2, max_index + 1)
    _check_class_count(class_count, image_shape)
    if not 1 / class_count < options.confidence < 1:
        raise SegcrfError(
            f"With {class_count} classes, confidence must be above 1/{class_count} and below 1, "
            f"got {options.confidence}."
        )
    table = np.full((class_count + 1, class_count), (1 - options.confidence) / (class_count - 1), np.float32)
    np.fill_diagonal(table, options.confidence)
    table[class_count] = 1 / class_count  # the row of unlabeled pixels

    def decode_labels(window: np.ndarray) -> np.ndarray:
        rows = np.where(window == options.unlabeled, class_count, window.astype(np.int64))
        return table.take(rows[..., 0], axis=0)

    return ScoreMap(labels[..., None], "labels", decode_labels, image_shape, class_count)


def _validate_class_ids(
    class_ids: np.ndarray, channel_count: int, has_implicit_background: bool, class_count: int | None
) -> np.ndarray:
    """Return the class of each decoded channel: `class_ids` (C,), after a 0 if `has_implicit_background`."""
    is_valid = class_ids.shape == (channel_count,) and class_ids.dtype.kind in "iu"
    if not is_valid or len(set(class_ids.tolist())) < channel_count:
        raise SegcrfError(
            f"class_ids must have a distinct integer for each of the {channel_count} channels, "
            f"got {format_list(class_ids.ravel().tolist(), 10)}."
        )
    check_class_index(int(class_ids.min()), class_count)
    check_class_index(int(class_ids.max()), class_count)
    if not has_implicit_background:
        return class_ids.copy()
    if 0 in class_ids:
        raise SegcrfError(
            "A sigmoid or a CAM separates its class from class 0, the background, so its entry in class_ids must not "
            "be 0. If the ids count only the other classes, add 1 to those of every image."
        )
    return np.insert(class_ids, 0, 0)


def _interpolate_values(values: np.ndarray, coordinates: list[np.ndarray]) -> np.ndarray:
    """Interpolate float32 `values` (h, w, L) or (d, h, w, L) linearly, at the `coordinates` along each axis."""
    if len(coordinates) == 2:
        return class_maps.resample_bilinear(values, *coordinates)
    zs, ys, xs = coordinates
    slices = np.stack([class_maps.resample_bilinear(plane, ys, xs) for plane in values])
    # Along the depth, each slice is one pixel with many channels.
    volume = class_maps.resample_bilinear(slices.reshape(len(values), 1, -1), zs, np.zeros(1))
    return volume.reshape(len(zs), *slices.shape[1:])

"""Files with another model's scores. `pair_score_files` finds each image's, and `ScoreFile` reads it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from segcrf.config import ScoreKind
from segcrf.datasets import hard_labels
from segcrf.datasets.hard_labels import LabelContext, LabelEncoding
from segcrf.datasets.pairing import match_by_name
from segcrf.datasets.sources import list_named_files
from segcrf.io import score_axes
from segcrf.io.arrays import ARRAY_SUFFIXES, read_archive_headers, read_array, read_array_header
from segcrf.io.decoding import TIFF_SUFFIXES
from segcrf.io.images import read_image
from segcrf.io.masks import MaskValue
from segcrf.io.pickles import TORCH_SUFFIXES, PickleError
from segcrf.io.reader import read_raster
from segcrf.io.score_axes import Shape
from segcrf.io.scores import ScoreMap, ScoreOptions, check_score_shape, create_score_map
from segcrf.io.writer import OUTPUT_SUFFIXES
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_LABELS
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.progress import log_message

SCORE_SUFFIXES = ARRAY_SUFFIXES | TORCH_SUFFIXES | TIFF_SUFFIXES | {".png"}
_SCORE_AFFIX = re.compile(r"[ _.-](probabilities|probs?|logits?|scores?|pred(iction)?s?|softmax|cams?)$", re.IGNORECASE)

_MAX_UNAMBIGUOUS_VALUE_COUNT = 32
"""An integer file with more distinct values could be labels or quantized probabilities, unless it has a palette."""


@dataclass(frozen=True)
class ScoreFileOptions:
    """What the user states about a set of score files.

    Without a `kind`, floats are probabilities and integers are hard labels. In a file with several arrays, `key` names
    the scores, and `class_ids_key` the array with each channel's class; an empty string states that there is none.
    """

    kind: ScoreKind | None = None
    key: str | None = None
    class_ids_key: str | None = None
    is_volume: bool = False
    conversion: ScoreOptions = field(default_factory=ScoreOptions)


@dataclass(frozen=True)
class ScoreFile:
    """One image's scores, with what was inferred from their whole set.

    Hard labels have a `label_encoding`. Other scores have the set's `default_class_axis`, if any file shows it. A file
    that was found unreadable has an `error_message`, which reading it raises, so that a batch can continue.
    """

    path: Path
    options: ScoreFileOptions
    label_encoding: LabelEncoding | None = None
    default_class_axis: int | None = None
    error_message: str | None = None

    def read_probabilities(self, image_shape: Shape) -> np.ndarray:
        """Return float32 probabilities (*image_shape, L), for an `image_shape` of (H, W) or (D, H, W)."""
        with self.report_errors():
            return self.open_score_map(image_shape).read_probabilities()

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Add the file's path to an error's message."""
        try:
            yield
        except SegcrfError as error:
            raise SegcrfError(str(error) if str(self.path) in str(error) else f"{self.path}: {error}") from None

    def open_score_map(self, image_shape: Shape) -> ScoreMap:
        with self.report_errors():
            if self.error_message is not None:
                raise SegcrfError(self.error_message)
            if self.label_encoding is not None:
                return self._convert_hard_labels(self.label_encoding, image_shape)
            scores = self.read_scores(image_shape)
            conversion = self.options.conversion
            if conversion.class_axis is None and scores.ndim > len(image_shape):
                class_axis = score_axes.infer_class_axis(scores, image_shape, self.default_class_axis)
                conversion = replace(conversion, class_axis=class_axis)
            channel_count = scores.shape[conversion.class_axis or 0] if scores.ndim > len(image_shape) else 1
            class_ids = self._read_class_ids(channel_count)
            kind = self.options.kind or "probabilities"
            return create_score_map(scores, kind, image_shape, conversion, class_ids)

    def read_scores(self, image_shape: Shape) -> np.ndarray:
        """Return the stored channels without a batch axis. Their shape is checked first."""
        header = read_array_header(self.path, self.options.key)
        if header is not None:
            if header.dtype.kind not in "buif":
                raise SegcrfError(f"The scores must be numbers, got dtype {header.dtype}.")
            if self.path.suffix.lower() not in TIFF_SUFFIXES or max(header.shape) > max(MAX_LABELS, *image_shape):
                # A TIFF's orientation may transpose it, so only a size that no orientation allows is refused here.
                check_score_shape(header.shape, image_shape, self.options.conversion)
        scores = read_array(self.path, self.options.key, can_map=True)
        check_score_shape(scores.shape, image_shape, self.options.conversion)
        return scores.reshape(score_axes.drop_batch_axes(scores.shape, len(image_shape) + 1))

    def _convert_hard_labels(self, encoding: LabelEncoding, image_shape: Shape) -> ScoreMap:
        mask, shape = hard_labels.read_label_file(self.path, self.options.key, self.options.is_volume)
        conversion = replace(self.options.conversion, unlabeled=hard_labels.NO_CLASS, class_count=encoding.class_count)
        return create_score_map(encoding.decode_mask(mask).reshape(shape), "labels", image_shape, conversion)

    def _read_class_ids(self, channel_count: int) -> np.ndarray | None:
        """Return the array (C,) that `class_ids_key` names. Without that key, refuse a file that may have one."""
        headers = read_archive_headers(self.path)
        key = self.options.class_ids_key
        if key is None:
            for name, header in headers.items():
                is_candidate = header.shape == (channel_count,) and header.dtype.kind in "iu"
                if is_candidate and read_array(self.path, name).tolist() != list(range(channel_count)):
                    raise SegcrfError(
                        f"The array {name} has an integer for each of the {channel_count} channels. If those are their "
                        f"classes, pass --class-ids-key {name}. Otherwise, pass --class-ids-key ''."
                    )
        if not key:
            return None
        key_header = headers.get(key.lstrip("/"))
        if key_header is None or key_header.shape != (channel_count,):
            raise SegcrfError(f"--class-ids-key {key} must name an array of shape ({channel_count},) in the file.")
        return read_array(self.path, key)


def _read_image_shape(path: Path) -> Shape:
    return read_image(path).pixels.shape[:2]


def pair_score_files(
    image_names: Mapping[Path, str],
    scores_path: Path,
    options: ScoreFileOptions,
    read_image_shape: Callable[[Path], Shape] = _read_image_shape,
    get_label_context: Callable[[], LabelContext] = LabelContext,
    jobs: int = 1,
) -> dict[Path, ScoreFile]:
    """Return the score file of each image that has one in `scores_path`, a directory or a single file.

    `image_names` has each image's relative path without its suffix. The class axis and the meaning of hard labels are
    inferred here from all the files, so that every shard and worker reads them alike. `get_label_context` is called
    only if there are hard labels.
    """
    get_label_context = cache(get_label_context)
    score_paths = _match_score_paths(image_names, scores_path)
    inspect = partial(_inspect_file, options=options, get_label_context=get_label_context)
    inspections = map_in_parallel(inspect, list(score_paths.values()), jobs, "check scores")
    score_files = {}
    label_values: dict[Path, list[MaskValue]] = {}
    is_kind_ambiguous = False
    for (image_path, path), inspection in zip(score_paths.items(), inspections, strict=True):
        score_files[image_path] = ScoreFile(path, options, error_message=inspection.error_message)
        is_kind_ambiguous |= inspection.is_kind_ambiguous
        if inspection.label_values is not None:
            label_values[image_path] = inspection.label_values

    class_axis = None
    if options.conversion.class_axis is None:
        channel_files = {path: file for path, file in score_files.items() if path not in label_values}
        class_axis = _infer_default_class_axis(channel_files, read_image_shape)
    score_files = {path: replace(file, default_class_axis=class_axis) for path, file in score_files.items()}

    if is_kind_ambiguous:  # then a file with few values may be a faint sigmoid
        message = "State what the set's integers are, with --kind labels (class indices) or --kind probabilities."
        return score_files | {path: replace(score_files[path], error_message=message) for path in label_values}
    if label_values:
        encoding = hard_labels.infer_label_encoding(
            [score_paths[image_path] for image_path in label_values],
            {value for values in label_values.values() for value in values},
            options.conversion,
            get_label_context(),
            options.key,
            options.is_volume,
            jobs,
        )
        score_files |= {path: replace(score_files[path], label_encoding=encoding) for path in label_values}
    return score_files


def _match_score_paths(image_names: Mapping[Path, str], scores_path: Path) -> dict[Path, Path]:
    """Pair by name, with or without an affix such as ``_probs``. Of `predict`'s outputs, take the probabilities."""
    if scores_path.is_file() and len(image_names) == 1:
        return dict.fromkeys(image_names, scores_path)
    names = list_named_files(scores_path, SCORE_SUFFIXES)
    names = {path: name for path, name in names.items() if path not in image_names}
    probability_names = {
        path: name for path, name in names.items() if path.name.endswith(OUTPUT_SUFFIXES["probabilities"])
    }
    names = probability_names or names
    names_without_affix = {path: _SCORE_AFFIX.sub("", name) for path, name in names.items()}
    score_paths = match_by_name(image_names, names_without_affix) | match_by_name(image_names, names)
    if not score_paths:
        example_name = next(iter(image_names.values()), "IMAGE")
        raise SegcrfError(f"No file in {scores_path} is named after an image. Name the scores like {example_name}.npy.")
    if unpaired_paths := sorted(names.keys() - set(score_paths.values())):
        log_message(f"Skipped {len(unpaired_paths)} score file(s) without an image: {format_list(unpaired_paths)}.")
    return score_paths


@dataclass(frozen=True)
class _Inspection:
    """`label_values` are a file's distinct values if it may hold hard labels, and otherwise None."""

    label_values: list[MaskValue] | None = None
    is_kind_ambiguous: bool = False
    error_message: str | None = None


def _inspect_file(path: Path, options: ScoreFileOptions, get_label_context: Callable[[], LabelContext]) -> _Inspection:
    try:
        header = read_array_header(path, options.key)
        has_floats = header is not None and header.dtype.kind == "f"
        if options.kind != "labels" and (options.kind is not None or has_floats):
            return _Inspection()
        axis_count = 3 if options.is_volume else 2
        shape = () if header is None else score_axes.drop_batch_axes(header.shape, axis_count)
        is_color_image = path.suffix.lower() in TIFF_SUFFIXES and shape[2:] in ((3,), (4,))
        if len(shape) > axis_count and not is_color_image:
            if options.kind is None:
                return _Inspection([], is_kind_ambiguous=True)
            if shape[axis_count:] not in ((3,), (4,)):
                raise SegcrfError(f"Hard labels have one value or color for each pixel, got shape {shape}.")
        mask, _ = hard_labels.read_label_file(path, options.key, options.is_volume)
        has_many_values = len(mask.values) > _MAX_UNAMBIGUOUS_VALUE_COUNT
        if options.kind is None and has_many_values and not _has_palette(path):
            return _Inspection([], is_kind_ambiguous=True)
        hard_labels.check_label_values(mask, options.conversion, get_label_context())
        return _Inspection(mask.values)
    except PickleError:
        raise
    except SegcrfError as error:
        return _Inspection(error_message=str(error))


def _has_palette(path: Path) -> bool:
    return path.suffix.lower() == ".png" and read_raster(path).palette is not None


def _infer_default_class_axis(
    score_files: Mapping[Path, ScoreFile], read_image_shape: Callable[[Path], Shape]
) -> int | None:
    """Return the class axis of the first file in which it is unambiguous."""
    for image_path, score_file in score_files.items():
        with suppress(SegcrfError):  # reading this file for its own image reports the error
            header = read_array_header(score_file.path, score_file.options.key)
            if header is None or sum(length > 1 for length in header.shape) <= 2 + score_file.options.is_volume:
                continue
            image_shape = read_image_shape(image_path)
            return score_axes.infer_class_axis(score_file.read_scores(image_shape), image_shape)
    return None

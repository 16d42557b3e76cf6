"""Find and read supplied maps: the files of ``--scores`` and ``--superpixels``, and `Model.predict`'s arguments."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segcrf.config import DatasetConfig, ModelConfig, ScoresConfig
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.discovery import apply_class_settings
from segcrf.datasets.hard_labels import LabelContext
from segcrf.datasets.pairing import match_by_name
from segcrf.datasets.score_files import ScoreFile, ScoreFileOptions, pair_score_files
from segcrf.datasets.sources import list_named_files
from segcrf.io.arrays import ARRAY_SUFFIXES, read_array
from segcrf.io.decoding import TIFF_SUFFIXES
from segcrf.io.legend import Legend
from segcrf.io.reader import read_raster
from segcrf.io.score_axes import Shape
from segcrf.io.scores import ScoreOptions, create_score_map
from segcrf.model.legend_settings import convert_legend_to_settings
from segcrf.model.supplied import SuppliedMaps, check_class_count, check_level_count, check_supplied_arguments
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import UNLABELED
from segcrf.superpixels.label_maps import convert_label_maps

FILE_SUFFIXES = ARRAY_SUFFIXES | TIFF_SUFFIXES | {".png"}
_LABEL_MAP_AFFIX = re.compile(r"[ _.-](superpixels?|segments|slic)$", re.IGNORECASE)


def find_score_files(
    image_names: Mapping[Path, str],
    scores_path: Path,
    config: ScoresConfig,
    legend: Legend,
    read_image_shape: Callable[[Path], Shape],
    jobs: int = 1,
) -> dict[Path, ScoreFile]:
    """Call `pair_score_files` for the classes of `legend`. Hard labels are class indices, or in the masks' encoding."""
    conversion = ScoreOptions(
        config.class_axis, config.confidence, config.unlabelled, len(legend.names), is_resized=config.resized
    )
    options = ScoreFileOptions(config.kind, config.key, config.class_ids_key, conversion=conversion)
    pair_files = partial(pair_score_files, image_names, scores_path, options, read_image_shape, jobs=jobs)
    if legend.encoding != "value":  # then plain integers can only be class indices
        files = pair_files(LabelContext)
        if all(file.label_encoding is None or file.label_encoding.legend is None for file in files.values()):
            return files

    def get_label_context() -> LabelContext:
        settings = DatasetConfig(**convert_legend_to_settings(legend))
        return LabelContext(apply_class_settings(ClassDeclaration(), settings), settings.instances)

    return pair_files(get_label_context)


def find_label_map_files(image_names: Mapping[Path, str], superpixels_path: Path) -> dict[Path, Path]:
    """Return the file of each image that has one. `image_names` are relative paths without their suffixes."""
    if superpixels_path.is_file() and len(image_names) == 1:
        return dict.fromkeys(image_names, superpixels_path)
    files = list_named_files(superpixels_path, FILE_SUFFIXES)
    names = {path: name for path, name in files.items() if path not in image_names}
    names_without_affix = {path: _LABEL_MAP_AFFIX.sub("", name) for path, name in names.items()}
    return match_by_name(image_names, names_without_affix) | match_by_name(image_names, names)


def read_probabilities(score_file: ScoreFile, shape: Shape, class_count: int) -> np.ndarray:
    """Return float32 (H, W, `class_count`) for an image of `shape` (H, W)."""
    probabilities = score_file.read_probabilities(shape)
    check_class_count(probabilities, class_count, score_file.path)
    return probabilities


def read_label_maps(path: Path, shape: Shape, level_count: int | None = None) -> np.ndarray:
    """Return int32 (K, H, W) for an image of `shape` (H, W). In a color PNG, each color is one region."""
    if path.suffix.lower() == ".png":
        pixels = read_raster(path).pixels
        region_ids = pixels @ (65536 ** np.arange(pixels.shape[2], dtype=np.uint64))
    else:
        region_ids = read_array(path)
    try:
        label_maps = convert_label_maps(region_ids, shape)
    except SegcrfError as error:
        raise SegcrfError(f"{path}: {error}") from None
    check_level_count(label_maps, level_count, path)
    return label_maps


def load_supplied_maps(
    config: ModelConfig, legend: Legend, shape: Shape, scores: Any, superpixels: Any
) -> SuppliedMaps:
    """Validate the `scores` and `superpixels` of an image of `shape` (H, W). Each is None, a path or an array."""
    check_supplied_arguments(config, scores, superpixels)
    probabilities = None if config.scores is None else _load_probabilities(scores, config.scores, legend, shape)
    label_maps = None
    if isinstance(superpixels, str | os.PathLike):
        label_maps = read_label_maps(_get_file_path(superpixels), shape, config.superpixels.supplied_levels)
    elif superpixels is not None:
        label_maps = convert_label_maps(superpixels, shape)
        check_level_count(label_maps, config.superpixels.supplied_levels, "superpixels")
    return SuppliedMaps(probabilities, label_maps)


def _load_probabilities(scores: Any, config: ScoresConfig, legend: Legend, shape: Shape) -> np.ndarray:
    """Return float32 (H, W, L) from a `ScoreFile`, a path or an array."""
    class_count = len(legend.names)
    if isinstance(scores, str | os.PathLike):
        (scores,) = find_score_files({Path(): ""}, _get_file_path(scores), config, legend, lambda _: shape).values()
    if isinstance(scores, ScoreFile):
        return read_probabilities(scores, shape, class_count)
    try:
        array = np.asarray(scores)
    except (TypeError, ValueError, RuntimeError) as error:  # ragged lists, and tensors on a GPU or with gradients
        raise SegcrfError(f"scores must be a path or an array of numbers ({error}).") from None
    kind = config.kind or ("labels" if array.dtype.kind in "biu" else "probabilities")
    unlabeled = UNLABELED if config.unlabelled is None else config.unlabelled
    options = ScoreOptions(config.class_axis, config.confidence, unlabeled, class_count, is_resized=config.resized)
    probabilities = create_score_map(array, kind, shape, options).read_probabilities()
    check_class_count(probabilities, class_count, "scores")
    return probabilities


def _get_file_path(path: str | os.PathLike[str]) -> Path:
    if not Path(path).is_file():
        raise SegcrfError(f"{path} does not exist, or is not a file.")
    return Path(path)

"""Another model's score files with their true masks, as `tune` and `score` read them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from segcrf.config import DatasetConfig
from segcrf.datasets.hard_labels import LabelContext, read_label_file
from segcrf.datasets.label_decoding import decode_labels
from segcrf.datasets.pairing import match_by_name
from segcrf.datasets.score_files import ScoreFile, ScoreFileOptions, pair_score_files
from segcrf.datasets.sources import list_named_files
from segcrf.datasets.standalone_masks import find_declaration_for_masks, infer_legend_from_files
from segcrf.io.legend import Legend
from segcrf.io.masks import MASK_SUFFIXES, RawMask
from segcrf.io.score_axes import Shape
from segcrf.io.scores import ScoreMap
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_CLASSES
from segcrf.runtime.progress import log_message


@dataclass(frozen=True)
class LabeledScores:
    """One image's scores and mask, which both have the classes of `legend`."""

    score_file: ScoreFile
    mask_path: Path
    legend: Legend

    def open_score_map(self, image_shape: Shape) -> ScoreMap:
        class_count = len(self.legend.names)
        score_file = replace(self.score_file, options=_set_class_count(self.score_file.options, class_count))
        if score_file.label_encoding is not None:
            score_file = replace(score_file, label_encoding=replace(score_file.label_encoding, class_count=class_count))
        score_map = score_file.open_score_map(image_shape)
        if score_map.class_count != class_count:
            raise SegcrfError(
                f"{score_file.path} has {score_map.class_count} classes, but the masks have {class_count}. "
                "List the model's classes, in its order, in a file for --classes. A class named void or "
                "unlabelled is not counted, so give it another name."
            )
        return score_map

    def read_labels(self) -> np.ndarray:
        """Return uint8 (H, W). A volume's slices are stacked vertically."""
        return decode_labels(self.legend, _read_true_mask(self.mask_path, self.score_file.options.is_volume))


def pair_scores_with_masks(
    image_names: Mapping[Path, str],
    read_image_shape: Callable[[Path], Shape],
    scores_path: Path,
    masks_path: Path,
    options: ScoreFileOptions,
    class_file: Path | None,
    dataset_config: DatasetConfig,
    jobs: int,
) -> tuple[dict[Path, LabeledScores], Legend]:
    """Return the files of each image that has both scores and a mask, and their classes."""
    mask_paths = match_by_name(image_names, list_named_files(masks_path, MASK_SUFFIXES))
    declaration = find_declaration_for_masks(masks_path, class_file, dataset_config)
    stated_class_count = options.conversion.class_count
    if stated_class_count is None and len(declaration.classes) > 1:
        options = _set_class_count(options, len(declaration.classes))

    context = LabelContext(declaration, dataset_config.instances, list(mask_paths.values()))
    score_files = pair_score_files(image_names, scores_path, options, read_image_shape, lambda: context, jobs)
    score_files = {path: score_files[path] for path in image_names if path in score_files and path in mask_paths}
    if not score_files:
        raise SegcrfError(f"No image has both scores in {scores_path} and a mask in {masks_path}.")
    if incomplete_paths := [path for path in image_names if path not in score_files]:
        log_message(
            f"Skipped {len(incomplete_paths)} image(s) without scores or a mask: {format_list(incomplete_paths)}."
        )

    encoding = next((file.label_encoding for file in score_files.values() if file.label_encoding is not None), None)
    if encoding is not None and encoding.legend is not None and (encoding.is_renumbered or declaration.unlabelled):
        legend = encoding.legend  # inferred from the hard labels and the masks together
        encoding = replace(encoding, is_renumbered=True)
        score_files = {
            path: file if file.label_encoding is None else replace(file, label_encoding=encoding)
            for path, file in score_files.items()
        }
    else:
        if not declaration.classes:
            channel_count = stated_class_count or max(
                _count_channels(file, read_image_shape(path)) for path, file in score_files.items()
            )
            classes: dict = {f"class {index}": [] for index in range(channel_count)}
            declaration = replace(declaration, classes=classes, source="the scores' channel order")
        used_mask_paths = [mask_paths[path] for path in score_files]
        read_mask = partial(_read_true_mask, is_volume=options.is_volume)
        legend = infer_legend_from_files(used_mask_paths, read_mask, declaration, dataset_config.instances, jobs)

    class_count = len(legend.names)
    if stated_class_count not in (None, class_count):
        raise SegcrfError(f"The setting classes is {stated_class_count}, but the masks have {class_count} classes.")
    return {path: LabeledScores(file, mask_paths[path], legend) for path, file in score_files.items()}, legend


def _set_class_count(options: ScoreFileOptions, class_count: int) -> ScoreFileOptions:
    return replace(options, conversion=replace(options.conversion, class_count=class_count))


def _count_channels(score_file: ScoreFile, image_shape: tuple[int, ...]) -> int:
    channel_count = score_file.open_score_map(image_shape).class_count
    if channel_count > MAX_CLASSES:
        raise SegcrfError(f"{score_file.path} has {channel_count} classes; the limit with masks is {MAX_CLASSES}.")
    return channel_count


def _read_true_mask(path: Path, is_volume: bool) -> RawMask:
    return read_label_file(path, is_volume=is_volume)[0]

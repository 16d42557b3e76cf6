"""The files that `tune` reads: for each image, its scores and its true mask."""

from functools import partial
from pathlib import Path

import numpy as np

from segcrf.config import DatasetConfig
from segcrf.datasets.building import check_same_size
from segcrf.datasets.score_files import ScoreFileOptions
from segcrf.datasets.sources import list_named_files
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import UNLABELED
from segcrf.workflows.labeled_scores import LabeledScores, pair_scores_with_masks
from segcrf.workflows.refinement.guide_files import get_guide_suffixes, read_guide
from segcrf.workflows.refinement.tuning import SampleLoader


def find_labeled_files(
    images_path: Path,
    scores_path: Path,
    masks_path: Path,
    options: ScoreFileOptions,
    class_file: Path | None,
    dataset_config: DatasetConfig,
    jobs: int,
) -> tuple[list[SampleLoader], int]:
    """Return a loader for each image that has both scores and a mask, and the number of classes."""
    is_volume = options.is_volume
    image_names = list_named_files(images_path, get_guide_suffixes(is_volume))

    def read_image_shape(path: Path) -> tuple[int, ...]:
        return read_guide(path, is_volume).shape[:-1]

    pairs, legend = pair_scores_with_masks(
        image_names, read_image_shape, scores_path, masks_path, options, class_file, dataset_config, jobs
    )
    return [partial(_load_sample, path, pair) for path, pair in pairs.items()], len(legend.names)


def _load_sample(image_path: Path, pair: LabeledScores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the guide (..., B), the float32 probabilities (..., L) and the uint8 true labels (...)."""
    guide = read_guide(image_path, pair.score_file.options.is_volume)
    shape = guide.shape[:-1]
    with pair.score_file.report_errors():
        probabilities = pair.open_score_map(shape).read_probabilities()
    labels = pair.read_labels()
    check_same_size(image_path, (guide[..., 0].size // shape[-1], shape[-1]), pair.mask_path, labels.shape)
    if (labels == UNLABELED).all():
        raise SegcrfError(f"{pair.mask_path} has no labeled pixel. Remove it.")
    return guide, probabilities, labels.reshape(shape)

"""`segcrf.train`: the same stages as on the command line, in a temporary run directory."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from segcrf.config import RunConfig, Split
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.dataset import Index
from segcrf.datasets.discovery import apply_class_settings
from segcrf.datasets.sources import DiscoveredDataset, Pair, Source
from segcrf.io.images import as_image
from segcrf.io.masks import as_mask
from segcrf.model.model import Model
from segcrf.runtime.errors import SegcrfError
from segcrf.stages.fit_weights import load_model
from segcrf.stages.run import Run
from segcrf.stages.runner import execute_step
from segcrf.stages.setup import create_in_memory_run, resolve_config
from segcrf.stages.steps import list_training_steps
from segcrf.store.directory import RunDirectory

_MAX_CACHED_PIXEL_COUNT = 10_000_000
"""The features of this many resized pixels stay in memory from one stage to the next."""


def train(
    images: Iterable[Any],
    masks: Iterable[Any],
    preset: str = "default",
    *,
    classes: Sequence[str] | Mapping[str, Any] | None = None,
    validation: tuple[Iterable[Any], Iterable[Any]] | None = None,
    settings: Mapping[str, Any] | None = None,
    jobs: int | None = None,
) -> Model:
    """Train on `images` and their `masks`, each a path or an array (H, W) or (H, W, B).

    `classes` lists the class names in the order of the masks' values, or maps each name to its value or color.
    `validation` is the (images, masks) of the validation split, which is otherwise drawn at random. No image is held
    out for testing. `settings` takes the keys of ``--set``, such as ``{"seed": 1}``.
    """
    config = resolve_training_config(preset, classes, settings)
    pairs = create_pairs(images, masks, "train")
    if validation:
        pairs += create_pairs(*validation, "val")
    with tempfile.TemporaryDirectory(prefix="segcrf-") as directory:
        return train_model(create_training_run(Path(directory), config, pairs, jobs, Index()))


def resolve_training_config(
    preset: str, classes: Sequence[str] | Mapping[str, Any] | None, settings: Mapping[str, Any] | None
) -> RunConfig:
    """Combine the arguments of `train`."""
    data_settings: dict[str, Any] = {"data.test_share": 0.0}
    if classes is not None:
        data_settings["data.classes"] = dict(classes) if isinstance(classes, Mapping) else list(classes)
    return resolve_config(None, preset, ("classes", data_settings), ("settings", settings or {}))


def create_training_run(
    root: Path, config: RunConfig, pairs: list[Pair], jobs: int | None, previous_index: Index
) -> Run:
    discovered = DiscoveredDataset("arrays", pairs, apply_class_settings(ClassDeclaration(), config.data))
    run = create_in_memory_run(RunDirectory(root), config, discovered, jobs, previous_index)
    if (
        sum(math.prod(run.preprocessor.get_resized_shape(item.image.shape)) for item in run.dataset.items)
        <= _MAX_CACHED_PIXEL_COUNT
    ):
        run.feature_cache = {}
    return run


def train_model(run: Run) -> Model:
    for step in list_training_steps():
        execute_step(run, step)
    return load_model(run.final_plan)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def create_pairs(images: Iterable[Any], masks: Iterable[Any], split: Split) -> list[Pair]:
    if is_path(images) or is_path(masks):
        raise SegcrfError("images and masks must be lists, such as sorted(Path('images').glob('*')), not one path.")
    images = list(images)
    masks = list(masks)
    if len(images) != len(masks) or not images:
        raise SegcrfError(f"There are {len(images)} images and {len(masks)} masks. Give one mask for each image.")

    def create_source(value: Any, read: Callable[[Any], Any], array_label: str) -> Source:
        return Source(str(value) if is_path(value) else array_label, "", partial(read, value))

    pairs = []
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        name = f"{Path(image).stem}-{index}" if is_path(image) else str(index)
        image_source = create_source(image, as_image, f"images[{index}]")
        pairs.append(Pair(f"{split}/{name}", image_source, create_source(mask, as_mask, f"masks[{index}]"), split))
    return pairs

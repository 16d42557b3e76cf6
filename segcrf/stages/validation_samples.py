"""Samples of a model's scores on the images that its recognizer was not trained on."""

import math
from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from segcrf.crf.fitting import ValidationSample, ValidationSet, sample_pixels
from segcrf.crf.inputs import CrfInputs
from segcrf.crf.loss import select_evenly
from segcrf.datasets.dataset import Item
from segcrf.imaging.tiling import Tile, draw_labeled_window
from segcrf.model.model import Model
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.seeds import create_rng
from segcrf.stages.run import Run, TrainingPlan
from segcrf.stages.stored_features import StoredTileFeatures
from segcrf.stages.train_boost import get_trainer

_POINT_FRACTION = 0.2
"""The number of scattered pixels, as a fraction of ``fit.pixels``."""

_MIN_CROP_SIDE = 256
_MAX_CROP_SPACING = 4
"""Crops are subsampled, so that they cover many images. Weights that are fitted to a few images generalize badly."""
_MAX_SCORED_PIXEL_COUNT = 100_000_000


def get_held_out_models(plan: TrainingPlan, model: Model) -> dict[Item, Model]:
    """Map each held-out image to `model` with only the ensemble member that was not trained on it."""
    return {item: models[max(models)] for item, models in _list_validating_models(plan, model).items()}


def _list_validating_models(plan: TrainingPlan, model: Model) -> dict[Item, dict[int, Model]]:
    """Map each held-out image to the members that score it, by their index."""
    members = [replace(model, recognizer=member) for member in get_trainer(plan.run).load_members(plan)]
    if not plan.holds_out_blocks:
        return {item: {index: members[index]} for index, items in enumerate(plan.held_out_items) for item in items}
    # Every member holds out blocks of every image. They take turns, so that an image is not scored by each.
    items = plan.training_items
    models: dict[Item, dict[int, Model]] = {item: {} for item in items}
    for turn in range(max(len(items), len(members))):
        models[items[turn % len(items)]][turn % len(members)] = members[turn % len(members)]
    return models


def _iterate_held_out_tiles(
    plan: TrainingPlan, item: Item, models: dict[int, Model], tile_indices: Container[int]
) -> Iterator[tuple[int, CrfInputs, np.ndarray]]:
    """Yield the index of a tile, a member's scores for it, and the uint8 labels (H, W) that the member held out."""
    run = plan.run
    stored = StoredTileFeatures(plan, item)
    tile_folds = run.preprocessor.iterate_tile_labels(plan.read_folds(item)) if plan.holds_out_blocks else None
    for tile_index, tile_image, labels in run.iterate_labeled_tiles(item):
        folds = None if tile_folds is None else next(tile_folds)
        if tile_index not in tile_indices:
            continue
        features = stored.read_tile(tile_index, tile_image)
        for member_index, model in models.items():
            held_out = labels if folds is None else np.where(folds == member_index, labels, np.uint8(UNLABELED))
            if (held_out != UNLABELED).any():
                yield tile_index, model.compute_crf_inputs(features), held_out


def _list_labeled_tiles(run: Run, item: Item) -> dict[int, Tile]:
    tiles = dict(enumerate(run.preprocessor.list_tiles(item.image.shape)))
    if len(tiles) == 1 and run.preprocessor.zoom >= 1:  # every image has a label, so the mask need not be read
        return tiles
    tile_labels = enumerate(run.iterate_tile_labels(item))
    return {index: tiles[index] for index, labels in tile_labels if (labels != UNLABELED).any()}


def collect_validation_set(plan: TrainingPlan, model: Model) -> ValidationSet:
    """Score the held-out images. The crops have about ``fit.pixels`` pixels in total."""
    run = plan.run
    models = _list_validating_models(plan, model)
    areas = {
        (item, index): math.prod(tile.shape)
        for item in models
        for index, tile in _list_labeled_tiles(run, item).items()
    }
    scored_tiles = list(areas)[:: math.ceil(sum(areas.values()) / _MAX_SCORED_PIXEL_COUNT)]
    min_area = sum(min(areas[key], _MIN_CROP_SIDE**2) for key in scored_tiles)
    spacing = min(math.ceil(math.sqrt(min_area / run.config.fit.pixels)), _MAX_CROP_SPACING)
    total_crop_area = run.config.fit.pixels * spacing**2
    cropped_tiles = scored_tiles[:: math.ceil(min_area / total_crop_area)]
    crop_fraction = total_crop_area / sum(areas[key] for key in cropped_tiles)
    max_crop_area = (spacing * run.preprocessor.get_crf_window_side(len(model.classes))) ** 2
    is_cropped = dict.fromkeys(scored_tiles, False) | dict.fromkeys(cropped_tiles, True)

    # Sparse labels are all kept. Unlabeled pixels are sampled too, because they take part in inference.
    scored_fraction = len(scored_tiles) / len(areas)
    labeled_count = sum(sum(item.labels.counts) for item in models) * run.preprocessor.zoom**2 * scored_fraction
    point_count = _POINT_FRACTION * run.config.fit.pixels
    labeled_rate = point_count / labeled_count
    unlabeled_rate = point_count / sum(areas[key] for key in scored_tiles)

    def sample_image(item: Item) -> ValidationSet:
        rng = create_rng(0, "crop", item.image.digest)
        samples = ValidationSet([], [])
        tile_indices = [
            index for index in range(len(run.preprocessor.list_tiles(item.image.shape))) if (item, index) in is_cropped
        ]
        for tile_index, inputs, labels in _iterate_held_out_tiles(plan, item, models[item], tile_indices):
            is_labeled = labels.ravel() != UNLABELED
            rates = np.where(is_labeled, labeled_rate, unlabeled_rate)
            rates[is_labeled.argmax()] = 1  # every sample needs a label
            ys, xs = np.divmod(select_evenly(rates)[:, None], labels.shape[1])
            samples.points.append(sample_pixels(inputs, labels, ys, xs, 1))
            if is_cropped[item, tile_index]:
                window = draw_labeled_window(labels, min(crop_fraction, max_crop_area / labels.size), rng)
                first_label = np.argwhere(labels[window] != UNLABELED)[0]  # the grid must include a label
                ys, xs = (
                    np.arange(span.start + offset % spacing, span.stop, spacing)
                    for span, offset in zip(window, first_label, strict=True)
                )
                samples.crops.append(sample_pixels(inputs, labels, ys[:, None], xs, spacing))
        return samples

    items = list(dict.fromkeys(item for item, _ in scored_tiles))
    image_samples = list(map_in_parallel(sample_image, items, run.jobs, "validation scores"))
    return ValidationSet(
        [sample for samples in image_samples for sample in samples.points],
        [sample for samples in image_samples for sample in samples.crops],
    )


def collect_crops(plan: TrainingPlan, model: Model) -> list[ValidationSample]:
    """Return the whole model's scores around labeled pixels of a few images, about ``fit.pixels`` pixels in total."""
    run = plan.run
    items = plan.training_items[:: math.ceil(len(plan.training_items) * _MIN_CROP_SIDE**2 / run.config.fit.pixels)]

    def crop_image(item: Item) -> ValidationSample:
        tiles = run.iterate_labeled_tiles(item)
        tile_index, tile_image, labels = next(tile for tile in tiles if (tile[2] != UNLABELED).any())
        inputs = model.compute_crf_inputs(StoredTileFeatures(plan, item).read_tile(tile_index, tile_image))
        area_fraction = run.config.fit.pixels / len(items) / labels.size
        window = draw_labeled_window(labels, area_fraction, create_rng(0, "crop", item.image.digest))
        return ValidationSample(inputs.crop_window(window), labels[window])

    return list(map_in_parallel(crop_image, items, run.jobs))

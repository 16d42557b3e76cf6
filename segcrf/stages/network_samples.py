"""The network's training samples, drawn from augmented views of the images."""

import math
from typing import NamedTuple

import numpy as np

from segcrf.config import NetworkConfig
from segcrf.datasets.dataset import Item
from segcrf.recognition.augmentation import compute_augmented_inputs
from segcrf.recognition.batches import TrainingSamples
from segcrf.recognition.filter_inputs import add_color_noise
from segcrf.recognition.network_inputs import get_input_gains
from segcrf.recognition.sampling import compute_sampling_rates, draw_pixels
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.seeds import create_rng
from segcrf.stages.codebook import load_codebooks
from segcrf.stages.run import TrainingPlan
from segcrf.stages.stored_features import StoredTileFeatures

_MAX_VIEW_COUNT = 12
_PRIOR_SAMPLE_COUNT = 6000


class DrawnSamples(NamedTuple):
    """N labeled `samples`, and bool (members, N): whether each member holds each one out.

    `uniform_inputs`, uint8 (P, D), come from all over the images, for estimating the priors. P is 0 for full masks.
    """

    samples: TrainingSamples
    is_held_out: np.ndarray
    uniform_inputs: np.ndarray


class _Batch(NamedTuple):
    """P pixels of one view: their uint8 `labels` (P,), input `groups` (P, D), and bool `is_held_out` (members, P)."""

    labels: np.ndarray
    groups: list[np.ndarray]
    is_held_out: np.ndarray


def draw_samples(plan: TrainingPlan, network_config: NetworkConfig) -> DrawnSamples:
    """Sample the training images. Fewer images get more views."""
    run = plan.run
    items = plan.training_items
    codebooks = load_codebooks(plan)
    pixel_count = sum(math.prod(tile.shape) for item in items for tile in run.preprocessor.list_tiles(item.image.shape))
    view_count = min(math.ceil(network_config.view_pixels / pixel_count), _MAX_VIEW_COUNT)
    available_counts = plan.class_pixel_counts * run.preprocessor.zoom**2 * view_count
    rates = compute_sampling_rates(available_counts, network_config.samples, network_config.balance)
    uses_filters = network_config.context == "filters"
    held_out_sets = [set(held_out) for held_out in plan.held_out_items]
    member_indices = np.arange(network_config.members)[:, None]

    def sample_image(item: Item) -> tuple[list[_Batch], list[np.ndarray]]:
        """Return a batch for each tile and view, and each tile's uniform inputs."""
        rng = create_rng(run.config.seed, "views", item.image.digest)
        stored = StoredTileFeatures(plan, item)
        is_item_held_out = np.array([[item in held_out] for held_out in held_out_sets])
        tile_folds = run.preprocessor.iterate_tile_labels(plan.read_folds(item)) if plan.holds_out_blocks else None
        tile_validity = run.preprocessor.iterate_tile_labels(_read_validity(item)) if plan.has_sparse_labels else None
        batches = []
        uniform_inputs = []
        for tile_index, tile_image, labels in run.iterate_labeled_tiles(item):
            features = stored.read_tile(tile_index, tile_image)
            folds = None if tile_folds is None else next(tile_folds).ravel()
            for view_index in range(view_count):
                if len(pixels := draw_pixels(labels, rates, rng)):
                    groups = compute_augmented_inputs(features, pixels, view_index, run.config, codebooks, rng)
                    if uses_filters and not run.dataset.is_single_image:
                        add_color_noise(groups, tile_image.pixels.shape[2], rng)
                    is_held_out = (
                        is_item_held_out.repeat(len(pixels), axis=1)
                        if folds is None
                        else folds[pixels] == member_indices
                    )
                    batches.append(_Batch(labels.ravel()[pixels], groups, is_held_out))
            if tile_validity is not None:
                pixels = draw_pixels(next(tile_validity), np.array([_PRIOR_SAMPLE_COUNT / pixel_count]), rng)
                uniform_inputs.append(
                    np.hstack(compute_augmented_inputs(features, pixels, 0, run.config, codebooks, rng))
                )
        return batches, uniform_inputs

    values = np.empty((0, 0), np.uint8)
    sample_count = 0
    label_batches, held_out_batches, uniform_batches, group_widths = [], [], [], []
    for batches, uniform_inputs in map_in_parallel(sample_image, items, run.jobs, "training samples"):
        uniform_batches.extend(uniform_inputs)
        for batch in batches:
            group_widths = [group.shape[1] for group in batch.groups]
            stop = sample_count + len(batch.labels)
            if stop > len(values):  # grow in place: a copy would double the largest array of the run
                values.resize((stop + 8192, sum(group_widths)), refcheck=False)
            np.concatenate(batch.groups, axis=1, out=values[sample_count:stop])
            sample_count = stop
            label_batches.append(batch.labels)
            held_out_batches.append(batch.is_held_out)
    # The filter responses and a volume's intensities have few channels, none of which can be spared.
    dropout_groups = slice(2 if uses_filters else 1, -1 if network_config.depth else None)
    gains = get_input_gains(run.config)
    samples = TrainingSamples(
        values[:sample_count], np.concatenate(label_batches), group_widths, gains, len(rates), dropout_groups
    )
    return DrawnSamples(samples, np.hstack(held_out_batches), np.vstack([values[:0], *uniform_batches]))


def _read_validity(item: Item) -> np.ndarray:
    """Return uint8 (H, W): `UNLABELED` at the image's nodata pixels, and 0 elsewhere."""
    validity = np.zeros(item.image.shape, np.uint8)
    if item.image.has_nodata and (is_valid := item.pair.image.read().is_valid) is not None:
        validity[~is_valid] = UNLABELED
    return validity

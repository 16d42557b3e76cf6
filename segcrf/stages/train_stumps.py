"""`train-boost` for TextonBoost: one JointBoost classifier for pixels, and one for superpixels."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from segcrf.config import BoostingConfig, PixelBoostingConfig
from segcrf.datasets.dataset import Item
from segcrf.imaging.grid import CELL_SIZE
from segcrf.recognition.histograms import encode_histograms
from segcrf.recognition.jointboost import (
    ROUNDS_PER_EPOCH,
    BoostingState,
    FilterPool,
    draw_sample_order,
    train_boosting_epochs,
)
from segcrf.recognition.sampling import compute_sampling_rates, draw_pixels
from segcrf.recognition.stumps import Stumps
from segcrf.recognition.textonboost import TextonBoost, count_words_per_view
from segcrf.recognition.texture_layout import TextureLayout, compute_cues, draw_filters
from segcrf.recognition.tile_features import count_views, get_views
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.seeds import create_rng
from segcrf.stages.checkpoints import load_error_curve, train_with_checkpoints
from segcrf.stages.codebook import plan_words
from segcrf.stages.run import TrainingPlan
from segcrf.stages.stored_features import StoredTileFeatures, plan_tile_features
from segcrf.stages.task import Task, cache_plan
from segcrf.store.trees import Tree

VERSION = 1


@cache_plan
def plan_tasks(plan: TrainingPlan) -> list[Task]:
    pixel_config, superpixel_config = _get_boosting_configs(plan)
    word_tasks = [plan_words(plan, item) for item in plan.training_items]
    feature_tasks = plan_tile_features(plan, plan.training_items)
    return [
        _plan_stumps(plan, "pixels", pixel_config, word_tasks, _sample_pixels),
        _plan_stumps(plan, "superpixels", superpixel_config, feature_tasks, _sample_superpixels),
    ]


def load_recognizer(plan: TrainingPlan) -> TextonBoost:
    return TextonBoost(*(task.open_artifact().read_value(Stumps.from_tree, "recogniser") for task in plan_tasks(plan)))


def load_members(plan: TrainingPlan) -> list[TextonBoost]:
    if not plan.run.config.ensemble_size:
        return [load_recognizer(plan)]

    def parse_members(tree: Tree) -> list[Stumps]:
        return [Stumps.from_tree(tree[str(index)]) for index in range(plan.run.config.ensemble_size)]

    pixels, superpixels = (task.open_artifact().read_value(parse_members, "members") for task in plan_tasks(plan))
    return list(map(TextonBoost, pixels, superpixels, strict=True))


def load_error_curves(plan: TrainingPlan) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each classifier's rounds (E,) and training errors (E,) at the end of each epoch."""
    tasks = zip(plan_tasks(plan), _get_boosting_configs(plan), strict=True)
    return {task.path.stem: load_error_curve(task, ROUNDS_PER_EPOCH, config.rounds) for task, config in tasks}


def _get_boosting_configs(plan: TrainingPlan) -> tuple[PixelBoostingConfig, BoostingConfig]:
    config = plan.run.config
    assert config.pixel_boost is not None
    assert config.superpixel_boost is not None
    return config.pixel_boost, config.superpixel_boost


class _Classifier(NamedTuple):
    items: list[Item]
    config: BoostingConfig


def _get_member_config(config: BoostingConfig, member_count: int) -> BoostingConfig:
    """Divide the rounds among the members. Larger steps keep their scores near the scale of the classifier's."""
    shrinkage = min(config.shrinkage * math.sqrt(member_count), 1)
    return config.model_copy(update={"rounds": math.ceil(config.rounds / member_count), "shrinkage": shrinkage})


def _plan_stumps[Config: BoostingConfig](
    plan: TrainingPlan,
    name: str,
    config: Config,
    dependencies: list[Task],
    draw_samples: Callable[[TrainingPlan, list[Item], Config], tuple[np.ndarray, FilterPool]],
) -> Task:
    """Plan the classifier, and a smaller *member* for each fold, whose held-out scores the CRF is fitted on."""
    run = plan.run
    class_count = len(plan.class_pixel_counts)
    classifiers = {name: _Classifier(plan.training_items, config)}
    for index in range(run.config.ensemble_size):
        held_out = set(plan.held_out_items[index])
        items = [item for item in plan.training_items if item not in held_out]
        classifiers[f"{name}.member{index}"] = _Classifier(items, _get_member_config(config, run.config.ensemble_size))
    checkpoint_paths = [plan.directory.get_artifact_path("boost", f"{stem}.checkpoint") for stem in classifiers]

    def train_classifier(index: int) -> BoostingState:
        stem, (items, classifier_config) = list(classifiers.items())[index]
        labels, pool = draw_samples(plan, items, config)
        seed = run.config.seed * len(classifiers) + index
        return train_with_checkpoints(
            checkpoint_paths[index],
            task.fingerprint,
            BoostingState.from_tree,
            partial(train_boosting_epochs, pool, labels, class_count, classifier_config, seed),
            f"boost {stem}",
            classifier_config.rounds,
            ROUNDS_PER_EPOCH,
        )

    def compute_tree() -> Tree:
        final, *members = map_in_parallel(train_classifier, range(len(classifiers)), run.jobs)
        return {
            "recogniser": final.stumps.to_tree(),
            "members": {str(index): member.stumps.to_tree() for index, member in enumerate(members)},
            "errors": final.errors,
        }

    inputs: tuple[object, ...] = VERSION, config, run.config.seed, class_count, plan.label_digests
    if run.config.ensemble_size:
        inputs += (plan.held_out_indices,)
    path = plan.directory.get_artifact_path("boost", name)
    task = Task("boost", path, inputs, dependencies, compute_tree, checkpoint_paths=checkpoint_paths)
    return task


def _get_sampling_rates(plan: TrainingPlan, items: list[Item], config: BoostingConfig) -> np.ndarray:
    """Return the expected number of samples per labeled pixel of each class in `items`, (L,)."""
    pixel_counts = np.sum([item.labels.counts for item in items], axis=0) * plan.run.preprocessor.zoom**2
    return compute_sampling_rates(pixel_counts * count_views(plan.run.config), config.samples, config.balance)


class _SampledView(NamedTuple):
    """One view of one tile, and the `cells` (P, 2) that were drawn from it with their uint8 `labels` (P,)."""

    words: np.ndarray
    cues: np.ndarray
    cells: np.ndarray
    labels: np.ndarray


def _sample_views(plan: TrainingPlan, item: Item, rates: np.ndarray) -> Iterator[_SampledView]:
    """Draw pixels from each view of each tile, at the `rates` (L,) of their classes."""
    run = plan.run
    stored_words = plan_words(plan, item).open_artifact()
    rng = create_rng(run.config.seed, "pixels", item.image.digest)
    for tile_index, tile_image, labels in run.iterate_labeled_tiles(item):
        words = stored_words.read_array(str(tile_index))
        for view_index, view in enumerate(get_views(tile_image, run.config)):
            view_labels = labels[:, ::-1] if view_index else labels
            if len(pixels := draw_pixels(view_labels, rates, rng)):
                cells = np.column_stack(np.divmod(pixels, view_labels.shape[1])) // CELL_SIZE
                yield _SampledView(words[view_index], compute_cues(view), cells, view_labels.ravel()[pixels])


def _sample_pixels(plan: TrainingPlan, items: list[Item], config: PixelBoostingConfig) -> tuple[np.ndarray, FilterPool]:
    """Return uint8 labels (N,), and a function that draws texture-layout filters with their responses."""
    run = plan.run
    rates = _get_sampling_rates(plan, items, config)
    word_count = run.config.features.words
    views = [view for item in items for view in _sample_views(plan, item, rates)]
    labels = np.concatenate([view.labels for view in views])
    order = draw_sample_order(labels, config.block, create_rng(run.config.seed, "order"))

    def draw_pool(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        filters = draw_filters(run.config.word_map_count * word_count, len(views[0].cues), config, rng)

        def compute_responses(view: _SampledView) -> np.ndarray:
            return TextureLayout(view.words, word_count, view.cues).compute_responses(filters, view.cells)

        return filters, _permute_columns(np.hstack(list(map_in_parallel(compute_responses, views, run.jobs))), order)

    return labels[order], draw_pool


def _sample_superpixels(plan: TrainingPlan, items: list[Item], config: BoostingConfig) -> tuple[np.ndarray, FilterPool]:
    """Return uint8 labels (N,), and the fixed pool of histogram bins.

    A sample is a pixel's label with its superpixel at a random level and view, so superpixels are weighted by area.
    """
    run = plan.run
    rates = _get_sampling_rates(plan, items, config)
    label_batches, response_batches = [], []
    for item in items:
        rng = create_rng(run.config.seed, "superpixels", item.image.digest)
        stored = StoredTileFeatures(plan, item)
        for tile_index, labels in enumerate(run.iterate_tile_labels(item)):
            words = stored.read_words(tile_index)
            regions = stored.read_regions(tile_index)
            view_count = len(words)
            pixels = rng.permutation(draw_pixels(labels, rates * view_count, rng))
            for level_index, level in enumerate(regions):
                for view_index, counts in enumerate(count_words_per_view(words, run.config.features.words, level)):
                    if len(selected := pixels[level_index * view_count + view_index :: len(regions) * view_count]):
                        label_batches.append(labels.ravel()[selected])
                        response_batches.append(encode_histograms(counts[level.ravel()[selected]]))

    labels = np.concatenate(label_batches)
    order = draw_sample_order(labels, config.block, create_rng(run.config.seed, "order"))
    responses = _permute_columns(np.hstack(response_batches), order)
    bins = np.arange(len(responses), dtype=np.int16)[:, None]
    return labels[order], lambda _rng: (bins, responses)


def _permute_columns(responses: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Reorder uint8 `responses` (F, N) by `order` (N,) in place: a copy would double the largest array of the run."""
    for row in responses:
        row[:] = row.take(order)
    return responses

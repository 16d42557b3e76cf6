"""A run as the stages see it: its settings, its data set, and the models to train."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from segcrf.config import SPLITS, RunConfig, Split
from segcrf.datasets.blocks import assign_folds, assign_folds_by_position
from segcrf.datasets.dataset import Dataset, Item
from segcrf.datasets.splits import draw_folds, hold_out_groups, shuffle_groups
from segcrf.imaging.grid import CELL_SIZE
from segcrf.imaging.tile_image import TileImage
from segcrf.model.model import Model
from segcrf.model.preprocessor import Preprocessor
from segcrf.model.supplied import NO_SUPPLIED_MAPS, SuppliedMaps
from segcrf.recognition.tile_features import TileFeatures
from segcrf.runtime.errors import SegcrfError
from segcrf.stages.capacity import FEW_LABELS, are_small_slices, are_volume_slices, measure_label_amount, scale_config
from segcrf.stages.supplied import SuppliedFiles
from segcrf.store.directory import RunDirectory

CROSS_VALIDATION = "cross-validation"
BLOCKS = "blocks"
"""The training images, with each block of labels predicted by a member that was not trained on it."""

HELD_OUT_SPLITS = "test", CROSS_VALIDATION, BLOCKS

_MIN_GROUP_COUNT = 4
"""With fewer groups of images, members hold out blocks."""

_MIN_FOLD_COUNT = 3
_MAX_SPARSE_FRACTION = 0.3


@dataclass(eq=False)
class Run:
    """`requested_config` is the content of config.toml, and `config` is what the stages use.

    Training continues from a `warm_start`, which must have the same settings and classes. An interactive session sets
    that, and a `feature_cache` that outlives the run. No other process uses the directory of a run that `is_temporary`.
    """

    directory: RunDirectory
    requested_config: RunConfig
    dataset: Dataset
    jobs: int
    supplied: SuppliedFiles = field(default_factory=SuppliedFiles)
    plan_cache: dict[Any, Any] = field(default_factory=dict)
    is_temporary: bool = False
    warm_start: Model | None = None
    feature_cache: dict[object, TileFeatures] | None = None

    @cached_property
    def label_amount(self) -> float:
        items = [*self.dataset.get_split_items("train"), *self.dataset.get_split_items("val")]
        return measure_label_amount(items, Preprocessor.from_config(self.requested_config).zoom)

    @cached_property
    def config(self) -> RunConfig:
        config = scale_config(self.requested_config, self.label_amount, are_small_slices(self.dataset.items))
        if config.network is None:
            return config
        update = {
            "depth": (are_volume_slices(self.dataset.items) and config.network.depth is not False) or None,
            # Within one image or stack, position only says where the labels lie.
            "location": config.network.location and not self.dataset.is_single_image,
        }
        return config.model_copy(update={"network": config.network.model_copy(update=update)})

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor.from_config(self.config)

    @cached_property
    def final_plan(self) -> TrainingPlan:
        """The model that the run delivers. With folds, it is trained on the validation images too."""
        splits = {split: self.dataset.get_split_items(split) for split in SPLITS}
        if self.config.data.folds:
            test_items = set(splits["test"])
            splits["train"] = [item for item in self.dataset.items if item not in test_items]
            splits["val"] = []
        return TrainingPlan(self, self.directory, splits)

    @cached_property
    def fold_plans(self) -> list[TrainingPlan]:
        """One model for each cross-validation fold."""
        data = self.config.data
        seed = self.config.split_seed
        items = self.final_plan.splits["train"]
        if not data.folds:
            return []
        folds = draw_folds(self.dataset.get_groups_among({item.name for item in items}), data.folds, seed)
        plans = []
        for fold_index, test_groups in enumerate(folds):
            other_groups = [group for fold in folds if fold is not test_groups for group in fold]
            val_count = round(data.val_share * sum(map(len, other_groups)))
            val_groups = hold_out_groups(shuffle_groups(other_groups, seed, "val"), val_count, self.dataset.has_class)
            split_by_name = {name: "val" for group in val_groups for name in group}
            split_by_name |= {name: "test" for group in test_groups for name in group}
            splits = {
                split: [item for item in items if split_by_name.get(item.name, "train") == split] for split in SPLITS
            }
            plans.append(TrainingPlan(self, self.directory.get_fold_directory(fold_index), splits))
        return plans

    @property
    def all_plans(self) -> list[TrainingPlan]:
        return [*self.fold_plans, self.final_plan]

    def resolve_split(self, split: str | None) -> str:
        """Check the name of the `split` to evaluate. The default is the most held-out one that has images."""
        available = [
            name for name in ("test", CROSS_VALIDATION, BLOCKS, "val", "train") if self._list_split_items(name)
        ]
        if split is None:
            return CROSS_VALIDATION if self.fold_plans else available[0]
        if split not in available:
            raise SegcrfError(f"This run has no {split} split. Choose from: {', '.join(available)}.")
        return split

    def list_evaluation_items(self, split: str | None) -> list[tuple[TrainingPlan, Item]]:
        """Return the images of a split, each with the model that predicts it."""
        return self._list_split_items(self.resolve_split(split))

    def _list_split_items(self, split: Any) -> list[tuple[TrainingPlan, Item]]:
        if split == CROSS_VALIDATION:
            return [(plan, item) for plan in self.fold_plans for item in plan.splits["test"]]
        plan = self.final_plan
        if split == BLOCKS:
            return [(plan, item) for item in plan.training_items if plan.has_held_out_blocks]
        return [(plan, item) for item in plan.splits[split]]

    def iterate_tile_images(self, item: Item) -> Iterator[TileImage]:
        return self.preprocessor.iterate_tile_images(item.pair.image.read().pixels)

    def iterate_tile_labels(self, item: Item) -> Iterator[np.ndarray]:
        """Yield each tile's uint8 labels (h, w)."""
        return self.preprocessor.iterate_tile_labels(item.read_labels())

    def iterate_labeled_tiles(self, item: Item) -> Iterator[tuple[int, TileImage, np.ndarray]]:
        """Yield each tile's index, its image and its uint8 labels (h, w)."""
        tiles = zip(self.iterate_tile_images(item), self.iterate_tile_labels(item), strict=True)
        return ((tile_index, tile_image, labels) for tile_index, (tile_image, labels) in enumerate(tiles))

    def read_supplied_scores(self, item: Item) -> SuppliedMaps:
        """Return the item's resized probabilities, if the run has ``data.scores``."""
        file = self.supplied.scores.get(item.name)
        if file is None:
            return NO_SUPPLIED_MAPS
        return SuppliedMaps(probabilities=file.source.read()).resize_maps(self.preprocessor)

    def read_supplied_superpixels(self, item: Item) -> SuppliedMaps:
        """Return the item's resized label maps, if the run has ``data.superpixels``."""
        file = self.supplied.label_maps.get(item.name)
        if file is None:
            return NO_SUPPLIED_MAPS
        return SuppliedMaps(label_maps=file.source.read()).resize_maps(self.preprocessor)

    def get_image_fingerprint_inputs(self, item: Item) -> object:
        """Return what `iterate_tile_images` depends on. The tile settings matter only for an image of several tiles."""
        preprocessor = self.preprocessor
        is_tiled = max(item.image.shape) * preprocessor.zoom + CELL_SIZE > preprocessor.tile_side
        tiling = (preprocessor.tile_side, preprocessor.tile_margin) if is_tiled else None
        digest = item.image.digest
        if self.config.network and self.config.network.depth:  # the other slices are inputs too
            digest += f" {item.pair.volume_digest} {item.pair.plane and item.pair.plane.index}"
        return digest, preprocessor.zoom, preprocessor.intensity_ranges[item.image.depth], tiling


@dataclass(eq=False)
class TrainingPlan:
    """One model: the images that it is trained, validated and tested on, and the directory of its artifacts."""

    run: Run
    directory: RunDirectory
    splits: dict[Split, list[Item]]
    plan_cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def items(self) -> list[Item]:
        return [item for items in self.splits.values() for item in items]

    @cached_property
    def training_items(self) -> list[Item]:
        """The recognizer's images. An ensemble's members each hold some out, so it also trains on the `val` split."""
        if not self.run.config.ensemble_size:
            return self.splits["train"]
        usable_items = {*self.splits["train"], *self.splits["val"]}
        return [item for item in self.run.dataset.items if item in usable_items]

    @cached_property
    def adapts_to_labels(self) -> bool:
        """Whether the recognizer is a network whose training follows the amount and the kind of its labels."""
        config = self.run.config
        if config.network is None or config.scores is not None:
            return False
        return config.network.scale_down or self.run.dataset.is_single_image

    @cached_property
    def has_sparse_labels(self) -> bool:
        """Whether the labels are strokes or polygons, which show neither the classes' areas nor their borders."""
        pixel_count = sum(math.prod(item.image.shape) for item in self.training_items)
        return self.adapts_to_labels and self.class_pixel_counts.sum() < _MAX_SPARSE_FRACTION * pixel_count

    @cached_property
    def holds_out_blocks(self) -> bool:
        """Whether the members hold out blocks of labels, because there are too few images to hold out whole ones."""
        groups = self.run.dataset.get_groups_among({item.name for item in self.training_items})
        return self.adapts_to_labels and (len(groups) < _MIN_GROUP_COUNT or self.run.label_amount < FEW_LABELS)

    @cached_property
    def has_held_out_blocks(self) -> bool:
        """False if each class has only one block, since that is never held out."""
        member_count = self.run.config.ensemble_size
        return self.holds_out_blocks and any(
            (self.read_folds(item) < member_count).any() for item in self.training_items
        )

    @property
    def has_held_out_labels(self) -> bool:
        """Whether any member holds out an image or a block."""
        return self.has_held_out_blocks if self.holds_out_blocks else any(self.held_out_items)

    def read_folds(self, item: Item) -> np.ndarray:
        """Return the fold of each labeled pixel of a training image, uint8 (H, W). Member n holds out fold n."""
        index = self.training_items.index(item)
        has_class = self._has_class
        is_in_other_images = has_class.sum(axis=0) > has_class[index]
        fold_count = max(self.run.config.ensemble_size, _MIN_FOLD_COUNT)
        is_plane = item.pair.plane is not None and item.pair.plane.volume.plane_count > 1
        if is_plane and len(self.training_items) > 1:
            return assign_folds_by_position(item.read_labels(), fold_count)
        return assign_folds(item.read_labels(), fold_count, has_class[:index].sum(axis=0), is_in_other_images)

    @cached_property
    def _has_class(self) -> np.ndarray:
        """bool (training images, L)."""
        return np.array([self.run.dataset.has_class[item.name] for item in self.training_items])

    @cached_property
    def held_out_items(self) -> list[list[Item]]:
        """For each member of the recognizer, the images that it holds out, whole or in part. They fit the CRF."""
        config = self.run.config
        dataset = self.run.dataset
        if self.holds_out_blocks:
            return [self.training_items] * config.ensemble_size
        if config.scores is not None:
            # Only a stated split can be one that the other model was not trained on.
            usable_items = [*self.splits["train"], *self.splits["val"]]
            return [[item for item in usable_items if item.pair.split == "val"] or usable_items]
        if not config.ensemble_size:
            return [self.splits["val"]]
        item_by_name = {item.name: item for item in self.training_items}
        groups = shuffle_groups(dataset.get_groups_among(item_by_name), config.seed, "members")
        min_count = 1 if self.splits["val"] else 0
        count = max(config.get_hold_out_count(len(item_by_name)), min_count)
        items_by_member = []
        for _ in range(config.ensemble_size):
            held_out_groups = hold_out_groups(groups, count, dataset.has_class)
            items_by_member.append([item_by_name[name] for group in held_out_groups for name in group])
            # Move them to the end, so that the next member holds out other images.
            first_names = {group[0] for group in held_out_groups}
            groups = [group for group in groups if group[0] not in first_names] + held_out_groups
        return items_by_member

    @cached_property
    def held_out_indices(self) -> list[list[int]]:
        """`held_out_items` as indices into `training_items`."""
        items = list(enumerate(self.training_items))
        return [[index for index, item in items if item in held_out] for held_out in map(set, self.held_out_items)]

    @property
    def label_digests(self) -> list[str]:
        return [item.labels.digest for item in self.training_items]

    @cached_property
    def class_pixel_counts(self) -> np.ndarray:
        """The number of labeled pixels of each class in `training_items`, int64 (L,)."""
        return np.sum([item.labels.counts for item in self.training_items], axis=0)

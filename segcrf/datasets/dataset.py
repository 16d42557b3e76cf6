"""A validated data set: its items, their splits and the legend."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from segcrf.config import Split
from segcrf.datasets.label_decoding import decode_labels
from segcrf.datasets.sources import Pair
from segcrf.datasets.splits import Group
from segcrf.datasets.statistics import ImageStatistics, LabelStatistics, MaskStatistics, VolumeStatistics
from segcrf.io.legend import Legend
from segcrf.runtime.limits import UNLABELED

type StatisticsCache[Statistics] = dict[str, tuple[str, Statistics]]
"""For each pair's name, the stamp of the file that was read, and its statistics."""


class Index(BaseModel):
    """The content of a run's index.json. The aliases are its keys, and the defaults are those of a new run.

    `data_from_run` is the data set's path relative to the run. `draw` has the settings that `splits` were drawn with.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format_version: Annotated[int, Field(alias="format_version")] = 1
    data_from_run: Annotated[str, Field(alias="data_from_run")] = ""
    draw: Annotated[str, Field(alias="draw")] = ""
    splits: Annotated[dict[str, Split], Field(alias="splits")] = {}
    legend: Annotated[Legend | None, Field(alias="legend")] = None
    images: Annotated[StatisticsCache[ImageStatistics], Field(alias="images")] = {}
    masks: Annotated[StatisticsCache[MaskStatistics], Field(alias="masks")] = {}
    labels: Annotated[StatisticsCache[LabelStatistics], Field(alias="labels")] = {}
    volumes: Annotated[
        StatisticsCache[VolumeStatistics], Field(alias="volumes", exclude_if=lambda cache: not cache)
    ] = {}

    @model_validator(mode="after")
    def _check_stored_keys(self, info: ValidationInfo) -> Self:
        if info.mode == "json" and (missing := Index.model_fields.keys() - self.model_fields_set - {"volumes"}):
            raise ValueError(f"missing keys: {sorted(missing)}")
        return self


def read_pair_labels(pair: Pair, image: ImageStatistics, legend: Legend) -> np.ndarray:
    """Return uint8 (H, W). Pixels that are nodata in the image are unlabeled."""
    labels = decode_labels(legend, pair.mask.read())
    if image.has_nodata and (is_valid := pair.image.read().is_valid) is not None:
        labels[~is_valid] = UNLABELED
    return labels


@dataclass(frozen=True, eq=False)
class Item:
    """An image and its mask, with their statistics."""

    pair: Pair
    image: ImageStatistics
    labels: LabelStatistics
    legend: Legend

    @property
    def name(self) -> str:
        return self.pair.name

    @property
    def file_name(self) -> str:
        """The name of the stack or scene that this item is a part of, or else its own."""
        return self.pair.volume_name or self.pair.name

    def read_labels(self) -> np.ndarray:
        """Return uint8 (H, W)."""
        return read_pair_labels(self.pair, self.image, self.legend)


@dataclass(frozen=True)
class Dataset:
    """`items` are sorted by their digests, so that renaming files changes no result. A stack's are adjacent."""

    layout: str
    items: list[Item]
    groups: list[Group]
    legend: Legend
    index: Index
    unpaired: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_single_image(self) -> bool:
        """Whether all items are one image, or the slices or windows of one."""
        return len({item.file_name for item in self.items}) == 1

    def get_split_items(self, name: Split) -> list[Item]:
        return [item for item in self.items if self.index.splits[item.name] == name]

    def get_groups_among(self, names: Container[str]) -> list[Group]:
        """Return the groups, restricted to the images in `names`."""
        groups = ([name for name in group if name in names] for group in self.groups)
        return [group for group in groups if group]

    @cached_property
    def has_class(self) -> dict[str, np.ndarray]:
        """For each item's name, bool (L,): whether it has pixels of each class."""
        return {item.name: np.array(item.labels.counts) > 0 for item in self.items}

"""Summaries of one image or mask, small enough to store for every file of a data set.

The aliases are the JSON keys in index.json. Fields with a default are absent from the first release's records, which
are never reused, because their stamps have no reader version.
"""

import hashlib
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from segcrf.config import BitDepth
from segcrf.datasets.blends import analyze_mask, find_transition_values
from segcrf.io.images import count_data_bands
from segcrf.io.intensity import compute_band_ranges, get_bit_depth, sample_pixels
from segcrf.io.masks import MaskValue, RawMask, count_values, find_interior_pixels
from segcrf.io.raster import Raster
from segcrf.runtime.limits import MAX_CLASSES

_MAX_STORED_VALUES = MAX_CLASSES + 3
"""Enough to exceed the class limit, besides the values of unlabeled and nodata pixels."""


class FileStatistics(BaseModel):
    """`digest` identifies the decoded content."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    digest: Annotated[str, Field(alias="digest")]


class ImageStatistics(FileStatistics):
    """`low` and `high` are the range of every stored band. `bands` is their number without alpha."""

    shape: Annotated[tuple[int, int], Field(alias="shape")]
    bands: Annotated[int, Field(alias="bands")]
    depth: Annotated[BitDepth, Field(alias="depth")]
    low: Annotated[list[float], Field(alias="low")]
    high: Annotated[list[float], Field(alias="high")]
    has_nodata: Annotated[bool, Field(alias="has_nodata")] = False


class MaskValueCount(NamedTuple):
    value: MaskValue
    pixel_count: int
    interior_count: int


class MaskStatistics(FileStatistics):
    """`value_counts` has the principal values, the most frequent first. See `blends` for the terms."""

    shape: Annotated[tuple[int, int], Field(alias="shape")]
    is_lossy: Annotated[bool, Field(alias="lossy")]
    value_counts: Annotated[list[MaskValueCount], Field(alias="uses")]
    is_one_based: Annotated[bool, Field(alias="is_one_based")] = False
    has_photograph: Annotated[bool, Field(alias="has_photograph")] = False
    transition_values: Annotated[list[int], Field(alias="transition_values")] = []

    @property
    def pixel_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def values(self) -> list[MaskValue]:
        return [count.value for count in self.value_counts]


class LabelStatistics(FileStatistics):
    """`counts` has the number of pixels of each class, and `boundary_counts` the number that are not interior."""

    counts: Annotated[list[int], Field(alias="counts")]
    boundary_counts: Annotated[list[int], Field(alias="rims")]


class VolumeStatistics(FileStatistics):
    """A stack or a scene. `means` and `deviations` are each band's. A scene's `digest` is empty.

    A stack has the number of nonzero labels in each plane. A large scene has the (top, bottom, left, right) of its
    labeled `windows`.
    """

    means: Annotated[list[float], Field(alias="means")]
    deviations: Annotated[list[float], Field(alias="deviations")]
    painted_counts: Annotated[list[int], Field(alias="painted_counts")]
    windows: Annotated[list[tuple[int, int, int, int]], Field(alias="windows")]


def compute_array_digest(array: np.ndarray) -> str:
    content = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    content.update(np.ascontiguousarray(array).data)
    return content.hexdigest()[:32]


def compute_image_statistics(raster: Raster) -> ImageStatistics:
    image = raster.pixels
    low, high = compute_band_ranges(sample_pixels(image, raster.is_valid)).T.tolist()
    return ImageStatistics(
        digest=compute_array_digest(image),
        shape=image.shape[:2],
        bands=count_data_bands(image) if raster.has_alpha is None else image.shape[2],
        depth=get_bit_depth(image),
        low=low,
        high=high,
        has_nodata=raster.is_valid is not None,
    )


def compute_mask_statistics(mask: RawMask) -> MaskStatistics:
    analysis = analyze_mask(mask)
    principal = analysis.principal_indices
    principal = principal[np.argsort(-analysis.pixel_counts[principal], kind="stable")]
    value_counts = [
        MaskValueCount(mask.values[index], int(analysis.pixel_counts[index]), int(analysis.interior_counts[index]))
        for index in principal[:_MAX_STORED_VALUES]
    ]
    return MaskStatistics(
        digest=mask.compute_digest(),
        shape=mask.indices.shape,
        is_lossy=mask.is_lossy,
        value_counts=value_counts,
        is_one_based=mask.is_one_based,
        has_photograph=analysis.has_photograph,
        transition_values=[] if analysis.has_blends else find_transition_values(mask)[:_MAX_STORED_VALUES],
    )


def compute_label_statistics(labels: np.ndarray, class_count: int) -> LabelStatistics:
    """Summarize uint8 `labels` (H, W)."""
    return LabelStatistics(
        digest=compute_array_digest(labels),
        counts=count_values(labels, 256)[:class_count].tolist(),
        boundary_counts=count_values(labels[~find_interior_pixels(labels)], 256)[:class_count].tolist(),
    )

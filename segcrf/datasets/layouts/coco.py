"""COCO: JSON files of images, categories, and polygons or run-length encoded masks."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from segcrf.datasets.annotations import (
    IGNORED,
    ClassName,
    ImageAnnotation,
    ImageLocator,
    ImageSide,
    Record,
    compute_digest,
    create_region_dataset,
    has_keys,
    pair_annotations,
    read_json,
)
from segcrf.datasets.regions import ImageShape, Region, decode_coco_rle, draw_regions, fill_polygons, get_box_vertices
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset, find_split_in_stem
from segcrf.io.masks import RawMask
from segcrf.runtime.errors import SegcrfError, format_list

_OTHER_TASK = re.compile(r"keypoints|stuff|panoptic|densepose", re.IGNORECASE)
"""COCO's files for these tasks annotate the images of its instances files again."""


class _Rle(Record):
    size: tuple[int, int]
    counts: str | list[Annotated[int, Field(ge=0, lt=2**32)]]


class _Annotation(Record):
    image_id: int | str
    category_id: int
    segmentation: list[list[float]] | _Rle | None = None
    iscrowd: bool | None = None
    bbox: list[float | None] | None = None


class _Image(Record):
    id: int | str
    file_name: str
    height: ImageSide
    width: ImageSide


class _Category(Record):
    id: int
    name: ClassName


class _Document(Record):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


type _NamedSegmentation = tuple[str, list[list[float]] | _Rle]


def discover_coco(listing: DirectoryListing) -> DiscoveredDataset | None:
    all_paths = [
        path for path in listing.list_by_suffix([".json"]) if has_keys(path, "images", "annotations", "categories")
    ]
    if not all_paths:
        return None
    paths = _select_documents(all_paths)
    locator = ImageLocator(listing)
    annotations = []
    id_by_class: dict[str, int] = {}
    for path in paths:
        document = read_json(path, _Document, "COCO")
        segmentations_by_id = _group_by_image(path, document)
        used_names = {name for segmentations in segmentations_by_id.values() for name, _ in segmentations}
        id_by_class |= {category.name: category.id for category in document.categories if category.name in used_names}
        if IGNORED in used_names:
            id_by_class[IGNORED] = 0
        split = find_split_in_stem(path)
        for image in document.images:
            segmentations = segmentations_by_id[image.id]
            annotation = ImageAnnotation(
                document=path,
                stated_path=image.file_name,
                image_path=locator.find_image(image.file_name, path, split),
                content=compute_digest(segmentations),
                draw=partial(_draw_mask, segmentations),
                shape=(image.height, image.width),
                split=split,
                is_annotated=bool(segmentations),
            )
            annotations.append(annotation)

    notes = []
    if skipped_paths := sorted({*all_paths} - {*paths}):
        notes.append(f"Not read: {format_list(skipped_paths)}. To choose other files: --set data.masks=PATTERN.json")
    pairs, unpaired = pair_annotations(listing, annotations)
    return create_region_dataset(
        "COCO", pairs, unpaired, sorted(id_by_class, key=id_by_class.__getitem__), paths[0], notes
    )


def _select_documents(paths: list[Path]) -> list[Path]:
    """Return the instances files, or else the stuff files, or else any that have segmentations."""
    readable_paths = [path for path in paths if not has_keys(path, "segments_info")]
    if not readable_paths:
        raise SegcrfError(f"{paths[0]} has COCO's panoptic format, which segcrf does not read. Export instances.")
    instance_paths = [path for path in readable_paths if not _OTHER_TASK.search(path.name)]
    return instance_paths or [path for path in readable_paths if "stuff" in path.name.lower()] or readable_paths


def _group_by_image(path: Path, document: _Document) -> dict[int | str, list[_NamedSegmentation]]:
    """Return each image's segmentations. A crowd's pixels have its class, as CVAT marks every brush mask as a crowd."""
    name_by_id = {category.id: category.name for category in document.categories}
    segmentations_by_id: dict[int | str, list[_NamedSegmentation]] = {image.id: [] for image in document.images}
    if len(segmentations_by_id) < len(document.images):
        raise SegcrfError(f"{path} gives two images the same id. Export it again.")
    for index, annotation in enumerate(document.annotations):
        if annotation.category_id not in name_by_id or annotation.image_id not in segmentations_by_id:
            raise SegcrfError(f"Annotation {index} in {path} refers to no listed image or category. Export it again.")
        segmentations = segmentations_by_id[annotation.image_id]
        box = [number for number in annotation.bbox or [] if number is not None]
        if annotation.segmentation:
            segmentations.append((name_by_id[annotation.category_id], annotation.segmentation))
        elif annotation.iscrowd and len(box) == 4:  # objects that nobody outlined, so not background
            left, top, width, height = box
            segmentations.append((IGNORED, [get_box_vertices(left, top, left + width, top + height).ravel().tolist()]))
        else:
            raise SegcrfError(f"Annotation {index} in {path} is only a box. Outline it or remove it, and export again.")
    return segmentations_by_id


def _draw_mask(segmentations: list[_NamedSegmentation], shape: ImageShape) -> RawMask:
    """COCO's annotations have no order, so a smaller region covers a larger one."""
    return draw_regions([_decode_region(*named, shape) for named in segmentations], shape, smallest_on_top=True)


def _decode_region(name: str, segmentation: list[list[float]] | _Rle, shape: ImageShape) -> Region:
    if isinstance(segmentation, _Rle):
        if segmentation.size != shape:
            raise ValueError(f"an RLE has the size {segmentation.size}, but its image has {shape}")
        return decode_coco_rle(name, segmentation.counts, shape)
    polygons = [np.reshape(coordinates[: len(coordinates) // 2 * 2], (-1, 2)) for coordinates in segmentation]
    return fill_polygons(name, polygons, shape)

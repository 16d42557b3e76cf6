"""A binary mask for each image and class: ``masks/CLASS/IMAGE``, ``masks/IMAGE/CLASS`` or ``masks/IMAGE_CLASS``."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from segcrf.datasets.annotations import create_drawn_source, create_region_dataset, normalize_region_name
from segcrf.datasets.class_files import find_class_declaration
from segcrf.datasets.pairing import MASK_WORDS, classify_files, remove_mask_affix
from segcrf.datasets.regions import ImageShape, Region, draw_regions, encode_bitmap
from segcrf.datasets.sources import (
    DirectoryListing,
    DiscoveredDataset,
    Pair,
    Source,
    create_file_source,
    find_split_in_path,
    normalize_filename,
    parse_split_name,
)
from segcrf.io.colors import TRANSPARENT, unpack_rgb
from segcrf.io.images import read_image
from segcrf.io.masks import MaskValue, RawMask, count_values, find_interior_pixels, read_mask
from segcrf.runtime.errors import SegcrfError

_MASK_WORD = re.compile(MASK_WORDS, re.IGNORECASE)
_MASK_WORD_IN_NAME = re.compile(rf"(?:^|(?<=/))(?:{MASK_WORDS})[ _-]|[ _-](?:{MASK_WORDS})$", re.IGNORECASE)
_SEPARATOR = re.compile(r"[ _.-]+")
_PATTERN_HINT = "If they are not classes, choose one set of masks with the patterns data.images and data.masks."


def discover_class_masks(listing: DirectoryListing) -> DiscoveredDataset | None:
    images, masks = classify_files(listing)
    for path, name in list(images.items()):  # masks_CLASS/IMAGE and IMAGE_CLASS_mask
        if _MASK_WORD_IN_NAME.search(name):
            masks[path] = _MASK_WORD_IN_NAME.sub("", images.pop(path))
    image_by_key = {normalize_filename(name): path for path, name in images.items()}

    paths_by_image: dict[Path, dict[str, Path]] = {}
    for path, name in masks.items():
        for image_name, class_name in _list_interpretations(name):
            image_path = image_by_key.get(normalize_filename(image_name))
            if image_path is not None and class_name.strip() and not _MASK_WORD.fullmatch(class_name):
                paths = paths_by_image.setdefault(image_path, {})
                if (other := paths.setdefault(normalize_region_name(class_name), path)) != path:
                    raise SegcrfError(f"{image_path} has two masks of {class_name}, {other} and {path}. Remove one.")
                break
    class_names = sorted({name for paths in paths_by_image.values() for name in paths})
    if len(class_names) < 2 or all(map(parse_split_name, class_names)):
        return None

    pairs = [_create_pair(images[image_path], image_path, paths) for image_path, paths in paths_by_image.items()]
    used_paths = {path for image_path, paths in paths_by_image.items() for path in (image_path, *paths.values())}
    declared = find_class_declaration(listing)
    return create_region_dataset(
        "a mask for each class",
        pairs,
        {*images, *masks} - used_paths,
        declared.classes or class_names,
        declared.source or listing.root,
    )


def _list_interpretations(mask_name: str) -> Iterator[tuple[str, str]]:
    """Yield each image name and class name that `mask_name` may consist of, the likeliest first."""
    for name in dict.fromkeys([mask_name, remove_mask_affix(mask_name)]):
        *directories, stem = name.split("/")
        divisions = [(stem[: match.start()], stem[match.end() :]) for match in _SEPARATOR.finditer(stem)]
        for image_stem in [stem, *(start for start, _ in divisions[-1:])]:  # the stem may repeat the class
            for index in reversed(range(len(directories))):
                yield "/".join([*directories[:index], *directories[index + 1 :], image_stem]), directories[index]
        in_stem = [("/".join(directories), stem)]
        in_stem += [("/".join([*directories, start]), end) for start, end in reversed(divisions)]
        in_stem += [("/".join([*directories, end]), start) for start, end in divisions]
        for image_name, class_name in in_stem:
            if not _MASK_WORD.sub("", class_name).strip(" _-").isdecimal():  # a number counts objects
                yield image_name, class_name


def _create_pair(name: str, image_path: Path, path_by_class: Mapping[str, Path]) -> Pair:
    image = create_file_source(image_path, read_image)
    sources = {class_name: create_file_source(path, _read_bitmap) for class_name, path in path_by_class.items()}
    content = repr({class_name: source.version for class_name, source in sources.items()})
    mask = create_drawn_source(f"the masks of {image_path}", content, partial(_draw_mask, sources), None, image)
    return Pair(name, image, mask, find_split_in_path(name))


def _read_bitmap(path: Path) -> np.ndarray:
    """Return the foreground of a binary mask, bool (H, W). Its edges may be blurred."""
    mask = read_mask(path)
    levels = np.array([_get_level(mask_value) for mask_value in mask.values])
    has_interior = count_values(mask.indices[find_interior_pixels(mask.indices)], len(levels)) > 0
    if not mask.is_lossy and np.count_nonzero(levels[has_interior]) > 1:
        raise SegcrfError(f"{path} is named as the mask of one class, but has several nonzero values. {_PATTERN_HINT}")
    return (levels > levels.max() / 2)[mask.indices]


def _get_level(mask_value: MaskValue) -> int:
    if mask_value.color == TRANSPARENT:
        return 0
    if mask_value.value is not None:
        return max(mask_value.value, 0)
    return int(unpack_rgb(np.array(mask_value.color or 0)).max())


def _draw_mask(sources: Mapping[str, Source[np.ndarray]], shape: ImageShape) -> RawMask:
    """Combine the masks of one image. A smaller region covers a larger one."""
    labels = [source.label for source in sources.values()]
    last_file_numbers = np.zeros(shape, np.uint8)  # 1-based, and 0 where no file has foreground yet
    regions: list[Region] = []
    for class_name, source in sources.items():
        bitmap = source.read()
        if bitmap.shape != shape:
            raise SegcrfError(
                f"{source.label} is {bitmap.shape[1]}×{bitmap.shape[0]}, but its image is {shape[1]}×{shape[0]}. "
                "Make them the same size."
            )
        region = encode_bitmap(class_name, bitmap, shape)
        overlaps = count_values(last_file_numbers[bitmap], len(regions) + 1)[1:]
        for index in np.flatnonzero(overlaps):
            if _is_same_object(region.area, regions[index].area, overlaps[index]):
                raise SegcrfError(f"{labels[index]} and {source.label} mark nearly the same pixels. {_PATTERN_HINT}")
        regions.append(region)
        last_file_numbers[bitmap] = len(regions)
    return draw_regions(regions, shape, smallest_on_top=True)


def _is_same_object(first_area: int, second_area: int, overlap: int) -> bool:
    """Return whether two regions look like two annotations of one object. A class nested in another does not."""
    intersection_over_union = overlap / (first_area + second_area - overlap)
    is_nested = overlap >= 0.98 * min(first_area, second_area)
    return intersection_over_union > (0.9 if is_nested else 0.5)

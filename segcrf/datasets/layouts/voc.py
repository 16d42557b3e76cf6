"""The PASCAL VOC devkit, and the exports of CVAT and other tools that imitate it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segcrf.config import Split
from segcrf.datasets.class_files import find_class_declaration
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.pairing import pair_files
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset, Pair, parse_split_name
from segcrf.io.colors import get_voc_color
from segcrf.io.decoding import IMAGE_SUFFIXES
from segcrf.io.masks import MaskValue
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import UNLABELED

_CLASS_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_NAME_WITH_YEAR = re.compile(r"20(0[7-9]|1[0-2])_.*")
_NAME_OF_2007 = re.compile(r"00[0-9]{4}")
_SAMPLED_MASK_COUNT = 5


def discover_voc(listing: DirectoryListing) -> DiscoveredDataset | None:
    masks = listing.list_in_directory("segmentationclass", IMAGE_SUFFIXES)
    if not masks:
        return None
    images = listing.list_in_directory("jpegimages", IMAGE_SUFFIXES)
    images = images or listing.list_in_directory("images", IMAGE_SUFFIXES)
    if not images:
        raise SegcrfError(
            f"{listing.root} has SegmentationClass but no images. Put them in JPEGImages beside it; in CVAT, "
            "export with 'Save images' on."
        )
    pairs, unpaired = pair_files(images, masks)

    declared = find_class_declaration(listing)
    if not declared.classes and _has_voc_classes(pairs):
        classes = {name: [MaskValue(value, get_voc_color(value))] for value, name in enumerate(_CLASS_NAMES)}
        declared = ClassDeclaration(classes, "PASCAL VOC's classes")
    if declared.classes:
        declared = replace(declared, unlabelled=[MaskValue(UNLABELED, get_voc_color(UNLABELED))])

    split_lists: dict[Split, list[Path]] = {}
    for path, name in listing.list_in_directory("imagesets", [".txt"]).items():
        if name.lower().startswith("segmentation/") and (split := parse_split_name(path.stem)):
            split_lists.setdefault(split, []).append(path)
    return DiscoveredDataset("PASCAL VOC", pairs, declared, split_lists, unpaired)


def _has_voc_classes(pairs: Sequence[Pair]) -> bool:
    """Return whether the files are VOC's own, and not other data in its layout."""
    pairs_without_year = [pair for pair in pairs if not _NAME_WITH_YEAR.fullmatch(pair.name)]
    if not all(_NAME_OF_2007.fullmatch(pair.name) for pair in pairs_without_year):
        return False
    # Other data is often numbered like VOC 2007, but lacks the void outline around each object.
    void = MaskValue(UNLABELED, get_voc_color(UNLABELED))
    return all(void in pair.mask.read().values for pair in pairs_without_year[:_SAMPLED_MASK_COUNT])

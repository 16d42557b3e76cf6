"""Cityscapes: ``CITY_SEQUENCE_FRAME_leftImg8bit.png`` and ``CITY_SEQUENCE_FRAME_gtFine_labelIds.png``."""

from dataclasses import replace
from pathlib import Path

from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.pairing import pair_files
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset, find_split_in_path
from segcrf.io.decoding import IMAGE_SUFFIXES
from segcrf.io.masks import MaskValue
from segcrf.runtime.limits import UNLABELED

_ID_AND_COLOR_BY_CLASS = {
    "road": (7, 0x804080),
    "sidewalk": (8, 0xF423E8),
    "building": (11, 0x464646),
    "wall": (12, 0x66669C),
    "fence": (13, 0xBE9999),
    "pole": (17, 0x999999),
    "traffic light": (19, 0xFAAA1E),
    "traffic sign": (20, 0xDCDC00),
    "vegetation": (21, 0x6B8E23),
    "terrain": (22, 0x98FB98),
    "sky": (23, 0x4682B4),
    "person": (24, 0xDC143C),
    "rider": (25, 0xFF0000),
    "car": (26, 0x00008E),
    "truck": (27, 0x000046),
    "bus": (28, 0x003C64),
    "train": (31, 0x005064),
    "motorcycle": (32, 0x0000E6),
    "bicycle": (33, 0x770B20),
}
"""The classes of the benchmark, in the order of their train ids. It ignores the other label ids."""

_LABEL_ID_COUNT = 34
_MASK_ENDINGS = "_gtfine_labelids", "_gtfine_labeltrainids", "_gtcoarse_labelids", "_gtcoarse_labeltrainids"
"""The first of these that any file has is used."""


def discover_cityscapes(listing: DirectoryListing) -> DiscoveredDataset | None:
    paths = listing.list_by_suffix(IMAGE_SUFFIXES)
    for ending in _MASK_ENDINGS:
        if masks := _name_files(listing, paths, ending):
            break
    else:
        return None
    pairs, unpaired = pair_files(_name_files(listing, paths, "_leftimg8bit"), masks)
    pairs = [replace(pair, sequence=Path(pair.name).name.rpartition("_")[0] or None) for pair in pairs]

    has_train_ids = ending.endswith("trainids")
    classes = {
        name: [MaskValue(train_id if has_train_ids else label_id, color)]
        for train_id, (name, (label_id, color)) in enumerate(_ID_AND_COLOR_BY_CLASS.items())
    }
    evaluated_ids = {label_id for label_id, _ in _ID_AND_COLOR_BY_CLASS.values()}
    ignored_ids = [] if has_train_ids else sorted(set(range(_LABEL_ID_COUNT)) - evaluated_ids)
    declared = ClassDeclaration(classes, "Cityscapes' labels", list(map(MaskValue, [*ignored_ids, UNLABELED])))
    return DiscoveredDataset("Cityscapes", pairs, declared, unpaired=unpaired)


def _name_files(listing: DirectoryListing, paths: list[Path], ending: str) -> dict[Path, str]:
    """Map each file whose stem has this `ending` to SPLIT/CITY_SEQUENCE_FRAME."""
    name_by_path = {}
    for path in paths:
        if path.stem.lower().endswith(ending):
            split = find_split_in_path(str(listing.files[path]))
            stem = path.stem[: -len(ending)]
            name_by_path[path] = f"{split}/{stem}" if split else stem
    return name_by_path

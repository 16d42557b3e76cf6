"""DAVIS: video frames in ``JPEGImages/[RESOLUTION/]SEQUENCE``, and masks of object ids in ``Annotations``."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from segcrf.config import Split
from segcrf.datasets.class_files import find_class_declaration
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.pairing import pair_files
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset, Source, parse_split_name
from segcrf.io.decoding import IMAGE_SUFFIXES
from segcrf.io.masks import MaskValue, RawMask
from segcrf.runtime.limits import UNLABELED

_FRAME_PATH = re.compile(
    r"(?P<prefix>(?:.*/)?)(?P<kind>jpegimages|annotations(?:_unsupervised)?)/"
    r"(?:(?P<resolution>[^/]+)/)?(?P<sequence>[^/]+)/(?P<frame>[^/]+)",
    re.IGNORECASE,
)
_DEFAULT_RESOLUTION = "480p"
_MAX_OBJECT_ID = 127
"""Larger values are the gray levels of a binary mask's blurred edges."""


def discover_davis(listing: DirectoryListing) -> DiscoveredDataset | None:
    images, masks, resolution = _name_frames(listing)
    pairs, unpaired = pair_files(images, masks)
    if not pairs:
        return None
    pairs = [replace(pair, sequence=pair.name.split("/")[-2]) for pair in pairs]
    notes = [f"Only the {resolution} frames are used."] if resolution else []
    declared = find_class_declaration(listing)
    if not declared.classes:
        declared = ClassDeclaration({"background": [], "object": []}, "DAVIS")
        pairs = [replace(pair, mask=_merge_objects(pair.mask)) for pair in pairs]
        notes.append("All object ids are one class. If the values are classes, name them in classes.txt.")
    return DiscoveredDataset("DAVIS", pairs, declared, _find_split_lists(listing), unpaired, notes)


def _name_frames(listing: DirectoryListing) -> tuple[dict[Path, str], dict[Path, str], str | None]:
    """Return the images and the masks of one resolution, each with its name, and that resolution."""
    matches = {}
    for path in listing.list_by_suffix(IMAGE_SUFFIXES):
        match = _FRAME_PATH.fullmatch(listing.get_name(path))
        if match and not parse_split_name(match["sequence"]) and not parse_split_name(match["resolution"] or ""):
            matches[path] = match
    mask_matches = [match for match in matches.values() if match["kind"].lower() != "jpegimages"]
    if not mask_matches:
        return {}, {}, None
    chosen = min(mask_matches, key=lambda match: (match["resolution"] != _DEFAULT_RESOLUTION, len(match["kind"])))
    images = {}
    masks = {}
    for path, match in matches.items():
        if match["resolution"] == chosen["resolution"]:
            name = f"{match['prefix']}{match['sequence']}/{match['frame']}"
            if match["kind"].lower() == "jpegimages":
                images[path] = name
            elif match["kind"] == chosen["kind"]:
                masks[path] = name
    return images, masks, chosen["resolution"]


def _merge_objects(source: Source[RawMask]) -> Source[RawMask]:
    return Source(source.label, f"objects {source.version}", partial(_read_objects, source))


def _read_objects(source: Source[RawMask]) -> RawMask:
    """Give every object the value 1. The value 255 stays: it is void among ids, and the object in binary masks."""
    mask = source.read()
    object_ids = {mask_value.value for mask_value in mask.values} - {0, UNLABELED}
    if mask.is_lossy or not all(value is not None and 0 < value <= _MAX_OBJECT_ID for value in object_ids):
        return mask
    mask_values = [MaskValue(1 if mask_value.value in object_ids else mask_value.value) for mask_value in mask.values]
    distinct_values = list(dict.fromkeys(mask_values))
    new_codes = np.array([distinct_values.index(mask_value) for mask_value in mask_values], np.uint8)
    return replace(mask, indices=new_codes[mask.indices], values=distinct_values)


def _find_split_lists(listing: DirectoryListing) -> dict[Split, list[Path]]:
    """Return the lists in one directory of ImageSets: the latest year's sequences, or else DAVIS 2016's frames."""
    paths = [path for path in listing.list_in_directory("imagesets", [".txt"]) if parse_split_name(path.stem)]
    directory = max(
        (path.parent for path in paths),
        key=lambda parent: (parent.name.isdecimal(), parent.name == _DEFAULT_RESOLUTION, parent.name),
        default=None,
    )
    return {split: [path] for path in paths if path.parent == directory and (split := parse_split_name(path.stem))}

"""Any layout, given a pattern for the images' paths and one for the masks'."""

import re
from collections.abc import Iterable
from pathlib import Path

from segcrf.datasets.pairing import pair_files
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset
from segcrf.io.decoding import IMAGE_SUFFIXES, VOLUME_SUFFIXES, remove_suffix
from segcrf.io.masks import MASK_SUFFIXES
from segcrf.runtime.errors import SegcrfError

_REGEX_BY_WILDCARD = {"**/": "(?:(.*)/)?", "*": "([^/]*)"}


def discover_by_patterns(listing: DirectoryListing, image_pattern: str, mask_pattern: str) -> DiscoveredDataset:
    """Pair each image with the mask whose wildcards match the same text."""
    masks = match_pattern(listing, mask_pattern, MASK_SUFFIXES | VOLUME_SUFFIXES, "masks")
    images = match_pattern(listing, image_pattern, IMAGE_SUFFIXES | VOLUME_SUFFIXES, "images")
    pairs, unpaired = pair_files({path: name for path, name in images.items() if path not in masks}, masks)
    return DiscoveredDataset("described by patterns", pairs, unpaired=unpaired)


def match_pattern(listing: DirectoryListing, pattern: str, suffixes: Iterable[str], key: str) -> dict[Path, str]:
    """Map each file that matches the setting `key` to the text of its wildcards.

    ``*`` matches part of a name, ``**/`` any directories, and a final ``.*`` any extension. The rest is literal.
    """
    cleaned_pattern = pattern.replace("\\", "/").removeprefix("./").removesuffix(".*")
    tokens = re.split(r"(\*\*/|\*)", cleaned_pattern)
    regex = "".join(_REGEX_BY_WILDCARD.get(token) or re.escape(token) for token in tokens)
    if pattern.endswith("*"):
        regex += r"(?:\.nii\.gz|(?<!\.nii)\.\w+)"
    name_by_path = {}
    for path in listing.list_by_suffix(suffixes):
        if match := re.fullmatch(regex, str(listing.files[path]), re.IGNORECASE):
            name_by_path[path] = "/".join(filter(None, match.groups())) or remove_suffix(path).name
    if not name_by_path:
        raise SegcrfError(f"No file in {listing.root} matches {key} = {pattern!r}. Write it like '{key}/*.png'.")
    return name_by_path

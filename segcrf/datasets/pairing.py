"""Tell images from masks by their directories, and match them by their names.

A file's name is its path without the extension and without words such as "images" and "masks" in its directories.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path, PurePosixPath

from segcrf.datasets.class_files import READERS
from segcrf.datasets.sources import DirectoryListing, Pair, normalize_filename
from segcrf.io.decoding import IMAGE_SUFFIXES, VOLUME_SUFFIXES, remove_suffix
from segcrf.io.masks import MASK_SUFFIXES
from segcrf.runtime.errors import SegcrfError

IMAGE_WORDS = "(?:jpeg)?images?|imgs?|photos?|pictures?|raw|originals?|inputs?|sat|rgb|leftimg8bit"
MASK_WORDS = (
    "masks?|labels?|lbl|annotations?|annot|ann|gt|ground[ _-]?truths?|segmentations?|segs?|targets?|trimaps?"
    "|regions|scribbles?"
)
_SPLIT_WORDS = "train(?:ing)?|val(?:id|idation)?|test(?:ing)?"

_MASK_AFFIX = re.compile(rf"[ _.-](?:{MASK_WORDS}|l|m|p)$|^(?:{MASK_WORDS})[ _.-]?", re.IGNORECASE)
_IMAGE_AFFIX = re.compile(rf"[ _.-](?:{IMAGE_WORDS}|{_SPLIT_WORDS})$|_0000$|^(?:{IMAGE_WORDS})[ _.-]?", re.IGNORECASE)
_INNER_EXTENSION = re.compile(r"\.(png|jpe?g|tiff?|bmp)$", re.IGNORECASE)
_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")


def _compile_directory_pattern(words: str) -> re.Pattern[str]:
    """Match `words` alone (masks), with a split (trainannot, labelsTs), or after a qualifier (cell_masks)."""
    prefix = rf"(?P<leading_split>{_SPLIT_WORDS})[ _-]?|(?P<qualifier>.+)[ _-]"
    suffix = rf"[ _-](?P<trailing_split>{_SPLIT_WORDS})|[ _-](?:dir|png)|(?P<decathlon_split>Tr|Ts)"
    return re.compile(rf"(?:{prefix})?(?:{words})(?:{suffix})?", re.IGNORECASE)


IMAGE_DIRECTORY = _compile_directory_pattern(IMAGE_WORDS)
_MASK_DIRECTORY = _compile_directory_pattern(MASK_WORDS)


def parse_directory(directory: PurePosixPath, keep_qualifier: bool = True) -> tuple[bool, list[str]]:
    """Return whether `directory` holds masks, and its components without image and mask words.

    The innermost component with such a word decides. `keep_qualifier` keeps the "cell" of "cell_masks".
    """
    holds_masks = False
    components = []
    for component in directory.parts:
        if match := _MASK_DIRECTORY.fullmatch(component) or IMAGE_DIRECTORY.fullmatch(component):
            holds_masks = match.re is _MASK_DIRECTORY
            qualifier = match["qualifier"] if keep_qualifier else None
            test_split = "test" if (match["decathlon_split"] or "").lower() == "ts" else None
            component = match["leading_split"] or match["trailing_split"] or test_split or qualifier or ""
        if component:
            components.append(component)
    return holds_masks, components


def classify_files(listing: DirectoryListing) -> tuple[dict[Path, str], dict[Path, str]]:
    """Return the images and the masks, each with its name."""
    images, masks = _classify_files(listing, keep_top_level_qualifier=False)  # so that images/ pairs with cell_masks/
    if len(set(masks.values())) < len(masks):
        return _classify_files(listing, keep_top_level_qualifier=True)
    return images, masks


def _classify_files(
    listing: DirectoryListing, keep_top_level_qualifier: bool
) -> tuple[dict[Path, str], dict[Path, str]]:
    parse = cache(parse_directory)
    images = {}
    masks = {}
    for path in listing.list_by_suffix(MASK_SUFFIXES | VOLUME_SUFFIXES):
        directory = listing.files[path].parent
        holds_masks, components = parse(directory, keep_top_level_qualifier or len(directory.parts) > 1)
        name = "/".join([*components, remove_suffix(path).name])
        if holds_masks and path.name.lower() not in READERS:
            masks[path] = name
        elif path.name.lower().endswith((*IMAGE_SUFFIXES, *VOLUME_SUFFIXES)):
            images[path] = name
    return images, masks


def _remove_affix(name: str, affix: re.Pattern[str]) -> str:
    directory, separator, stem = name.rpartition("/")
    return directory + separator + _INNER_EXTENSION.sub("", affix.sub("", stem, count=1))


def remove_mask_affix(name: str) -> str:
    return _remove_affix(name, _MASK_AFFIX)


def _remove_image_affix(name: str) -> str:
    return _remove_affix(name, _IMAGE_AFFIX)


def _remove_leading_zeros(name: str) -> str:
    return _LEADING_ZEROS.sub("", name)


_KEY_FUNCTIONS: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
    (str, str),
    (str, remove_mask_affix),
    (_remove_image_affix, remove_mask_affix),
    (
        lambda name: _remove_leading_zeros(_remove_image_affix(name)),
        lambda name: _remove_leading_zeros(remove_mask_affix(name)),
    ),
]
"""How an image's name and a mask's name become the keys to compare, from the strictest to the loosest."""


def match_by_name(images: Mapping[Path, str], masks: Mapping[Path, str]) -> dict[Path, Path]:
    """Map each image to its mask. Names match exactly, or else without common affixes, or else without zero padding."""
    mask_by_image: dict[Path, Path] = {}
    for get_image_key, get_mask_key in _KEY_FUNCTIONS:
        matched_masks = set(mask_by_image.values())
        masks_by_key: dict[str, list[Path]] = {}
        for mask, name in masks.items():
            if mask not in matched_masks:
                masks_by_key.setdefault(normalize_filename(get_mask_key(name)), []).append(mask)
        image_by_mask: dict[Path, Path] = {}
        for image, name in images.items():
            if image in mask_by_image or not (candidates := masks_by_key.get(normalize_filename(get_image_key(name)))):
                continue
            mask = candidates[0]
            if len(candidates) > 1:
                raise SegcrfError(
                    f"{image} has two masks, {mask} and {candidates[1]}. Remove one, or choose with the patterns "
                    "data.images and data.masks."
                )
            if image_by_mask.setdefault(mask, image) != image:
                raise SegcrfError(
                    f"{image_by_mask[mask]} and {image} both match the mask {mask}. Remove one, or choose with the "
                    "patterns data.images and data.masks."
                )
            mask_by_image[image] = mask
    return mask_by_image


def pair_files(images: Mapping[Path, str], masks: Mapping[Path, str]) -> tuple[list[Pair], list[Path]]:
    """Return the pairs, named after their images, and the unpaired files."""
    mask_by_image = match_by_name(images, masks)
    pairs = [Pair.from_files(images[image], image, mask) for image, mask in mask_by_image.items()]
    return pairs, sorted({*images, *masks} - {*mask_by_image, *mask_by_image.values()})

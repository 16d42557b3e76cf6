"""Images and masks that differ by the names of their directories, or by an affix of their file names."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from segcrf.datasets.class_files import find_class_declaration
from segcrf.datasets.pairing import IMAGE_DIRECTORY, MASK_WORDS, classify_files, pair_files
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset, Pair, find_split_in_path
from segcrf.io.decoding import remove_suffix
from segcrf.io.masks import find_interior_pixels, read_mask
from segcrf.runtime.errors import SegcrfError

_MASK_STEM = re.compile(rf"(.+[ _.-])?({MASK_WORDS})|({MASK_WORDS})[ _.-].+", re.IGNORECASE)
_LAST_WORD = re.compile(r"[ _.-][0-9]*[A-Za-z][^ _.-]*$")
_DERIVED_DIRECTORY = re.compile(r"pred|output|result|instance|object", re.IGNORECASE)
_MIN_INTERIOR_FRACTION = 0.7
"""In a mask, at least this fraction of the pixels equal their four neighbors. In a photograph, few do."""


def discover_directories(listing: DirectoryListing) -> DiscoveredDataset | None:
    images, masks = classify_files(listing)
    names = images | masks
    pairs, unpaired = pair_files(images, masks)
    if not pairs:  # as Roboflow exports them: photo.jpg beside photo_mask.png
        masks = {path: name for path, name in names.items() if _MASK_STEM.fullmatch(remove_suffix(path).name)}
        pairs, unpaired = pair_files({path: name for path, name in names.items() if path not in masks}, masks)
    if not pairs:
        return None
    _check_alternative_masks(listing, pairs, {path: names[path] for path in unpaired})

    declared = find_class_declaration(listing)
    if Path(declared.source).name.lower() == "_classes.csv":  # Roboflow's 0 is always the background
        declared = replace(declared, unlabelled=[])
    return DiscoveredDataset("directories of images and masks", pairs, declared, unpaired=unpaired)


def _check_alternative_masks(listing: DirectoryListing, pairs: Sequence[Pair], unpaired: Mapping[Path, str]) -> None:
    """Raise an error if most images have a second mask. The paired one may then be only a field of view."""
    if 2 * len(unpaired) < len(pairs):
        return
    image_paths = [Path(pair.image.label) for pair in pairs]
    mask_paths = [Path(pair.mask.label) for pair in pairs]
    image_stems = {path.stem for path in image_paths}
    image_keys = {
        (pair.split, stem)
        for pair, path in zip(pairs, image_paths, strict=True)
        for stem in (path.stem, _LAST_WORD.sub("", path.stem))
    }

    def get_series(path: Path) -> tuple[str, str]:
        """Return what the files of one kind share: the name of their directory, and the word that ends their stem."""
        return path.parent.name, "" if path.stem in image_stems else _get_common_ending([path])

    paths_by_series: dict[tuple[str, str], list[Path]] = {}
    for path, name in unpaired.items():
        series = get_series(path)
        if (find_split_in_path(name), path.stem.removesuffix(series[1])) in image_keys:
            paths_by_series.setdefault(series, []).append(path)
    paired_series = set(map(get_series, [*image_paths, *mask_paths]))
    alternatives = [
        paths
        for series, paths in paths_by_series.items()
        if series not in paired_series and 2 * len(paths) >= len(pairs) and _is_mask_series(series, paths[0])
    ]
    if alternatives:
        options = [_format_options(listing, image_paths, paths) for paths in (*alternatives, mask_paths)]
        raise SegcrfError(
            f"Both {alternatives[0][0]} and {mask_paths[0]} look like masks of the images. Choose the ground truth "
            "with one of:\n  " + "\n  ".join(options)
        )


def _is_mask_series(series: tuple[str, str], sample_path: Path) -> bool:
    directory_name, ending = series
    if _DERIVED_DIRECTORY.search(directory_name + ending) or (IMAGE_DIRECTORY.fullmatch(directory_name) and not ending):
        return False
    try:
        return find_interior_pixels(read_mask(sample_path).indices).mean() >= _MIN_INTERIOR_FRACTION
    except SegcrfError:
        return False


def _get_common_ending(paths: Iterable[Path]) -> str:
    """Return the last word of the stems with its separator, such as "_manual", if all have the same one."""
    endings = {match[0] if (match := _LAST_WORD.search(path.stem)) else "" for path in paths}
    return endings.pop() if len(endings) == 1 else ""


def _format_options(listing: DirectoryListing, image_paths: list[Path], mask_paths: list[Path]) -> str:
    """Return the command-line options that pair these images with these masks."""
    image_ending = _get_common_ending(image_paths)
    mask_ending = _get_common_ending(mask_paths)
    if mask_paths[0].stem.removesuffix(mask_ending) in {path.stem for path in image_paths}:
        image_ending = ""
    image_setting = "data.images=" + _format_pattern(listing, image_paths, image_ending)
    mask_setting = "data.masks=" + _format_pattern(listing, mask_paths, mask_ending)
    return shlex.join(["--set", image_setting, "--set", mask_setting])


def _format_pattern(listing: DirectoryListing, paths: list[Path], ending: str) -> str:
    directories = {listing.files[path].parent.parts for path in paths}
    if len({len(parts) for parts in directories}) == 1:
        components = [names[0] if len(set(names)) == 1 else "*" for names in zip(*directories, strict=True)]
    else:
        components = ["**", paths[0].parent.name]
    extension = paths[0].suffix if len({path.suffix for path in paths}) == 1 else ".*"
    return "/".join([*components, f"*{ending}{extension}"])

"""Turn a DATASET path and the user's description into named pairs with their classes and stated splits."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from segcrf.config import DataConfig, DatasetConfig
from segcrf.datasets.annotations import normalize_region_name
from segcrf.datasets.class_files import find_class_declaration, merge_class_entries
from segcrf.datasets.classes import ClassDeclaration, parse_mask_values
from segcrf.datasets.layouts import LAYOUTS
from segcrf.datasets.layouts.patterns import discover_by_patterns, match_pattern
from segcrf.datasets.regions import BACKGROUND
from segcrf.datasets.single_image import discover_single_image
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset, normalize_filename
from segcrf.datasets.stated_splits import apply_stated_splits
from segcrf.io.png import is_unedited_png
from segcrf.io.signatures import has_valid_signature
from segcrf.io.text import read_toml
from segcrf.runtime.config_overrides import validate_settings
from segcrf.runtime.errors import SegcrfError, format_list

_ANNOTATION_SUFFIXES = ".json", ".xml"


def resolve_data_config(data: DataConfig) -> DataConfig:
    """Return `data` with its `root` directory, and with the keys of the TOML file if `path` is one."""
    path = Path(data.path)
    if not path.exists():
        raise SegcrfError(f"The data set {path} does not exist. If it has moved, run: segcrf init NEW_PATH RUN")
    if data.labels is not None:
        if not path.is_file():
            raise SegcrfError(f"--labels belongs to one image file, but {path} is a directory. Omit --labels.")
        if not Path(data.labels).is_file():
            raise SegcrfError(f"The label file {data.labels} does not exist. Pass its path as --labels.")
        return data
    directory = path
    if path.is_file():
        if path.suffix.lower() != ".toml":
            raise SegcrfError(
                f"{path} is a file. DATASET is a directory, or a .toml file that describes one. To train on one "
                "image, pass its mask or its polygons as --labels FILE."
            )
        description = validate_settings(DatasetConfig, read_toml(path), path)
        settings = description.model_dump(exclude_none=True) | data.model_dump(exclude_none=True)
        if description.splits and data.splits:
            settings["splits"] = description.splits | data.splits
        data = DataConfig(**settings)
        directory = path.parent
    # os.path leaves an unknown user's ~ as it is, where pathlib raises an error.
    root = directory / os.path.expanduser((data.root or "").replace("\\", "/"))  # noqa: PTH111
    if not root.is_dir():
        raise SegcrfError(f"The data set's root, {root}, is not a directory. Correct `root` in {data.path}.")
    return data.model_copy(update={"root": str(root)})


def discover_dataset(data: DataConfig) -> DiscoveredDataset:
    """Find the pairs below `data.root`. `data` comes from `resolve_data_config`."""
    if data.labels is not None:
        single = discover_single_image(data)
        return replace(single, declared=apply_class_settings(single.declared, data))
    listing = DirectoryListing(Path(data.root or ""))
    notes = []
    predictions = list(filter(is_unedited_png, listing.list_by_suffix([".png"])))
    predictions += filter(has_valid_signature, listing.list_by_suffix([".npy", ".tif", ".nii.gz"]))
    if predictions:
        listing = listing.exclude_files(set(predictions))
        notes.append(
            f"Not used, since segcrf's own predictions are not ground truth: {format_list(predictions, 3)}. A "
            "prediction is used once you have corrected it."
        )
    discovered = _apply_layout(listing, data)
    if discovered is None or not discovered.pairs:
        message = (
            f"Found no image with a mask in {listing.root}. Put them in images/ and masks/ under the same names, or "
            'describe the layout in a TOML file, as in: images = "photos/*.jpg" and masks = "truth/*_seg.png".'
        )
        raise SegcrfError(" ".join([message, *notes]))
    name_counts = Counter(normalize_filename(pair.name) for pair in discovered.pairs)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise SegcrfError(f"Two images in {listing.root} are both called {duplicates[0]}. Rename or remove one.")

    if Path(data.path).is_dir() and (toml_paths := sorted(listing.root.glob("*.toml"))):
        notes.append(f"{toml_paths[0]} is not read. If it describes the data set, pass it as DATASET.")
    declared = _declare_classes(discovered, data, listing)
    discovered = replace(discovered, declared=declared, notes=discovered.notes + notes)
    return _exclude_unannotated(apply_stated_splits(discovered, data, listing), data)


def _apply_layout(listing: DirectoryListing, data: DataConfig) -> DiscoveredDataset | None:
    if data.images and data.masks:
        return discover_by_patterns(listing, data.images, data.masks)
    if data.masks and data.masks.lower().endswith(_ANNOTATION_SUFFIXES):
        selected = match_pattern(listing, data.masks, _ANNOTATION_SUFFIXES, "masks")
        listing = listing.exclude_files(listing.list_by_suffix(_ANNOTATION_SUFFIXES) - selected.keys())
    elif data.images or data.masks:
        raise SegcrfError("Give both data.images and data.masks, or neither.")
    for discover in LAYOUTS:
        if discovered := discover(listing):
            return discovered
    return None


def _declare_classes(discovered: DiscoveredDataset, data: DataConfig, listing: DirectoryListing) -> ClassDeclaration:
    """Return the user's classes, or else the layout's, or else those of a class file."""
    declared = discovered.declared
    if not (declared.classes or data.classes):
        declared = replace(find_class_declaration(listing), unlabelled=declared.unlabelled)
    declared = apply_class_settings(declared, data)
    if discovered.has_named_regions and declared.classes and not isinstance(data.classes, dict):
        # The background has the value 0, so no other class may come first.
        names = [BACKGROUND, *(normalize_region_name(name) for name in declared.classes if name)]
        declared = replace(declared, classes={name: [] for name in names})
    return declared


def apply_class_settings(declared: ClassDeclaration, data: DatasetConfig) -> ClassDeclaration:
    """Replace the `declared` classes with `data.classes`, and add `data.unlabelled` to its unlabeled values."""
    if isinstance(data.classes, dict):
        classes = {name: parse_mask_values(values) for name, values in data.classes.items()}
        declared = ClassDeclaration(classes, "data.classes", [])
    elif data.classes:
        classes = merge_class_entries([(name, []) for name in data.classes], "data.classes")
        declared = replace(declared, classes=classes, source="data.classes")
    if data.unlabelled is not None:
        declared = replace(declared, unlabelled=[*(declared.unlabelled or []), *parse_mask_values(data.unlabelled)])
    return declared


def _exclude_unannotated(discovered: DiscoveredDataset, data: DataConfig) -> DiscoveredDataset:
    """Exclude images that may just await annotation, unless `data.unlabelled` says that nothing is unlabeled."""
    names = [pair.name for pair in discovered.pairs if not pair.is_annotated]
    if not names or data.unlabelled == []:
        return discovered
    note = (
        f"Left out, since they have no annotation: {format_list(names)}. If they show only background, pass "
        "--set 'data.unlabelled=[]'."
    )
    pairs = [pair for pair in discovered.pairs if pair.is_annotated]
    if not pairs:
        raise SegcrfError(f"No image in {data.root} has an annotation.")
    return replace(discovered, pairs=pairs, notes=[*discovered.notes, note])

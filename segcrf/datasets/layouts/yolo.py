"""YOLO polygons: a class index and normalized vertices on each line of ``labels/NAME.txt``, and names in data.yaml."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import yaml
from pydantic import AliasChoices, Field, ValidationError

from segcrf.config import SPLITS, Split
from segcrf.datasets.annotations import (
    ClassName,
    Record,
    create_drawn_source,
    create_region_dataset,
    format_problem,
    read_class_list,
)
from segcrf.datasets.pairing import classify_files
from segcrf.datasets.regions import ImageShape, draw_regions, fill_polygons
from segcrf.datasets.sources import (
    DirectoryListing,
    DiscoveredDataset,
    Pair,
    Source,
    create_file_source,
    find_split_in_path,
    list_path_tails,
    normalize_filename,
    parse_split_name,
    to_posix_path,
)
from segcrf.io.images import read_image
from segcrf.io.masks import RawMask
from segcrf.io.text import read_lines, read_text
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_CLASSES

_FRACTION = re.compile(rb"(?<![0-9.])0?[.,][0-9]*[1-9][0-9]*(?![0-9,])|[0-9][eE]-0?[1-9]")
"""A number between 0 and 1. A mask that is stored as a text matrix has none."""

_CLASS_KEY = re.compile(r"""^\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_SAMPLED_FILE_COUNT = 20
_SAMPLED_BYTE_COUNT = 4096
_MAX_OVERSHOOT = 0.5
"""How far a vertex may lie outside the image, as a fraction of its side. Pixel coordinates exceed this."""


class _Config(Record):
    """The keys of Ultralytics' data.yaml."""

    path: str = ""
    train: list[str] | str = ""
    val: list[str] | str = Field(default="", validation_alias=AliasChoices("val", "validation", "valid"))
    test: list[str] | str = ""
    names: list[ClassName] | dict[int, ClassName] = Field(default=[])
    nc: int | None = Field(default=None, ge=1, le=MAX_CLASSES)
    kpt_shape: object = None


type _Polygon = tuple[str, np.ndarray]
"""A class name, and float64 vertices (N, 2) as fractions of the image's width and height."""


def discover_yolo(listing: DirectoryListing) -> DiscoveredDataset | None:
    images, masks = classify_files(listing)
    # Darknet keeps each label file beside its image.
    candidates = masks or {path.with_suffix(".txt"): name for path, name in images.items()}
    label_by_key = {
        normalize_filename(name): path
        for path, name in candidates.items()
        if path.suffix.lower() == ".txt" and path in listing.files
    }
    label_by_image = {path: label_by_key.get(normalize_filename(name)) for path, name in images.items()}
    if not _has_fractions(filter(None, label_by_image.values())):
        return None

    config_path = _find_config(listing)
    config = _Config() if config_path is None else _read_config(config_path)
    name_by_index, class_source = _get_class_names(listing, config, config_path)
    pairs = [_create_pair(images[path], path, label, name_by_index) for path, label in label_by_image.items()]
    unpaired = {*label_by_key.values()} - {*label_by_image.values()}
    dataset = create_region_dataset("YOLO", pairs, unpaired, name_by_index.values(), class_source)
    if config_path is None:
        return dataset
    split_sources, notes = _find_split_sources(listing, config, config_path, images)
    return replace(dataset, split_sources=split_sources, notes=dataset.notes + notes)


def _has_fractions(label_paths: Iterable[Path]) -> bool:
    nonempty_paths = (path for path in label_paths if path.stat().st_size)
    for path in islice(nonempty_paths, _SAMPLED_FILE_COUNT):
        with path.open("rb") as file:
            if _FRACTION.search(file.read(_SAMPLED_BYTE_COUNT).replace(b"\0", b"")):  # UTF-16 gets its own message
                return True
    return False


def _find_config(listing: DirectoryListing) -> Path | None:
    """Return the shallowest YAML file that has classes, preferring data.yaml."""
    paths = [path for path in listing.list_by_suffix([".yaml", ".yml"]) if _CLASS_KEY.search(read_text(path))]
    ranks = {path: (len(path.parts), path.stem.lower() != "data") for path in paths}
    best_rank = min(ranks.values(), default=None)
    best_paths = [path for path in paths if ranks[path] == best_rank]
    if len(best_paths) > 1:
        raise SegcrfError(f"{best_paths[0]} and {best_paths[1]} both describe YOLO data. Keep one as data.yaml.")
    return best_paths[0] if best_paths else None


def _read_config(path: Path) -> _Config:
    text = read_text(path)
    try:
        # BaseLoader constructs only strings, so classes such as "no" and "007" keep their names.
        config = _Config.model_validate(yaml.load(text, yaml.BaseLoader))
    except ValidationError as error:
        raise SegcrfError(f"{path} is not a valid YOLO description{format_problem(error)}.") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise SegcrfError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if config.kpt_shape:
        raise SegcrfError(f"{path} has kpt_shape, so its labels are keypoints. Export polygons.")
    if config.names and config.nc not in (None, len(config.names)):
        raise SegcrfError(f"{path} has nc: {config.nc}, but {len(config.names)} names. Correct one of them.")
    return config


def _get_class_names(
    listing: DirectoryListing, config: _Config, config_path: Path | None
) -> tuple[dict[int, str], object]:
    """Return the name of each class index, which is empty if no file names them, and the file that does."""
    if config.names:
        items = config.names.items() if isinstance(config.names, dict) else enumerate(config.names)
        return dict(sorted(items)), config_path
    if list_paths := listing.list_by_name("classes.txt", "obj.names", "classes.names", "labels.txt"):
        return read_class_list(list_paths[0]), list_paths[0]
    return {index: f"class {index}" for index in range(config.nc or 0)}, config_path or listing.root


def _find_split_sources(
    listing: DirectoryListing, config: _Config, config_path: Path, image_paths: Collection[Path]
) -> tuple[dict[Split, list[Path]], list[str]]:
    """Return the directories and lists that `config` gives each split, and notes on the missing ones.

    Its paths are often those of another machine, so the longest tail that exists beside `config_path` is used.
    """
    image_directories = {path.parent for path in image_paths}
    targets = {*listing.list_by_suffix([".txt"]), *image_directories}
    targets |= {parent for directory in image_directories for parent in directory.parents}
    target_by_key = {normalize_filename(target.as_posix()): target for target in targets}
    sources: dict[Split, list[Path]] = {}
    notes = []
    for split in SPLITS:
        entries = getattr(config, split)
        for entry in [entries] if isinstance(entries, str) else entries:
            if entry.lower() in ("", "~", "null", "none"):
                continue
            stated_path = to_posix_path(entry)
            tails = list_path_tails(to_posix_path(config.path) / stated_path)
            # "test/images" must not be shortened to "images".
            split_words = set(filter(parse_split_name, stated_path.parts[-2:]))
            tails = [tail for tail in tails if split_words <= set(tail.split("/"))]
            keys = [normalize_filename((config_path.parent / tail).as_posix()) for tail in tails]
            if target := next((target_by_key[key] for key in keys if key in target_by_key), None):
                sources.setdefault(split, []).append(target)
            elif split == "train" and not any(find_split_in_path(listing.get_name(path)) for path in image_paths):
                raise SegcrfError(f"{config_path} has train: {entry}, where there are no images. Correct that path.")
            else:  # exports name splits that they lack
                notes.append(f"{config_path} has {split}: {entry}, where there are no images.")
    return sources, notes


def _create_pair(name: str, image_path: Path, label_path: Path | None, name_by_index: Mapping[int, str]) -> Pair:
    image = create_file_source(image_path, read_image)
    polygons: Source[list[_Polygon]] = Source(str(image_path), "", list)
    if label_path is not None:
        polygons = create_file_source(label_path, partial(_read_polygons, name_by_index))
    content = f"{polygons.version} {name_by_index}"
    mask = create_drawn_source(polygons.label, content, partial(_draw_mask, polygons), None, image)
    return Pair(name, image, mask, find_split_in_path(name), is_annotated=label_path is not None)


def _read_polygons(name_by_index: Mapping[int, str], path: Path) -> list[_Polygon]:
    polygons = []
    for line in read_lines(path):
        try:
            if numbers := _parse_numbers(line):
                polygons.append(_parse_polygon(numbers, name_by_index))
        except ValueError as error:
            raise SegcrfError(f"Cannot read the line {line[:40]!r} of {path}: {error}.") from None
    return polygons


def _parse_numbers(line: str) -> list[float]:
    """Parse numbers between spaces, tabs or semicolons, with either decimal separator; or between commas."""
    fields = line.replace('"', " ").replace(";", " ").split()
    if len(fields) == 1 or any(field.endswith(",") for field in fields):
        fields = " ".join(fields).replace(",", " ").split()
    return [float(field.replace(",", ".")) for field in fields]


def _parse_polygon(numbers: list[float], name_by_index: Mapping[int, str]) -> _Polygon:
    index, *coordinates = numbers
    if len(coordinates) == 4:
        raise ValueError("it is only a box. Export polygons (YOLO segmentation)")
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError("a polygon is a class index, then x and y of at least three vertices")
    if not index.is_integer() or int(index) not in (name_by_index or range(MAX_CLASSES)):
        raise ValueError(f"there is no class with the index {index:g}")
    vertices = np.reshape(coordinates, (-1, 2))
    if not (np.abs(vertices - 0.5) <= 0.5 + _MAX_OVERSHOOT).all():
        raise ValueError("x and y must be fractions of the image's width and height, from 0 to 1")
    return name_by_index.get(int(index), f"class {int(index)}"), vertices


def _draw_mask(polygons: Source[list[_Polygon]], shape: ImageShape) -> RawMask:
    """A smaller polygon covers a larger one, as in Ultralytics' training masks."""
    regions = [fill_polygons(name, [vertices * shape[::-1]], shape) for name, vertices in polygons.read()]
    return draw_regions(regions, shape, smallest_on_top=True)

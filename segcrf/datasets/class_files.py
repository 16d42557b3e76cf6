"""The files in which people and labeling tools list a data set's classes."""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from segcrf.config import parse_color
from segcrf.datasets.class_lists import ClassEntry, parse_class_list, parse_class_table
from segcrf.datasets.classes import ClassDeclaration, is_unlabeled_name
from segcrf.datasets.sources import DirectoryListing
from segcrf.io.masks import SIDECAR_NAME, MaskValue, find_sidecar, read_sidecar
from segcrf.io.text import normalize_class_name, read_text
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_CLASSES

_CVAT_LINE = re.compile(r"(.+?):([\d ]+,[\d ]+,[\d ]+)(:[^:]*){0,2}")
_MAX_LINE_LENGTH = 10_000
_MAX_LINE_COUNT = 100_000


def _read_bounded_lines(path: Path) -> list[str]:
    lines = read_text(path).splitlines()
    if len(lines) > _MAX_LINE_COUNT or any(len(line) > _MAX_LINE_LENGTH for line in lines):
        raise ValueError(f"it is too long for a list of at most {MAX_CLASSES} classes")
    return lines


def _read_list(path: Path) -> list[ClassEntry]:
    """Read a table with a header, or else a class on each line."""
    lines = _read_bounded_lines(path)
    return parse_class_table(lines) or parse_class_list(lines)


def _read_table(path: Path) -> list[ClassEntry]:
    """Read a table, such as Roboflow's ``Pixel Value, Class``, in which every class has a value or a color."""
    entries = _read_list(path)
    if not all(values for _, values in entries):
        raise ValueError("it has no header such as 'Pixel Value, Class' or 'name, r, g, b'")
    return entries


def _read_cvat_labelmap(path: Path) -> list[ClassEntry]:
    """Read lines of ``name:R,G,B:parts:actions``."""
    entries = []
    for line in (" ".join(line.split()) for line in _read_bounded_lines(path)):
        if not line or line.startswith("#"):
            continue
        if not (match := _CVAT_LINE.fullmatch(line)):
            raise ValueError(f"the line {line!r} is not name:R,G,B::")
        entries.append((match[1], [MaskValue(color=parse_color(match[2]))]))
    return entries


class _SuperviselyClass(BaseModel):
    title: str
    color: str


class _SuperviselyProject(BaseModel):
    classes: list[_SuperviselyClass]


def _read_supervisely_classes(path: Path) -> list[ClassEntry]:
    try:
        classes = _SuperviselyProject.model_validate_json(read_text(path)).classes
    except ValidationError:
        raise ValueError('it is not {"classes": [{"title": ..., "color": ...}]}') from None
    return [(entry.title, [MaskValue(color=parse_color(entry.color))]) for entry in classes]


READERS: dict[str, Callable[[Path], list[ClassEntry]]] = {
    "classes.txt": _read_list,
    "class_names.txt": _read_list,
    "labelmap.txt": _read_cvat_labelmap,
    "_classes.csv": _read_table,
    "class_dict.csv": _read_table,
    "classes.json": _read_supervisely_classes,
    "classes.csv": _read_list,
    SIDECAR_NAME: lambda path: [(name, []) for name in read_sidecar(path)],
}
"""The reader of each class file, by its lowercase name."""


def read_classes(path: Path) -> ClassDeclaration:
    """Read a class file. One with a name that is not in `READERS` is a list or a table."""
    try:
        entries = READERS.get(path.name.lower(), _read_list)(path)
    except SegcrfError:
        raise
    except (ValueError, csv.Error) as error:
        raise SegcrfError(f"Cannot read the classes in {path}: {error}.") from None
    if len(entries) < 2:
        raise SegcrfError(f"{path} lists fewer than two classes. Put one on each line, the background too.")
    return ClassDeclaration(merge_class_entries(entries, path), str(path))


def merge_class_entries(entries: Iterable[ClassEntry], source: object) -> dict[str, list[MaskValue]]:
    """Return the mask values of each class. A name may be repeated only to give its class more values."""
    classes: dict[str, list[MaskValue]] = {}
    for text, values in entries:
        name = normalize_class_name(text)
        if name in classes and not values:
            raise SegcrfError(f"{source} lists the class {name!r} twice. Remove or rename one.")
        classes.setdefault(name, []).extend(values)
    class_count = sum(not is_unlabeled_name(name) for name in classes)
    if class_count > MAX_CLASSES:
        raise SegcrfError(f"{source} lists {class_count} classes; the limit is {MAX_CLASSES}. Merge some.")
    return {name: list(dict.fromkeys(values)) for name, values in classes.items()}


def find_class_declaration(listing: DirectoryListing) -> ClassDeclaration:
    """Return the classes in a data set's class files, which must agree unless each belongs to one mask."""
    paths = listing.list_by_name(*READERS)
    if not paths:
        return ClassDeclaration()
    paths = [path for path in paths if path.name.lower() == paths[0].name.lower()]
    if all(find_sidecar(path.with_name("label.png")) == path for path in paths) and listing.list_by_name("label.png"):
        names = dict.fromkeys(name for path in paths for name in read_sidecar(path))
        source = f"the {SIDECAR_NAME} files in {listing.root}"
        return ClassDeclaration(merge_class_entries([(name, []) for name in names], source), source)
    declaration = read_classes(paths[0])
    for path in paths[1:]:
        if list(read_classes(path).classes.items()) != list(declaration.classes.items()):
            raise SegcrfError(f"{paths[0]} and {path} list different classes. Make them the same.")
    return declaration

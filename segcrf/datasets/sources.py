"""What a layout works on and returns: a directory listing, and pairs of an image and a mask."""

import copy
import os
import re
import unicodedata
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

from segcrf.config import Split
from segcrf.datasets.classes import ClassDeclaration
from segcrf.io.decoding import get_file_version
from segcrf.io.images import read_image
from segcrf.io.masks import RawMask, read_mask
from segcrf.io.planes import Plane
from segcrf.io.raster import Raster
from segcrf.runtime.errors import SegcrfError

CONFIG_SIGNATURE = "# The settings of a segcrf run"
INDEX_SIGNATURE = '{"crc32":'
"""How a run's config.toml and index.json start. Other programs use these file names too."""

_SPLIT_BY_WORD: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Source[Content]:
    """A lazily read input. `label` names it in messages, and `stamp` is a cache key that changes with its content."""

    label: str
    version: str
    read: Callable[[], Content]


def create_file_source[Content](path: Path, read: Callable[[Path], Content]) -> Source[Content]:
    """Return a source that refuses to read any later version of the file, which its fingerprint would not describe."""
    expected_version = get_file_version(path)

    def read_unmodified() -> Content:
        content = read(path)
        if get_file_version(path) != expected_version:  # after reading, to detect a concurrent write too
            raise SegcrfError(f"{path} was modified while this command was running. Run the command again.")
        return content

    return Source(str(path), expected_version, read_unmodified)


@dataclass(frozen=True)
class Pair:
    """An image and its mask. `name` is unique in the data set, and is the relative path of the pair's outputs.

    `split` is the stated split, if any. The frames of one `sequence` are drawn into the same split. `is_annotated` is
    false for an empty mask whose format does not say whether the image was annotated. `paths` are the image's and
    the mask's, if each is one file. A slice or a window of such a file has its `plane`, the name of the file's pair as
    `volume_name` and, in a stack, the `volume_digest` of all its planes.
    """

    name: str
    image: Source[Raster]
    mask: Source[RawMask]
    split: Split | None = None
    sequence: str | None = None
    is_annotated: bool = True
    paths: tuple[Path, Path] | None = None
    plane: Plane | None = None
    volume_name: str | None = None
    volume_digest: str = ""

    @classmethod
    def from_files(cls, name: str, image_path: Path, mask_path: Path) -> Self:
        image = create_file_source(image_path, read_image)
        mask = create_file_source(mask_path, read_mask)
        return cls(name, image, mask, find_split_in_path(name), paths=(image_path, mask_path))


@dataclass(frozen=True)
class DiscoveredDataset:
    """A layout's result.

    `split_sources` has, for each split, the text files that list its images or the directories that contain them.
    `has_named_regions` is true if the masks hold class names on a background, in place of values or colors.
    """

    layout: str
    pairs: list[Pair]
    declared: ClassDeclaration = field(default_factory=ClassDeclaration)
    split_sources: dict[Split, list[Path]] = field(default_factory=dict)
    unpaired: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_named_regions: bool = False


def normalize_filename(name: str) -> str:
    """Return `name` as case-insensitive file systems compare it. macOS also stores accents decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


def to_posix_path(path: str) -> PurePosixPath:
    """Parse a path that was written on any operating system."""
    return PurePosixPath(path.replace("\\", "/"))


def list_path_tails(path: PurePosixPath) -> list[str]:
    """Return ["a/b/c", "b/c", "c"] for a/b/c."""
    parts = [part for part in path.parts if part != path.root]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def parse_split_name(word: str) -> Split | None:
    return _SPLIT_BY_WORD.get(normalize_filename(word).rstrip("0123456789_- "))


def find_split_in_stem(path: Path) -> Split | None:
    """Return the split that a word of the file's stem names, as in instances_val2017.json."""
    return next(filter(None, map(parse_split_name, re.split(r"[_.-]", path.stem))), None)


def find_split_in_path(name: str) -> Split | None:
    """Return the split of the first directory in the path `name` that is named after one."""
    return next(filter(None, map(parse_split_name, name.split("/")[:-1])), None)


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a config.toml, and segcrf wrote either that or its index.json."""
    config_path = directory / "config.toml"
    return config_path.is_file() and (
        _has_signature(config_path, CONFIG_SIGNATURE) or _has_signature(directory / "index.json", INDEX_SIGNATURE)
    )


def _has_signature(path: Path, signature: str) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(signature)) == signature


def list_visible_files(root: Path) -> list[Path]:
    """Return the files below `root` in sorted order, without hidden files, __MACOSX and run directories."""
    paths = []
    visited = set()
    for directory_name, subdirectory_names, file_names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        resolved = directory.resolve()
        if resolved in visited or ("config.toml" in file_names and is_run_directory(directory)):
            subdirectory_names.clear()
            continue
        visited.add(resolved)
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if not name.startswith(".") and name != "__MACOSX"
        )
        paths += [directory / name for name in sorted(file_names) if not name.startswith(".")]
    return paths


class DirectoryListing:
    """The visible files below `root`. `files` maps each path to its path relative to `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root_depth = len(root.parts)
        self.files = {path: PurePosixPath(*path.parts[root_depth:]) for path in list_visible_files(root)}

    def exclude_files(self, paths: Container[Path]) -> Self:
        """Return a copy of the listing without `paths`."""
        listing = copy.copy(self)
        listing.files = {path: relative for path, relative in self.files.items() if path not in paths}
        return listing

    def list_by_name(self, *names: str) -> list[Path]:
        """Return the files with one of these lowercase `names`, the shallowest first."""
        return sorted((path for path in self.files if path.name.lower() in names), key=lambda path: len(path.parts))

    def list_by_suffix(self, suffixes: Iterable[str]) -> list[Path]:
        endings = tuple(suffixes)
        return [path for path in self.files if path.name.lower().endswith(endings)]

    def list_in_directory(self, directory_name: str, suffixes: Iterable[str]) -> dict[Path, str]:
        """Map each file below a directory of this lowercase name to its path from there, without the extension."""
        name_by_path = {}
        for path in self.list_by_suffix(suffixes):
            directories = self.files[path].parent.parts
            lowercase_directories = [directory.lower() for directory in directories]
            if directory_name in lowercase_directories:
                start = lowercase_directories.index(directory_name) + 1
                name_by_path[path] = "/".join((*directories[start:], path.stem))
        return name_by_path

    def get_name(self, path: Path) -> str:
        """Return the path relative to `root`, without the extension."""
        return str(self.files[path].with_suffix(""))


def list_named_files(path: Path, suffixes: Iterable[str]) -> dict[Path, str]:
    """Map the file `path`, or each file below the directory `path`, to its relative path without the extension."""
    if path.is_file():
        return {path: path.stem}
    if not path.is_dir():
        raise SegcrfError(f"{path} does not exist.")
    listing = DirectoryListing(path)
    return {file_path: listing.get_name(file_path) for file_path in listing.list_by_suffix(suffixes)}

"""Apply the splits that a data set's directories and lists, or `data.splits`, state."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from segcrf.config import SPLITS, DataConfig, Split
from segcrf.datasets.sources import (
    DirectoryListing,
    DiscoveredDataset,
    Pair,
    list_path_tails,
    normalize_filename,
    parse_split_name,
    to_posix_path,
)
from segcrf.io.decoding import VOLUME_SUFFIXES, remove_suffix
from segcrf.io.masks import MASK_SUFFIXES
from segcrf.io.text import read_lines
from segcrf.runtime.errors import SegcrfError, format_list

_LIST_PATH = re.compile(r"(?:(?:splits?|lists?|imagesets)/)?([^/]+?)(?:[_-](?:list|files|ids))?\.txt", re.IGNORECASE)
_FILE_SUFFIXES = (*MASK_SUFFIXES, *VOLUME_SUFFIXES)
_FIELD_SEPARATOR = re.compile(r"[\s,;]+")


def apply_stated_splits(
    discovered: DiscoveredDataset, data: DataConfig, listing: DirectoryListing
) -> DiscoveredDataset:
    """Set each pair's `split`. An entry of `data.splits` replaces only that split, and an empty table all of them."""
    if data.splits == {}:
        return replace(discovered, pairs=[replace(pair, split=None) for pair in discovered.pairs])
    overrides = data.splits or {}
    lookup = _PairLookup(discovered.pairs)
    notes = list(discovered.notes)

    sources = discovered.split_sources or _find_split_lists(listing, overrides)
    listed_names = {split: lookup.read_sources(paths) for split, paths in sources.items() if split not in overrides}
    configured_names = {
        split: lookup.match_patterns(rule, split)
        if isinstance(rule, list)
        else lookup.read_sources([listing.root / rule])
        for split, rule in overrides.items()
    }
    listed = _assign_members(listed_names, notes)
    configured = _assign_members(configured_names, notes)
    has_train_list = "train" in {*listed.values(), *configured.values()}

    pairs = []
    excluded_names = []
    for pair in discovered.pairs:
        is_superseded = pair.split in overrides or (pair.split == "train" and has_train_list)
        own_split = listed.get(pair.name, None if is_superseded else pair.split)
        # A pattern for another split must not take images out of the test split.
        split = "test" if own_split == "test" else configured.get(pair.name, own_split)
        is_replaced_test_image = pair.split == "test" and bool(overrides.get("test"))
        if split is None and (has_train_list or is_replaced_test_image):
            excluded_names.append(pair.name)
        else:
            pairs.append(replace(pair, split=split))
    if excluded_names:
        notes.append(f"Left out, since no split lists them: {format_list(excluded_names)}.")
    return replace(discovered, pairs=pairs, notes=notes)


def _find_split_lists(listing: DirectoryListing, overrides: Mapping[Split, object]) -> dict[Split, list[Path]]:
    """Return the files such as train.txt and splits/val_list.txt, for the splits that are not in `overrides`."""
    lists: dict[Split, list[Path]] = {}
    for path in listing.list_by_suffix([".txt"]):
        match = _LIST_PATH.fullmatch(str(listing.files[path]))
        split = parse_split_name(match[1]) if match else None
        if split is None or split in overrides:
            continue
        if split in lists:
            raise SegcrfError(
                f"{lists[split][0]} and {path} both list the {split} split. Choose with: --set data.splits.{split}=FILE"
            )
        lists[split] = [path]
    return lists


def _assign_members(members: Mapping[Split, set[str]], notes: list[str]) -> dict[str, Split]:
    """Map each name to the most held-out split that has it, so that nothing trains on it. Appends to `notes`."""
    members = {split: names for split, names in members.items() if names}
    if repeated := [split for split, names in members.items() if names == members.get("train") and split != "train"]:
        notes.append(f"The train and {' and '.join(repeated)} lists name the same images, so they state no split.")
        members = {split: names for split, names in members.items() if split not in repeated}
        if len(members) == 1:
            return {}
    split_by_name = {name: split for split in SPLITS for name in members.get(split, ())}
    if shared_count := sum(map(len, members.values())) - len(split_by_name):
        notes.append(f"{shared_count} images are listed in two splits; each stays in the more held-out one.")
    return split_by_name


class _PairLookup:
    """Resolves patterns, lists and directories to the names of pairs."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._pairs = pairs
        self._name_by_key = {normalize_filename(pair.name): pair.name for pair in pairs}

    def match_patterns(self, patterns: Sequence[str], split: Split) -> set[str]:
        names = set()
        for pattern in patterns:
            key = normalize_filename(pattern.replace("\\", "/"))
            if key in self._name_by_key:
                names.add(self._name_by_key[key])
                continue
            escaped = key.replace("[", "[[]")
            matches = {name for name_key, name in self._name_by_key.items() if fnmatchcase(name_key, escaped)}
            if not matches:
                raise SegcrfError(
                    f"No image matches {pattern!r} in splits.{split}. Names look like {self._pairs[0].name!r}."
                )
            names |= matches
        return names

    def read_sources(self, paths: Sequence[Path]) -> set[str]:
        names = set()
        for path in paths:
            names |= self._list_directory(path) if path.is_dir() else self._read_list(path)
        return names

    def _list_directory(self, directory: Path) -> set[str]:
        prefix = os.path.abspath(directory) + os.sep  # noqa: PTH100  (`resolve` would follow symbolic links)
        names = {pair.name for pair in self._pairs if os.path.abspath(pair.image.label).startswith(prefix)}  # noqa: PTH100
        if not names:
            raise SegcrfError(f"{directory} is given as a split, but contains no image with a mask.")
        return names

    def _read_list(self, path: Path) -> set[str]:
        names = set()
        unknown_lines = []
        for line in read_lines(path):
            entry = line.strip(",; \t").strip('"')
            if matches := self._resolve_line(entry, path):
                names.update(matches)
            elif entry:
                unknown_lines.append(line)
        if unknown_lines:
            raise SegcrfError(
                f"{path} lists {format_list(unknown_lines)}, but there is no such image with a mask. Restore the "
                "files, or remove those lines. Each line names one image."
            )
        if not names:
            raise SegcrfError(f"{path} lists no image. Fill it in, or remove it to have that split drawn.")
        return names

    def _resolve_line(self, line: str, list_path: Path) -> list[str]:
        """Return the pairs on a line: an image's name or path, that and its mask's path, or a sequence's name."""
        first, *others = (field.strip('"') for field in _FIELD_SEPARATOR.split(line))
        if others and first.lower().endswith(_FILE_SUFFIXES):
            names = self._find_by_path(first)
            is_own_mask = all(set(names) & set(self._find_by_path(field, is_mask=True)) for field in others)
            names = names if is_own_mask else []
        elif normalize_filename(line) in self._names_by_sequence:
            return self._names_by_sequence[normalize_filename(line)]
        else:
            names = self._find_by_path(line)
        if len(names) > 1:
            raise SegcrfError(f"{line} in {list_path} may be {names[0]} or {names[1]}. Add its directory.")
        return names

    def _find_by_path(self, text: str, is_mask: bool = False) -> list[str]:
        """Return the pairs whose image, or mask, has the path that ends most like `text`."""
        names_by_tail = self._names_by_mask_tail if is_mask else self._names_by_image_tail
        path = to_posix_path(normalize_filename(text))
        tails = list_path_tails(remove_suffix(path) if path.name.endswith(_FILE_SUFFIXES) else path)
        return next((names_by_tail[tail] for tail in tails if tail in names_by_tail), [])

    @cached_property
    def _names_by_image_tail(self) -> dict[str, list[str]]:
        return self._index_tails([pair.image.label for pair in self._pairs])

    @cached_property
    def _names_by_mask_tail(self) -> dict[str, list[str]]:
        return self._index_tails([pair.mask.label for pair in self._pairs])

    def _index_tails(self, paths: Sequence[str]) -> dict[str, list[str]]:
        names_by_tail: dict[str, list[str]] = {}
        for pair, path in zip(self._pairs, paths, strict=True):
            tails = list_path_tails(to_posix_path(normalize_filename(pair.name)))
            tails += list_path_tails(remove_suffix(to_posix_path(normalize_filename(path))))
            for tail in set(tails):
                names_by_tail.setdefault(tail, []).append(pair.name)
        return names_by_tail

    @cached_property
    def _names_by_sequence(self) -> dict[str, list[str]]:
        names_by_sequence: dict[str, list[str]] = {}
        for pair in self._pairs:
            if pair.sequence is not None:
                names_by_sequence.setdefault(normalize_filename(pair.sequence), []).append(pair.name)
        return names_by_sequence

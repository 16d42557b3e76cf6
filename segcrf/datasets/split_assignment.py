"""Assign each image of a data set to a split, and keep related images in the same one."""

import ast
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from segcrf.config import SPLITS, DataConfig, Split
from segcrf.datasets.dataset import Dataset, Index, Item
from segcrf.datasets.sources import normalize_filename, parse_split_name
from segcrf.datasets.splits import Group, draw_splits, group_by_shared_keys
from segcrf.runtime.errors import SegcrfError, format_list

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-f]+")
_AUGMENTED = "aug(?:mented|mentation)?"
_TRANSFORMS = "[hv]?flip(?:ped)?(?:_?(?:lr|ud|h|v))?|mirrored|rotated?|rot_?(?:90|180|270)"
_AUGMENTATION_AFFIX = re.compile(rf"^{_AUGMENTED}[_-]?[0-9]*[_-]|(?:[ _.-](?:{_AUGMENTED}|{_TRANSFORMS})[_-]?[0-9]*)+$")


def group_items(items: Sequence[Item], data: DataConfig) -> list[Group]:
    """Return the groups of images that must stay in one split. `data.group` replaces a layout's sequences."""
    if len({item.file_name for item in items}) == 1:
        return [[item.name] for item in items]  # the slices of the only stack can validate each other
    keys_by_name = _get_copy_keys(items)
    for item in items:
        if data.group is not None:
            keys_by_name[item.name].append(f"group {_match_group(item.file_name, data.group)}")
        elif item.pair.sequence is not None:
            keys_by_name[item.name].append(f"sequence {item.pair.sequence}")
    return group_by_shared_keys(keys_by_name)


def assign_splits(dataset: Dataset, data: DataConfig, seed: int, previous_index: Index) -> None:
    """Record every item's split in `dataset.index`. An image keeps the split that it was once drawn into."""
    _remove_copies_of_held_out_images(dataset)
    _check_stated_groups(dataset.items, data)
    stated = {item.name: item.pair.split for item in dataset.items if item.pair.split}
    stated_splits = sorted(set(stated.values()))
    held_out = {name: split for name, split in stated.items() if split != "train"}
    fractions: dict[Split, float] = {"test": data.test_share, "val": data.val_share}
    if data.folds or dataset.is_single_image:
        fractions = {}
    fractions = {split: fraction for split, fraction in fractions.items() if split not in stated_splits}

    fixed_splits = _get_reusable_splits(previous_index, fractions, data.group)
    open_groups = []
    for group in dataset.groups:
        if open_group := [name for name in group if name not in held_out]:
            open_groups.append(open_group)
        if len(open_group) < len(group):  # related to a stated validation image, so unfit for testing
            fixed_splits |= dict.fromkeys(open_group, "train")
    dataset.index.draw = repr((seed, fractions, data.group, stated_splits))
    dataset.index.splits = draw_splits(open_groups, fixed_splits, fractions, dataset.has_class, seed) | held_out
    if "train" not in dataset.index.splits.values():
        raise SegcrfError("No image is left for training. Add a train split, or correct data.splits.")


def _get_reusable_splits(index: Index, fractions: Mapping[Split, float], group: str | None) -> dict[str, Split]:
    """Return the images of the splits that `index` drew with the same fraction and groups, whatever its seed was."""
    if not index.draw:
        return {}
    _, previous_fractions, previous_group, _ = ast.literal_eval(index.draw)
    if previous_group != group:
        return {}
    reusable = {split for split, fraction in fractions.items() if previous_fractions.get(split) == fraction}
    if len(reusable) == len(fractions):
        reusable.add("train")
    return {name: split for name, split in index.splits.items() if split in reusable}


def _match_group(name: str, pattern: str) -> str:
    match = re.search(pattern, name)
    if match is None:
        raise SegcrfError(f"data.group = {pattern!r} does not match the image {name!r}. Widen the pattern.")
    return str(match.groups() or match[0])


def _check_stated_groups(items: Sequence[Item], data: DataConfig) -> None:
    """Raise an error if the stated splits divide a group of `data.group`. Folds ignore the validation split."""
    if data.group is None:
        return
    first_by_group: dict[str, tuple[str, Split]] = {}
    for item in items:
        split = item.pair.split or "train"
        if data.folds and split == "val":
            split = "train"
        first_name, first_split = first_by_group.setdefault(
            _match_group(item.file_name, data.group), (item.name, split)
        )
        if first_split != split:
            raise SegcrfError(
                f"data.group = {data.group!r} puts {first_name} and {item.name} in one group, but the stated splits "
                f"put them in {first_split} and {split}. State whole groups, or draw all splits by group with: "
                "--set 'data.splits={}'"
            )


def _get_copy_keys(items: Sequence[Item]) -> dict[str, list[str]]:
    """Return keys that copies of an image share: exact ones by their pixels, and augmented ones by their names.

    The slices of a stack and the windows of a scene count as that whole file.
    """
    parsed_names = {name: _parse_copy_name(name) for name in {item.file_name for item in items}}
    original_counts = Counter(source for _, source, is_copy in parsed_names.values() if not is_copy)
    keys_by_name = {}
    for item in items:
        directory, source, _ = parsed_names[item.file_name]
        # Where each split numbers its own images, a copy belongs to the original in its directory.
        scope = directory if original_counts[source] > 1 else ""
        keys_by_name[item.name] = [item.pair.volume_digest or item.image.digest, f"source {scope}/{source}"]
    return keys_by_name


def _parse_copy_name(name: str) -> tuple[str, str, bool]:
    """Return the directory, the name of the source image without its split, and whether `name` is an augmented copy."""
    directory, _, stem = normalize_filename(name).rpartition("/")
    roboflow_match = _ROBOFLOW_COPY.match(stem)
    source_stem = roboflow_match[1] if roboflow_match else _AUGMENTATION_AFFIX.sub("", stem)
    components = [
        part for part in directory.split("/") if not (parse_split_name(part) or re.fullmatch(_AUGMENTED, part))
    ]
    return directory, "/".join([*filter(None, components), source_stem]), source_stem != stem


def _remove_copies_of_held_out_images(dataset: Dataset) -> None:
    """Remove from `dataset` each image that has a copy in a more held-out stated split."""
    rank_by_name = {item.name: SPLITS.index(item.pair.split or "train") for item in dataset.items}
    removed_names = set()
    for copies in group_by_shared_keys(_get_copy_keys(dataset.items)):
        max_rank = max(rank_by_name[name] for name in copies)
        removed_names |= {name for name in copies if rank_by_name[name] < max_rank}
    if removed_names:
        dataset.notes.append(
            f"Left out, since a copy of the same image is held out: {format_list(sorted(removed_names))}."
        )
        dataset.items[:] = [item for item in dataset.items if item.name not in removed_names]
        dataset.groups[:] = dataset.get_groups_among(rank_by_name.keys() - removed_names)

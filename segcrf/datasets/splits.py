"""Draw the splits and folds that a data set does not state."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from segcrf.config import Split
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.seeds import create_rng

type Group = list[str]
"""The names of images that must stay in one split."""


def group_by_shared_keys(keys_by_name: Mapping[str, Sequence[str]]) -> list[Group]:
    """Group the names that share a key, directly or through other names. Groups and names keep the given order."""
    parents = {name: name for name in keys_by_name}  # a union-find forest

    def find_root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    first_name_by_key: dict[str, str] = {}
    for name, keys in keys_by_name.items():
        for key in keys:
            parents[find_root(name)] = find_root(first_name_by_key.setdefault(key, name))
    group_by_root: dict[str, Group] = {}
    for name in keys_by_name:
        group_by_root.setdefault(find_root(name), []).append(name)
    return list(group_by_root.values())


def shuffle_groups(groups: list[Group], seed: int, purpose: str) -> list[Group]:
    return [groups[index] for index in create_rng(seed, purpose).permutation(len(groups))]


def hold_out_groups(groups: list[Group], image_count: int, has_class: Mapping[str, np.ndarray]) -> list[Group]:
    """Return the first groups, with about `image_count` images, but never the last group that contains some class.

    `has_class` maps each image to the classes that it contains, bool (L,).
    """
    classes_by_group = [np.any([has_class[name] for name in group], axis=0) for group in groups]
    remaining_counts = np.sum(classes_by_group, axis=0)
    held_out: list[Group] = []
    held_out_count = 0
    for group, classes in zip(groups, classes_by_group, strict=True):
        if held_out_count >= image_count or len(held_out) + 1 == len(groups):
            break
        if (remaining_counts[classes] > 1).all():
            remaining_counts -= classes
            held_out.append(group)
            held_out_count += len(group)
    return held_out


def draw_splits(
    groups: list[Group],
    fixed_splits: Mapping[str, Split],
    fractions: Mapping[Split, float],
    has_class: Mapping[str, np.ndarray],
    seed: int,
) -> dict[str, Split]:
    """Fill each split in `fractions` up to its fraction of the images, and assign the rest to "train".

    A group takes the split that `fixed_splits` gives its members, and is drawn if that is none or several.
    """
    splits: dict[str, Split] = {}
    free_groups = []
    for group in groups:
        member_splits = {fixed_splits[name] for name in group if name in fixed_splits}
        if len(member_splits) == 1:
            splits |= dict.fromkeys(group, member_splits.pop())
        else:
            free_groups.append(group)
    image_count = sum(map(len, groups))
    fixed_counts = Counter(splits.values())
    fixed_train = [name for name, split in splits.items() if split == "train"]
    free_groups = shuffle_groups(free_groups, seed, "splits")
    for split, fraction in fractions.items():
        # Of very few images one is still tested on, but none is spent on validation.
        min_count = 1 if split == "test" and fraction > 0 else 0
        missing_count = max(round(fraction * image_count), min_count) - fixed_counts[split]
        # The classes of the fixed training images need not remain in a free group.
        candidates = [*free_groups, fixed_train] if fixed_train else free_groups
        for group in hold_out_groups(candidates, missing_count, has_class):
            if group is not fixed_train:
                splits |= dict.fromkeys(group, split)
        free_groups = [group for group in free_groups if group[0] not in splits]
    return splits | {name: "train" for group in free_groups for name in group}


def draw_folds(groups: list[Group], fold_count: int, seed: int) -> list[list[Group]]:
    """Return folds of nearly equal size: the largest groups go first, each into the smallest fold."""
    if len(groups) < fold_count:
        raise SegcrfError(
            f"{fold_count} folds need as many images or groups, and there are {len(groups)}. Lower --folds."
        )
    folds: list[list[Group]] = [[] for _ in range(fold_count)]
    image_counts = np.zeros(fold_count)
    for group in sorted(shuffle_groups(groups, seed, "folds"), key=len, reverse=True):
        smallest_index = image_counts.argmin()
        folds[smallest_index].append(group)
        image_counts[smallest_index] += len(group)
    return folds

"""Conversion between trees and HDF5 groups.

A tree is a dictionary with string keys. Its arrays are stored as datasets, its numbers and strings as attributes, and
its nested dictionaries as groups.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import h5py
import numpy as np

type Tree = Mapping[str, Any]
type TreeItems = Tree | Iterable[tuple[str, Any]]
"""A tree, or its items from a generator, so that only one large array is in memory at a time."""

_MIN_COMPRESSED_SIZE = 4096
_MAX_CHUNK_LENGTH = 1024
_MAX_DEFLATE_RATIO = 1032


def write_tree(group: h5py.Group, tree: TreeItems) -> None:
    for key, value in tree.items() if isinstance(tree, Mapping) else tree:
        if isinstance(value, np.ndarray):
            group.create_dataset(key, data=value, **_choose_filters(value))
        elif isinstance(value, Mapping):
            write_tree(group.create_group(key), value)
        elif isinstance(value, str):
            # Fixed length, because HDF5 keeps variable-length strings in a heap without checksums.
            encoded = value.encode()
            group.attrs.create(key, encoded, dtype=h5py.string_dtype(length=max(len(encoded), 1)))
        else:
            group.attrs[key] = value


def _choose_filters(array: np.ndarray) -> dict[str, Any]:
    if array.size == 0:
        return {}
    if array.dtype.kind in "iu" and array.size > _MIN_COMPRESSED_SIZE:
        chunks = tuple(min(length, _MAX_CHUNK_LENGTH) for length in array.shape)
        return {"fletcher32": True, "chunks": chunks, "compression": "gzip", "compression_opts": 1}
    return {"fletcher32": True, "chunks": array.shape}


def read_attributes(group: h5py.Group) -> dict[str, Any]:
    values = {key: value.item() if isinstance(value, np.generic) else value for key, value in group.attrs.items()}
    return {key: value.decode() if isinstance(value, bytes) else value for key, value in values.items()}


def read_tree(node: h5py.Group | h5py.Dataset) -> Any:
    """Return a group's tree, or a dataset's array."""
    if isinstance(node, h5py.Dataset):
        return node[...]
    return read_attributes(node) | {key: read_tree(get_child(node, key)) for key in node}


def get_child(group: h5py.Group, key: str) -> h5py.Group | h5py.Dataset:
    """Return ``group[key]`` if it is stored in this file. Links and external storage could name any other file."""
    if not isinstance(group.get(key, getlink=True), h5py.HardLink):
        raise ValueError(f"{key} is missing or is a link")
    child = group[key]
    if isinstance(child, h5py.Dataset):
        if child.external or child.is_virtual:
            raise ValueError(f"{key} is stored outside the file")
        if child.nbytes > _MAX_DEFLATE_RATIO * child.id.get_storage_size():
            raise ValueError(f"{key} declares more values than it stores")
    return child

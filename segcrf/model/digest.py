"""A model's identity, which its predictions record."""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np

from segcrf.model.model import Model
from segcrf.store.trees import Tree


def compute_model_digest(model: Model) -> str:
    """Hash what `model` has learned. Its settings are omitted, because ``--backbone`` changes a path in them."""
    digest = hashlib.sha256()
    for part in _serialize_tree({key: value for key, value in model.to_tree().items() if key != "method"}):
        digest.update(part)
    return digest.hexdigest()[:32]


def _serialize_tree(tree: Tree) -> Iterator[bytes]:
    for key, value in sorted(tree.items()):
        yield key.encode()
        if isinstance(value, Mapping):
            yield from _serialize_tree(value)
        elif isinstance(value, np.ndarray):
            yield value.tobytes()
        else:
            yield str(value).encode()

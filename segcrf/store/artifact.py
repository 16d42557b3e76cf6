"""Artifacts: plain HDF5 files that carry their kind, a format version and a fingerprint.

HDF5's own checksums cover the metadata (library version 1.10 and later) and the arrays (Fletcher-32). Files are built
and parsed in memory, which avoids HDF5's file locking: it fails on NFS and Lustre.
"""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.files import write_atomically
from segcrf.store.errors import DamagedArtifactError
from segcrf.store.migration import has_format_1_size, migrate_artifact
from segcrf.store.trees import TreeItems, get_child, read_attributes, read_tree, write_tree

FORMAT_VERSION = 2
_HEADER_KEYS = "kind", "format_version", "fingerprint"

_FIRST_BYTE_COUNT = 1024
"""The fingerprint of a file that segcrf wrote lies within this many bytes of its start."""

_END_OF_FILE_FIELD = slice(28, 36)
"""The file's size, in a version 2 or 3 superblock (HDF5 File Format Specification, section II.A)."""


class ArtifactState(StrEnum):
    DONE = "done"
    STALE = "stale"
    MISSING = "missing"
    DAMAGED = "damaged"


def compute_fingerprint(*inputs: object) -> str:
    """Hash settings, versions, content digests and upstream fingerprints."""
    text = json.dumps(inputs, sort_keys=True, default=lambda config: config.model_dump())
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def write_artifact(path: Path, kind: str, fingerprint: str, tree: TreeItems) -> None:
    buffer = io.BytesIO()
    # Without a metadata block size there is no padding, so the checksums cover nearly every byte.
    with h5py.File(buffer, "w", libver=("v110", "v110"), meta_block_size=0) as file:
        write_tree(file, {"fingerprint": fingerprint, "kind": kind, "format_version": FORMAT_VERSION})
        write_tree(file, tree)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


class Artifact:
    """An artifact's bytes in memory. Every method raises `DamagedArtifactError` for what it cannot read."""

    def __init__(self, path: Path, expected_kind: str) -> None:
        self.path = path
        self._content = migrate_artifact(path, path.read_bytes())
        if not self._content.startswith(b"\x89HDF"):
            raise DamagedArtifactError(path, "is not a segcrf file, or its first bytes are damaged")
        with self._open_file() as file:
            attributes = read_attributes(file)
            kind, format_version, self.fingerprint = (attributes[key] for key in _HEADER_KEYS)
            is_newer = format_version > FORMAT_VERSION
        if is_newer:
            raise SegcrfError(f"{path} has format {format_version}, from a newer segcrf. Upgrade segcrf to read it.")
        if kind != expected_kind:
            raise DamagedArtifactError(path, f"contains a run's {kind}, not its {expected_kind}")

    def read_value[Value](self, parse: Callable[[Any], Value], key: str | None = None) -> Value:
        """Return `parse` of the tree or array under `key`, or of the whole tree. A missing key is an error."""
        with self._open_file() as file:
            if key is not None:
                return parse(read_tree(get_child(file, key)))
            return parse({name: value for name, value in read_tree(file).items() if name not in _HEADER_KEYS})

    def read_array(self, key: str) -> np.ndarray:
        """Return the dataset `key`, with its stored shape and dtype."""
        return self.read_value(np.asarray, key)

    @contextmanager
    def _open_file(self) -> Iterator[h5py.File]:
        try:
            with h5py.File(io.BytesIO(self._content), "r") as file:
                yield file
        except (LookupError, TypeError, ValueError, OSError, RuntimeError, AttributeError) as error:
            detail = f"missing key {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise DamagedArtifactError(self.path, f"is damaged ({detail})") from None


def get_artifact_state(path: Path, kind: str, fingerprint: str, always_verify: bool = True) -> ArtifactState:
    """Compare the file at `path` with the expected `fingerprint`, and verify its checksums.

    Unless `always_verify` is set, a file that `_is_unmodified` is not verified until it is read.
    """
    try:
        if not always_verify and _is_unmodified(path, fingerprint):
            return ArtifactState.DONE
        artifact = Artifact(path, kind)
        if artifact.fingerprint != fingerprint:
            return ArtifactState.STALE
        artifact.read_value(dict)
    except FileNotFoundError:
        return ArtifactState.MISSING
    except DamagedArtifactError:
        return ArtifactState.DAMAGED
    return ArtifactState.DONE


def has_fingerprint(path: Path, fingerprint: str) -> bool:
    """Return whether segcrf wrote a file at `path` with this `fingerprint`. Nothing else is checked."""
    try:
        with path.open("rb", buffering=0) as file:
            return fingerprint.encode() in file.read(_FIRST_BYTE_COUNT)
    except FileNotFoundError:
        return False


def _is_unmodified(path: Path, fingerprint: str) -> bool:
    """Check a file without HDF5, which takes ten times as long to open one; a run has thousands.

    The rename of an atomic write updates the directory's time, so a file that is not older was modified in place.
    """
    with path.open("rb", buffering=0) as file:
        first_bytes = file.read(_FIRST_BYTE_COUNT)
        status = os.fstat(file.fileno())
    declared_size = int.from_bytes(first_bytes[_END_OF_FILE_FIELD], "little")
    return (
        fingerprint.encode() in first_bytes
        and (declared_size == status.st_size or has_format_1_size(first_bytes, status.st_size))
        and status.st_mtime_ns < path.parent.stat().st_mtime_ns
    )

"""Receipts: signatures for files whose formats have no room for one, such as CSV tables and YOLO labels.

The receipt of ``DIR/NAME`` is the JSON file ``DIR/.segcrf/NAME.receipt``. It maps the SHA-256 digest of the content to
notes about it. Each file has its own, so shards that write into one directory share no state.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.files import write_atomically, write_text

type Notes = Mapping[str, str]


@contextmanager
def write_with_receipt(path: Path, notes: Notes | None = None) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, rename it to `path`, unless that would destroy someone's work."""
    receipt_path = _get_receipt_path(path)
    with write_atomically(path) as temporary_path:
        yield temporary_path
        check_receipt(path)
        receipt = {_compute_digest(temporary_path): notes or {}}
        # Both versions are listed until the rename, so that a kill leaves no file that looks edited.
        write_text(receipt_path, json.dumps(_read_receipt(path) | receipt))
    write_text(receipt_path, json.dumps(receipt))


def write_text_with_receipt(path: Path, text: str) -> None:
    with write_with_receipt(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))


def check_receipt(path: Path) -> None:
    """Raise an error if `path` exists and is not as `write_with_receipt` left it."""
    if os.path.lexists(path) and read_notes(path) is None:
        raise SegcrfError(
            f"{path} exists, and segcrf did not write it, or it was edited since. Choose another --out, or move it."
        )


def read_notes(path: Path) -> Notes | None:
    """Return the notes in the receipt of `path`, or None if segcrf did not write the file or it was edited since."""
    receipt = _read_receipt(path)
    return receipt.get(_compute_digest(path)) if receipt and path.is_file() else None


def has_receipt(path: Path) -> bool:
    """Return whether segcrf wrote a file at `path`. It may have been edited since."""
    return os.path.lexists(_get_receipt_path(path))


def remove_with_receipt(path: Path) -> None:
    path.unlink(missing_ok=True)  # another shard may be deleting it too
    _get_receipt_path(path).unlink(missing_ok=True)


def _get_receipt_path(path: Path) -> Path:
    return path.parent / ".segcrf" / f"{path.name}.receipt"


def _read_receipt(path: Path) -> dict[str, Notes]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(_get_receipt_path(path).read_bytes()))
    return {}


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

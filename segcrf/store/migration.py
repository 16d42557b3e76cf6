"""Reading artifacts of earlier formats.

Format 1 has no HDF5 checksums. It starts with a 512-byte user block of JSON, which holds the size and the CRC-32 of the
HDF5 data that follow. Its models do not list their CRF terms, and four of their weights were constants.
"""

import io
import json
import zlib
from pathlib import Path

import h5py

from segcrf.store.errors import DamagedArtifactError

_FORMAT_1_SIGNATURE = b'{"segcrf"'
_FORMAT_1_HEADER_SIZE = 512
_FORMAT_1_TERMS = "smoothness,appearance,preference,agreement"
_FORMAT_1_WEIGHTS = {
    "uncertainty_scale": 0.999,
    "preference_coherency": 0.0,
    "size_exponent": 0.0,
    "min_object_size": 0.0,
}


def migrate_artifact(path: Path, content: bytes) -> bytes:
    """Return the `content` of the file at `path` with the current format's keys. The file is not changed."""
    if not content.startswith(_FORMAT_1_SIGNATURE):
        return content
    header = _parse_format_1_header(content)
    body = content[_FORMAT_1_HEADER_SIZE:]
    if header.get("crc32") != zlib.crc32(body):
        raise DamagedArtifactError(path, "is damaged or truncated: its checksum does not match")
    if header["segcrf"] != "model":
        return body
    buffer = io.BytesIO(body)
    with h5py.File(buffer, "r+") as file:
        file.attrs["terms"] = _FORMAT_1_TERMS
        file["weights"].attrs.update(_FORMAT_1_WEIGHTS)
    return buffer.getvalue()


def has_format_1_size(first_bytes: bytes, file_size: int) -> bool:
    """Return whether `first_bytes` start a file of format 1 that declares `file_size`."""
    return _parse_format_1_header(first_bytes).get("size") == file_size - _FORMAT_1_HEADER_SIZE


def _parse_format_1_header(content: bytes) -> dict[str, object]:
    if not content.startswith(_FORMAT_1_SIGNATURE):
        return {}
    try:
        return json.loads(content[:_FORMAT_1_HEADER_SIZE].rstrip(b"\0"))
    except ValueError:
        return {}

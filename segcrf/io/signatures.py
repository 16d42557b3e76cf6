"""Signatures, which show that segcrf wrote a file and that nothing has changed it since.

A signature is the SHA-256 digest of a file's content, appended in a form that the format's readers ignore: a text
chunk in a PNG, an empty member with a comment in a gzip file, and a comment line in TOML or after the data of a TIFF
or ``.npy`` file. Each file carries its own, so shards and cluster workers that write into one directory share no state.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from segcrf.runtime.files import write_atomically

_KEYWORD = b"segcrf sha256"
_MODEL_KEYWORD = b"segcrf model"
_BLOCK_SIZE = 2**20
_MAX_TRAILER_SIZE = 512
_GZIP_COMMENT_HEADER = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"
"""The header of a gzip member (RFC 1952) with the flag FCOMMENT."""
_GZIP_EMPTY_CONTENT = b"\0\x03\0" + bytes(8)
"""The comment's terminator, an empty deflate block, its checksum and its size."""


@contextmanager
def write_signed(path: Path) -> Iterator[BinaryIO]:
    """Yield a seekable file. If the block succeeds, sign its content and rename it to `path`."""
    with write_signed_path(path) as temporary_path, temporary_path.open("w+b") as file:
        yield file


@contextmanager
def write_signed_path(path: Path, model_digest: str | None = None) -> Iterator[Path]:
    """Like `write_signed`, but yield a temporary path. A TIFF or gzip file can record the `model_digest` behind it."""
    with write_atomically(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            content_size = file.seek(0, os.SEEK_END)
            if _is_png(path):
                content_size -= len(_format_png_chunk(b"IEND"))  # the signature goes before the last chunk
            elif model_digest is not None:
                content_size += file.write(_format_comment(path, _MODEL_KEYWORD, model_digest.encode()))
            signature = _format_signature(path, _compute_digest(file, content_size))
            file.seek(content_size)
            file.write(signature)


def read_model_digest(path: Path) -> str | None:
    """Return the model digest that `write_signed_path` recorded, if there is one."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _MAX_TRAILER_SIZE, 0))
        match = re.search(_MODEL_KEYWORD + rb": (\w+)\n", file.read())
    return match[1].decode() if match else None


def has_valid_signature(path: Path) -> bool:
    """Return whether `path` is a file that is exactly as `write_signed` left it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        signature_size = len(_format_signature(path, _compute_digest(file, 0)))
        content_size = file.seek(0, os.SEEK_END) - signature_size
        file.seek(max(content_size, 0))
        signature = file.read()
        return _KEYWORD in signature and signature == _format_signature(path, _compute_digest(file, content_size))


def _is_png(path: Path) -> bool:
    return path.suffix.lower() == ".png"


def _compute_digest(file: BinaryIO, byte_count: int) -> bytes:
    """Return the hexadecimal SHA-256 digest of the first `byte_count` bytes of `file`."""
    digest = hashlib.sha256()
    file.seek(0)
    for offset in range(0, byte_count, _BLOCK_SIZE):
        digest.update(file.read(min(_BLOCK_SIZE, byte_count - offset)))
    return digest.hexdigest().encode()


def _format_signature(path: Path, digest: bytes) -> bytes:
    if _is_png(path):
        return _format_png_chunk(b"tEXt", _KEYWORD + b"\0" + digest) + _format_png_chunk(b"IEND")
    return _format_comment(path, _KEYWORD, digest)


def _format_comment(path: Path, keyword: bytes, value: bytes) -> bytes:
    line = b"# %s: %s\n" % (keyword, value)
    return _GZIP_COMMENT_HEADER + line + _GZIP_EMPTY_CONTENT if path.suffix.lower() == ".gz" else line


def _format_png_chunk(chunk_type: bytes, data: bytes = b"") -> bytes:
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)

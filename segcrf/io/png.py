"""The PNG files that segcrf writes. Their text chunks record what produced them."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from segcrf.io.decoding import report_decoding_errors
from segcrf.io.legend import Legend
from segcrf.io.rendering import get_default_palette
from segcrf.io.signatures import has_valid_signature, write_signed
from segcrf.runtime.progress import log_message

_SOFTWARE_KEY = "Software"
_LEGEND_KEY = "segcrf legend"
_MODEL_DIGEST_KEY = "segcrf model"
_MAGIC_SIZE = 8


class Producer(NamedTuple):
    """The model behind a label PNG: its legend, and the digest of its parameters. Either may be unknown."""

    legend: Legend | None = None
    model_digest: str | None = None

    def differs_from(self, other: Producer) -> bool:
        if self.model_digest is not None and other.model_digest is not None:
            return self.model_digest != other.model_digest
        return self.legend != other.legend


def write_labels(path: Path, labels: np.ndarray, legend: Legend | None, model_digest: str | None = None) -> None:
    """Write class indices (H, W): uint8 as a palette PNG, and uint16 as a gray one. `score` reads the `legend`."""
    image = Image.fromarray(labels)
    if labels.dtype == np.uint8:
        palette = get_default_palette(256) if legend is None else legend.palette
        image.putpalette(palette.tobytes())
    write_png(path, image, legend, model_digest)


def write_png(path: Path, image: Image.Image, legend: Legend | None = None, model_digest: str | None = None) -> None:
    """Write a signed PNG. If `path` is an intact PNG that someone else wrote or edited, keep that and log a message."""
    if is_valid_png(path) and not is_unedited_png(path):
        log_message(f"Kept {path}, which was edited after segcrf wrote it. The new version is written if you move it.")
        return
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_text(_SOFTWARE_KEY, "segcrf")
    if legend is not None:
        text_chunks.add_itxt(_LEGEND_KEY, legend.model_dump_json(), zip=True)
    if model_digest is not None:
        text_chunks.add_text(_MODEL_DIGEST_KEY, model_digest)
    with write_signed(path) as file:
        image.save(file, "PNG", pnginfo=text_chunks, compress_level=1)


def is_segcrf_png(path: Path) -> bool:
    """Return whether `path` is a PNG that names segcrf as its software. It may have been edited since."""
    return _read_metadata(path).get(_SOFTWARE_KEY) == "segcrf"


def is_valid_png(path: Path) -> bool:
    """Return whether `path` is a PNG that passes the format's own checksums."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.verify()
    except Exception:  # decoders raise almost any type on damaged bytes
        return False
    return True


def is_unedited_png(path: Path) -> bool:
    """Return whether segcrf wrote the PNG at `path`, and no other program has saved it since."""
    return has_valid_signature(path) or is_unsigned_segcrf_png(path)


def is_unsigned_segcrf_png(path: Path) -> bool:
    """Return whether `path` is encoded as by the releases that wrote no signature.

    Those wrote one plain text chunk, no other metadata but the legend, and the fastest compression. An editor that
    keeps the text chunks compresses harder or adds chunks of its own.
    """
    if not (is_segcrf_png(path) and is_valid_png(path)):
        return False
    content = path.read_bytes()
    chunk_types = []
    offset = _MAGIC_SIZE
    while offset + 12 <= len(content):
        data_size, chunk_type = struct.unpack_from(">I4s", content, offset)
        if chunk_type == b"IDAT" and b"IDAT" not in chunk_types and content[offset + 9] >> 6:
            return False  # the zlib header's FLEVEL field (RFC 1950) is not "fastest"
        chunk_types.append(chunk_type)
        offset += data_size + 12
    expected_types = {b"IHDR", b"tEXt", b"iTXt", b"PLTE", b"IDAT", b"IEND"}
    return set(chunk_types) <= expected_types and chunk_types.count(b"tEXt") == 1


def read_embedded_legend(path: Path) -> Legend | None:
    """Return the legend that `write_labels` stored, if there is one."""
    text = _read_metadata(path).get(_LEGEND_KEY)
    with report_decoding_errors(path):
        return Legend.model_validate_json(str(text)) if text else None


def read_producer(path: Path) -> Producer | None:
    """Return what produced the label PNG at `path`, or None if it is no such file."""
    metadata = _read_metadata(path)
    if metadata.get(_SOFTWARE_KEY) != "segcrf" or metadata["mode"] != "P":
        return None
    return Producer(read_embedded_legend(path), metadata.get(_MODEL_DIGEST_KEY))


def _read_metadata(path: Path) -> dict[Any, Any]:
    """Return a PNG's mode and the text chunks before its pixels, or nothing if `path` is no PNG."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info | {"mode": image.mode}
    except OSError, ValueError, Image.DecompressionBombError:
        return {}

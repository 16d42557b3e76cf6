"""PNG, JPEG and the other formats that Pillow opens, with the bits and values that Pillow would drop or rescale."""

import re
from dataclasses import replace
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from segcrf.io.decoding import check_size, report_decoding_errors
from segcrf.io.raster import Raster, apply_orientation
from segcrf.runtime.errors import SegcrfError

_HIGH_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L")
_ARRAY_MODES = ("1", "L", "LA", "RGB", "RGBA", *_HIGH_DEPTH_MODES)
_HEADER_SIZE = 4096
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_JPEG2000_BIT_DEPTH_OFFSET = 42
_NETPBM_HEADER = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(?P<max_value>\d+)){3}\s")
"""The magic number, then the width, the height and the maximum value, with optional comments between them."""


def decode_with_pillow(stream: IO[bytes], name: object) -> Raster:
    """Return the stored values of the image in `stream`, upright."""
    with report_decoding_errors(name), Image.open(stream) as image:
        check_size(name, image.height, image.width)
        if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
            raise SegcrfError(f"{name} has several frames. Save each as a file of its own.")
        image.load()
        raster = convert_pillow_image(image)
        max_value = _read_max_value(stream, image.format)
        if max_value > 255 and image.mode not in _HIGH_DEPTH_MODES:
            raster = replace(raster, pixels=_decode_16_bit_color(stream, image))
        elif max_value not in (255, 65535) and image.format != "JPEG2000" and image.mode not in ("1", "P"):
            scale = max_value / (255 if max_value < 255 else 65535)  # Pillow stretches the values to 8 or 16 bits
            stored_values = np.rint(raster.pixels * scale).astype(raster.pixels.dtype)
            raster = replace(raster, pixels=stored_values, display_range=(0, max_value))
        pixels = apply_orientation(raster.pixels, image.getexif().get(ExifTags.Base.Orientation, 1))
        return replace(raster, pixels=pixels, is_lossy=_is_lossy(stream, image.format))


def convert_pillow_image(image: Image.Image) -> Raster:
    """Return the pixels of a decoded `image`. Color spaces other than gray and RGB are converted to RGB."""
    if image.mode == "P":
        image = image.copy()
        image.apply_transparency()
        palette = np.array(image.getpalette("RGBA"), np.uint8).reshape(-1, 4)
        return Raster(np.atleast_3d(np.asarray(image)), palette=palette, has_alpha=False)
    if image.mode not in _ARRAY_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Raster(np.atleast_3d(np.asarray(image)), has_alpha=image.mode in ("LA", "RGBA"))


def _read_from_start(stream: IO[bytes], size: int = -1) -> bytes:
    stream.seek(0)
    return stream.read(size)


def _read_max_value(stream: IO[bytes], format_name: str | None) -> int:
    """Return the largest sample value that the file's header allows."""
    if format_name == "PNG":
        return 2 ** _read_from_start(stream, _HEADER_SIZE)[_PNG_BIT_DEPTH_OFFSET] - 1
    if format_name == "JPEG2000":
        content = _read_from_start(stream)
        bit_depth = (content[content.index(_JPEG2000_SIZE_MARKER) + _JPEG2000_BIT_DEPTH_OFFSET] & 0x7F) + 1
        return 2**bit_depth - 1
    if format_name == "PPM" and (header := _NETPBM_HEADER.match(_read_from_start(stream, _HEADER_SIZE))):
        return int(header["max_value"])
    return 255


def _decode_16_bit_color(stream: IO[bytes], image: Image.Image) -> np.ndarray:
    """Return uint16 (H, W, B), of which Pillow keeps only the top 8 bits."""
    import imagecodecs

    content = _read_from_start(stream)
    if header := _NETPBM_HEADER.match(content):
        body = content[header.end() :]
        samples = np.frombuffer(body, ">u2", len(body) // 2) if content.startswith(b"P6") else np.array(body.split())
        return samples[: 3 * image.height * image.width].astype(np.uint16).reshape(image.height, image.width, 3)
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
    return np.atleast_3d(decode(content))[..., : len(image.getbands())]


def _is_lossy(stream: IO[bytes], format_name: str | None) -> bool:
    if format_name == "WEBP":
        return b"VP8L" not in _read_from_start(stream)  # the chunk of lossless data
    return format_name in ("JPEG", "MPO")

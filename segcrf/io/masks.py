"""Masks as they are stored, before their values are assigned to classes."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segcrf.io.colors import BLACK, GRAY_STEP, TRANSPARENT, WHITE, pack_rgb
from segcrf.io.decoding import IMAGE_SUFFIXES
from segcrf.io.mask_bands import decode_mask_bands, decode_palette_values
from segcrf.io.raster import Raster
from segcrf.io.reader import MATRIX_READERS, convert_matrix, read_raster
from segcrf.io.text import normalize_class_name, read_lines
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_CLASSES

MASK_SUFFIXES = IMAGE_SUFFIXES | MATRIX_READERS.keys()

SIDECAR_NAME = "label_names.txt"
"""The file beside a ``label.png`` in which LabelMe's export names the values of that one mask."""

_NODATA_NAME = "__nodata__"
_MAX_DISTINCT_VALUES = 500_000
"""Far more than JPEG artifacts and anti-aliasing produce."""


class MaskValue(NamedTuple):
    """What a mask's pixel holds. A palette entry has an integer `value` and a color; an annotated shape has a name."""

    value: int | None = None
    color: int | None = None
    name: str | None = None

    @property
    def is_nodata(self) -> bool:
        return self.name is not None and self.name.startswith(_NODATA_NAME)

    @property
    def is_plain_integer(self) -> bool:
        """Whether it has an integer value, and no color other than the gray of that value."""
        return self.value is not None and self.color in (None, self.value * GRAY_STEP)


def create_nodata_value(declared_value: float | None) -> MaskValue:
    """Return the mask value of nodata pixels, which is distinct from the same integer in a file without the tag."""
    return MaskValue(name=_NODATA_NAME if declared_value is None else f"{_NODATA_NAME} {declared_value:g}")


@dataclass(frozen=True)
class RawMask:
    """The pixel (y, x) holds ``values[indices[y, x]]``. `indices` is (H, W), of an unsigned dtype."""

    indices: np.ndarray
    values: list[MaskValue]
    is_lossy: bool = False
    is_one_based: bool = False
    """Whether the format numbers classes from 1, as MATLAB and channels do."""

    def compute_digest(self) -> str:
        # index.json stores this digest, so the hashed text does not depend on the names in this module.
        values = ", ".join(
            f"Mark(value={value!r}, colour={color!r}, name={name!r})" for value, color, name in self.values
        )
        content = hashlib.sha256(f"({self.indices.shape}, [{values}], {self.is_lossy})".encode())
        content.update(np.ascontiguousarray(self.indices).data)
        return content.hexdigest()[:32]


def find_interior_pixels(array: np.ndarray, tolerance: int = 0) -> np.ndarray:
    """Return bool (H, W): where an integer `array` (H, W) is within `tolerance` of its four neighbors."""
    is_interior = np.ones(array.shape, bool)
    for interior_rows, rows in ((is_interior, array), (is_interior.T, array.T)):
        is_same = np.abs(np.diff(rows, axis=0)) <= tolerance if tolerance else rows[1:] == rows[:-1]
        interior_rows[1:] &= is_same
        interior_rows[:-1] &= is_same
    return is_interior


def count_values(array: np.ndarray, length: int) -> np.ndarray:
    """Return the histogram, int64 (`length`,), of an unsigned `array` of any shape."""
    flat = array.ravel()
    chunk_size = max(2**22, length)  # np.bincount converts its whole input to 64 bits
    counts = np.zeros(length, np.int64)
    for start in range(0, flat.size, chunk_size):
        counts += np.bincount(flat[start : start + chunk_size], minlength=length)
    return counts


def find_run_starts(flat: np.ndarray) -> np.ndarray:
    """Return the int64 start index (R,) of each run of equal elements in `flat` (N,)."""
    return np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))


def as_mask(mask: Any) -> RawMask:
    """Read a path, or convert an array of values (H, W), colors (H, W, 3 or 4) or one-hot channels (H, W, L)."""
    if isinstance(mask, str | os.PathLike):
        return read_mask(Path(mask))
    return convert_to_mask(convert_matrix(np.asarray(mask), "A mask", MAX_CLASSES), "A mask")


def read_mask(path: Path) -> RawMask:
    mask = convert_to_mask(read_raster(path, MAX_CLASSES), path)
    if path.suffix.lower() == ".mat":
        return replace(mask, is_one_based=True)
    if sidecar_path := find_sidecar(path):
        names: dict[int | None, str] = dict(enumerate(read_sidecar(sidecar_path)))
        values = [MaskValue(name=names[value.value]) if value.value in names else value for value in mask.values]
        return replace(mask, values=values)
    return mask


def find_sidecar(mask_path: Path) -> Path | None:
    sidecar_path = mask_path.parent / SIDECAR_NAME
    return sidecar_path if mask_path.name.lower() == "label.png" and sidecar_path.is_file() else None


def read_sidecar(path: Path) -> list[str]:
    """Return the class names of the values 0, 1, 2, ... In LabelMe, ``__ignore__`` is -1."""
    names = [normalize_class_name(line) for line in read_lines(path) if line != "__ignore__"]
    return ["background" if name == "_background_" else name for name in names]


def convert_to_mask(raster: Raster, name: object) -> RawMask:
    pixels, is_valid = _extract_whole_numbers(raster, name)
    if raster.palette is not None:
        mask = _convert_palette_indices(pixels[..., 0], raster.palette, name)
    elif pixels.dtype.kind == "b" and pixels.shape[2] == 1:
        mask = RawMask(pixels[..., 0].astype(np.uint8), [MaskValue(0, BLACK), MaskValue(1, WHITE)])
    else:
        mask = _convert_bands(replace(raster, pixels=pixels), name)
    if is_valid is None:
        return mask
    values = [*mask.values, create_nodata_value(raster.nodata_value)]
    nodata_index = np.min_scalar_type(len(values)).type(len(mask.values))
    indices, used_indices = _find_unique(np.where(is_valid, mask.indices, nodata_index), name)
    return replace(mask, indices=indices, values=[values[index] for index in used_indices])


def _extract_whole_numbers(raster: Raster, name: object) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the pixels (H, W, B) with 0 for nodata and NaN, and bool `is_valid` (H, W) or None."""
    pixels = raster.pixels
    is_valid = None if raster.is_valid is None or raster.is_valid.all() else raster.is_valid
    if pixels.dtype.kind == "f" and np.isnan(pixels.min()):
        is_number = ~np.any(np.isnan(pixels), axis=2)
        is_valid = is_number if is_valid is None else is_valid & is_number
    if is_valid is not None:
        pixels = np.where(is_valid[..., None], pixels, pixels.dtype.type(0))
    if pixels.dtype.kind == "f":
        if not ((pixels == np.rint(pixels)) & (np.abs(pixels) < np.float32(2**31))).all():
            raise SegcrfError(
                f"{name} holds fractions or infinite values, but a mask needs an integer for each class. "
                "If it was resized, use nearest-neighbor interpolation."
            )
        pixels = pixels.astype(np.int32)
    return pixels, is_valid


def _convert_palette_indices(pixels: np.ndarray, palette: np.ndarray, name: object) -> RawMask:
    """Convert uint8 `pixels` (H, W), which index the uint8 `palette` (N, 4)."""
    indices, entries = _find_unique(pixels, name)
    values, colors = decode_palette_values(palette, entries)
    return RawMask(indices, [MaskValue(value, color) for value, color in zip(values, colors, strict=True)])


def _convert_bands(raster: Raster, name: object) -> RawMask:
    bands = decode_mask_bands(raster, name)
    keys = pack_rgb(bands.pixels) if bands.kind == "colors" else bands.pixels
    if bands.is_transparent is not None:
        keys = np.where(bands.is_transparent, np.int32(TRANSPARENT), keys)
    indices, unique_keys = _find_unique(keys, name)
    values = []
    for key in unique_keys:
        if bands.kind == "colors":
            values.append(MaskValue(color=key))
        elif key == TRANSPARENT and bands.is_transparent is not None:
            values.append(MaskValue(key, TRANSPARENT))
        else:
            values.append(MaskValue(key, key * GRAY_STEP if 0 <= key < 256 else None))
    return RawMask(indices, values, raster.is_lossy, is_one_based=bands.kind == "channels")


def _find_unique(array: np.ndarray, name: object) -> tuple[np.ndarray, list[int]]:
    """Return unsigned indices (H, W) into the sorted distinct values of an integer `array` (H, W), and those values."""
    flat = array.ravel()
    run_starts = find_run_starts(flat)  # a mask has far fewer runs than pixels to sort
    values, run_indices = np.unique(flat[run_starts], return_inverse=True)
    if len(values) > _MAX_DISTINCT_VALUES:
        raise SegcrfError(f"{name} has {len(values)} distinct values, but a mask has at most {MAX_CLASSES} classes.")
    run_indices = run_indices.astype(np.min_scalar_type(len(values) - 1))
    indices = np.repeat(run_indices, np.diff(run_starts, append=flat.size)).reshape(array.shape)
    return indices, values.astype(np.int64).tolist()

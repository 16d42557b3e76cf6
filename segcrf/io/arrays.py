"""Arrays of any shape in users' files, such as scores and volumes.

An archive is an ``.npz`` or HDF5 file, which holds several arrays by name. `key` is the name of the one to read.
"""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from segcrf.io.decoding import TIFF_SUFFIXES, report_decoding_errors
from segcrf.io.hdf5 import open_hdf5_datasets
from segcrf.io.images import read_image
from segcrf.io.pickles import TORCH_SUFFIXES, create_pickle_error
from segcrf.io.reader import read_raster
from segcrf.runtime.errors import SegcrfError, format_list

_ARCHIVE_SUFFIXES = {".npz", ".h5", ".hdf5"}
ARRAY_SUFFIXES = _ARCHIVE_SUFFIXES | {".npy"}

_MIN_MAPPED_BYTES = 2**26


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def read_array(path: Path, key: str | None = None, can_map: bool = False) -> np.ndarray:
    """Return a file's array, in its stored shape and dtype. An image file is oriented as `read_image` does it.

    With `can_map`, a large ``.npy`` file is memory-mapped for reading.
    """
    suffix = path.suffix.lower()
    with report_decoding_errors(path):
        if suffix == ".npy":
            read_array_header(path)  # refuses a pickle
            return np.load(path, "r" if can_map and path.stat().st_size > _MIN_MAPPED_BYTES else None)
        if suffix in _ARCHIVE_SUFFIXES:
            with np.load(path) if suffix == ".npz" else open_hdf5_datasets(path) as arrays:
                return np.asarray(arrays[_choose_key(arrays, key, path)])
        if suffix in TIFF_SUFFIXES:
            from segcrf.io.formats.tiff import read_tiff_array  # tifffile is slow to import

            return read_tiff_array(path)
        return _read_image_array(path)


def read_array_header(path: Path, key: str | None = None) -> ArrayHeader | None:
    """Return the stored shape and dtype without reading the values, or None for an image format other than TIFF."""
    suffix = path.suffix.lower()
    if suffix in TORCH_SUFFIXES:
        raise create_pickle_error(path)
    with report_decoding_errors(path):
        if suffix == ".npy":
            with path.open("rb") as file:
                if _read_npy_header(file).dtype.hasobject:
                    raise create_pickle_error(path)
            array = np.load(path, mmap_mode="r")  # also checks the file's length
            return ArrayHeader(array.shape, array.dtype)
        if suffix in TIFF_SUFFIXES:
            import tifffile

            with tifffile.TiffFile(path) as file:
                return ArrayHeader(file.series[0].shape, file.series[0].dtype)
    if suffix not in _ARCHIVE_SUFFIXES:
        return None
    headers = read_archive_headers(path)
    return headers[_choose_key(headers, key, path)]


def read_archive_headers(path: Path) -> dict[str, ArrayHeader]:
    """Return the header of each array in an archive, by its name. Any other file has none."""
    suffix = path.suffix.lower()
    if suffix not in _ARCHIVE_SUFFIXES:
        return {}
    with report_decoding_errors(path):
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                return {name.removesuffix(".npy"): _read_member_header(archive, name) for name in names}
        with open_hdf5_datasets(path) as datasets:
            return {name: ArrayHeader(dataset.shape or (), dataset.dtype) for name, dataset in datasets.items()}


def _read_member_header(archive: zipfile.ZipFile, name: str) -> ArrayHeader:
    with archive.open(name) as file:
        return _read_npy_header(file)


def _read_npy_header(file: IO[bytes]) -> ArrayHeader:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return ArrayHeader(shape, dtype)


def _choose_key(names: Collection[str], key: str | None, path: Path) -> str:
    if key is None and len(names) == 1:
        return next(iter(names))
    name = (key or "").lstrip("/")
    if name not in names:
        remedy = "Choose one with --key." if key is None else f"None of them is named {key}."
        raise SegcrfError(f"{path} holds the arrays {format_list(names) or '(none)'}. {remedy}")
    return name


def _read_image_array(path: Path) -> np.ndarray:
    """Return the channels (H, W, C), or (H, W) if the image is gray. Alpha is kept, since it may be a fourth class."""
    raster = read_raster(path)
    channels = raster.pixels if raster.pixels.shape[2] == 4 else read_image(path).pixels
    is_gray = (channels[..., :3] == channels[..., :1]).all()
    return channels[..., 0] if is_gray else channels

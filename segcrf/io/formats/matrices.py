"""Matrices in NumPy, MATLAB and text files."""

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from segcrf.io.decoding import check_size
from segcrf.io.hdf5 import open_hdf5_datasets
from segcrf.io.text import read_text
from segcrf.runtime.errors import SegcrfError, format_list

_MASK_VARIABLE = re.compile(r"seg|mask|label|class|truth|^gt", re.IGNORECASE)
_HDF5_MAJOR_VERSION = 2
"""What `matfile_version` returns for MATLAB's format 7.3."""


def read_numpy_matrix(path: Path) -> np.ndarray:
    """Map the array into memory, so that its shape can be checked before it is read."""
    return np.load(path, mmap_mode="r")


def read_text_matrix(path: Path) -> np.ndarray:
    """Return float64 (H, W) from rows of numbers that are separated by spaces, tabs, commas or semicolons."""
    text = read_text(path)
    has_decimal_commas = ";" in text or "\t" in text
    text = text.replace(",", "." if has_decimal_commas else " ").replace(";", " ").replace('"', " ")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty file is reported by its size
        return np.loadtxt(io.StringIO(text), ndmin=2)


def read_matlab_matrix(path: Path) -> np.ndarray:
    """Return the file's only matrix (H, W) or (H, W, B), or else the only one that is named like a mask."""
    import scipy.io

    if scipy.io.matlab.matfile_version(path)[0] == _HDF5_MAJOR_VERSION:
        with open_hdf5_datasets(path) as datasets:
            matrices = {name: dataset for name, dataset in datasets.items() if _is_matrix(dataset)}
            dataset = _select_mask(matrices, path)
            check_size(path, *dataset.shape[:-3:-1])
            return np.asarray(dataset).T  # MATLAB stores columns first
    for _, shape, _ in scipy.io.whosmat(path):
        if len(shape) >= 2 and min(shape) > 0:
            check_size(path, *shape[:2])
    return _select_mask(dict(_find_matrices(scipy.io.loadmat(path, simplify_cells=True), "")), path)


def _is_matrix(array: Any) -> bool:
    return array.dtype.kind in "buif" and array.ndim in (2, 3) and sorted(array.shape)[-2] > 1


def _find_matrices(content: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each numeric array (H, W) or (H, W, B) in nested structs and cells, after its path."""
    if isinstance(content, dict):
        for key, value in content.items():
            yield from _find_matrices(value, f"{name}/{key}" if name else key)
    elif isinstance(content, list) or (isinstance(content, np.ndarray) and content.dtype == object):
        for index, value in enumerate(content):
            yield from _find_matrices(value, f"{name}{{{index + 1}}}")
    elif isinstance(content, np.ndarray) and _is_matrix(content):
        yield name, content


def _select_mask[Matrix](matrices: dict[str, Matrix], path: Path) -> Matrix:
    names = [name for name in matrices if _MASK_VARIABLE.search(name.rpartition("/")[2])] or list(matrices)
    if len(names) != 1:
        raise SegcrfError(
            f"{path} must hold one mask, but its matrices are {format_list(names) or '(none)'}. "
            "Save the mask alone, or as the only variable with 'mask' in its name."
        )
    return matrices[names[0]]

"""The one reader of users' images and masks."""

from pathlib import Path

import numpy as np

from segcrf.io.decoding import NIFTI_SUFFIXES, check_size, report_decoding_errors
from segcrf.io.formats.matrices import read_matlab_matrix, read_numpy_matrix, read_text_matrix
from segcrf.io.formats.pillow import decode_with_pillow
from segcrf.io.raster import Raster
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS

MATRIX_READERS = {".npy": read_numpy_matrix, ".txt": read_text_matrix, ".mat": read_matlab_matrix}

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_raster(path: Path, max_band_count: int = MAX_BANDS) -> Raster:
    """Return a file's stored values, upright. No palette or photometric interpretation is applied to them."""
    with report_decoding_errors(path):
        if read_matrix := MATRIX_READERS.get(path.suffix.lower()):
            return convert_matrix(read_matrix(path), path, max_band_count)
        if path.name.lower().endswith(NIFTI_SUFFIXES):
            raise SegcrfError(f"{path} is a NIfTI volume, but one image is needed here.")
        with path.open("rb") as stream:
            if not stream.peek(4).startswith(_TIFF_SIGNATURES):
                return decode_with_pillow(stream, path)
    from segcrf.io.formats.tiff import read_tiff  # tifffile is slow to import

    return read_tiff(path, max_band_count)


def is_tiff(path: Path) -> bool:
    with report_decoding_errors(path), path.open("rb") as stream:
        return stream.read(4) in _TIFF_SIGNATURES


def convert_matrix(array: np.ndarray, name: object, max_band_count: int) -> Raster:
    """Wrap a numeric `array` (H, W), (H, W, B) or (B, H, W). Bands come first if that axis is the shortest."""
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] < min(array.shape[1:]):
        array = np.moveaxis(array, 0, 2)
    return Raster(validate_pixels(array, name, max_band_count))


def validate_pixels(array: np.ndarray, name: object, max_band_count: int = MAX_BANDS) -> np.ndarray:
    """Check the dtype and the size of an `array` (H, W) or (H, W, B), and return it as (H, W, B)."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif":
        raise SegcrfError(f"{name} must be numbers of shape (H, W) or (H, W, bands), not {array.dtype} {array.shape}.")
    pixels = np.atleast_3d(array)
    height, width, band_count = pixels.shape
    check_size(name, height, width, band_count, max_band_count)
    return pixels

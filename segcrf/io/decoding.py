"""What the decoders of all file formats share: suffixes, size limits and error reporting."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from PIL import Image

from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS, MAX_PIXELS

TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = {
    *TIFF_SUFFIXES,
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".jp2",
    ".pbm",
    ".pgm",
    ".ppm",
}
NIFTI_SUFFIXES = (".nii", ".nii.gz")
VOLUME_SUFFIXES = {
    *NIFTI_SUFFIXES,
    ".gtif",
    ".gtiff",
    ".geotiff",
    ".vrt",
    ".img",
    ".bil",
    ".bip",
    ".bsq",
    ".asc",
    ".ntf",
}
"""The other files that count as images in a directory. A file that is passed by name may have any suffix."""
POLYGON_SUFFIXES = {".shp", ".gpkg", ".geojson", ".json", ".fgb", ".kml", ".gml", ".zip"}

_PIXEL_LIMIT_HINT = f"the limit is {MAX_PIXELS // 10**6} megapixels. Split it into smaller images."

# Pillow's own limit is 89 megapixels, below the one that `check_size` enforces.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def remove_suffix[P: PurePath](path: P) -> P:
    """Return `path` without its extension, which is both parts of ``.nii.gz``."""
    if path.name.lower().endswith(".nii.gz"):
        path = path.with_suffix("")
    return path.with_suffix("")


def get_file_version(path: Path) -> str:
    """Return a text that changes whenever the file does."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def check_size(name: object, height: int, width: int, band_count: int = 1, max_band_count: int = MAX_BANDS) -> None:
    """Raise an error if the image `name` is empty, or has too many pixels or bands."""
    if height * width <= 0:
        raise SegcrfError(f"{name} has no pixels.")
    if height * width > MAX_PIXELS:
        raise SegcrfError(f"{name} has {width}×{height} pixels; {_PIXEL_LIMIT_HINT}")
    if not 0 < band_count <= max_band_count:
        raise SegcrfError(f"{name} has {band_count} bands or pages; the limit is {max_band_count}. Save it with fewer.")
    if height * width * band_count > MAX_PIXELS * MAX_BANDS:
        raise SegcrfError(f"{name} has {width}×{height}×{band_count} values, which is too many. Split it.")


@contextmanager
def report_decoding_errors(name: object) -> Iterator[None]:
    """Convert a decoder's exception to an error that names the file. Damaged bytes raise almost any type."""
    try:
        yield
    except SegcrfError, MemoryError:
        raise
    except FileNotFoundError:
        raise SegcrfError(f"{name} does not exist.") from None
    except IsADirectoryError:
        raise SegcrfError(f"{name} is a directory. Pass one image.") from None
    except Image.DecompressionBombError:
        raise SegcrfError(f"{name} has too many pixels; {_PIXEL_LIMIT_HINT}") from None
    except Exception as error:
        raise SegcrfError(f"Cannot read {name} ({error}). Replace the file or remove it.") from None

"""The image and volume files that `refine` and `tune` read as guides."""

from pathlib import Path

import numpy as np

from segcrf.io.arrays import ARRAY_SUFFIXES, read_array
from segcrf.io.decoding import IMAGE_SUFFIXES
from segcrf.io.images import read_image
from segcrf.runtime.errors import SegcrfError
from segcrf.workflows.refinement.guide import prepare_guide


def get_guide_suffixes(is_volume: bool) -> set[str]:
    """Return the suffixes of the guides in a directory. Arrays beside 2D images are their scores, not guides."""
    return IMAGE_SUFFIXES | ARRAY_SUFFIXES if is_volume else IMAGE_SUFFIXES


def read_guide(path: Path, is_volume: bool) -> np.ndarray:
    """Return the image (H, W, B) or the volume (D, H, W, B), from 0 to 255."""
    pixels = read_array(path) if is_volume or path.suffix.lower() in ARRAY_SUFFIXES else read_image(path).pixels
    try:
        return prepare_guide(pixels, is_volume)
    except SegcrfError as error:
        raise SegcrfError(f"{path}: {error}") from None

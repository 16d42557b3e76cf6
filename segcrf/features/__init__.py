"""Dense local descriptors, and their quantization to visual words.

Descriptors are computed on the word grid, which has one point for every `WORD_STRIDE` × `WORD_STRIDE` pixels. A
feature's `prepare` function filters an image once, and returns a descriptor function. That function maps flat indices
into the word grid, int64 (P,), to descriptors, float32 (P, D). Callers request about a thousand points at a time, so
the descriptors of a whole image are never in memory together.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from segcrf.features.lbp import prepare_lbp
from segcrf.features.patch import prepare_patch
from segcrf.features.sift import prepare_color_sift, prepare_sift
from segcrf.features.texton import prepare_texton
from segcrf.imaging.tile_image import TileImage

DESCRIPTOR_RADIUS = 16
"""The maximum distance in pixels between a point and any pixel that its descriptor depends on."""


class Feature(NamedTuple):
    """A kind of descriptor, and the `metric` by which its codebook compares descriptors.

    - "euclidean": Euclidean distance.
    - "standardized": Euclidean distance after dividing each dimension by its standard deviation.
    - "whitened_cosine": cosine similarity after PCA whitening.
    """

    prepare: Callable[[TileImage], Callable[[np.ndarray], np.ndarray]]
    metric: Literal["euclidean", "standardized", "whitened_cosine"] = "euclidean"


FEATURES = {
    "texton": Feature(prepare_texton, "standardized"),
    "sift": Feature(prepare_sift),
    "colour_sift": Feature(prepare_color_sift),
    "lbp": Feature(prepare_lbp),
    "patch": Feature(prepare_patch, "whitened_cosine"),
}
"""The features by their names in the setting `features.names`."""

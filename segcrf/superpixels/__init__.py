"""Superpixel methods, which partition an image into small regions of similar color.

A method takes a `TileImage` and numeric parameters, whose names are its config keys. It returns each pixel's region
index as int32 (H, W), numbered consecutively from 0.
"""

from collections.abc import Callable

import numpy as np

from segcrf.superpixels.kmeans import segment_kmeans
from segcrf.superpixels.meanshift import segment_meanshift

SUPERPIXEL_METHODS: dict[str, Callable[..., np.ndarray]] = {"kmeans": segment_kmeans, "meanshift": segment_meanshift}

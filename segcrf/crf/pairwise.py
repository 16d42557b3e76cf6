"""The filters of Krähenbühl and Koltun's two Gaussian kernels (Eq. 10), for images and volumes.

For pixels i and j with positions p and colors I::

    smoothness(i, j) = exp(-|(p_i - p_j) / sigma|² / 2)
    appearance(i, j) = exp(-|(p_i - p_j) / sigma|² / 2 - |(I_i - I_j) / color_sigma|² / 2)

`sigma` is in pixels, and is a scalar or has one value per spatial axis. `color_sigma` is in the image's units, and is a
scalar or has one value per channel. Both filters are normalized symmetrically: kernel(i, j) is divided by √(d_i · d_j),
where d_i = Σ_j kernel(i, j).
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from segcrf.crf.blocks import RUN_LENGTH, count_runs
from segcrf.crf.filters import Filter
from segcrf.crf.lattice import Lattice
from segcrf.crf.stencil import Stencil
from segcrf.kernels.simd import allocate_aligned
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup

_MAX_STENCIL_SIGMA = 1.45
"""The largest `sigma` that is convolved on the pixel grid. A stencil's cost rises with it, and a lattice's falls."""


def build_smoothness_filter(shape: tuple[int, ...], sigma: ArrayLike, threads: ThreadGroup = SINGLE_THREAD) -> Filter:
    """Build the smoothness kernel's filter for a pixel grid of `shape`."""
    sigmas = np.broadcast_to(sigma, len(shape))
    if sigmas.max() <= _MAX_STENCIL_SIGMA:
        return Stencil(shape, sigmas.tolist(), threads)
    image_without_channels = np.empty((*shape, 0))
    return build_appearance_filter(image_without_channels, sigma, 1, threads)


def build_appearance_filter(
    image: np.ndarray, sigma: ArrayLike, color_sigma: ArrayLike, threads: ThreadGroup = SINGLE_THREAD
) -> Filter:
    """Build the appearance (bilateral) kernel's filter for `image` (*shape, C), which has C channels of any dtype."""
    features = list_image_features(image, sigma, color_sigma)
    return build_lattice(features, image.shape[:-1], threads).normalize_weights()


def list_image_features(image: np.ndarray, sigma: ArrayLike, color_sigma: ArrayLike) -> list[tuple[np.ndarray, float]]:
    """List the coordinates and channels of `image` (*shape, C) as (values that broadcast to `shape`, sigma) pairs.

    The coordinates come first, in reverse axis order (x before y). The order of the features determines the positions
    of the lattice's vertices, and this one matches pydensecrf.
    """
    *shape, channel_count = image.shape
    coordinates = np.indices(shape, np.float32, sparse=True)
    channels = np.moveaxis(image, -1, 0)
    position_features = list(zip(coordinates, np.broadcast_to(sigma, len(shape)), strict=True))
    color_features = list(zip(channels, np.broadcast_to(color_sigma, channel_count), strict=True))
    return position_features[::-1] + color_features


def build_lattice(
    features: list[tuple[np.ndarray, float]], shape: tuple[int, ...], threads: ThreadGroup = SINGLE_THREAD
) -> Lattice:
    """Build an unnormalized lattice from `features`, which are (values that broadcast to `shape`, sigma) pairs."""
    pixel_count = math.prod(shape)
    scaled_features = allocate_aligned((len(features), count_runs(pixel_count), RUN_LENGTH))

    def scale_feature(index: int) -> None:
        values, sigma = features[index]
        padded = scaled_features[index].ravel()
        target = padded[:pixel_count].reshape(shape)
        if values.size < pixel_count:  # a coordinate, which is cheaper to scale before it is broadcast
            target[...] = values / np.float32(sigma)
        else:
            np.multiply(values, np.float32(1 / sigma), out=target, casting="unsafe")
        padded[pixel_count:] = padded[pixel_count - 1]  # so that the padding creates no vertices

    threads.map(scale_feature, range(len(features)))
    return Lattice(scaled_features, pixel_count, threads)

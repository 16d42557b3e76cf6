"""The network's inputs for ``network.context = "filters"``: filter responses at a pixel, and their means around it.

These are about 130 channels, where the word histograms of `network_inputs.py` are thousands. With a few strokes they
are as accurate, and many times cheaper.
"""

import cv2
import numpy as np

from segcrf.features.filter_bank import (
    DIRECTIONAL_RESPONSES,
    SCALE_COUNT,
    STRUCTURE_RESPONSE_COUNT,
    apply_filter_bank,
    pool_to_word_grid,
)
from segcrf.features.lines import LINE_RESPONSE_COUNT, compute_line_responses
from segcrf.imaging.feature_maps import FeatureMap, round_to_uint8
from segcrf.imaging.grid import CELL_SIZE, WORD_STRIDE
from segcrf.imaging.tile_image import TileImage

_COLOR_NOISE_SIGMA = 6
"""On the scale from 0 to 255."""

_MEAN_GRID_STEP = 8
_MEAN_SIGMAS = (0.8, 2.5)
"""The widths of the Gaussian windows that the responses are averaged over, in steps of `_MEAN_GRID_STEP` pixels."""


def compute_filter_inputs(tile_image: TileImage, position_planes: list[np.ndarray]) -> list[FeatureMap]:
    """Return four input groups: the two fine scales, the two coarse scales, and the means over two windows.

    The first group is on the word grid (h, w), and ends with the line responses and the uint8 `position_planes` (h, w).
    """
    band_count = tile_image.pixels.shape[2]
    scale_size = band_count + STRUCTURE_RESPONSE_COUNT
    planes = [round_to_uint8(response) for response in apply_filter_bank(tile_image)]
    line_responses = compute_line_responses(pool_to_word_grid(tile_image.lightness))
    fine_planes = [*planes[: 2 * scale_size], *map(round_to_uint8, line_responses)]
    coarse_planes = [_reduce_plane(plane, CELL_SIZE) for plane in planes[2 * scale_size :]]
    groups = [_stack_planes(fine_planes + position_planes, WORD_STRIDE), _stack_planes(coarse_planes, CELL_SIZE)]

    # A color plane has nearly the same mean at every scale, so only the first scale's is kept.
    distinct_planes = [
        plane for index, plane in enumerate(planes) if index < band_count or index % scale_size >= band_count
    ]
    block_means = [_reduce_plane(plane, _MEAN_GRID_STEP) for plane in distinct_planes]
    for sigma in _MEAN_SIGMAS:
        groups.append(_stack_planes([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in block_means], _MEAN_GRID_STEP))
    return groups


def find_upright_channels(band_count: int, position_count: int) -> np.ndarray:
    """Return bool (D,): the channels of `compute_filter_inputs` that depend on position or direction."""
    colors = [False] * band_count
    structure = [index in DIRECTIONAL_RESPONSES for index in range(STRUCTURE_RESPONSE_COUNT)]
    two_scales = 2 * (colors + structure)
    first_group = two_scales + [False] * LINE_RESPONSE_COUNT + [True] * position_count
    return np.array(first_group + two_scales + len(_MEAN_SIGMAS) * (colors + SCALE_COUNT * structure))


def add_color_noise(groups: list[np.ndarray], band_count: int, rng: np.random.Generator) -> None:
    """Shift each sample's colors in place, in the `groups` of `compute_filter_inputs`, each uint8 (P, D).

    A few images differ slightly in exposure, and the network would otherwise learn that as a difference of classes.
    """
    shifts = rng.normal(0, _COLOR_NOISE_SIGMA, (len(groups[0]), band_count))
    scale_size = band_count + STRUCTURE_RESPONSE_COUNT
    starts_by_group = [(0, scale_size), (0, scale_size), *[(0,)] * len(_MEAN_SIGMAS)]
    for group, starts in zip(groups, starts_by_group, strict=False):
        for start in starts:
            colors = group[:, start : start + band_count]
            colors[...] = round_to_uint8(colors + shifts)


def _reduce_plane(plane: np.ndarray, step: int) -> np.ndarray:
    """Average a uint8 `plane` (h, w) of the word grid over squares of `step` pixels."""
    factor = step // WORD_STRIDE
    padded = cv2.copyMakeBorder(plane, 0, -plane.shape[0] % factor, 0, -plane.shape[1] % factor, cv2.BORDER_REPLICATE)
    return cv2.resize(padded, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def _stack_planes(planes: list[np.ndarray], step: int) -> FeatureMap:
    """Interleave D uint8 `planes` (h, w), whose points are `step` pixels apart, into (h, w, D)."""
    channels = np.stack(planes)
    return FeatureMap(cv2.transpose(channels.reshape(len(planes), -1)).reshape(*channels.shape[1:], -1), (step, step))

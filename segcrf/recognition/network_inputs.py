"""The network's inputs: filter responses at a pixel, and visual-word histograms of its surroundings at several scales.

The inputs come in groups. Each is a uint8 feature map that is stored at its own resolution:

1. Local features, on the word grid (one point for every `WORD_STRIDE` pixels along each axis).
2. Word histograms of small blocks, on the fine grid.
3. Without a backbone: word histograms of large windows, on the coarse grid, and of superpixels.
4. With a backbone: its features, on its grid of patches.
5. For a slice of a volume: the intensities around it, from `features/depth.py`.

With ``network.context = "filters"``, the groups of `filter_inputs.py` replace the first three.

In shapes, F is the number of word maps, V the number of words in each map's vocabulary and D a group's channel count.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from segcrf.config import ModelConfig
from segcrf.features.backbone import LAYER_DEPTH_FRACTIONS
from segcrf.features.filter_bank import apply_filter_bank, pool_color_planes
from segcrf.imaging.class_maps import apply_in_place
from segcrf.imaging.feature_maps import FeatureMap, RegionFeatureMap, round_to_uint8
from segcrf.imaging.grid import WORD_STRIDE
from segcrf.kernels.jit import compile_kernel
from segcrf.recognition.filter_inputs import compute_filter_inputs
from segcrf.recognition.histograms import count_region_words
from segcrf.recognition.tile_features import TileFeatures
from segcrf.superpixels.pooling import compute_region_means

type InputGroup = FeatureMap | RegionFeatureMap

FINE_GRID_STEP = 8
"""Pixels between the histograms of the fine grid."""
COARSE_GRID_STEP = 32
"""Pixels between the histograms of the coarse grid."""

_EMBEDDING_WINDOW_SIZE = 7
"""The side, in patches, of the window over which the backbone's last layer is averaged."""
_HISTOGRAM_SCALE = 400
"""Scales the square root of a word's frequency to uint8. Frequencies above (255 / 400)² = 0.41 saturate."""
_LOG_SIZE_SCALE = 22
"""Scales the logarithm of a superpixel's area or coordinate variance to uint8."""


def compute_network_inputs(features: TileFeatures, config: ModelConfig) -> list[InputGroup]:
    """Return a tile's input groups, in the order of the module's docstring. A trained network depends on that order."""
    if "network inputs" not in features.cache:
        assert config.network is not None
        groups: Sequence[InputGroup]
        if config.network.context == "filters":
            groups = compute_filter_inputs(features.tile_image, _compute_position_planes(features, config))
        else:
            groups = _compute_word_inputs(features, config)
        features.cache["network inputs"] = [*groups, *compute_fixed_inputs(features)]
    return features.cache["network inputs"]


def _compute_word_inputs(features: TileFeatures, config: ModelConfig) -> list[InputGroup]:
    """Return the groups 1 to 3 of the module's docstring."""
    top, left = _get_grid_offset(features, FINE_GRID_STEP)
    finest_octave_words = features.words[0, : len(config.features.names)]
    block_counts = _count_block_words(finest_octave_words, config.features.words, FINE_GRID_STEP, top, left)
    groups: list[InputGroup] = [
        FeatureMap(_compute_local_features(features, config), (WORD_STRIDE, WORD_STRIDE)),
        FeatureMap(_encode_sqrt_histograms(block_counts), (FINE_GRID_STEP, FINE_GRID_STEP), (top, left)),
    ]
    if not config.backbone:
        groups.extend(_compute_context_histograms(features, config))
    return groups


def get_input_gains(config: ModelConfig) -> tuple[float, float]:
    """Return the factors for the first two input groups after standardization. All other groups have factor 1.

    The local features are amplified because they have few channels. With a backbone, the histograms only help to
    localize boundaries: the network overfits if they have a larger factor or cover larger windows.
    """
    if config.network and config.network.context == "filters":
        return 1.0, 0.5
    local_gain = 2.0
    histogram_gain = 0.3 if config.backbone else 1.0
    return local_gain, histogram_gain


def compute_fixed_inputs(features: TileFeatures) -> list[FeatureMap]:
    """Return the groups that do not come from the tile's own pixels, so that augmentation leaves them as they are."""
    depth_inputs = [] if features.depth is None else [features.depth.intensities]
    return [*_compute_embedding_inputs(features), *depth_inputs]


def _compute_embedding_inputs(features: TileFeatures) -> list[FeatureMap]:
    """Return one input group for each of `LAYER_DEPTH_FRACTIONS`, then one for the last layer's local mean.

    The list is empty if `features` has no embedding.
    """
    if features.embedding is None:
        return []
    layers = np.array_split(features.embedding.values, len(LAYER_DEPTH_FRACTIONS), axis=2)
    last_layer = layers[0]  # DEPTHS is in descending order
    local_mean = round_to_uint8(_apply_box_filter(last_layer, _EMBEDDING_WINDOW_SIZE, cv2.BORDER_REFLECT))
    return [replace(features.embedding, values=np.ascontiguousarray(values)) for values in (*layers, local_mean)]


def _get_grid_offset(features: TileFeatures, step: int) -> tuple[int, int]:
    """Return how many pixels above and left of the tile its first block starts, so that all tiles use one grid."""
    origin_y, origin_x = features.tile_image.tile.origin
    return origin_y % step, origin_x % step


def _compute_context_histograms(features: TileFeatures, config: ModelConfig) -> list[InputGroup]:
    """Return five groups of word histograms that describe a pixel's wider context.

    They cover a window of about 50 pixels around the pixel, the windows one coarse step above and below it, the
    window that extends `config.reach` pixels to each side, and the pixel's superpixel at the first level.
    """
    words = features.words[0]
    vocabulary_size = config.features.words
    top, left = _get_grid_offset(features, COARSE_GRID_STEP)

    window_counts = _count_block_words(words, vocabulary_size, COARSE_GRID_STEP // 2, top, left)
    for axis in (0, 1):
        window_counts = _downsample_counts(window_counts, axis)
    reach_window_size = 2 * (config.reach // COARSE_GRID_STEP) - 1
    reach_counts = _apply_box_filter(window_counts, reach_window_size, cv2.BORDER_CONSTANT)

    centered = _encode_sqrt_histograms(window_counts)
    rows = np.arange(len(centered))
    finest_octave_channels = slice(len(config.features.names) * vocabulary_size)
    above = centered[np.maximum(rows - 1, 0), :, finest_octave_channels]
    below = centered[np.minimum(rows + 1, rows[-1]), :, finest_octave_channels]
    groups: list[InputGroup] = [
        FeatureMap(histograms, (COARSE_GRID_STEP, COARSE_GRID_STEP), (top, left))
        for histograms in (centered, above, below, _encode_sqrt_histograms(reach_counts))
    ]

    regions = features.regions[0]
    region_word_counts = count_region_words(words, vocabulary_size, regions, features.region_counts[0])
    groups.append(RegionFeatureMap(_encode_sqrt_histograms(region_word_counts), regions))
    return groups


def _count_block_words(words: np.ndarray, vocabulary_size: int, block_size: int, top: int, left: int) -> np.ndarray:
    """Count `words`, uint8 (F, h, w), in square blocks of `block_size` pixels: uint8 (rows, columns, F, V).

    The first block starts `top` pixels above the tile and `left` pixels to its left.
    """
    block_rows = (WORD_STRIDE * np.arange(words.shape[1]) + top) // block_size
    block_columns = (WORD_STRIDE * np.arange(words.shape[2]) + left) // block_size
    counts = np.zeros((block_rows[-1] + 1, block_columns[-1] + 1, len(words), vocabulary_size), np.uint8)
    _accumulate_block_counts(words, block_rows, block_columns, counts)
    return counts


@compile_kernel
def _accumulate_block_counts(
    words: np.ndarray, block_rows: np.ndarray, block_columns: np.ndarray, counts: np.ndarray
) -> None:
    """Add the words at each grid point (y, x) to ``counts[block_rows[y], block_columns[x]]``, uint8 (F, V)."""
    for y in range(len(block_rows)):
        for x in range(len(block_columns)):
            block_counts = counts[block_rows[y], block_columns[x]]
            for map_index in range(len(words)):
                block_counts[map_index, words[map_index, y, x]] += 1


def _downsample_counts(counts: np.ndarray, axis: int) -> np.ndarray:
    """Filter integer `counts` along `axis` with the kernel [1, 3, 3, 1], zero padding and stride 2. Return uint16."""
    source = counts.swapaxes(0, axis)
    result = np.uint16(3) * source[::2]
    result[: len(source) // 2] += np.uint16(3) * source[1::2]
    result[1:] += source[1:-1:2]
    result[:-1] += source[2::2]
    return result.swapaxes(0, axis)


def _apply_box_filter(values: np.ndarray, window_size: int, border_type: int) -> np.ndarray:
    """Return the means of `values` (h, w, ...) over square windows, as float32 of the same shape."""
    # OpenCV limits the channel count, so each axis in turn is filtered as the rows of a single-channel image.
    for _ in range(2):
        means = cv2.boxFilter(values.reshape(len(values), -1), cv2.CV_32F, (1, window_size), borderType=border_type)
        values = means.reshape(values.shape).swapaxes(0, 1)
    return np.ascontiguousarray(values)


def _encode_sqrt_histograms(counts: np.ndarray) -> np.ndarray:
    """Return the square roots of the normalized histograms `counts` (..., F, V) as uint8 (..., F * V).

    This overwrites `counts`.
    """

    def encode_chunk(chunk: np.ndarray) -> np.ndarray:
        # Every word map has the same total, so the first one normalizes all of them.
        totals = chunk[..., :1, :].sum(axis=-1, keepdims=True, dtype=np.float32)
        frequencies = chunk * (_HISTOGRAM_SCALE**2 / np.maximum(totals, 1e-3))
        np.abs(frequencies, out=frequencies)  # a box filter's rounding error may be negative
        return round_to_uint8(np.sqrt(frequencies, out=frequencies))

    encoded = apply_in_place(encode_chunk, counts).astype(np.uint8, copy=False)
    return encoded.reshape(*counts.shape[:-2], -1)


def _get_position_range(config: ModelConfig) -> int:
    return 255 if config.network and config.network.location else 0


def _get_position_scales(features: TileFeatures, config: ModelConfig) -> list[float]:
    """Return the factors from an image's y and x to the range of uint8."""
    return [_get_position_range(config) / length for length in features.tile_image.tile.image_shape]


def _compute_position_planes(features: TileFeatures, config: ModelConfig) -> list[np.ndarray]:
    """Return the y and the x of each point of the word grid in the whole image, and a slice's z: uint8 (h, w) each."""
    tile = features.tile_image.tile
    coordinates = [
        round_to_uint8((np.arange(0, length, WORD_STRIDE, dtype=np.float32) + start) * scale)
        for start, length, scale in zip(tile.origin, tile.shape, _get_position_scales(features, config), strict=True)
    ]
    planes = list(np.meshgrid(*coordinates, indexing="ij"))
    if features.depth is not None:
        planes.append(np.full_like(planes[0], round(features.depth.position * _get_position_range(config))))
    return planes


def _compute_local_features(features: TileFeatures, config: ModelConfig) -> np.ndarray:
    """Return the first input group's values, uint8 (h, w, D), on the word grid.

    The channels are the filter bank's responses, the point's y and x in the whole image, and for each superpixel level
    the superpixel's mean color, mean y, log area, and log variances of y and x. Positions are 0 unless
    `config.network.location` is set.
    """
    tile_image = features.tile_image
    origin_y, _ = tile_image.tile.origin
    y_scale, _ = _get_position_scales(features, config)
    ys, xs = np.meshgrid(
        np.arange(0, tile_image.shape[0], WORD_STRIDE, dtype=np.float32),
        np.arange(0, tile_image.shape[1], WORD_STRIDE, dtype=np.float32),
        indexing="ij",
    )

    planes = [round_to_uint8(response) for response in apply_filter_bank(tile_image)]
    planes.extend(_compute_position_planes(features, config))
    channel_blocks = [np.stack(planes).transpose(1, 2, 0)]
    del planes  # lowers the peak memory

    moments = np.stack([ys, xs, ys * ys, xs * xs, *pool_color_planes(tile_image)], axis=-1)
    grid_regions = features.regions[:, ::WORD_STRIDE, ::WORD_STRIDE]
    for regions, region_count in zip(grid_regions, features.region_counts, strict=True):
        means, areas = compute_region_means(moments, regions, region_count)
        centroids, mean_squares, mean_colors = np.split(means, [2, 4], axis=1)
        variances = np.abs(mean_squares - centroids**2)
        log_sizes = np.log1p(np.column_stack([areas, variances]))
        image_ys = (centroids[:, 0] + origin_y) * y_scale
        descriptors = np.column_stack([mean_colors, image_ys, _LOG_SIZE_SCALE * log_sizes])
        channel_blocks.append(round_to_uint8(descriptors).take(regions, axis=0))
    return np.concatenate(channel_blocks, axis=-1)

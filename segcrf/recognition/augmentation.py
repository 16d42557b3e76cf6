"""Geometric augmentation for training the network: mirroring and random rescaling of a tile.

The views keep their colors, because color may be all that distinguishes two classes.
"""

import cv2
import numpy as np

from segcrf.config import ModelConfig
from segcrf.features.codebook import Codebook
from segcrf.imaging.grid import CELL_SIZE
from segcrf.recognition.network_inputs import compute_fixed_inputs, compute_network_inputs
from segcrf.recognition.tile_features import TileFeatures, compute_view_words

_MAX_AXIS_EXPONENT = 0.3
"""Beyond the scale that both axes have in common, each is scaled by up to `network.stretch` to this power."""


def compute_augmented_inputs(
    features: TileFeatures,
    pixel_indices: np.ndarray,
    view_index: int,
    config: ModelConfig,
    codebooks: dict[str, Codebook],
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return the network's inputs at P pixels of an augmented view of a tile: uint8 (P, D) for each input group.

    `pixel_indices` (P,) are flat indices into the original tile. View 0 is that tile. Every other view is rescaled at
    random, and those with an odd `view_index` are also mirrored if `config.features.mirror` is set.
    """
    assert config.network
    tile_image = features.tile_image
    regions = features.regions
    ys, xs = np.divmod(pixel_indices, tile_image.shape[1])
    if view_index == 0:
        return [group.sample_pixels(ys, xs) for group in compute_network_inputs(features, config)]

    # The backbone is too slow to run on every view, so its features come from the original tile, as other slices' do.
    fixed_inputs = [group.sample_pixels(ys, xs) for group in compute_fixed_inputs(features)]

    if view_index % 2 and config.features.mirror:
        tile_image = tile_image.flip_horizontally()
        regions = regions[..., ::-1]
        xs = tile_image.shape[1] - 1 - xs

    height, width = _draw_view_shape(tile_image.shape, config.network.stretch, rng)
    ys = _rescale_coordinates(ys, tile_image.shape[0], height)
    xs = _rescale_coordinates(xs, tile_image.shape[1], width)
    tile_image = tile_image.resize_to_shape((height, width))
    regions = np.stack([cv2.resize(level, (width, height), interpolation=cv2.INTER_NEAREST_EXACT) for level in regions])

    view_features = TileFeatures(
        tile_image, compute_view_words(tile_image, config, codebooks), regions, depth=features.depth
    )
    view_groups = compute_network_inputs(view_features, config)
    if features.depth is not None:  # the view needs the slice's position, but not its intensities
        view_groups = view_groups[:-1]
    return [group.sample_pixels(ys, xs) for group in view_groups] + fixed_inputs


def _draw_view_shape(shape: tuple[int, int], stretch: float, rng: np.random.Generator) -> tuple[int, int]:
    """Return `shape` scaled by random powers of `stretch`, and rounded to positive multiples of `CELL_SIZE`."""
    common_exponent = rng.uniform(-1, 1)
    axis_exponents = rng.uniform(-_MAX_AXIS_EXPONENT, _MAX_AXIS_EXPONENT, 2)
    scale_factors = stretch ** (common_exponent + axis_exponents)
    cell_counts = np.maximum(np.rint(scale_factors * shape / CELL_SIZE), 1).astype(int)
    height, width = (CELL_SIZE * cell_counts).tolist()
    return height, width


def _rescale_coordinates(coordinates: np.ndarray, old_length: int, new_length: int) -> np.ndarray:
    """Map pixel `coordinates` (P,) to float64 (P,) on an axis that is resized from `old_length` to `new_length`."""
    return np.clip((coordinates + 0.5) * new_length / old_length - 0.5, 0, new_length - 1)

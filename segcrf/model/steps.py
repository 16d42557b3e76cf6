"""The per-image steps that the stages and `Model.predict` share."""

import inspect
from functools import partial

import numpy as np

from segcrf.config import ModelConfig
from segcrf.crf.coherency import compute_coherency
from segcrf.features import FEATURES
from segcrf.features.backbone import embed_image
from segcrf.features.codebook import Codebook
from segcrf.features.depth import DepthContext, compute_neighbor_weights, compute_offset_intensities
from segcrf.imaging.feature_maps import FeatureMap
from segcrf.imaging.grid import CELL_SIZE, get_grid_shape
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.io.planes import Plane
from segcrf.model.preprocessor import Preprocessor, resize_bands
from segcrf.model.supplied import SuppliedMaps
from segcrf.recognition.tile_features import TileFeatures, compute_view_words
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.parallel import map_in_parallel
from segcrf.superpixels import SUPERPIXEL_METHODS


def check_model_config(config: ModelConfig) -> None:
    """Raise an error for a feature or superpixel method that does not exist."""
    names = config.features.names
    if set(names) - set(FEATURES) or len(set(names)) < len(names):
        raise SegcrfError(
            f"Invalid setting features.names = {names}. Choose from {', '.join(FEATURES)}, each at most once."
        )
    for level in config.superpixels.levels:
        if level.method not in SUPERPIXEL_METHODS:
            raise SegcrfError(
                f"Invalid setting superpixels.levels: there is no method {level.method!r}. "
                f"Choose from {format_list(SUPERPIXEL_METHODS)}."
            )
        _, *parameters = inspect.signature(SUPERPIXEL_METHODS[level.method]).parameters
        if set(level.parameters) != set(parameters):
            raise SegcrfError(f"Invalid setting superpixels.levels: {level.method} takes {format_list(parameters)}.")


def compute_superpixels(tile_image: TileImage, config: ModelConfig, supplied: SuppliedMaps) -> np.ndarray:
    """Return the superpixels of all K levels, int32 (K, H, W), with each level numbered from 0.

    The tile's `supplied` label maps, if it has any, replace the configured levels.
    """
    if supplied.label_maps is not None:
        return supplied.label_maps
    levels = config.superpixels.levels
    return np.stack([SUPERPIXEL_METHODS[level.method](tile_image, **level.parameters) for level in levels])


def compute_embedding(resized: np.ndarray, config: ModelConfig) -> FeatureMap | None:
    """Return the backbone's features for a whole `resized` image (H, W, B), or None without a backbone."""
    if config.backbone is None:
        return None
    values = embed_image(config.backbone, resized.shape, partial(Preprocessor.from_config(config).crop_pixels, resized))
    return FeatureMap(values, (resized.shape[0] / values.shape[0], resized.shape[1] / values.shape[1]))


def crop_embedding(embedding: FeatureMap | None, tile_image: TileImage) -> FeatureMap | None:
    return None if embedding is None else embedding.crop_window(tile_image.tile.origin, tile_image.shape)


def compute_depth_context(plane: Plane | None, pixels: np.ndarray, config: ModelConfig) -> DepthContext | None:
    """Return what surrounds the `plane` with these `pixels` (H, W, B), or None if the model does not use Z.

    An image that is no plane of a volume serves as its own neighbors.
    """
    if config.network is None or not config.network.depth:
        return None
    preprocessor = Preprocessor.from_config(config)
    grid_shape = get_grid_shape(preprocessor.get_resized_shape(pixels.shape), CELL_SIZE)

    def read_slice(offset: int) -> np.ndarray:
        neighbor = pixels if plane is None else plane.get_neighbor(offset).read_image().pixels
        cells = resize_bands(neighbor[..., : max(preprocessor.band_counts)], grid_shape)
        return preprocessor.crop_pixels(cells, Tile.from_shape(grid_shape).core)

    if plane is None or plane.volume.depth_count == 1:
        return DepthContext(0.5, compute_offset_intensities(read_slice, 1))
    z_spacing, *plane_spacing = plane.volume.geometry.spacing or (1, 1, 1)
    slice_distance = z_spacing / float(np.mean(plane_spacing))
    position = (plane.depth_index + 0.5) / plane.volume.depth_count
    neighbors = [
        (plane.get_neighbor(offset), weight) for offset, weight in compute_neighbor_weights(slice_distance).items()
    ]
    return DepthContext(position, compute_offset_intensities(read_slice, preprocessor.zoom * slice_distance), neighbors)


def crop_depth_context(depth: DepthContext | None, tile_image: TileImage) -> DepthContext | None:
    if depth is None:
        return None
    return depth._replace(intensities=depth.intensities.crop_window(tile_image.tile.origin, tile_image.shape))


def extract_tile_features(
    tile_image: TileImage,
    config: ModelConfig,
    codebooks: dict[str, Codebook],
    embedding: FeatureMap | None,
    depth: DepthContext | None,
    supplied: SuppliedMaps,
    jobs: int = 1,
) -> TileFeatures:
    """Compute a tile's visual words and superpixels, concurrently if `jobs` is above 1."""
    steps = (
        partial(compute_view_words, tile_image, config, codebooks),
        partial(compute_superpixels, tile_image, config, supplied),
    )
    words, regions = map_in_parallel(lambda step: step(), steps, jobs)
    return TileFeatures(
        tile_image,
        words,
        regions,
        crop_embedding(embedding, tile_image),
        supplied.probabilities,
        crop_depth_context(depth, tile_image),
    )


def compute_coherency_levels(words: np.ndarray, regions: np.ndarray, dissimilarity: np.ndarray) -> np.ndarray:
    """Return Eq. 5 at every level, float32 (K, H, W).

    `words` is uint8 (F, h, w), `regions` int32 (K, H, W) and `dissimilarity` float32 (F, V, V).
    """
    return np.stack([compute_coherency(words, level, dissimilarity) for level in regions])

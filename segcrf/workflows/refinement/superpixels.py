"""Superpixels for scores that come without a recognizer or a codebook."""

import numpy as np

from segcrf.crf.inputs import Superpixels
from segcrf.imaging.class_maps import compute_scaled_logs
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.superpixels.kmeans import segment_kmeans
from segcrf.superpixels.meanshift import segment_meanshift
from segcrf.superpixels.pooling import compute_region_means


def pool_over_superpixels(
    guide: np.ndarray, probabilities: np.ndarray, superpixel_size: float, label_maps: np.ndarray | None = None
) -> Superpixels:
    """Segment `guide` (H, W, B) at three levels, and average the float32 `probabilities` (N, L) in each superpixel.

    `label_maps`, int32 (K, H, W) from `convert_label_maps`, replace the three levels. Eq. 5 needs visual words.
    Instead, a pixel's coherency decreases with its distance from its superpixel's mean color.
    """
    image = TileImage(np.ascontiguousarray(guide, np.float32), Tile.from_shape((guide.shape[0], guide.shape[1])))
    levels = _segment_image(image, superpixel_size) if label_maps is None else list(label_maps)
    colors = np.moveaxis(image.color_planes, 0, -1)
    regions = []
    coherency = []
    level_offset = 0
    for level in levels:
        region_count = int(level.max()) + 1
        regions.append(level + level_offset)
        level_offset += region_count
        distances = np.square(colors - compute_region_means(colors, level, region_count)[0][level]).sum(axis=2)
        similarities = 1 / (1 + distances / (_broadcast_region_mean(distances, level) + 1))
        coherency.append(similarities / _broadcast_region_mean(similarities, level))
    all_regions = np.array(regions, np.uint32)
    return Superpixels(all_regions, pool_scores(probabilities, all_regions), np.array(coherency))


def pool_scores(probabilities: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the logarithm, float32 (S, L), of the mean `probabilities` (N, L) in each of `Superpixels.regions`."""
    levels = [(level - level.min()).view(np.int32) for level in regions]
    means = [compute_region_means(probabilities, level, int(level.max()) + 1)[0] for level in levels]
    return compute_scaled_logs(np.vstack(means), 1)


def _segment_image(image: TileImage, superpixel_size: float) -> list[np.ndarray]:
    """Return three levels of region indices, each int32 (H, W)."""
    return [
        segment_kmeans(image, superpixel_size),
        segment_kmeans(image, 2 * superpixel_size),
        segment_meanshift(image, 7, 9.5),
    ]


def _broadcast_region_mean(values: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return, at each pixel, the mean of float32 `values` (H, W) over its region in int32 `regions` (H, W)."""
    return compute_region_means(values[..., None], regions, int(regions.max()) + 1)[0][regions, 0]

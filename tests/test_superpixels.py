"""Mean shift, k-means superpixels and connected regions."""

import numpy as np
import pytest
from scipy import ndimage
from support import create_tile_image

from segcrf.superpixels.kmeans import segment_kmeans
from segcrf.superpixels.meanshift import CONVERGENCE_THRESHOLD, MAX_ITERATIONS, find_modes, segment_meanshift
from segcrf.superpixels.regions import label_connected_regions

pytestmark = pytest.mark.kernels


def generate_disk_image(seed, band_count):
    """Return a noisy image of a light disk on a dark background, and the disk's mask."""
    rng = np.random.default_rng(seed)
    disk_mask = np.hypot(*(np.indices((60, 76)) - rng.uniform(25, 35, (2, 1, 1)))) < 19
    pixels = np.where(disk_mask[..., None], 200, 50) + rng.normal(0, 3, (60, 76, band_count))
    return create_tile_image(pixels), disk_mask


def find_mode_naively(point, points):
    """Run mean shift from `point` over `points` (N, 2 + B), which are y, x and color in units of the window's radii."""
    for _ in range(MAX_ITERATIONS):
        squared_offsets = np.square(points - point)
        in_window = (squared_offsets[:, :2].sum(axis=1) <= 1 + 1e-9) & (squared_offsets[:, 2:].sum(axis=1) < 1)
        mean = points[in_window].mean(axis=0)
        squared_shift = np.square(mean - point).sum()
        point = mean
        if squared_shift < CONVERGENCE_THRESHOLD:
            break
    return point


@pytest.mark.parametrize(("radius", "band_count"), [(3, 3), (7, 1), (10, 5)])
def test_mean_shift_matches_naive_iteration(radius, band_count):
    bandwidth = 12
    planes = np.random.default_rng(radius).uniform(0, 20, (band_count, 14, 25)).astype(np.float32)
    points = np.vstack([np.indices((14, 25)).reshape(2, -1) / radius, planes.reshape(band_count, -1) / bandwidth]).T
    expected = [bandwidth * find_mode_naively(point, points)[2:] for point in points]
    errors = np.abs(find_modes(planes, radius, bandwidth).reshape(-1, band_count) - expected).max(axis=1)
    assert np.mean(errors < 1e-3) > 0.97  # rounding decides the few neighbors that lie exactly on a window's boundary


@pytest.mark.parametrize("band_count", [1, 3, 5])
def test_superpixels_do_not_cross_strong_edge(band_count):
    image, disk_mask = generate_disk_image(band_count, band_count)
    kmeans_regions = segment_kmeans(image, spacing=15)
    meanshift_regions = segment_meanshift(image, radius=7, bandwidth=9)
    for regions, min_count, max_count in ((kmeans_regions, 15, 24), (meanshift_regions, 2, 2)):
        assert min_count <= regions.max() + 1 <= max_count
        assert np.bincount(regions.ravel()).all()
        assert not set(regions[disk_mask]) & set(regions[~disk_mask])


@pytest.mark.parametrize("seed", range(4))
def test_regions_are_connected_components_and_small_regions_are_merged(seed):
    values = np.random.default_rng(seed).integers(3, size=(20, 23))
    colors = values[..., None].astype(np.float32)
    components = label_connected_regions(colors, tolerance=0.5, min_area=1)
    merged = label_connected_regions(colors, tolerance=0.5, min_area=12)
    assert components.max() + 1 == sum(ndimage.label(values == value)[1] for value in range(3))
    assert np.bincount(merged.ravel()).min() >= 12
    assert all(ndimage.label(merged == region)[1] == 1 for region in range(merged.max() + 1))
    assert all(len(set(merged[components == component])) == 1 for component in range(components.max() + 1))

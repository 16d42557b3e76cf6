"""Descriptors against their formulas, and visual words against a direct nearest-center search."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from support import create_tile_image

from segcrf.features import FEATURES, codebook, filter_bank
from segcrf.features.codebook import compute_word_maps, learn_codebook, sample_descriptors
from segcrf.features.sift import CELL_SIZES, NORM_EPSILON, prepare_sift
from segcrf.workflows.synthetic_scenes import generate_scene

pytestmark = pytest.mark.kernels

IMAGE = create_tile_image(generate_scene(np.random.default_rng(0), (64, 72))[0])
GRID_HEIGHT = 32
GRID_WIDTH = 36
ALL_POINTS = np.arange(GRID_HEIGHT * GRID_WIDTH)
SAMPLE_POINT = 10 * GRID_WIDTH + 12
"""The point of the word grid whose 6×6 window covers rows 18 to 23 and columns 22 to 27."""


@pytest.mark.parametrize(
    ("feature_name", "rgb_size", "five_band_size"),
    [("texton", 17, 23), ("sift", 72, 72), ("colour_sift", 216, 360), ("lbp", 59, 59)],
)
def test_descriptors_have_documented_sizes(feature_name, rgb_size, five_band_size):
    five_band_image = create_tile_image(np.zeros((64, 72, 5)))
    for image, expected_size in ((IMAGE, rgb_size), (five_band_image, five_band_size)):
        descriptors = FEATURES[feature_name].prepare(image)(ALL_POINTS)
        assert descriptors.shape == (len(ALL_POINTS), expected_size)
        assert np.isfinite(descriptors).all()


def smooth_like_sobel(derivative, axis):
    return np.roll(derivative, 1, axis) / 4 + derivative / 2 + np.roll(derivative, -1, axis) / 4


@pytest.mark.parametrize(("y", "x"), [(14, 16), (14, 17), (15, 16), (15, 17)])
def test_sift_matches_naive_formula(y, x):
    dy, dx = np.gradient(IMAGE.lightness.astype(float))
    dx = smooth_like_sobel(dx, axis=0)
    dy = smooth_like_sobel(dy, axis=1)
    angles_to_bins = np.arctan2(dy, dx)[..., None] - np.arange(8) * np.pi / 4
    pixel_histograms = np.hypot(dx, dy)[..., None] * np.maximum(np.cos(angles_to_bins) - np.cos(np.pi / 4), 0)
    grid_histograms = pixel_histograms.reshape(GRID_HEIGHT, 2, GRID_WIDTH, 2, 8).sum(axis=(1, 3))
    stride = CELL_SIZES[y % 2 * 2 + x % 2] // 2
    cell_histograms = gaussian_filter(grid_histograms, 0.4 * stride, radius=stride - 1, axes=(0, 1))
    histogram = cell_histograms[y - stride : y + stride + 1 : stride, x - stride : x + stride + 1 : stride].ravel()
    expected = np.sqrt(histogram / (histogram.sum() + NORM_EPSILON))
    np.testing.assert_allclose(prepare_sift(IMAGE)(np.array([y * GRID_WIDTH + x]))[0], expected, atol=1e-3)


def test_lbp_counts_uniform_patterns_in_window():
    neighbor_offsets = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]
    patterns = []
    for y in range(18, 24):
        for x in range(22, 28):
            bits = [IMAGE.lightness[y + dy, x + dx] > IMAGE.lightness[y, x] for dy, dx in neighbor_offsets]
            transition_count = np.sum(bits != np.roll(bits, 1))
            patterns.append(str(bits) if transition_count <= 2 else "non-uniform")
    _, expected_counts = np.unique(patterns, return_counts=True)
    counts = len(patterns) * FEATURES["lbp"].prepare(IMAGE)(np.array([SAMPLE_POINT]))[0] ** 2
    np.testing.assert_allclose(np.sort(counts[counts > 0]), np.sort(expected_counts), rtol=1e-5)


def test_patch_matches_naive_formula():
    pixels = IMAGE.color_planes[:, 18:24, 22:28]
    centered = pixels - pixels.mean(axis=(1, 2), keepdims=True) * np.array([1, 0.8, 0.8])[:, None, None]
    expected = centered.ravel() / np.sqrt(np.mean(centered**2) + 4)
    np.testing.assert_allclose(FEATURES["patch"].prepare(IMAGE)(ALL_POINTS)[SAMPLE_POINT], expected, atol=1e-4)


@pytest.mark.parametrize("feature_name", [name for name in FEATURES if FEATURES[name].metric != "whitened_cosine"])
def test_descriptors_are_assigned_to_nearest_cluster_mean(feature_name):
    descriptors = FEATURES[feature_name].prepare(IMAGE)(ALL_POINTS)
    codebooks = {feature_name: learn_codebook(feature_name, descriptors, 6, np.random.default_rng(0))}
    words = compute_word_maps(IMAGE, codebooks).ravel()
    samples = descriptors / (descriptors.std(axis=0) if feature_name == "texton" else 1)
    cluster_means = np.array([samples[words == word].mean(axis=0) for word in range(6)])
    expected_words = np.linalg.norm(samples[:, None] - cluster_means, axis=2).argmin(axis=1)
    assert np.mean(words == expected_words) > 0.95  # k-means stops before it has fully converged


def test_second_octave_matches_words_of_downsampled_image():
    descriptors = FEATURES["patch"].prepare(IMAGE)(ALL_POINTS)
    codebooks = {"patch": learn_codebook("patch", descriptors, 6, np.random.default_rng(0))}
    downsampled_image = create_tile_image(IMAGE.pixels.reshape(GRID_HEIGHT, 2, GRID_WIDTH, 2, 3).mean(axis=(1, 3)))
    fine_words, coarse_words = compute_word_maps(IMAGE, codebooks, octaves=2)
    assert len(np.unique(fine_words)) == 6
    np.testing.assert_array_equal(coarse_words[1::2, ::2], compute_word_maps(downsampled_image, codebooks)[0])


def test_words_and_filter_responses_are_independent_of_subtile_size(monkeypatch):
    rng = np.random.default_rng(0)
    image = create_tile_image(generate_scene(rng, (140, 204))[0])
    codebooks = {name: learn_codebook(name, sample_descriptors(name, image, 999, rng), 40, rng) for name in FEATURES}
    expected_words = compute_word_maps(image, codebooks, octaves=2)
    expected_responses = list(filter_bank.apply_filter_bank(image))
    monkeypatch.setattr(codebook, "_SUBTILE_SIDE", 64)
    monkeypatch.setattr(filter_bank, "_SUBTILE_SIDE", 64)
    assert np.mean(compute_word_maps(image, codebooks, octaves=2) == expected_words) > 0.9999
    np.testing.assert_allclose(list(filter_bank.apply_filter_bank(image)), expected_responses, atol=0.3)


@pytest.mark.parametrize("feature_name", FEATURES)
@pytest.mark.parametrize("image_kind", ["low contrast", "grayscale", "one low-contrast band"])
def test_words_match_float64_assignment_in_low_variance_images(feature_name, image_kind):
    rng = np.random.default_rng(0)
    noise = gaussian_filter(rng.normal(size=(64, 72, 4)), (1.5, 1.5, 0)) * 5
    variation_by_kind = {
        "low contrast": 3 * noise[..., :3],
        "grayscale": 15 * noise[..., [0, 0, 0]],
        "one low-contrast band": noise * [15, 15, 15, 1],
    }
    image = create_tile_image(200 + variation_by_kind[image_kind])
    descriptors = FEATURES[feature_name].prepare(image)(ALL_POINTS)
    learned_codebook = learn_codebook(feature_name, descriptors, 30, rng)
    expected = (descriptors.astype(float) @ learned_codebook.directions + learned_codebook.offsets).argmax(axis=1)
    assert np.mean(compute_word_maps(image, {feature_name: learned_codebook}).ravel() == expected) > 0.99

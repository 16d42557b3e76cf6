"""The line responses, compared with a naive formula."""

import numpy as np
import pytest
from scipy.ndimage import correlate, gaussian_filter

from segcrf.features.lines import compute_line_responses, draw_lines

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("radius", [3, 8])
def test_lines_are_distinct_and_centered(radius):
    lines = draw_lines(radius)
    np.testing.assert_array_equal(lines, lines[:, ::-1, ::-1])
    assert len(np.unique(lines, axis=0)) == len(lines)


def test_a_faint_line_stands_out_from_noise_and_from_the_pixels_beside_it():
    lightness = np.random.default_rng(0).normal(50, 2, (64, 200)).astype(np.float32)
    lightness[32] -= 4
    darkest = compute_line_responses(lightness)[5]
    threshold = np.median(darkest[32])
    assert (lightness[34] < np.median(lightness[32])).any()  # a single pixel's lightness does not separate them
    assert (np.delete(darkest, 32, axis=0) < threshold).mean() < 0.001


@pytest.mark.parametrize("shape", [(23, 41), (2, 2)])
def test_responses_match_dense_filters(shape):
    lightness = np.random.default_rng(0).uniform(0, 100, shape).astype(np.float32)
    expected = []
    for radius, sigma in ((3, 1.5), (8, 3)):
        contrast = lightness - gaussian_filter(lightness, sigma, mode="mirror")
        means = np.array([correlate(contrast, line / line.sum(), mode="mirror") for line in draw_lines(radius)])
        extremes = np.array([means.max(axis=0), means.min(axis=0)])
        expected.extend(128 + 30 * np.sign(extremes) * np.sqrt(np.abs(extremes)))
        expected.extend(50 * np.sqrt(np.abs(extremes - means.mean(axis=0))))
    np.testing.assert_allclose(compute_line_responses(lightness), expected, atol=0.3)

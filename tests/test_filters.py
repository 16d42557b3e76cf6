"""The pairwise filters, against dense Gaussian kernel matrices."""

import naive
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from segcrf.crf.pairwise import build_appearance_filter, build_smoothness_filter
from segcrf.runtime.thread_group import open_thread_group

pytestmark = pytest.mark.kernels


def generate_smooth_image(rng, shape, channel_count):
    """Return spatially blurred noise with mean 128, float64 (*shape, channel_count)."""
    noise = rng.normal(size=(*shape, channel_count))
    sigmas = [3] * len(shape) + [0]
    return 128 + 250 * gaussian_filter(noise, sigmas)


@pytest.mark.parametrize(("shape", "channel_count"), [((31, 37), 3), ((40, 23), 1), ((30, 30), 5), ((9, 11, 13), 1)])
def test_appearance_filter_approximates_dense_gaussian_kernel(shape, channel_count):
    rng = np.random.default_rng(channel_count)
    image = generate_smooth_image(rng, shape, channel_count)
    thresholds = 128 + rng.normal(0, 15, 11)  # 11 labels need two blocks
    values = (image.reshape(-1, channel_count)[:, :1] > thresholds).astype(np.float32)
    actual = build_appearance_filter(image, 8, 20)(values)

    def compute_mean_error(sigma, color_sigma):
        expected = naive.build_gaussian_matrix(naive.compute_pixel_features(shape, sigma, image, color_sigma)) @ values
        return np.abs(actual - expected).mean()

    error = compute_mean_error(8, 20)
    assert error < 0.01 + 0.005 * channel_count  # the lattice's error grows with its dimension
    assert error < compute_mean_error(12, 30)
    assert error < compute_mean_error(5, 13)


@pytest.mark.parametrize(("shape", "sigma"), [((20, 27), 1), ((20, 27), 3), ((7, 9, 8), (0.5, 1, 1.3)), ((1, 9), 1)])
def test_smoothness_filter_approximates_dense_gaussian_kernel(shape, sigma):
    values = np.random.default_rng(0).random((np.prod(shape), 3), np.float32)
    expected = naive.build_gaussian_matrix(naive.compute_pixel_features(shape, np.array(sigma))) @ values
    actual = build_smoothness_filter(shape, sigma)(values)
    assert np.abs(actual - expected).mean() < 0.012


@pytest.mark.parametrize("seed", range(6))
def test_filters_are_linear_and_independent_of_thread_count(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 70, 2).tolist())
    sigma = rng.choice([0.8, 2.5])  # the smoothness filter is a stencil at 0.8, and a lattice at 2.5
    image = generate_smooth_image(rng, shape, 3)
    first_input, second_input = rng.random((2, np.prod(shape), 10), np.float32)
    with open_thread_group(3) as threads:
        for serial_filter, parallel_filter in (
            (build_appearance_filter(image, sigma, 4), build_appearance_filter(image, sigma, 4, threads)),
            (build_smoothness_filter(shape, sigma), build_smoothness_filter(shape, sigma, threads)),
        ):
            combined_output = serial_filter(first_input + 2 * second_input)
            first_output = serial_filter(first_input)
            second_output = serial_filter(second_input)
            np.testing.assert_allclose(combined_output, first_output + 2 * second_output, rtol=1e-4)
            np.testing.assert_allclose(parallel_filter(first_input), first_output, rtol=1e-4)

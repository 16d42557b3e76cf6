"""SIMD functions, and the per-class kernels that use them, against NumPy and SciPy."""

import numba
import numpy as np
import pytest
from scipy import ndimage, special, stats

from segcrf.imaging import class_maps
from segcrf.kernels.simd import VECTOR_WIDTH, exp, log, view_vectors

pytestmark = pytest.mark.kernels


def test_exp_and_log_meet_documented_error_bounds():
    @numba.njit
    def compute_exp_and_log(x, exponentials, logs):
        for i in range(x.size // VECTOR_WIDTH):
            view_vectors(exponentials, VECTOR_WIDTH)[i] = exp(view_vectors(x, VECTOR_WIDTH)[i])
            view_vectors(logs, VECTOR_WIDTH)[i] = log(view_vectors(exponentials, VECTOR_WIDTH)[i])

    x = np.linspace(-59, 80, 1600, dtype=np.float32)
    exponentials = np.empty_like(x)
    logs = np.empty_like(x)
    compute_exp_and_log(x, exponentials, logs)
    np.testing.assert_allclose(exponentials, np.exp(x.astype(float)), rtol=1e-5)
    np.testing.assert_allclose(logs, np.log(exponentials.astype(float)), atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 7, 16, 21, 40])
def test_softmax_and_entropy_match_scipy(class_count):
    scores = np.random.default_rng(class_count).normal(0, 8, (5, 6, class_count)).astype(np.float32)
    probabilities = special.softmax(scores, axis=-1)
    np.testing.assert_allclose(class_maps.softmax(scores), probabilities, atol=1e-5)

    expected_entropy = stats.entropy(probabilities, axis=-1, base=class_count)
    np.testing.assert_allclose(class_maps.compute_normalized_entropy(probabilities), expected_entropy, atol=1e-4)


@pytest.mark.parametrize("class_count", [2, 7, 16, 21, 40])
def test_bilinear_resampling_matches_scipy(class_count):
    rng = np.random.default_rng(class_count)
    scores = rng.normal(0, 8, (5, 6, class_count)).astype(np.float32)
    ys = rng.uniform(-1, 6, 9)
    xs = rng.uniform(-1, 7, 4)
    coordinates = np.meshgrid(ys, xs, np.arange(class_count), indexing="ij")
    expected = ndimage.map_coordinates(scores, coordinates, order=1, mode="nearest")
    np.testing.assert_allclose(class_maps.resample_bilinear(scores, ys, xs), expected, atol=1e-4)

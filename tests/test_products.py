"""The int16 matrix product against NumPy's floating-point one."""

import numpy as np
import pytest

from segcrf.kernels import products
from segcrf.kernels.products import AffineMap

pytestmark = pytest.mark.kernels


@pytest.fixture(params=[8, 3, 0], ids=["AVX-512", "AVX2", "BLAS"])
def _set_block_height(request, monkeypatch):
    """Select each CPU's code path, regardless of the CPU that runs the test."""
    monkeypatch.setattr(products, "_BLOCK_ROWS", tuple(range(request.param)))


@pytest.mark.usefixtures("_set_block_height")
@pytest.mark.parametrize("seed", range(12))
def test_product_meets_error_bound_for_any_shape_scale_and_layout(seed):
    rng = np.random.default_rng(seed)
    row_count = int(2 ** rng.uniform(0, 7))
    input_size = int(2 ** rng.uniform(0, 11))
    output_size = int(2 ** rng.uniform(0, 8))
    weights = (rng.normal(size=(input_size, output_size)) * 10 ** rng.uniform(-6, 6, output_size)).astype(np.float32)
    padded = (rng.normal(size=(row_count, input_size + 3)) * 10 ** rng.uniform(-6, 6, (row_count, 1))).astype("f4")
    padded[:, input_size:] = np.nan  # detects reads past the end of a row
    strided_values = padded[:, :input_size]
    uint8_values = rng.integers(0, 256, (row_count, input_size), np.uint8)
    for values in (strided_values, np.asfortranarray(strided_values), uint8_values):
        errors = np.abs(AffineMap(weights)(values) - values.astype(float) @ weights)
        norm_products = np.outer(np.linalg.norm(values, axis=1), np.linalg.norm(weights, axis=0))
        assert (errors <= 1e-4 * norm_products).all()


@pytest.mark.usefixtures("_set_block_height")
@pytest.mark.parametrize("input_size", [1, 2, 4097])
def test_parallel_and_zero_vectors_cause_no_overflow_or_division_by_zero(input_size):
    vectors = np.float32([1, -1, 0])[:, None].repeat(input_size, axis=1)
    bias = np.float32([1, 2, 3])
    expected = np.maximum(vectors @ vectors.T + bias, 0)
    np.testing.assert_allclose(AffineMap(vectors.T, bias)(vectors, lower_bound=0), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.usefixtures("_set_block_height")
@pytest.mark.parametrize("output_size", [2, 16, 150, 256])
def test_argmax_returns_first_maximum_for_tied_negative_outputs(output_size):
    rng = np.random.default_rng(output_size)
    weights = rng.normal(size=(20, output_size // 2)).astype(np.float32).repeat(2, axis=1)
    affine_map = AffineMap(weights, bias=-100)
    values = rng.normal(size=(999, 20)).astype(np.float32)
    np.testing.assert_array_equal(affine_map.argmax(values), affine_map(values).argmax(axis=1))


def test_mismatched_input_size_raises_value_error():
    with pytest.raises(ValueError, match="values has 5 columns, but weights has 4 rows"):
        AffineMap(np.ones((4, 3), np.float32))(np.ones((2, 5), np.float32))

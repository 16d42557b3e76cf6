"""The adapter, compared with pydensecrf where that is installed."""

import importlib
import inspect
from unittest import mock

import numpy as np
import pytest
from scipy.special import softmax
from support import generate_noisy_scene

from segcrf import SegcrfError
from segcrf.crf import energy
from segcrf.pydensecrf import densecrf, utils

HEIGHT = 40
WIDTH = 52
LABEL_COUNT = 6
IMAGE, TRUTH, LOGITS = generate_noisy_scene(0, (HEIGHT, WIDTH))
PROBABILITIES = np.ascontiguousarray(softmax(LOGITS, axis=-1).transpose(2, 0, 1))
COSTS = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32) - 4 * np.eye(6, dtype=np.float32)
NORMALIZATIONS = [normalization.name for normalization in densecrf.NormalizationType]

# Independent noise at each pixel, so that the labels depend on the exact shape of a narrow kernel.
NOISY_UNARY = utils.unary_from_softmax(PROBABILITIES) + np.random.default_rng(1).normal(0, 2, (6, TRUTH.size))
NOISY_UNARY = NOISY_UNARY.astype(np.float32)


@pytest.fixture
def implementations():
    """The (densecrf, utils) modules of the adapter, then those of pydensecrf."""
    pytest.importorskip("pydensecrf")
    reference = importlib.import_module("pydensecrf.densecrf"), importlib.import_module("pydensecrf.utils")
    return (densecrf, utils), reference


def create_crf(crf_module, unary):
    crf = crf_module.DenseCRF2D(WIDTH, HEIGHT, LABEL_COUNT)
    crf.setUnaryEnergy(unary)
    return crf


def build_image_crf(crf_module, utils_module, compat=5, normalization="NORMALIZE_SYMMETRIC", kernel="DIAG_KERNEL"):
    options = {"kernel": crf_module.KernelType[kernel], "normalization": crf_module.NormalizationType[normalization]}
    crf = create_crf(crf_module, utils_module.unary_from_softmax(PROBABILITIES))
    crf.addPairwiseGaussian(sxy=(3, 2), compat=compat, **options)
    crf.addPairwiseBilateral(sxy=(20, 30), srgb=(13, 10, 16), rgbim=IMAGE.copy(), compat=compat, **options)
    return crf


def assert_marginals_close(actual, expected):
    actual = np.array(actual)
    expected = np.array(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.abs(actual - expected).sum(axis=0).mean() / 2 < 0.003
    assert np.mean(actual.argmax(axis=0) == expected.argmax(axis=0)) > 0.997
    assert np.mean(expected.argmax(axis=0) != LOGITS.argmax(axis=-1).ravel()) > 0.02


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compat": -1},
        {"compat": 100},
        {"compat": np.diag(COSTS).copy()},
        {"compat": COSTS},
        {"kernel": "FULL_KERNEL"},
        {"normalization": "NORMALIZE_BEFORE"},
        {"normalization": "NORMALIZE_AFTER"},
        {"normalization": "NO_NORMALIZATION", "compat": 0.05},
        {"normalization": "NO_NORMALIZATION", "compat": 10},
        {"normalization": "NO_NORMALIZATION", "compat": COSTS},
    ],
)
def test_inference_matches_pydensecrf(implementations, options):
    actual, expected = (build_image_crf(*modules, **options).inference(5) for modules in implementations)
    assert_marginals_close(actual, expected)


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("sxy", [0.2, 0.5, 1, 1.4, (0.3, 1.2), (6, 0.5)])
def test_narrow_and_anisotropic_kernels_match_pydensecrf(implementations, sxy, normalization):
    def infer_marginals(crf_module):
        crf = create_crf(crf_module, NOISY_UNARY)
        mode = crf_module.NormalizationType[normalization]
        crf.addPairwiseGaussian(sxy, 3, normalization=mode)
        crf.addPairwiseBilateral(sxy, (2, 40, 9), IMAGE.copy(), 2, normalization=mode)
        return crf.inference(5)

    actual, expected = (infer_marginals(crf_module) for crf_module, _ in implementations)
    assert_marginals_close(actual, expected)


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
def test_one_step_matches_pydensecrf_at_every_pixel(implementations, normalization):
    """The first column lies on faces of the lattice's simplices, where the choice of simplex affects the blur."""

    def run_step(*modules):
        crf = build_image_crf(*modules, compat=0.5, normalization=normalization)
        marginals, *scratch = crf.startInference()
        crf.stepInference(marginals, *scratch)
        return np.array(marginals)

    actual, expected = (run_step(*modules) for modules in implementations)
    np.testing.assert_allclose(actual, expected, atol=5e-4)  # the fast path rounds the unary to 1/940 nat


def test_steps_and_kl_divergences_match_pydensecrf(implementations):
    def run_steps(*modules):
        crf = build_image_crf(*modules)
        divergences = []
        marginals, *scratch = crf.startInference()
        for _ in range(3):
            divergences.append(crf.klDivergence(marginals))
            crf.stepInference(marginals, *scratch)
        return np.array(marginals), divergences

    (actual, actual_divergences), (expected, expected_divergences) = (run_steps(*pair) for pair in implementations)
    assert_marginals_close(actual, expected)
    np.testing.assert_allclose(actual_divergences, expected_divergences, rtol=1e-3)


def test_steps_continue_from_marginals_that_the_caller_changed(implementations):
    def run_steps(*modules):
        crf = build_image_crf(*modules)
        marginals, *scratch = crf.startInference()
        for _ in range(3):
            crf.stepInference(marginals, *scratch)
            np.asarray(marginals)[:, ::2] = np.eye(len(np.asarray(marginals)), 1)
        return np.array(marginals)

    assert_marginals_close(*(run_steps(*modules) for modules in implementations))


def test_steps_equal_inference():
    crf = build_image_crf(densecrf, utils)
    marginals, *_ = crf.startInference()
    for _ in range(6):
        crf.stepInference(marginals)
    np.testing.assert_allclose(marginals, crf.inference(6), atol=1e-5)


def test_custom_features_match_pydensecrf(implementations):
    def infer_marginals(crf_module, utils_module):
        crf = crf_module.DenseCRF(TRUTH.size, 6)
        crf.setUnaryEnergy(utils_module.unary_from_labels(LOGITS.argmax(axis=-1), 6, 0.7, zero_unsure=False))
        crf.addPairwiseEnergy(utils_module.create_pairwise_gaussian((3, 3), TRUTH.shape), compat=3)
        crf.addPairwiseEnergy(utils_module.create_pairwise_bilateral((30, 30), (13, 13, 13), IMAGE, chdim=2), compat=6)
        return crf.inference(5)

    actual, expected = (infer_marginals(*modules) for modules in implementations)
    assert_marginals_close(actual, expected)


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("compat", [3, 40, 41, 100, 1000])
@pytest.mark.parametrize("forbidden_energy", [1e6, 1e30, np.inf])
def test_huge_energy_forbids_label_under_any_weight(forbidden_energy, compat, normalization):
    unary = np.full((LABEL_COUNT, TRUTH.size), 3, np.float32)
    unary[0] = 0
    unary[0, ::23] = forbidden_energy
    crf = create_crf(densecrf, unary)
    crf.addPairwiseGaussian(3, compat, normalization=densecrf.NormalizationType[normalization])
    marginals = crf.inference(5)
    assert marginals[0, ::23].max() < 1e-6
    assert (marginals.argmax(axis=0) != 0).sum() == len(unary[0, ::23])


@pytest.mark.parametrize(("energy_gap", "expected_label"), [(80, 0), (120, 1)])
def test_large_finite_energy_competes_with_large_weight(energy_gap, expected_label):
    unary = np.full((LABEL_COUNT, HEIGHT, WIDTH), 500, np.float32)
    unary[0] = 0
    unary[:2, 20, 26] = energy_gap, 0
    crf = create_crf(densecrf, unary.reshape(LABEL_COUNT, -1))
    crf.addPairwiseGaussian(3, 100)
    assert crf.inference(5).argmax(axis=0).reshape(HEIGHT, WIDTH)[20, 26] == expected_label


@pytest.mark.parametrize("forbidden_energy", [1e30, np.inf])
def test_forbidden_label_adds_nothing_to_kl_divergence(forbidden_energy):
    unary = np.zeros((LABEL_COUNT, TRUTH.size), np.float32)
    unary[0] = forbidden_energy
    crf = create_crf(densecrf, unary)
    assert crf.klDivergence(crf.startInference()[0]) == pytest.approx(-TRUTH.size * np.log(LABEL_COUNT - 1))


def test_ordinary_settings_use_the_potts_fast_path():
    with mock.patch.object(energy, "run_mean_field", wraps=energy.run_mean_field) as run_mean_field:
        build_image_crf(densecrf, utils, compat=10).inference(1)
    run_mean_field.assert_called_once()


def test_set_unary_energy_accepts_optional_features():
    expected = softmax(-NOISY_UNARY, axis=0)
    crf = densecrf.DenseCRF(TRUTH.size, LABEL_COUNT)
    crf.setUnaryEnergy(NOISY_UNARY, None)
    np.testing.assert_allclose(crf.inference(1), expected, atol=1e-6)
    crf.setUnaryEnergy(2 * np.eye(LABEL_COUNT, dtype=np.float32), NOISY_UNARY / 2)
    np.testing.assert_allclose(crf.inference(1), expected, atol=1e-6)
    with pytest.raises(SegcrfError, match="Bad shapes for a logistic unary"):
        crf.setUnaryEnergy(NOISY_UNARY, NOISY_UNARY)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("unary_from_labels", (TRUTH.astype(int), 6, 0.7)),
        ("unary_from_softmax", (PROBABILITIES, 0.8, 1e-3)),
        ("compute_unary", (TRUTH.astype(int), 6)),
        ("softmax_to_unary", (PROBABILITIES**3,)),
        ("softmax_to_unary", (PROBABILITIES, 0.6)),
        ("create_pairwise_gaussian", ((1, 2, 3), (4, 5, 6))),
        ("create_pairwise_bilateral", ((3, 4), 5, IMAGE[..., 0])),
        ("create_pairwise_bilateral", ((3, 4), (5,), PROBABILITIES, 0)),
        ("create_pairwise_bilateral", ((3,), 5, IMAGE, 2)),
        ("_create_pairwise_gaussian_2d", (2, 3, (4, 5))),
        ("_create_pairwise_bilateral_2d", (2, 3, 4, 5, 6, IMAGE)),
    ],
)
def test_utils_match_pydensecrf(implementations, name, arguments):
    actual, expected = (getattr(utils_module, name)(*arguments) for _, utils_module in implementations)
    assert (actual.dtype, actual.flags.c_contiguous) == (expected.dtype, True)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_utils_has_every_function_with_the_same_parameters(implementations):
    def list_parameters(module):
        return {
            name: [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]
            for name, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == module.__name__
        }

    actual, expected = (list_parameters(utils_module) for _, utils_module in implementations)
    assert {name: actual.get(name) for name in expected} == expected


def test_swapped_axes_are_refused():
    crf = densecrf.DenseCRF2D(HEIGHT, WIDTH, LABEL_COUNT)
    with pytest.raises(SegcrfError, match="width before the height"):
        crf.addPairwiseBilateral(20, 13, IMAGE, 5)
    with pytest.raises(SegcrfError, match="Bad shape"):
        crf.setUnaryEnergy(np.zeros((TRUTH.size, LABEL_COUNT), np.float32))

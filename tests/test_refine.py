import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import naive
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, zoom
from scipy.special import expit, softmax
from support import generate_noisy_scene

import segcrf
from segcrf import SegcrfError

IMAGE, TRUTH, LOGITS = generate_noisy_scene(0)
PROBABILITIES = softmax(LOGITS, axis=-1)
STRONG_WEIGHTS = {"smoothness": 3, "appearance": 5}


def compute_marginals(image=IMAGE, **arguments):
    return segcrf.refine(image, **STRONG_WEIGHTS | arguments).probabilities


@pytest.fixture(scope="module")
def expected():
    return compute_marginals(probabilities=PROBABILITIES)


def assert_marginals_close(result, expected, tolerance=1e-4):
    assert result.shape == expected.shape
    assert np.abs(result - expected).sum(axis=-1).mean() < tolerance


def test_default_settings_reduce_the_error_of_noisy_scores():
    result = segcrf.refine(IMAGE, probabilities=PROBABILITIES)
    assert np.mean(result.labels != TRUTH) < 0.9 * np.mean(LOGITS.argmax(axis=-1) != TRUTH)
    assert (result.labels.shape, result.uncertainty.shape) == (TRUTH.shape, TRUTH.shape)


@pytest.mark.parametrize(
    "scores",
    [
        {"logits": LOGITS + 100},
        {"logits": LOGITS.transpose(2, 0, 1).copy()[None]},
        {"probabilities": PROBABILITIES.transpose(2, 0, 1).copy()},
        {"probabilities": PROBABILITIES.transpose(2, 0, 1)},
        {"probabilities": PROBABILITIES.transpose(0, 2, 1), "class_axis": 1},
        {"probabilities": np.asfortranarray(PROBABILITIES, np.float64)},
        {"probabilities": PROBABILITIES.astype(">f4")},
        {"probabilities": PROBABILITIES[::-1].copy()[::-1]},
    ],
)
def test_result_is_independent_of_score_layout_and_inputs_are_not_modified(expected, scores):
    for value in (IMAGE, *scores.values()):
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    assert_marginals_close(compute_marginals(**scores), expected)


def test_half_precision_and_exact_zeros_are_accepted(expected):
    rounded = np.where(PROBABILITIES < 1e-4, 0, PROBABILITIES).astype(np.float16)
    assert (rounded == 0).any()
    assert_marginals_close(compute_marginals(probabilities=rounded), expected, 0.005)


@pytest.mark.parametrize(
    "image",
    [
        IMAGE.astype(np.uint16) * 257,
        IMAGE / 255,
        IMAGE.astype(np.float32),
        IMAGE.astype(np.int64),
        np.asfortranarray(IMAGE),
        np.dstack([IMAGE, np.full(TRUTH.shape, 255, np.uint8)]),
    ],
)
def test_result_is_independent_of_image_dtype(expected, image):
    assert_marginals_close(compute_marginals(image, probabilities=PROBABILITIES), expected)


def test_gray_image_gives_equal_results_with_one_or_three_bands():
    gray = IMAGE[..., 1]
    assert_marginals_close(
        compute_marginals(np.dstack([gray] * 3), logits=LOGITS), compute_marginals(gray, logits=LOGITS)
    )


def test_labels_follow_an_edge_in_the_fifth_band():
    image = np.full((40, 40, 5), 90, np.uint8)
    truth = np.arange(40) >= 20 + np.zeros((40, 1))
    image[truth, 4] = 200
    shifted_sigmoid = np.broadcast_to(expit((np.arange(40) - 22.5) / 6), (40, 40))
    result = segcrf.refine(image, probabilities=shifted_sigmoid, smoothness=0, appearance=5, appearance_sigma=20)
    np.testing.assert_array_equal(result.labels, truth)


def test_single_channel_equals_two_classes():
    logit = LOGITS[..., 0]
    two_channel_result = compute_marginals(logits=np.dstack([0 * logit, logit]))
    for scores in (
        {"logits": logit},
        {"probabilities": expit(logit)[None]},
        {"probabilities": expit(logit)[..., None]},
    ):
        assert_marginals_close(compute_marginals(**scores), two_channel_result)


def test_hard_labels_match_their_probability_table():
    labels = np.where(np.random.default_rng(0).random(TRUTH.shape) < 0.5, 255, TRUTH)
    table = np.vstack([0.04 + 0.76 * np.eye(6), np.full((250, 6), 1 / 6)])
    result = compute_marginals(labels=labels, confidence=0.8, classes=6)
    assert_marginals_close(result, compute_marginals(probabilities=table[labels]))
    assert np.mean(result.argmax(axis=-1) == TRUTH) > 0.95


def test_black_and_white_mask_has_two_classes():
    assert_marginals_close(compute_marginals(labels=np.uint8(255) * (TRUTH == 2)), compute_marginals(labels=TRUTH == 2))


def test_small_scores_are_interpolated_between_pixel_centers():
    small_logits = LOGITS[::4, ::4]
    enlarged = zoom(small_logits, (4, 4, 1), order=1, mode="nearest", grid_mode=True)
    assert_marginals_close(
        compute_marginals(logits=small_logits.transpose(2, 0, 1)), compute_marginals(logits=enlarged)
    )


def test_volume_matches_brute_force_with_its_spacing():
    rng = np.random.default_rng(0)
    shape = (6, 14, 15)
    spacing = np.array([3, 1, 1])
    voxels = np.clip(128 + 400 * gaussian_filter(rng.normal(size=shape), 2), 0, 255).astype(np.uint8)
    scores = softmax(rng.normal(size=(*shape, 3)) + np.eye(3)[voxels // 100], axis=-1)
    widths = {"smoothness_sigma": 1.2, "appearance_sigma": 6, "colour_sigma": 20 * 3**0.5}
    result = segcrf.refine(
        voxels, probabilities=scores, spacing=spacing, iterations=3, **STRONG_WEIGHTS, **widths
    ).labels

    def compute_agreement(spacing):
        kernel = 3 * naive.build_gaussian_matrix(naive.compute_pixel_features(shape, 1.2 / spacing))
        kernel += 5 * naive.build_gaussian_matrix(naive.compute_pixel_features(shape, 6 / spacing, voxels, 20))
        return np.mean(
            naive.run_mean_field(scores.reshape(-1, 3), lambda q: kernel @ q, 3).argmax(axis=1) == result.ravel()
        )

    assert compute_agreement(spacing) > max(0.97, compute_agreement(np.ones(3)))


def test_lattice_coordinates_far_beyond_16_bits_match_brute_force():
    """A strip of 300,000 pixels at σ = 2. Far pixels do not interact, so a window's middle is checked alone."""
    rng = np.random.default_rng(0)
    window = slice(299_000, 299_300)
    image = np.repeat(rng.integers(256, size=(2, 30_000, 3), dtype=np.uint8), 10, axis=1)
    scores = rng.dirichlet([1, 1, 1], (2, 300_000)).astype(np.float32)
    settings = {"smoothness": 0, "appearance": 3, "appearance_sigma": 2, "colour_sigma": 10, "iterations": 1}
    result = segcrf.refine(image, probabilities=scores, **settings).probabilities[:, window]
    kernel = naive.build_gaussian_matrix(naive.compute_pixel_features((2, 300), 2, image[:, window], 10))
    before = scores[:, window]
    exact = naive.run_mean_field(before.reshape(-1, 3), lambda q: 3 * kernel @ q, 1).reshape(2, 300, 3)
    assert np.abs(result - exact)[:, 20:-20].mean() < 0.2 * np.abs(before - exact).mean()


@pytest.mark.parametrize("term", [{"theta1": 20}, {"theta2": 5}])
def test_each_superpixel_term_reduces_the_error(term):
    result = segcrf.refine(IMAGE, logits=LOGITS, smoothness=0, appearance=0, superpixel_size=10, **term)
    assert np.mean(result.labels != TRUTH) < 0.9 * np.mean(LOGITS.argmax(axis=-1) != TRUTH)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "exactly one"),
        ({"logits": LOGITS, "probabilities": PROBABILITIES}, "exactly one"),
        ({"probabilities": LOGITS}, "logits="),
        ({"probabilities": expit(LOGITS)}, "not to 1"),
        ({"probabilities": np.where(TRUTH[..., None] == 1, np.nan, PROBABILITIES)}, "NaN"),
        ({"logits": np.where(TRUTH[..., None] == 1, np.nan, LOGITS)}, "NaN"),
        ({"logits": LOGITS.transpose(1, 0, 2)}, "does not fit"),
        ({"logits": LOGITS[:-3]}, "does not fit"),
        ({"logits": np.stack([LOGITS] * 2)}, "does not fit"),
        ({"image": IMAGE[:6, :6], "logits": LOGITS[:6, :6]}, "class_axis"),
        ({"image": IMAGE.transpose(2, 0, 1), "logits": LOGITS}, "bands come first"),
        ({"labels": PROBABILITIES[..., 0]}, "fractions"),
        ({"labels": TRUTH, "confidence": 0.1}, "confidence"),
        ({"logits": LOGITS, "apearance": 1}, "Did you mean appearance"),
        ({"logits": LOGITS, "colour_sigma": 0}, "colour_sigma"),
        ({"logits": LOGITS, "spacing": (1, 0)}, "spacing"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(arguments, cause):
    with pytest.raises(SegcrfError, match=cause):
        compute_marginals(**arguments)


def _refine_seed(seed):
    image, _, logits = generate_noisy_scene(seed, (400, 520))
    return segcrf.refine(image, logits=logits, jobs=2).labels


@pytest.mark.parametrize("workers", ["threads", "fork", "spawn"])
def test_threads_and_worker_processes_give_the_same_results(workers):
    expected = [_refine_seed(seed) for seed in range(3)]
    pool = (
        ThreadPoolExecutor(3) if workers == "threads" else ProcessPoolExecutor(1, multiprocessing.get_context(workers))
    )
    with pool:
        np.testing.assert_array_equal(list(pool.map(_refine_seed, range(3), timeout=120)), expected)


def test_pairwise_refinement_imports_neither_opencv_nor_scikit_learn():
    program = (
        "import sys, numpy, segcrf, segcrf.pydensecrf, segcrf.workflows.refinement.batch;"
        "segcrf.refine(numpy.zeros((8, 9, 3), 'u1'), logits=numpy.zeros((8, 9, 2)));"
        "print({'cv2', 'sklearn', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_commands_import_no_slow_library_before_they_need_it():
    program = (
        "import sys, segcrf.cli, segcrf.workflows.run, segcrf.workflows.predict, segcrf.workflows.score;"
        "print({'scipy.ndimage', 'scipy.sparse', 'scipy.optimize', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_uint8_sigmoid_of_value_1_is_background():
    assert not segcrf.refine(IMAGE, probabilities=np.ones(TRUTH.shape, np.uint8)).labels.any()


def test_float_image_slightly_above_1_keeps_its_scale(expected):
    image = IMAGE / 255
    image[0, 0] = 1.02, -0.01, 0.5
    assert_marginals_close(compute_marginals(image, probabilities=PROBABILITIES), expected, 0.002)
    assert_marginals_close(
        compute_marginals(100 * image, probabilities=PROBABILITIES, intensity=np.array([0, 100])), expected, 0.002
    )

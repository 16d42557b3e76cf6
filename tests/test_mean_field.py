"""Mean-field inference, and the accuracy of its label pooling and run skipping (see segcrf/crf/marginals.py)."""

import naive
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.special import softmax

from segcrf.crf.mean_field import PottsTerm, run_mean_field
from segcrf.crf.pairwise import build_appearance_filter, build_smoothness_filter
from segcrf.runtime.thread_group import SINGLE_THREAD, open_thread_group
from segcrf.workflows.synthetic_scenes import generate_scene

pytestmark = pytest.mark.kernels

HEIGHT = 45
WIDTH = 61


def generate_inputs(seed, label_count, shape=(HEIGHT, WIDTH)):
    """Return a synthetic image, uint8 (*shape, 3), and noisy probabilities of its labels, float32 (N, label_count)."""
    rng = np.random.default_rng(seed)
    image, scene_labels = generate_scene(rng, shape)
    noise = gaussian_filter(rng.normal(0, 7, (*shape, label_count)), (2, 2, 0))
    true_labels = rng.permutation(label_count)[scene_labels % label_count]
    scores = noise + 4 * np.eye(label_count)[true_labels]
    return image, softmax(scores, axis=-1).reshape(-1, label_count).astype(np.float32)


def build_pairwise_terms(image, threads=SINGLE_THREAD):
    return [
        PottsTerm(build_smoothness_filter(image.shape[:2], 1, threads), 3),
        PottsTerm(build_appearance_filter(image, 20, 13, threads), 5),
    ]


def run_reference_mean_field(probabilities, terms, iterations):
    """Run mean-field with the same filters, but update every label at every pixel in every iteration."""

    def sum_messages(marginals):
        return sum(term.compute_message(marginals) for term in terms)

    return naive.run_mean_field(probabilities, sum_messages, iterations)


def test_compute_message_scales_filter_output_in_float32():
    image, probabilities = generate_inputs(0, 5)
    smoothness_filter = build_smoothness_filter(image.shape[:2], 1)
    message = PottsTerm(smoothness_filter, np.float64(2.5)).compute_message(probabilities)
    np.testing.assert_array_equal(message, 2.5 * smoothness_filter(probabilities), strict=True)
    assert message.dtype == np.float32


@pytest.mark.parametrize("label_count", [2, 7, 8, 9, 21, 150])
@pytest.mark.parametrize("memory_order", "CF")
def test_label_pooling_and_run_skipping_match_reference(label_count, memory_order):
    image, probabilities = generate_inputs(label_count, label_count)
    actual = run_mean_field(np.asarray(probabilities, order=memory_order), build_pairwise_terms(image), 10)
    expected = run_reference_mean_field(probabilities, build_pairwise_terms(image), 10)
    mean_total_variation = np.abs(actual - expected).sum(axis=1).mean() / 2
    assert mean_total_variation < 0.003
    assert np.mean(actual.argmax(axis=1) == expected.argmax(axis=1)) > 0.997
    np.testing.assert_allclose(actual.sum(axis=1), 1, atol=1e-4)


def test_labels_match_mean_field_with_dense_kernel_matrix():
    shape = (30, 40)
    image, probabilities = generate_inputs(0, 5, shape)
    kernel = 3 * naive.build_gaussian_matrix(naive.compute_pixel_features(shape, 1))
    kernel += 5 * naive.build_gaussian_matrix(naive.compute_pixel_features(shape, 20, image, 13))
    expected_labels = naive.run_mean_field(probabilities, lambda marginals: kernel @ marginals, 5).argmax(axis=1)
    actual_labels = run_mean_field(probabilities, build_pairwise_terms(image), 5).argmax(axis=1)
    assert np.mean(probabilities.argmax(axis=1) == expected_labels) < 0.99  # the unary alone would fail
    assert np.mean(actual_labels == expected_labels) > 0.995


def test_thread_count_affects_only_rounding():
    image, probabilities = generate_inputs(1, 21, (90, 120))
    serial_marginals = run_mean_field(probabilities, build_pairwise_terms(image), 10)
    with open_thread_group(2) as threads:
        parallel_marginals = run_mean_field(probabilities, build_pairwise_terms(image, threads), 10, threads)
    assert np.abs(parallel_marginals - serial_marginals).mean() < 1e-5


def test_pooling_preserves_small_object_with_rare_label():
    label_count = 40
    image, probabilities = generate_inputs(2, label_count)
    probabilities = probabilities.reshape(HEIGHT, WIDTH, label_count)
    rare_label = probabilities.max(axis=(0, 1)).argmin()
    object_window = np.s_[20:22, 30:32]
    image[object_window] = (255, 0, 255)
    probabilities[object_window] = 0.7 * np.eye(label_count)[rare_label] + 0.3 / label_count

    marginals = run_mean_field(probabilities.reshape(-1, label_count), build_pairwise_terms(image), 10)
    labels = marginals.argmax(axis=1).reshape(HEIGHT, WIDTH)
    assert (labels[object_window] == rare_label).all()


@pytest.mark.parametrize("second_probability", [0.06, 0.3])
@pytest.mark.parametrize("noisy_row_count", [HEIGHT, 20])
def test_pooling_preserves_label_that_ranks_second_at_every_pixel(second_probability, noisy_row_count):
    """In the noisy rows, a random label ranks first, so the pairwise term must select the constant second label."""
    label_count = 30
    second_label = label_count - 1
    pixel_count = HEIGHT * WIDTH
    noisy_pixel_count = noisy_row_count * WIDTH
    first_labels = np.random.default_rng(3).integers(second_label, size=pixel_count)
    probabilities = np.full((pixel_count, label_count), 1e-4, np.float32)
    probabilities[np.arange(pixel_count), first_labels] = 0.9972 - second_probability  # each row sums to 1
    probabilities[:, second_label] = second_probability
    image = np.full((HEIGHT, WIDTH, 3), 99)

    # The remaining rows have another color, and label 0 with probability 1.
    image[noisy_row_count:] = 0
    probabilities[noisy_pixel_count:] = np.eye(label_count)[0]
    assert not (probabilities.argmax(axis=1) == second_label).any()

    marginals = run_mean_field(probabilities, [PottsTerm(build_appearance_filter(image, 40, 13), 15)], 10)
    assert np.mean(marginals[:noisy_pixel_count].argmax(axis=1) == second_label) > 0.95


@pytest.mark.parametrize("label_count", [21, 60])
def test_nearly_uniform_probabilities_match_reference(label_count):
    image, probabilities = generate_inputs(5, label_count)
    nearly_uniform = softmax(0.05 * np.log(probabilities), axis=1)
    actual = run_mean_field(nearly_uniform, build_pairwise_terms(image), 10)
    expected = run_reference_mean_field(nearly_uniform, build_pairwise_terms(image), 10)
    assert np.abs(actual - expected).sum(axis=1).mean() < 0.02


def test_zero_iterations_return_input_probabilities():
    image, probabilities = generate_inputs(4, 21)
    np.testing.assert_allclose(run_mean_field(probabilities, build_pairwise_terms(image), 0), probabilities, atol=1e-6)


@pytest.mark.parametrize("label_count", [2, 21])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_skipping_converged_work_keeps_the_labels(label_count, thread_count):
    image, probabilities = generate_inputs(1, label_count)
    expected = run_reference_mean_field(probabilities, build_pairwise_terms(image), 20)
    with open_thread_group(thread_count) as threads:
        actual, unskipped = (
            run_mean_field(probabilities, build_pairwise_terms(image, threads), 20, threads, skip_converged=skip)
            for skip in (True, False)
        )
    assert not np.array_equal(actual, unskipped)
    assert np.mean(actual.argmax(axis=1) == expected.argmax(axis=1)) > 0.995

"""JointBoost, its filters and its sampling, compared with naive formulas."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from segcrf.config import BoostingConfig, PixelBoostingConfig, RunConfig, load_preset
from segcrf.recognition.histograms import count_region_words, encode_histograms
from segcrf.recognition.jointboost import ROUNDS_PER_EPOCH, draw_sample_order, train_boosting_epochs
from segcrf.recognition.sampling import compute_sampling_rates, draw_pixels
from segcrf.recognition.stump_search import THRESHOLD_SPACING, find_best_stump
from segcrf.recognition.stumps import Stumps, pad_class_axis
from segcrf.recognition.textonboost import TextonBoost
from segcrf.recognition.texture_layout import TextureLayout, draw_filters
from segcrf.runtime.errors import SegcrfError

pytestmark = pytest.mark.kernels


def generate_samples(rng, class_count, sample_count, filter_count):
    """Return sorted labels (N,), and uint8 responses (F, N) that are Gaussian around a mean for each class."""
    labels = np.sort(rng.integers(class_count, size=sample_count))
    class_means = rng.uniform(60, 200, (filter_count, class_count))
    responses = class_means[:, labels] + rng.normal(0, 40, (filter_count, sample_count))
    return labels, np.clip(responses, 0, 255).astype(np.uint8)


def compute_naive_stump_error(targets, weights, is_above, sharing_set):
    """Return the lowest weighted squared error for `targets` (N, L), given the split `is_above` and the sharing set."""
    outputs = np.tile(np.average(targets, weights=weights, axis=0), (len(targets), 1))
    for side in (is_above, ~is_above):
        if side.any():
            shared = np.ix_(side, sharing_set)
            outputs[shared] = np.average(targets[shared], weights=weights[shared])
    return np.sum(weights * (targets - outputs) ** 2)


def encode_fractions_naively(fractions):
    """Return the value of `encode_fractions` before its truncation to an integer, which subtracts 0.5 on average."""
    mantissas, exponents = np.frexp(np.maximum(fractions, 2.0**-10))
    return (exponents + 2 * mantissas + 8) * 25.5


@pytest.mark.parametrize("seed", range(12))
def test_best_stump_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    class_count = 2 + seed % 5
    labels, responses = generate_samples(rng, class_count, sample_count=120, filter_count=5)
    weights = rng.uniform(0.1, 2, (len(labels), class_count))
    threshold_offsets = rng.integers(THRESHOLD_SPACING, size=len(responses))
    targets = np.where(labels[:, None] == np.arange(class_count), 1, -1)

    sharing_sets = []
    for set_size in range(1, class_count + 1):
        sharing_sets.extend(itertools.combinations(range(class_count), set_size))
    errors = []
    for filter_responses, offset in zip(responses, threshold_offsets, strict=True):
        for threshold, sharing_set in itertools.product(offset + THRESHOLD_SPACING * np.arange(15), sharing_sets):
            errors.append(compute_naive_stump_error(targets, weights, filter_responses > threshold, sharing_set))

    class_bounds = np.searchsorted(labels, np.arange(class_count + 1))
    filter_index, threshold, outputs = find_best_stump(
        responses, np.arange(len(responses)), threshold_offsets, class_bounds, pad_class_axis(weights)
    )
    sample_outputs = outputs[(responses[filter_index] > threshold).astype(int)]
    assert np.sum(weights * (targets - sample_outputs) ** 2) == pytest.approx(min(errors), rel=1e-5)


@pytest.mark.parametrize(
    ("class_count", "stump_count", "sample_count"), [(2, 1, 1), (5, 37, 50), (21, 300, 9000), (40, 64, 3)]
)
def test_stump_scores_match_naive_sum(class_count, stump_count, sample_count):
    rng = np.random.default_rng(stump_count)
    responses = rng.integers(256, size=(20, sample_count), dtype=np.uint8)
    stumps = Stumps(
        filters=rng.integers(len(responses), size=(stump_count, 1)),
        thresholds=rng.integers(256, size=stump_count, dtype=np.uint8),
        gains=rng.normal(size=(stump_count, class_count)).astype(np.float32),
        bias=rng.normal(size=class_count).astype(np.float32),
    )
    is_above = stumps.thresholds < responses[stumps.filters[:, 0]].T
    actual = stumps.compute_scores(lambda filters: responses[filters[:, 0]], sample_count)
    np.testing.assert_allclose(actual, stumps.bias + is_above @ stumps.gains, atol=1e-4)


def test_boosting_converges_and_resumes_bit_identically():
    rng = np.random.default_rng(0)
    class_count = 19
    labels, responses = generate_samples(rng, class_count, sample_count=3000, filter_count=30)
    config = BoostingConfig(rounds=2 * ROUNDS_PER_EPOCH + 30, block=700, candidates=6, shrinkage=0.5)
    order = draw_sample_order(labels, config.block, rng)
    labels = labels[order]
    responses = np.ascontiguousarray(responses[:, order])

    def get_filter_pool(_rng):
        return np.arange(len(responses))[:, None], responses

    first_state, *_, final_state = train_boosting_epochs(get_filter_pool, labels, class_count, config, seed=0)
    *_, resumed_state = train_boosting_epochs(
        get_filter_pool, labels, class_count, config, seed=0, checkpoint=first_state
    )

    assert final_state.errors[-1] < 0.02
    np.testing.assert_array_equal(resumed_state.stumps.gains, final_state.stumps.gains)
    np.testing.assert_array_equal(resumed_state.stumps.bias, final_state.stumps.bias)
    recomputed_scores = final_state.stumps.compute_scores(lambda filters: responses[filters[:, 0]], len(labels))
    np.testing.assert_allclose(recomputed_scores, final_state.scores, atol=1e-3)


@pytest.mark.parametrize(("height", "width", "reach"), [(9, 21, 24), (1, 1, 160), (30, 16, 400)])
def test_layout_responses_match_word_frequency_in_clipped_rectangle(height, width, reach):
    rng = np.random.default_rng(height)
    vocabulary_size = 4
    words = rng.integers(vocabulary_size, size=(2, 2 * height, 2 * width), dtype=np.uint8)
    cues = rng.integers(256, size=(5, height, width), dtype=np.uint8)
    word_plane_count = len(words) * vocabulary_size
    filters = draw_filters(word_plane_count, len(cues), PixelBoostingConfig(pool=20, reach=reach), rng)
    layout = TextureLayout(words, vocabulary_size, cues)
    responses = layout.reshape_to_grid(layout.compute_responses(filters).T)

    for y, x in np.ndindex(height, width):
        for response, (plane, *offsets) in zip(responses[y, x], filters.tolist(), strict=True):
            if plane >= word_plane_count:
                assert response == cues[plane - word_plane_count, y, x]
                continue
            map_index, word = divmod(plane, vocabulary_size)
            top, left, bottom, right = 2 * np.maximum(np.add(offsets, [y, x, y, x]), 0)
            is_word = words[map_index, top:bottom, left:right] == word
            frequency = is_word.mean() if is_word.size else 0
            assert response == pytest.approx(encode_fractions_naively(frequency) - 0.5, abs=0.51)

    ys = rng.integers(height, size=7)
    xs = rng.integers(width, size=7)
    np.testing.assert_array_equal(layout.compute_responses(filters, np.column_stack([ys, xs])), responses[ys, xs].T)


def test_superpixel_responses_match_normalized_word_histograms():
    rng = np.random.default_rng(0)
    vocabulary_size = 6
    region_count = 3
    words = rng.integers(vocabulary_size, size=(2, 5, 7), dtype=np.uint8)
    regions = rng.integers(region_count, size=(10, 14), dtype=np.int32)

    frequencies = []
    for pixel_words in words.repeat(2, axis=1).repeat(2, axis=2):
        for word in range(vocabulary_size):
            frequencies.append([np.mean(pixel_words[regions == region] == word) for region in range(region_count)])

    responses = encode_histograms(count_region_words(words, vocabulary_size, regions, region_count))
    np.testing.assert_allclose(responses, encode_fractions_naively(np.array(frequencies)) - 0.5, atol=0.51)


def test_balanced_sampling_draws_classes_equally_and_skips_unlabeled_pixels():
    labels = np.repeat(np.uint8([0, 255, 1, 3]), [50_000, 9000, 990, 10]).reshape(200, 300)
    rates = compute_sampling_rates(np.array([50_000, 990, 0, 10]), sample_count=3000, balance=1)
    drawn_labels = labels.ravel()[draw_pixels(labels, rates, np.random.default_rng(0))]
    np.testing.assert_allclose(np.bincount(drawn_labels), [1000, 1000, 0, 1000], atol=1)


@pytest.mark.parametrize(
    ("array_name", "array", "message"),
    [
        ("thresholds", np.zeros(1, np.int16), "expected uint8 of shape (any), got int16 of shape (1)"),
        ("thresholds", np.zeros(0, np.uint8), "expected at least one threshold"),
        ("filters", np.zeros((1, 4), np.int16), "expected int16 of shape (1, 5), got int16 of shape (1, 4)"),
        ("filters", np.int16([[605, 0, 0, 1, 1]]), "expected plane indices from 0 to 604, got 605 to 605"),
        ("filters", np.int16([[-1, 0, 0, 1, 1]]), "expected plane indices from 0 to 604, got -1 to -1"),
        ("filters", np.int16([[0, -161, 0, 1, 1]]), "expected offsets of magnitude 160 or less, got 161"),
        ("gains", np.float32([[0, np.nan]]), "expected finite values"),
        ("bias", np.zeros(3, np.float32), "expected float32 of shape (2), got float32 of shape (3)"),
    ],
)
def test_validation_error_names_array_and_expected_value(array_name, array, message):
    config = RunConfig.model_validate(load_preset("paper"))
    pixel_stumps = Stumps(np.int16([[604, -160, 0, 1, 1]]), np.uint8([0]), np.float32([[0, 0]]), np.float32([0, 0]))
    superpixel_stumps = replace(pixel_stumps, filters=np.int16([[599]]))
    TextonBoost(pixel_stumps, superpixel_stumps).validate_arrays(config, class_count=2, band_count=3)

    invalid = TextonBoost(replace(pixel_stumps, **{array_name: array}), superpixel_stumps)
    with pytest.raises(SegcrfError, match=re.escape(f"textonboost/pixels/{array_name}: {message}")):
        invalid.validate_arrays(config, class_count=2, band_count=3)

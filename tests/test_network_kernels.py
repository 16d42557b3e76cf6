"""The network's input interpolation, gradients and inference, compared with naive formulas."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.special import log_softmax

from segcrf.config import RunConfig, load_preset
from segcrf.imaging.feature_maps import FeatureMap
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.recognition.batches import BATCH_SIZE, TrainingSamples, generate_batches
from segcrf.recognition.network import Layer, Network
from segcrf.recognition.network_inputs import compute_network_inputs, get_input_gains
from segcrf.recognition.optimizer import (
    LABEL_SMOOTHING,
    STEPS_PER_EPOCH,
    Schedule,
    build_network,
    compute_gradients,
    train_epochs,
)
from segcrf.recognition.tile_features import TileFeatures
from segcrf.runtime.errors import SegcrfError
from segcrf.superpixels.pooling import compute_region_means

pytestmark = pytest.mark.kernels

CLASS_COUNT = 6


@pytest.fixture
def config():
    settings = load_preset("default")
    settings["features"]["words"] = 24
    return RunConfig.model_validate(settings)


def generate_tile(rng, shape, config):
    """Return the features of a random tile whose colors and words depend on the class, and its labels (H, W)."""
    labels = gaussian_filter(rng.normal(size=(*shape, CLASS_COUNT)), (12, 12, 0)).argmax(axis=2)
    pixels = rng.uniform(40, 215, (CLASS_COUNT, 3))[labels] + rng.normal(0, 8, (*shape, 3))
    tile_image = TileImage(np.clip(pixels, 0, 255).astype(np.float32), Tile.from_shape(shape))

    grid_labels = labels[::2, ::2]
    word_noise = rng.integers(8, size=(1, config.word_map_count, *grid_labels.shape))
    words = ((4 * grid_labels + word_noise) % config.features.words).astype(np.uint8)

    ys, xs = np.indices(shape, np.int32)
    regions = np.stack([ys // size * (xs.max() // size + 1) + xs // size for size in (15, 25, 50)])
    return TileFeatures(tile_image, words, regions), labels


def train_network(samples, member_count, hidden_width):
    """Return an ensemble that is trained on all `samples` for three epochs."""
    members = []
    for member_index in range(member_count):
        *_, state = train_epochs(
            samples,
            np.arange(len(samples.labels)),
            Schedule(hidden_width, 3 * STEPS_PER_EPOCH, 0.001),
            seed=(0, member_index),
        )
        members.append(build_network(samples, hidden_width, state))
    return Network.concatenate_members(members)


def create_zero_layer(input_count, output_count, member_count=2):
    weights = np.zeros((member_count, input_count, output_count), np.float32)
    return Layer(weights, np.zeros((member_count, 1, output_count), np.float32))


@pytest.mark.parametrize("seed", range(4))
def test_feature_map_matches_bilinear_interpolation_before_and_after_cropping(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(256, size=(9, 11, 37), dtype=np.uint8)
    feature_map = FeatureMap(values, tuple(rng.uniform(5, 12, 2)), (3, 0))
    ys, xs = rng.uniform(16, 40, (2, 50))
    grid_coordinates = [(ys + 3.5) / feature_map.step[0] - 0.5, (xs + 0.5) / feature_map.step[1] - 0.5]
    channels = np.moveaxis(values, 2, 0)
    expected = np.column_stack(
        [map_coordinates(channel, grid_coordinates, float, order=1, mode="nearest") for channel in channels]
    )

    np.testing.assert_allclose(feature_map.sample_pixels(ys, xs), expected, atol=0.501)
    cropped = feature_map.crop_window((16, 16), (24, 24))
    np.testing.assert_allclose(cropped.sample_pixels(ys - 16, xs - 16), expected, atol=0.501)


def test_region_means_match_naive_means_and_are_zero_for_empty_region():
    rng = np.random.default_rng(0)
    values = rng.random((6, 7, 3))
    regions = rng.integers(4, size=(6, 7))
    expected_means = np.zeros((5, 3))
    for region in range(4):
        expected_means[region] = values[regions == region].mean(axis=0)

    means, areas = compute_region_means(values, regions, 5)
    np.testing.assert_allclose(means, expected_means, rtol=1e-5)
    np.testing.assert_array_equal(areas, np.bincount(regions.ravel(), minlength=5))


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=shape) for shape in ((6, 8), (9, 4), (5, 3))]
    inputs = rng.normal(size=(7, 5))
    labels = rng.integers(3, size=7)
    dropout_masks = [rng.random((7, 8)), rng.random((7, 4))]
    targets = (1 - LABEL_SMOOTHING) * np.eye(3)[labels] + LABEL_SMOOTHING / 3

    def compute_loss():
        activations = inputs
        for layer, dropout_mask in zip(layers[:-1], dropout_masks, strict=True):
            activations = np.maximum(activations @ layer[:-1] + layer[-1], 0) * dropout_mask
        scores = activations @ layers[-1][:-1] + layers[-1][-1]
        return -np.sum(targets * log_softmax(scores, axis=1)) / len(labels)

    gradients = [np.empty_like(layer) for layer in layers]
    compute_gradients(
        [layer.astype(np.float32) for layer in layers],
        inputs.astype(np.float32),
        labels,
        [dropout_mask.astype(np.float32) for dropout_mask in dropout_masks],
        gradients,
    )
    for layer, gradient in zip(layers, gradients, strict=True):
        for index in np.ndindex(layer.shape):
            loss_before = compute_loss()
            layer[index] += 1e-6
            assert (compute_loss() - loss_before) / 1e-6 == pytest.approx(gradient[index], abs=1e-3)


def test_grid_scores_match_naive_forward_pass_at_each_point(config):
    features, labels = generate_tile(np.random.default_rng(9), (100, 132), config)
    groups = compute_network_inputs(features, config)
    ys, xs = 2 * np.indices((50, 66)).reshape(2, -1) + 0.5
    inputs = np.hstack([group.sample_pixels(ys, xs) for group in groups])
    channel_counts = [group.values.shape[-1] for group in groups]
    samples = TrainingSamples(inputs, labels[::2, ::2].ravel(), channel_counts, get_input_gains(config), CLASS_COUNT)
    network = train_network(samples, member_count=2, hidden_width=32)

    outputs = inputs @ network.first.weights + network.first.bias
    for layer in (network.second, network.third):
        outputs = np.maximum(outputs, 0) @ layer.weights + layer.bias

    actual = network.compute_grid_scores(groups).reshape(-1, CLASS_COUNT)
    assert np.abs(actual - outputs.mean(axis=0)).mean() < 0.02 * outputs.std()


@pytest.mark.parametrize(
    ("layer_name", "layer", "message"),
    [
        ("first", create_zero_layer(0, 8), "first/weights: expected no empty axis, got (2, 0, 8)"),
        ("first", Layer(np.zeros((), np.float32), np.zeros(1)), "first/weights: expected float32 of shape (any, any,"),
        ("second", create_zero_layer(7, 4), "second/weights: expected float32 of shape (2, 8, any), got float32"),
        ("second", create_zero_layer(8, 4, member_count=1), "second/weights: expected float32 of shape (2, 8, any)"),
        ("second", replace(create_zero_layer(8, 4), bias=np.zeros((2, 1, 4))), "second/bias: expected float32"),
        ("third", create_zero_layer(4, 5), "third/weights: expected float32 of shape (2, 4, 6)"),
    ],
)
def test_validation_error_names_array_and_expected_shape(config, layer_name, layer, message):
    network = Network(create_zero_layer(10, 8), create_zero_layer(8, 4), create_zero_layer(4, CLASS_COUNT))
    network.validate_arrays(config, CLASS_COUNT, band_count=3)
    with pytest.raises(SegcrfError, match=re.escape(f"network/{message}")):
        replace(network, **{layer_name: layer}).validate_arrays(config, CLASS_COUNT, band_count=3)


def test_a_batch_has_the_standardized_inputs_of_its_enabled_channels_after_dropout():
    rng = np.random.default_rng(0)
    inputs = rng.integers(256, size=(50, 60), dtype=np.uint8)
    is_enabled = np.arange(60) % 10 != 0
    samples = TrainingSamples(inputs, np.arange(50), [10, 40, 10], (1, 1), 50, slice(1, 2), is_enabled)
    mean, scale = samples.standardization
    batches = list(itertools.islice(generate_batches(samples, np.arange(5, 50), rng), 200))

    factors = np.zeros((len(batches), BATCH_SIZE, 60))
    for batch_factors, (channels, batch_inputs, rows) in zip(factors, batches, strict=True):
        assert rows.min() >= 5
        batch_factors[:, channels] = batch_inputs / ((inputs[rows] - mean) * scale)[:, channels]
    has_dropout = is_enabled & (np.arange(60) >= 10) & (np.arange(60) < 50)
    np.testing.assert_allclose(factors[..., is_enabled & ~has_dropout], 1, rtol=1e-4)
    assert not factors[..., ~is_enabled].any()
    assert np.unique(factors[..., has_dropout].round(2)).tolist() == [0, 2.5]
    assert factors[..., has_dropout].mean() == pytest.approx(1, abs=0.05)

"""Training on a few strokes: blocks, inputs, priors, smoothing and the scaled settings."""

import cv2
import numpy as np
import pytest
from support import save_image

import segcrf
from segcrf.config import RunConfig, load_preset
from segcrf.crf.fitting import ValidationSample
from segcrf.crf.inputs import CrfInputs, Superpixels
from segcrf.crf.smoothing import SMOOTHING_LEVELS, choose_smoothing
from segcrf.crf.weights import get_initial_weights
from segcrf.datasets.blocks import NO_FOLD, assign_folds, assign_folds_by_position
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.recognition.batches import TrainingSamples
from segcrf.recognition.filter_inputs import add_color_noise, compute_filter_inputs, find_upright_channels
from segcrf.recognition.input_selection import InputLevel, select_channels
from segcrf.recognition.optimizer import Schedule, build_network, convert_to_state, train_epochs
from segcrf.recognition.priors import compute_prior_offsets, estimate_priors
from segcrf.stages.capacity import scale_config
from segcrf.stages.setup import resolve_config


def generate_cells(seed=0):
    """Return a noisy uint8 image (160, 160) of 9 bright discs, its labels 3 and 7, and strokes of equal total area."""
    truth = np.full((160, 160), 3, np.uint8)
    strokes = np.zeros_like(truth)
    for index, (y, x) in enumerate(30 + 50 * np.argwhere(np.ones((3, 3)))):
        cv2.circle(truth, (int(x), int(y)), 11, 7, -1)
        if index % 2 == 0:
            strokes[y - 1 : y + 2, x - 10 : x + 11] = 7
            strokes[y + 12 : y + 15, x - 10 : x + 11] = 3
            strokes[y - 26 : y - 24, x - 10 : x + 11] = 3
    noise = np.random.default_rng(seed).normal(0, 35, truth.shape)
    return np.clip(np.where(truth == 7, 165, 90) + noise, 0, 255).astype(np.uint8), truth, strokes


def test_one_scribbled_image_gives_whole_objects_of_the_right_area():
    image, truth, strokes = generate_cells()
    model = segcrf.train([image], [np.asfortranarray(strokes)], settings={"data.unlabelled": [0]}, jobs=1)
    mask = model.predict(generate_cells(seed=1)[0]).mask
    assert set(np.unique(mask)) == {3, 7}
    assert np.count_nonzero(mask == 7) == pytest.approx(np.count_nonzero(truth == 7), rel=0.1)
    assert cv2.connectedComponents((mask == 7).astype(np.uint8))[0] - 1 == 9


def test_the_score_of_one_image_comes_from_held_out_strokes(cli, tmp_path):
    """The labels are random, so only a model that has seen a stroke can know its class."""
    rng = np.random.default_rng(0)
    image = np.kron(rng.integers(0, 255, (8, 8, 3)), np.ones((20, 20, 1))).astype(np.uint8)
    classes = np.kron(rng.integers(1, 3, (8, 8)), np.pad(np.ones((4, 10)), ((8, 8), (5, 5)))).astype(np.uint8)
    labels_option = f"--labels={save_image(tmp_path / 'strokes.png', classes)}"
    metrics = cli.get_json(
        "run", save_image(tmp_path / "a.png", image), tmp_path / "run", labels_option, "--set=data.unlabelled=[0]"
    )
    assert (metrics["split"], metrics["held_out"]) == ("blocks", True)
    assert np.sum(metrics["confusion_matrix"]) == np.count_nonzero(classes)
    assert "needs held-out images" in cli.get_error_message("compare", tmp_path / "run")
    training_metrics = cli.get_json("evaluate", tmp_path / "run", "--split=train")
    assert metrics["global_accuracy"] < 0.68 < training_metrics["global_accuracy"]


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_strokes_whole_and_leave_each_class_to_every_member(seed):
    rng = np.random.default_rng(seed)
    stroke_labels = rng.choice([0, 1, 255], (6, 6)).astype(np.uint8)
    stroke_labels[0, :5] = 0, 0, 1, 1, 2
    labels = np.full((120, 120), 255, np.uint8)
    for (row, column), label in np.ndenumerate(stroke_labels):
        labels[20 * row : 20 * row + 3, 20 * column : 20 * column + 15] = label
    folds = assign_folds(labels, 3, rng.integers(3, size=3), np.zeros(3, bool))

    np.testing.assert_array_equal(folds == 255, labels == 255)
    np.testing.assert_array_equal(folds == NO_FOLD, labels == 2)
    assert np.ptp(folds.reshape(6, 20, 6, 20)[:, :3, :, :15], axis=(1, 3)).max() == 0
    assert all(len(np.unique(folds[labels == label])) > 1 for label in (0, 1))


def test_a_long_stroke_stays_whole():
    labels = np.full((120, 120), 255, np.uint8)
    labels[10:13, 10:110] = 0
    assert set(np.unique(assign_folds(labels, 3, np.zeros(1, int), np.zeros(1, bool)))) == {NO_FOLD, 255}


def test_a_spot_has_the_same_fold_in_every_slice():
    labels = np.kron(np.zeros((6, 6), np.uint8) + 1, np.pad(np.ones((4, 4), np.uint8), 8)) - np.uint8(1)
    other_labels = labels.copy()
    other_labels[:20, :20] = 255
    folds = assign_folds_by_position(labels, 3)
    assert set(np.unique(folds)) == {0, 1, 2, 255}
    np.testing.assert_array_equal(assign_folds_by_position(other_labels, 3)[20:], folds[20:])


def test_a_full_mask_is_cut_into_blocks():
    labels = np.repeat(np.uint8([0, 1]), 45)[:, None].repeat(90, axis=1)
    folds = assign_folds(labels, 3, np.zeros(2, int), np.zeros(2, bool))
    assert set(np.unique(folds)) == {0, 1, 2}
    assert np.ptp(folds[:30, :30]) == 0


@pytest.mark.parametrize("context_is_informative", [False, True])
def test_context_is_used_only_if_it_helps_on_other_strokes(context_is_informative):
    rng = np.random.default_rng(0)
    stroke_labels = np.arange(60, dtype=np.uint8) % 2
    local = 100 + 15 * stroke_labels.repeat(20)[:, None] + rng.normal(0, 20, (1200, 2))
    # The context identifies each stroke, which says nothing about another unless it also holds the class.
    context = (rng.normal(100, 20, (60, 40)) + 30 * context_is_informative * stroke_labels[:, None]).repeat(20, axis=0)
    inputs = np.clip(np.hstack([local, context]), 0, 255).astype(np.uint8)
    samples = TrainingSamples(inputs, stroke_labels.repeat(20), [2, 40], (1, 1), 2)
    is_held_out = np.arange(60).repeat(20) % 3 == np.arange(3)[:, None]
    levels = np.repeat([InputLevel.LOCAL, InputLevel.CONTEXT], [2, 40])
    channels = select_channels(samples, is_held_out, levels, InputLevel.POSITION, np.array([600, 600]), seed=0)
    assert channels.sum() == (42 if context_is_informative else 2)


def test_priors_are_recovered_from_unlabeled_pixels():
    rng = np.random.default_rng(0)
    values = rng.normal(np.where(rng.random(20_000) < 0.1, 1.5, -1.5))
    scores = np.float32(np.column_stack([-1.5 * values, 1.5 * values]))  # the log-odds for equal priors
    probabilities = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    assert estimate_priors(probabilities, np.array([0.5, 0.5]))[1] == pytest.approx(0.1, abs=0.01)

    underconfident = np.column_stack([scores / 2, np.zeros(len(scores), np.float32)])
    labels = (underconfident + compute_prior_offsets(underconfident, np.array([500, 500, 0]))).argmax(axis=1)
    np.testing.assert_allclose(np.bincount(labels, minlength=3) / len(labels), [0.9, 0.1, 0], atol=0.01)


@pytest.mark.parametrize(("stripe_width", "expected_level"), [(2, 0), (48, -1)])
def test_smoothing_stops_before_it_erases_a_class(stripe_width, expected_level):
    labels = np.broadcast_to(np.arange(96) % max(12, 2 * stripe_width) < stripe_width, (96, 96))
    scores = 3 * np.eye(2, dtype=np.float32)[labels.astype(int)]
    superpixels = Superpixels(
        np.zeros((1, 96, 96), np.uint32), np.zeros((1, 2), np.float32), np.ones((1, 96, 96), np.float32)
    )
    inputs = CrfInputs(np.zeros((96, 96, 1), np.float32), scores, superpixels, np.zeros(2, np.float32))
    assert (
        SMOOTHING_LEVELS[expected_level].items()
        <= choose_smoothing(
            [ValidationSample(inputs, np.full(inputs.pixels.shape[:2], 255, np.uint8))], get_initial_weights(unary=1), 5
        ).items()
    )


def compute_center_inputs(pixels):
    """Return the groups' samples, (1, D) each, at the center of `pixels` (64, 64, 2)."""
    groups = compute_filter_inputs(TileImage(np.ascontiguousarray(pixels), Tile.from_shape((64, 64))), [])
    return [group.sample_pixels(np.array([31.5]), np.array([31.5])) for group in groups]


def test_only_upright_channels_change_under_rotation():
    pixels = cv2.GaussianBlur(np.random.default_rng(0).uniform(0, 255, (64, 64, 2)).astype(np.float32), (9, 1), 0)
    original, rotated = (np.hstack(compute_center_inputs(view))[0].astype(int) for view in (pixels, np.rot90(pixels)))
    is_upright = find_upright_channels(2, position_count=0)
    assert np.abs(original - rotated)[~is_upright].max() <= 1
    assert np.abs(original - rotated)[is_upright].mean() > 10


def test_color_noise_changes_the_channels_that_brightness_changes():
    pixels = np.random.default_rng(0).uniform(50, 150, (64, 64, 2)).astype(np.float32)
    groups = compute_center_inputs(pixels)
    original = np.hstack(groups)[0].astype(int)
    is_color = np.abs(np.hstack(compute_center_inputs(pixels + 40))[0] - original) > 20
    groups = [group.repeat(20, axis=0) for group in groups]
    add_color_noise(groups, 2, np.random.default_rng(0))
    np.testing.assert_array_equal((np.hstack(groups) != original).any(axis=0), is_color)


def test_a_warm_start_has_the_same_scores_under_another_standardization():
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 255, (300, 6), np.uint8)
    samples = TrainingSamples(inputs, inputs[:, 0] // 128, [3, 3], (1, 1), 2)
    *_, state = train_epochs(samples, np.arange(300), Schedule(8, 20, 0.02), (0, 0))
    network = build_network(samples, 8, state)
    other_samples = TrainingSamples(inputs // 2, samples.labels, [3, 3], (1, 1), 2)
    restored = build_network(other_samples, 8, convert_to_state(other_samples, network))
    np.testing.assert_allclose(restored.compute_sample_scores(inputs), network.compute_sample_scores(inputs), atol=0.01)


def test_scaling_keeps_the_users_settings_and_stops_at_many_labels():
    config = resolve_config(None, "default", ("--set", {"network.width": 200}))
    scaled = scale_config(config, 100)
    assert (scaled.network.width, scaled.network.context) == (200, "filters")
    assert scaled.network.steps < scale_config(config, 2000).network.steps < config.network.steps
    assert scale_config(config, 10_000) == config
    for unscaled in (
        RunConfig(**load_preset("paper")),
        resolve_config(None, None, ("", {"network.scale_down": False})),
    ):
        assert scale_config(unscaled, 100) == unscaled

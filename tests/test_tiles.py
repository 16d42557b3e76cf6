"""Large images, which are processed in overlapping tiles and CRF windows."""

from dataclasses import replace

import numpy as np
import pytest
from support import QUICK_OPTIONS, format_overrides, read_files, save_image

import segcrf
from segcrf.model import result
from segcrf.model.preprocessor import Preprocessor
from segcrf.workflows.synthetic_scenes import generate_scene


@pytest.mark.parametrize("seed", range(20))
def test_crf_windows_cover_every_pixel_exactly_once_at_any_zoom(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 900, 2).tolist())
    zoom = rng.choice([0.25, 0.37, 1, 2])
    tile_side = int(rng.choice([256, 700]))
    preprocessor = Preprocessor(zoom, [1], {"8-bit": [[0, 255]]}, tile_side, 50)
    coverage_counts = np.zeros(shape, int)
    for tile in preprocessor.list_tiles(shape):
        assert max(tile.shape) <= tile_side + 16
        for crf_window in preprocessor.split_into_crf_windows(tile, 21, rng.uniform(3, 160)):
            assert max(crf_window.shape) <= preprocessor.get_crf_window_side(21) + 16
            assert np.empty(tile.shape)[tile.to_local_window(crf_window.padded_window)].shape == crf_window.shape
            scores = np.zeros((*crf_window.shape, 2), np.float32)
            for window, values in preprocessor.resample_to_original(scores, crf_window, shape):
                assert values.shape[:2] == coverage_counts[window].shape
                coverage_counts[window] += 1
    assert (coverage_counts == 1).all()


def shrink_tiles(model):
    """Return `model` with tiles that are 192 pixels larger than their two margins."""
    image_config = model.config.image.model_copy(update={"tile": 2 * model.preprocessor.tile_margin + 192})
    return replace(model, config=model.config.model_copy(update={"image": image_config}))


def test_tiled_prediction_agrees_with_untiled_prediction(any_run):
    model = segcrf.load(any_run)
    tiled_model = shrink_tiles(model)
    tile_side = tiled_model.preprocessor.tile_side
    image, _ = generate_scene(np.random.default_rng(0), (tile_side + 45, tile_side + 14))
    assert len(tiled_model.preprocessor.list_tiles(image.shape)) >= 4
    assert np.mean(tiled_model.predict(image, jobs=2).labels == model.predict(image).labels) > 0.99


def test_recomputed_probabilities_match_stored_ones_from_two_jobs(any_run, monkeypatch):
    model = shrink_tiles(segcrf.load(any_run))
    image, _ = generate_scene(np.random.default_rng(0), (61, model.preprocessor.tile_side + 14))
    assert len(model.preprocessor.list_tiles(image.shape)) == 2
    expected = model.predict(image, jobs=2)
    monkeypatch.setattr(result, "_MAX_STORED_BYTES", 0)
    large_result = model.predict(image)
    assert "probabilities" not in vars(large_result)
    for name in ("labels", "uncertainty", "probabilities"):
        np.testing.assert_array_equal(getattr(large_result, name), getattr(expected, name))


def test_windowed_crf_agrees_with_a_single_window_for_any_job_count(any_run, monkeypatch):
    model = segcrf.load(any_run)
    model = replace(model, weights={**model.weights, "appearance_sigma": 40.0})  # a wider kernel needs larger windows
    image, _ = generate_scene(np.random.default_rng(1), (403, 390))
    expected = model.predict(image).probabilities
    monkeypatch.setattr(Preprocessor, "get_crf_window_side", lambda *_: 300)
    windowed = model.predict(image).probabilities
    assert 0 < np.abs(windowed - expected).mean() < 0.002
    np.testing.assert_array_equal(model.predict(image, jobs=3).probabilities, windowed)


def test_staged_predictions_of_tiled_images_match_predict(cli, tmp_path):
    dataset = tmp_path / "data"
    run = tmp_path / "run"
    output_directory = tmp_path / "out"
    shape = 121, 450
    for seed, split in enumerate(("train", "train", "val", "test")):
        image, mask = generate_scene(np.random.default_rng(seed), shape)
        save_image(dataset / f"{split}/images/{seed}.png", image)
        save_image(dataset / f"{split}/masks/{seed}.png", mask)
    options = format_overrides({"image.tile": 300, "network.reach": 64, "fit.pixels": 30_000})
    assert cli.get_json("run", dataset, run, *QUICK_OPTIONS, *options)["global_accuracy"] > 0.8
    model = segcrf.load(run)
    assert len(model.preprocessor.list_tiles(shape)) == 3

    cli.run_successfully("predict", run, dataset / "test/images", "--out", output_directory, "--probabilities")
    assert read_files(output_directory, "*.png") == read_files(run / "predictions/test")
    expected = model.predict(dataset / "test/images/3.png").probabilities
    np.testing.assert_array_equal(np.load(output_directory / "3.probabilities.npy"), expected)


@pytest.mark.parametrize("zoom", [0.25, 0.37])
def test_downscaling_keeps_isolated_labeled_pixels(zoom):
    labels = np.full((403, 501), 255, np.uint8)
    labels[5::41, 7::53] = np.arange(100).reshape(10, 10)
    (downscaled_labels,) = Preprocessor(zoom, [1], {"8-bit": [[0, 255]]}, 256, 50).iterate_tile_labels(labels)
    assert set(downscaled_labels.ravel()) == set(labels.ravel())

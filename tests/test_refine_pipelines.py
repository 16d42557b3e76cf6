"""`refine`, `tune` and `score` on what weakly supervised pipelines save: CAMs, resized scores and pickles."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, zoom
from support import generate_noisy_scene, read_pixels, save_image

import segcrf
from segcrf import SegcrfError
from segcrf.io.score_values import add_background, change_background

IMAGE, TRUTH, LOGITS = generate_noisy_scene(0)
NO_CRF = {"smoothness": 0, "appearance": 0}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()


def create_cams(truth, class_ids):
    """Return blurred maps (C, H, W) on different scales, which fall to half their maximum at the true border."""
    return np.array([(3 + index) * gaussian_filter(1.0 * (truth == index), 3) for index in class_ids], np.float32)


def write_cam_set(image_count=4):
    """Write images with a background and a different pair of rectangles each, their masks, and their CAMs."""
    for index in range(image_count):
        class_ids = [1 + index % 2, 3]
        truth = np.zeros((72, 96), np.uint8)
        truth[10 + index : 45, 10:40] = class_ids[0]
        truth[30:62, 55 + index : 88] = class_ids[1]
        save_image(Path(f"in/{index}.png"), np.full((72, 96, 3), 128, np.uint8))
        save_image(Path(f"masks/{index}.png"), truth)
        np.savez(f"model/{index}.npz", cam=create_cams(truth, class_ids)[:, ::2, ::2], keys=class_ids)


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_cams_of_present_classes_are_scaled_one_by_one_and_thresholded(threshold):
    cams = np.random.default_rng(0).normal(size=(2, 72, 96)) * np.array([1, 40])[:, None, None]
    scaled = cams / cams.max(axis=(1, 2), keepdims=True)
    expected = np.where(scaled.max(axis=0) < threshold, 0, np.array([7, 15])[scaled.argmax(axis=0)])
    result = segcrf.refine(IMAGE, cams=cams, class_ids=[7, 15], background=threshold, **NO_CRF)
    assert np.array_equal(result.labels, expected)


def test_a_faint_cam_of_an_unlisted_class_stays_background():
    cams = np.zeros((2, 72, 96))
    cams[0, :, :30] = 50
    cams[1, :, 60:] = 1
    assert np.array_equal(segcrf.refine(IMAGE, cams=cams, **NO_CRF).labels, cams[0] > 0)


def test_changing_the_threshold_equals_converting_with_it():
    activations = np.random.default_rng(0).uniform(0.005, 1, (50, 3)).astype(np.float32)
    changed = change_background(add_background(activations, 0.2), 0.2, 0.45)
    assert np.allclose(changed, add_background(activations, 0.45), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cams": np.ones((2, 72, 96)), "class_ids": [0, 4]}, "add 1"),
        ({"cams": np.full((2, 72, 96), np.nan)}, "NaN"),
        ({"probabilities": np.full((2, 72, 96), 0.2)}, "cams="),
        ({"logits": LOGITS, "background": 0.3}, "cams="),
    ],
)
def test_misread_cams_raise_an_error(arguments, message):
    with pytest.raises(SegcrfError, match=message):
        segcrf.refine(IMAGE, **arguments)


def test_tune_fits_the_threshold_that_refine_and_score_then_use(cli):
    write_cam_set()
    options = "--kind=cams", "--key=cam", "--class-ids-key=keys"
    cli.run_successfully("tune", "in", "model", "masks", "--out=crf.toml", "--trials=12", *options)
    threshold = tomllib.loads(Path("crf.toml").read_text())["background"]
    assert threshold == pytest.approx(0.47, abs=0.1)

    def compute_mean_iou(*arguments):
        return cli.get_json("score", *arguments)["mean_iou"]

    fitted_iou = compute_mean_iou("model", "masks", *options, f"--background={threshold}")
    assert fitted_iou > compute_mean_iou("model", "masks", *options) + 0.1
    cli.run_successfully("refine", "in", "model", "--out=out", "--params=crf.toml", *options)
    assert compute_mean_iou("out", "masks") == pytest.approx(fitted_iou, abs=0.03)


def test_tune_refuses_a_threshold_for_scores_that_are_not_cams(cli):
    write_cam_set()
    options = "--kind=logits", "--key=cam", "--class-ids-key=keys", "--set=background=0.3"
    assert "--kind cams" in cli.get_error_message("tune", "in", "model", "masks", "--out=crf.toml", *options)


def test_score_reads_a_directory_of_probabilities_without_options(cli):
    probabilities = segcrf.refine(IMAGE, logits=LOGITS, **NO_CRF).probabilities
    np.save("model/a.npy", probabilities)
    save_image(Path("masks/a.png"), TRUTH.astype(np.uint8))
    metrics = cli.get_json("score", "model", "masks")
    assert metrics["global_accuracy"] == pytest.approx(np.mean(LOGITS.argmax(axis=-1) == TRUTH))


@pytest.mark.parametrize("class_axis", [0, -1])
@pytest.mark.parametrize("shape", [(32, 64), (50, 25), (128, 128), (144, 192), (100, 256)])
def test_scores_of_any_size_and_aspect_ratio_are_stretched(shape, class_axis):
    logits = 5 * np.eye(LOGITS.shape[-1])[TRUTH]
    resized = zoom(logits, (shape[0] / 72, shape[1] / 96, 1), order=1, mode="nearest", grid_mode=True)
    result = segcrf.refine(IMAGE, logits=np.moveaxis(resized, -1, class_axis), **NO_CRF)
    assert np.mean(result.labels == TRUTH) > 0.93


@pytest.mark.parametrize(("shape", "cause"), [((74, 98), "padding"), ((72, 80), "cropping"), ((48, 36), "transposing")])
def test_a_size_that_suggests_another_geometry_needs_resized(cli, shape, cause):
    logits = zoom(5 * np.eye(LOGITS.shape[-1])[TRUTH], (shape[0] / 72, shape[1] / 96, 1), order=1)
    with pytest.raises(SegcrfError, match=cause):
        segcrf.refine(IMAGE, logits=logits)
    np.save("model/a.npy", logits * 2 - 1)
    save_image(Path("in/a.png"), IMAGE)
    cli.run_successfully("refine", "in", "model", "--out=out", "--kind=logits", "--resized")
    assert np.mean(read_pixels(Path("out/a.png")) == TRUTH) > 0.93


@pytest.mark.parametrize("suffix", [".npy", ".pt"])
@pytest.mark.parametrize("is_keyed_by_class", [False, True])
def test_a_pickle_is_refused_with_a_command_that_converts_it(cli, suffix, is_keyed_by_class):
    directory = Path("my $cams")
    directory.mkdir()
    cams = create_cams(TRUTH, [1, 2])
    arrays = pytest.importorskip("torch").from_numpy(cams) if suffix == ".pt" else cams
    content = {1: arrays[0], 2: arrays[1]} if is_keyed_by_class else {"scores": arrays, "class_ids": [1, 2]}
    if suffix == ".pt":
        sys.modules["torch"].save(content, directory / "a.pt")
    else:
        np.save(directory / "a.npy", content)
    save_image(Path("in/a.png"), IMAGE)
    options = "--out=out", "--kind=cams", "--key=scores", "--class-ids-key=class_ids"

    message = cli.get_error_message("refine", "in", directory, *options)
    (command,) = (line for line in message.splitlines() if line.startswith("python -c"))
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": search_path})
    cli.run_successfully("refine", "in", "my $cams-npz", *options)
    assert np.array_equal(read_pixels(Path("out/a.png")), segcrf.refine(IMAGE, cams=cams, class_ids=[1, 2]).labels)

"""Training the network recognizer."""

import json
import shutil

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter
from support import QUICK_SETTINGS, read_files

import segcrf
from segcrf.recognition import optimizer
from segcrf.stages import checkpoints, train_network
from segcrf.stages.setup import open_run


def test_members_hold_out_disjoint_images_and_the_ensemble_trains_on_all(default_run):
    plan = open_run(default_run).final_plan
    first, second = map(set, plan.held_out_items)
    assert set(plan.training_items) == {*plan.splits["train"], *plan.splits["val"]} > first | second
    assert (len(first), len(second), len(first & second)) == (1, 1, 0)


def test_network_resumed_from_checkpoints_matches_uninterrupted_training(cli, default_run, tmp_path, monkeypatch):
    run = shutil.copytree(default_run, tmp_path / "run")
    resumed_epochs = []

    def train_and_interrupt_second_member(*arguments):
        checkpoint = arguments[-1]
        resumed_epochs.append(None if checkpoint is None else len(checkpoint.errors))
        for state in optimizer.train_epochs(*arguments):
            yield state
            if len(resumed_epochs) == 2:
                raise KeyboardInterrupt

    (run / "boost/network.h5").unlink()
    monkeypatch.setattr(checkpoints, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(train_network, "train_epochs", train_and_interrupt_second_member)
    assert cli.get_exit_code("train-boost", run, "--jobs", 1) == 130
    cli.run_successfully("train-boost", run, "--jobs", 1)
    assert resumed_epochs == [None, None, 3, 1]
    assert read_files(run / "boost") == read_files(default_run / "boost")


def test_probabilities_are_calibrated(default_run):
    assert json.loads((default_run / "metrics.json").read_text())["calibration_error"] < 0.05


def generate_cracked_surface(seed):
    """Return a uint8 grayscale image (160, 200) with three dark polylines one pixel wide, and their uint8 mask."""
    rng = np.random.default_rng(seed)
    mask = np.zeros((160, 200), np.uint8)
    for _ in range(3):
        vertices = rng.uniform(20, 140, 2) + np.cumsum(rng.normal(rng.normal(0, 6, 2), 5, (12, 2)), axis=0)
        cv2.polylines(mask, [vertices.astype(np.int32)], False, 1)
    background = 140 + 150 * gaussian_filter(rng.normal(size=mask.shape), 3) + rng.normal(0, 6, mask.shape)
    return np.uint8(background - 50.0 * mask), mask


def test_structures_one_pixel_wide_are_segmented():
    images, masks = zip(*map(generate_cracked_surface, range(5)), strict=True)
    settings = QUICK_SETTINGS | {"network.view_pixels": 3_000_000, "network.steps": 800}
    model = segcrf.train(images, masks, settings=settings)
    test_images, truth = map(np.array, zip(*map(generate_cracked_surface, range(9, 14)), strict=True))
    labels = np.array([model.predict(image).labels for image in test_images])
    assert (labels & truth).sum() / (labels | truth).sum() > 0.8

"""Runs that releases have stored. The tolerances are those in docs/artifacts.md."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import read_pixels

import segcrf

RUNS = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/*/model.h5"))
PREDICTION = "predictions/test/scene00.png"


@pytest.fixture(params=RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def stored_run(request, tmp_path):
    return shutil.copytree(request.param.parent, tmp_path / "copy") / request.param.name


def test_there_are_stored_runs_of_both_recognizers():
    assert {run.name for run in RUNS} >= {"default", "paper"}


def test_a_stored_model_gives_the_same_predictions(stored_run):
    result = segcrf.load(stored_run).predict(stored_run.parent / "scenes/test/images/scene00.png")
    assert np.mean(result.labels == read_pixels(stored_run / PREDICTION)) >= 0.995
    expected = np.load(stored_run.with_suffix(".npz"))["probabilities"]
    assert np.abs(result.probabilities - expected).sum(axis=2).mean() / 2 < 0.01


def test_a_stored_model_keeps_every_weight_when_it_is_saved_again(stored_run, tmp_path):
    with h5py.File(stored_run / "model.h5") as file:
        expected = dict(file["weights"].attrs)
    segcrf.load(stored_run).save(tmp_path / "model.h5")
    assert expected.items() <= segcrf.load(tmp_path).weights.items()


def test_a_stored_run_is_done(cli, stored_run):
    assert cli.get_json("status", stored_run)["next"] is None


def read_datasets(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][...] for name in names if isinstance(file[name], h5py.Dataset)}


@pytest.mark.parametrize("name", ["codebook.h5", "words/test/scene00.h5", "inference/test/scene00.h5"])
def test_an_artifact_is_rebuilt_from_stored_ones(cli, stored_run, name):
    expected_labels = read_pixels(stored_run / PREDICTION)
    expected_datasets = read_datasets(stored_run / name)
    (stored_run / name).unlink()
    (stored_run / PREDICTION).unlink()  # so that inference runs on the rebuilt artifact
    cli.run_successfully("run", stored_run.parent / "scenes", stored_run)
    assert "damaged" not in cli.stderr

    datasets = read_datasets(stored_run / name)
    assert datasets.keys() == expected_datasets.keys()
    for key, expected in expected_datasets.items():
        tolerance = 8 if key == "confidence" else 0.02 * np.abs(expected).max()
        # On another CPU, k-means may converge to slightly different centers.
        assert np.mean(np.isclose(datasets[key], expected, atol=tolerance)) > (0.5 if name == "codebook.h5" else 0.99)
    assert np.mean(read_pixels(stored_run / PREDICTION) == expected_labels) >= 0.995


@pytest.mark.parametrize("name", ["dissimilarity.h5", "model.h5"])
def test_a_refit_on_stored_artifacts_is_as_accurate_and_renews_the_predictions(cli, stored_run, name):
    truth = read_pixels(stored_run.parent / "scenes/test/masks/scene00.png")
    stored_accuracy = np.mean(read_pixels(stored_run / PREDICTION) == truth)
    (stored_run / name).unlink()
    cli.run_successfully("run", stored_run.parent / "scenes", stored_run)
    labels = segcrf.load(stored_run).predict(stored_run.parent / "scenes/test/images/scene00.png").labels
    np.testing.assert_array_equal(read_pixels(stored_run / PREDICTION), labels)
    assert np.mean(labels == truth) > stored_accuracy - 0.03

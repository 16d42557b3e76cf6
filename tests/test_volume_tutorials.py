"""The tutorials for a stack and a map, and `predict` with the models that they train."""

import contextlib
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
from support import CliRunner, read_files
from test_docs import read_code_blocks
from volume_support import TRAINING_OPTIONS, write_tiff

import segcrf
from segcrf.io.volumes import open_volume
from segcrf.model.volume_prediction import VolumePredictor


def run_tutorial(page, directory):
    """Run the page's code and commands in `directory`, and return it and the true labels."""
    namespace = {}
    with contextlib.chdir(directory):
        exec(*read_code_blocks(page, "python"), namespace)
        for line in "".join(read_code_blocks(page, "sh")).splitlines():
            arguments = shlex.split(line)[1:]
            CliRunner(None).run_successfully(*arguments, "--jobs=1", *(TRAINING_OPTIONS if "run" in arguments else []))
    return directory, namespace["truth"]


@pytest.fixture(scope="module")
def stack_tutorial(tmp_path_factory):
    return run_tutorial("stacks.md", tmp_path_factory.mktemp("stack"))


@pytest.fixture(scope="module")
def map_tutorial(tmp_path_factory):
    return run_tutorial("maps.md", tmp_path_factory.mktemp("map"))


def test_stack_tutorial_gives_a_calibrated_label_stack(stack_tutorial):
    directory, truth = stack_tutorial
    path = directory / "cells-labels/cells.tif"
    assert np.mean(tifffile.imread(path) == truth) > 0.85
    assert open_volume(path).geometry.spacing == (2, 0.5, 0.5)
    assert "um^3" in path.with_name("objects.csv").read_text()


def test_map_tutorial_gives_a_geotiff_on_the_scene(map_tutorial):
    directory, truth = map_tutorial
    with (
        rasterio.open(directory / "survey-labels/scene.tif") as output,
        rasterio.open(directory / "survey/scene.tif") as scene,
    ):
        assert (output.crs, output.transform, output.nodata) == (scene.crs, scene.transform, scene.nodata)
        np.testing.assert_array_equal(output.read_masks(1) == 0, truth == 0)
        assert np.mean(output.read(1, masked=True).filled(0) == truth) > 0.85
    assert "m^2" in (directory / "survey-labels/areas.csv").read_text()


def test_intensities_are_checked_for_the_whole_stack(stack_tutorial, tmp_path, cli):
    directory, _ = stack_tutorial
    image = tifffile.imread(directory / "microscope/cells.tif")[:5, :32, :32]
    write_tiff(tmp_path / "in/scaled.tif", image + 20_000)
    image[0] //= 100
    write_tiff(tmp_path / "in/dim.tif", image)
    arguments = "predict", directory / "cells-run", tmp_path / "in", "--masks", "--out"
    for jobs in (1, 2):
        assert "1 of 2" in cli.get_error_message(*arguments, tmp_path / str(jobs), "--jobs", jobs)
        assert "scaled.tif has values from" in cli.stderr
    assert list(read_files(tmp_path / "1")) == ["dim.tif"]
    assert read_files(tmp_path / "1") == read_files(tmp_path / "2")


def test_predict_replaces_only_its_own_unedited_geotiff(map_tutorial, tmp_path, cli):
    directory, _ = map_tutorial
    scene = shutil.copy(directory / "survey/scene.tif", tmp_path)
    arguments = "predict", directory / "survey-run", scene, "--out"
    assert "is an input" in cli.get_error_message(*arguments, tmp_path)
    output_directory = shutil.copytree(directory / "survey-labels", tmp_path / "out")
    cli.run_successfully(*arguments, output_directory, "--export", "geojson")
    assert list(output_directory.glob("geojson/**/scene.geojson"))
    with rasterio.open(output_directory / "scene.tif", "r+") as dataset:
        dataset.write(np.full((1, 8, 8), 3, np.int16), window=((50, 58), (50, 58)))
    assert "edited since" in cli.get_error_message(*arguments, output_directory)


def test_labels_of_another_model_are_not_mixed_in(map_tutorial, stack_tutorial, tmp_path, cli):
    shutil.copy(map_tutorial[0] / "survey-labels/scene.tif", tmp_path)
    directory, _ = stack_tutorial
    arguments = "predict", directory / "cells-run", directory / "microscope/cells.tif", "--out", tmp_path
    assert "results of another model" in cli.get_error_message(*arguments)


@pytest.mark.parametrize("zoom", [0.5, 1.0, 2.0])
def test_scene_read_by_window_matches_scene_read_whole(map_tutorial, monkeypatch, zoom):
    directory, truth = map_tutorial
    model = segcrf.load(directory / "survey-run")
    vars(model)["preprocessor"] = replace(model.preprocessor, zoom=zoom, tile_side=int(144 * zoom), tile_margin=16)
    volume = open_volume(directory / "survey/scene.tif")

    def predict_labels():
        labels = np.full(truth.shape, -1)
        for window in VolumePredictor(model, volume).predict_volume():
            labels[window.box] = np.where(window.is_valid, window.probabilities.argmax(axis=2) + 1, 0)
        return labels

    expected = predict_labels()
    read_windows = []
    read_stored = volume.read_stored
    monkeypatch.setattr(volume, "read_stored", lambda *args: read_windows.append(args[1]) or read_stored(*args))
    for module in ("io.planes", "model.preprocessor", "model.volume_prediction"):
        monkeypatch.setattr(f"segcrf.{module}.MAX_WHOLE_PLANE_VALUES", 0)
    monkeypatch.setattr("segcrf.io.planes._MAX_STRIP_VALUES", 30_000)
    assert expected.min() == 0
    assert np.mean(predict_labels() == expected) > 0.99
    assert max(truth[window].size for window in read_windows) < truth.size

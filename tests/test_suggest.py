"""`suggest`: the ranking, and the candidates of each kind of input."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from support import read_pixels, save_image

from segcrf.io.volumes import open_volume
from segcrf.workflows.suggestion import candidates
from segcrf.workflows.suggestion.patches import Patches, describe_patches
from segcrf.workflows.suggestion.ranking import rank_candidates

STORED = Path(__file__).parent / "stored/format-1"
MODEL = STORED / "default/model.h5"
PIXELS = read_pixels(STORED / "scenes/test/images/scene00.png")[:40, :48]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_patches(appearance, uncertainty):
    """Return an image of two equal patches."""
    return Patches(*(np.float32([value, value]) for value in ([appearance], [0.5, 0.5], uncertainty, 0.5)))


def test_ranking_takes_one_image_of_each_kind_by_uncertainty():
    certain, rare, common = create_patches(0, 0.3), create_patches(50, 1), create_patches(100, 0.5)
    images = [certain, certain, rare, common, common, common]
    assert rank_candidates(images, [], 3) == [2, 3, 0]
    assert rank_candidates(images, [common], 2) == [2, 0]
    assert sorted(rank_candidates(images, [], 10)) == list(range(6))


def test_a_varied_image_is_ranked_before_a_uniform_outlier():
    varied = create_patches(0, 0.7)._replace(appearance=np.float32([[0], [50]]))
    assert rank_candidates([create_patches(100, 1), varied], [], 1) == [1]


def test_patches_average_the_valid_part_of_an_image():
    probabilities = np.zeros((32, 32, 2), np.float32)
    probabilities[:16, :, 0] = 1
    probabilities[16:] = 0.5
    is_valid = np.indices((32, 32))[1] < 8
    patches = describe_patches(np.full((32, 32, 3), (10, 20, 60), np.float32), probabilities, is_valid, 32 * 32)
    np.testing.assert_allclose(patches.appearance, [[30, -20, -10, 30, 0, 0, 0, 0]] * 64, atol=0.01)
    np.testing.assert_allclose(patches.uncertainty, [0] * 32 + [1] * 32, atol=1e-3)
    assert patches.areas.sum() == 0.25


def test_duplicate_is_suggested_after_a_different_image(cli):
    for name, pixels in {"a": PIXELS, "b": PIXELS, "c": 255 - PIXELS, "d": PIXELS[:1, :1]}.items():
        save_image(Path(f"in/{name}.png"), pixels)
    cli.run_successfully("predict", MODEL, "in", "--out", "in/out")
    suggestions = cli.get_json("suggest", MODEL, "in", "--jobs", 1)
    assert [suggestion["rank"] for suggestion in suggestions] == [1, 2, 3, 4]
    assert {Path(suggestion["image"]).name for suggestion in suggestions[:2]} == {"a.png", "c.png"}
    assert cli.get_json("suggest", MODEL, "in", "--jobs", 2, "--top", 2) == suggestions[:2]


def test_labeled_images_of_the_run_are_left_out(cli):
    save_image(Path("new.png"), PIXELS)
    lines = cli.run_successfully("suggest", MODEL, STORED / "scenes/train/images", "new.png").splitlines()
    assert len(lines) == 2
    assert lines[1].endswith("new.png")
    assert "Left out 3" in cli.stderr


def test_unreadable_image_is_reported_after_the_others_are_ranked(cli):
    save_image(Path("in/a.png"), PIXELS)
    Path("in/b.png").write_bytes(b"damaged")
    assert "1 image(s) failed" in cli.get_error_message("suggest", MODEL, "in", "--json")
    assert [Path(suggestion["image"]).name for suggestion in json.loads(cli.stdout)] == ["a.png"]
    assert "b.png" in cli.stderr


def test_stack_is_suggested_by_time_point_and_slice(cli):
    planes = np.stack([PIXELS] * 6).reshape(2, 3, *PIXELS.shape)
    planes[1, 2] = 255 - PIXELS
    tifffile.imwrite("stack.tif", planes, imagej=True, photometric="rgb", metadata={"axes": "TZYXS"})
    suggestions = cli.get_json("suggest", MODEL, "stack.tif", "--top", 2)
    assert {(suggestion["time"], suggestion["slice"]) for suggestion in suggestions} == {(0, 0), (1, 2)}


@pytest.mark.parametrize("direction", [1, -1])
def test_nifti_slice_has_its_stored_axis_and_index(direction):
    voxels = np.indices((6, 4, 5), np.int16)[1]
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 5 * direction, 1, 1])), "scan.nii")
    volume = open_volume(Path("scan.nii"))
    for index in range(4):
        assert candidates.locate_slice(volume, index) == {"slice": volume.read_image(index).pixels.max(), "axis": 1}


def test_scene_is_suggested_by_window_without_nodata(cli, monkeypatch):
    monkeypatch.setattr(candidates, "_WINDOW_SIDE", 24)
    bands = np.maximum(PIXELS, 1).transpose(2, 0, 1)
    bands[:, :20] = 0
    transform = rasterio.Affine(10, 0, 1000, 0, -10, 5000)
    with rasterio.open("scene.tif", "w", "GTiff", 48, 40, 3, "EPSG:32633", transform, "uint8", 0) as scene:
        scene.write(bands)
    suggestions = sorted(cli.get_json("suggest", MODEL, "scene.tif"), key=lambda suggestion: suggestion["bounds"])
    assert [(suggestion["window"], suggestion["bounds"]) for suggestion in suggestions] == [
        ({"x": 0, "y": 20, "width": 24, "height": 20}, [1000, 4600, 1240, 4800]),
        ({"x": 24, "y": 20, "width": 24, "height": 20}, [1240, 4600, 1480, 4800]),
    ]
    assert "24×20 pixels at x 0, y 20, map x 1000 to 1240" in cli.run_successfully("suggest", MODEL, "scene.tif")

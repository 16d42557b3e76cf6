import csv
import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from support import QUICK_SETTINGS, read_files, read_pixels, save_image

import segcrf


@pytest.fixture
def image_pixels(shared_scenes):
    return read_pixels(shared_scenes / "test/images/scene00.png")


def test_predict_writes_every_output_kind_in_mirrored_directories(cli, paper_run, image_pixels, tmp_path):
    path = save_image(tmp_path / "in/día #1/a [b].PNG", image_pixels)
    output_directory = tmp_path / "out"
    cli.run_successfully(
        "predict",
        paper_run,
        tmp_path / "in",
        "--out",
        output_directory,
        "--masks",
        "--overlays",
        "--probabilities",
        "--uncertainty",
        "--areas",
    )
    expected = segcrf.load(paper_run).predict(path)
    stem = output_directory / "día #1/a [b]"
    with Image.open(f"{stem}.png") as labels:
        assert labels.mode == "P"
        np.testing.assert_array_equal(labels, expected.labels)
    np.testing.assert_array_equal(np.load(f"{stem}.probabilities.npy"), expected.probabilities)
    np.testing.assert_allclose(read_pixels(f"{stem}.uncertainty.png") / 255, expected.uncertainty, atol=0.002)
    assert read_pixels(f"{stem}.overlay.png").shape == image_pixels.shape
    rows = list(csv.DictReader((output_directory / "areas.csv").read_text("utf-8-sig").splitlines()))
    assert [int(row["pixels"]) for row in rows] == np.bincount(expected.labels.ravel(), minlength=6).tolist()


@pytest.mark.parametrize(
    "mask_values", [np.uint8([0, 255]), np.uint16([300, 7000]), np.uint8([[9, 0, 200], [200, 99, 0]])]
)
def test_masks_use_the_training_values_and_area_cells_escape_formulas(
    cli, shared_scenes, image_pixels, tmp_path, mask_values
):
    images = sorted((shared_scenes / "train/images").iterdir())[:3]
    masks = [mask_values[np.uint8(read_pixels(shared_scenes / "train/masks" / image.name) > 1)] for image in images]
    value_settings = (
        mask_values.tolist() if mask_values.ndim == 1 else [",".join(map(str, color)) for color in mask_values]
    )
    classes = dict(zip(("=1+1", 'a,"b'), value_settings, strict=True))
    segcrf.train(images, masks, classes=classes, settings=QUICK_SETTINGS).save(tmp_path / "model.h5")
    cli.run_successfully(
        "predict",
        tmp_path / "model.h5",
        save_image(tmp_path / "@x.png", image_pixels),
        "--out",
        tmp_path / "out",
        "--masks",
        "--areas",
    )
    np.testing.assert_array_equal(
        read_pixels(tmp_path / "out/@x.mask.png"), mask_values[read_pixels(tmp_path / "out/@x.png")]
    )
    rows = list(csv.reader((tmp_path / "out/areas.csv").read_text("utf-8-sig").splitlines()))
    assert [row[:2] for row in rows[1:]] == [["'@x", "'=1+1"], ["'@x", 'a,"b']]


def test_batch_reports_invalid_images_and_continues(cli, paper_run, image_pixels, tmp_path):
    save_image(tmp_path / "in/good.png", image_pixels)
    save_image(tmp_path / "in/gray.png", image_pixels[..., 0])
    save_image(tmp_path / "in/tiny.png", image_pixels[:1, :1])
    (tmp_path / "in/broken.jpg").write_bytes(b"\xff\xd8 no")
    assert "2 of 4" in cli.get_error_message(
        "predict", paper_run, tmp_path / "in", "--out", tmp_path / "out", "--probabilities"
    )
    assert "broken.jpg" in cli.stderr
    assert "gray.png has 1 band" in cli.stderr
    assert {name.partition(".")[0] for name in read_files(tmp_path / "out")} == {"good", "tiny"}


def test_inputs_and_masks_are_not_overwritten(cli, paper_run, scenes):
    before = read_files(scenes)
    assert "is an input" in cli.get_error_message(
        "predict", paper_run, scenes / "test/images/scene00.png", "--out", scenes / "test/images"
    )
    for directory_name in ("images", "masks"):
        cli.get_error_message("predict", paper_run, scenes / "test/images", "--out", scenes / "test" / directory_name)
    assert read_files(scenes) == before


def test_output_names_are_unique_and_earlier_outputs_are_not_inputs(cli, paper_run, image_pixels, tmp_path):
    for name in ("one/a.png", "one/a.bmp", "one/b.png", "two/B.png"):
        save_image(tmp_path / name, image_pixels)
    for _ in range(2):
        cli.run_successfully("predict", paper_run, tmp_path / "one", tmp_path / "two", "--out", tmp_path / "one/out")
        assert set(read_files(tmp_path / "one/out")) == {"a.png.png", "a.bmp.png", "one/b.png.png", "two/B.png.png"}


def test_score_matches_evaluate_with_and_without_embedded_legend(cli, shared_scenes, paper_run, tmp_path):
    expected = json.loads((paper_run / "metrics.json").read_text())
    masks = shared_scenes / "test/masks"
    segcrf_predictions = shutil.copytree(paper_run / "predictions/test", tmp_path / "segcrf")
    for path in segcrf_predictions.iterdir():
        save_image(tmp_path / "other_tool" / path.with_suffix(".tif").name, read_pixels(path))
    for predictions in (segcrf_predictions, tmp_path / "other_tool", paper_run / "predictions"):
        assert cli.get_json("score", predictions, masks).items() <= expected.items()

    (segcrf_predictions / "scene00.png").unlink()
    assert cli.get_json("score", segcrf_predictions, masks)["images"] == 2
    assert "for want of a prediction: scene00" in cli.stderr
    save_image(tmp_path / "other_tool/scene01.tif", read_pixels(segcrf_predictions / "scene01.png")[1:])
    assert "138×116" in cli.get_error_message("score", tmp_path / "other_tool", masks)


def test_model_is_picklable_after_predicting_and_rejects_negative_jobs(any_run):
    model = segcrf.load(any_run)
    image = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    expected = model.predict(image).probabilities
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(image).probabilities, expected)
    with pytest.raises(segcrf.SegcrfError, match="at least 1, got -1"):
        model.predict(image, jobs=-1)

"""No command overwrites a user's work, leaves a stale output, or skips an input silently."""

import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support import read_files, read_pixels, save_image

import segcrf
from segcrf.io import png
from segcrf.io.signatures import has_valid_signature
from segcrf.io.writer import write_outputs
from segcrf.model import result
from segcrf.workflows.batch import plan_outputs
from segcrf.workflows.refinement.params import Params

STORED = Path(__file__).parent / "stored/format-1"
UNSIGNED_PREDICTION = STORED / "default/predictions/test/scene00.png"
MODEL = STORED / "default/model.h5"
ALL_OUTPUT_FLAGS = "--masks", "--overlays", "--uncertainty", "--probabilities", "--areas"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The working directory, with two images in `in`."""
    monkeypatch.chdir(tmp_path)
    pixels = read_pixels(STORED / "scenes/test/images/scene00.png")
    save_image(Path("in/a.png"), pixels[:40, :48])
    save_image(Path("in/b.png"), pixels[-40:, -48:])


@pytest.fixture(params=[1, -1], ids=["same classes", "reversed classes"])
def other_model(request):
    """`MODEL` with other weights."""
    model = segcrf.load(MODEL)
    tree = dict(model.to_tree())
    tree["legend"] = model.legend.model_copy(update={"names": model.classes[:: request.param]}).model_dump_json()
    tree["weights"] = {**tree["weights"], "appearance": 0.01, "smoothness": 30.0}
    type(model).from_tree(tree).save("other.h5")
    return "other.h5"


def edit_png(path):
    """Change one pixel, as an editor that keeps the text chunks does."""
    with Image.open(path) as image:
        text_chunks = PngInfo()
        for key, text in image.text.items():
            text_chunks.add_text(key, text)
        pixel = image.getpixel((0, 0))
        image.putpixel((0, 0), (1, 2, 3) if isinstance(pixel, tuple) else pixel ^ 1)
        image.save(path, pnginfo=text_chunks)


def edit_array_in_place(path):
    np.load(path, mmap_mode="r+")[0, 0] += 1


def replace_bytes(old, new, path):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("b.png", edit_png),
        ("b.mask.png", edit_png),
        ("b.overlay.png", edit_png),
        ("b.probabilities.npy", edit_array_in_place),
        ("b.probabilities.npy", lambda path: np.save(path, np.load(path))),
        ("areas.csv", partial(replace_bytes, b"\r\n", b",note\r\n")),
        ("areas.csv", partial(replace_bytes, b"\nb,", b"\nsample 2,")),
        ("areas.csv", partial(replace_bytes, b",road,", b",street,")),
        ("areas.csv", lambda path: path.write_bytes(path.read_bytes() + b"total,,3840,\r\n")),
    ],
)
def test_predict_does_not_overwrite_an_edited_output(cli, name, edit):
    command = "predict", MODEL, "in", "--out", "out", *ALL_OUTPUT_FLAGS
    cli.run_successfully(*command)
    edit(Path("out", name))
    expected = read_files(Path("out"))
    assert f"{name} exists" in cli.get_error_message(*command)
    assert read_files(Path("out")) == expected


def test_unedited_outputs_are_replaced_after_a_copy(cli):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", *ALL_OUTPUT_FLAGS)
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    cli.run_successfully("predict", MODEL, "in", "--out", "copy", *ALL_OUTPUT_FLAGS)
    assert read_files(Path("copy")) == read_files(Path("out"))


def test_file_saved_during_the_computation_is_not_overwritten():
    paths = {"labels": Path("x.png"), "probabilities": Path("x.probabilities.npy")}

    def compute_windows():
        np.save(paths["probabilities"], [7])
        yield (slice(0, 2), slice(0, 2)), np.full((2, 2, 2), 0.5, np.float32)

    with pytest.raises(segcrf.SegcrfError, match="did not write"):
        write_outputs(paths, (2, 2, 2), compute_windows(), png.Producer(), None)
    assert np.load(paths["probabilities"]).tolist() == [7]


def test_refine_replaces_its_own_label_volume_only(cli):
    np.save("volume.npy", np.zeros((3, 8, 9)))
    np.save("scores.npy", np.full((3, 8, 9, 2), 0.5))
    command = "refine", "volume.npy", "scores.npy", "--spacing=1,1,1", "--out", "out"
    for _ in range(2):
        cli.run_successfully(*command)
    np.save("out/volume.labels.npy", np.full((3, 8, 9), 7, np.uint8))
    assert "did not write" in cli.get_error_message(*command)
    assert (np.load("out/volume.labels.npy") == 7).all()


@pytest.mark.parametrize("shards", [[[]], [["--shard=0/2"], ["--shard=1/2"]]])
def test_another_model_updates_every_earlier_output(cli, other_model, shards):
    cli.run_successfully("predict", other_model, "in", "--out", "expected", *ALL_OUTPUT_FLAGS[:-1])
    cli.run_successfully("predict", MODEL, "in", "--out", "out", *ALL_OUTPUT_FLAGS)
    for shard_options in shards:
        cli.run_successfully("predict", other_model, "in", "--out", "out", *shard_options)
    assert read_files(Path("out")) == read_files(Path("expected"))


def test_area_table_that_is_still_correct_is_kept(cli):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", "--areas")
    expected = read_files(Path("out"))
    cli.run_successfully("predict", MODEL, "in/a.png", "--out", "out")
    assert read_files(Path("out")) == expected


def test_outputs_of_two_models_are_not_mixed(cli, other_model):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", "--probabilities")
    expected = read_files(Path("out"))
    message = cli.get_error_message("predict", other_model, "in/a.png", "--out", "out")
    assert "another model" in message
    assert "b.png" in message
    assert read_files(Path("out")) == expected

    Path("in/b.png").write_bytes(b"damaged")
    cli.get_error_message("predict", MODEL, "in", "--out", "out")
    assert read_files(Path("out")) == expected
    cli.get_error_message("predict", other_model, "in", "--out", "out")
    assert set(read_files(Path("out"))) == {"a.png", "a.probabilities.npy"}


def test_refine_keeps_its_input_and_removes_stale_outputs_of_predict(cli):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", "--probabilities", "--masks", "--areas")
    expected = read_files(Path("out"), "*.npy")
    cli.run_successfully("refine", "in", "out", "--out", "out")
    assert set(read_files(Path("out"))) == {"a.png", "b.png", *expected}
    assert read_files(Path("out"), "*.npy") == expected


@pytest.mark.parametrize("edited_name", [None, "scene00.png", "scene00.probabilities.npy"])
def test_unsigned_outputs_are_replaced_unless_edited(cli, edited_name):
    Path("out").mkdir()
    shutil.copyfile(UNSIGNED_PREDICTION, "out/scene00.png")
    probabilities = np.eye(6, dtype=np.float32)[read_pixels(UNSIGNED_PREDICTION)]
    is_array_edited = edited_name == "scene00.probabilities.npy"
    np.save("out/scene00.probabilities.npy", np.roll(probabilities, 1, axis=2) if is_array_edited else probabilities)
    if edited_name == "scene00.png":
        edit_png("out/scene00.png")
    command = "predict", MODEL, STORED / "scenes/test/images", "--out", "out", "--probabilities"
    if edited_name is None:
        cli.run_successfully(*command)
        assert all(has_valid_signature(path) for path in Path("out").iterdir())
    else:
        assert f"{edited_name} exists" in cli.get_error_message(*command)


def test_infer_keeps_an_edited_prediction(cli):
    run = shutil.copytree(STORED, Path("stored")) / "default"
    path = run / "predictions/test/scene00.png"
    for _ in range(2):  # first without a signature, and then with one
        edit_png(path)
        expected = path.read_bytes()
        shutil.rmtree(run / "inference")
        cli.run_successfully("infer", run)
        assert path.read_bytes() == expected
        assert "was edited" in cli.stderr
        path.unlink()
        cli.run_successfully("infer", run)
        assert has_valid_signature(path)


def test_params_file_is_replaced_unless_edited():
    path = Path("crf.toml")
    Params().save(path)
    Params(appearance=2).save(path)
    replace_bytes(b"appearance = 2", b"appearance = 3", path)
    with pytest.raises(segcrf.SegcrfError, match="edited"):
        Params().save(path)
    assert "appearance = 3" in path.read_text()


def test_unsigned_params_file_is_backed_up():
    text = "# Settings for segcrf refine --params, and for segcrf.refine(..., params=...).\nappearance = 3.0\n"
    Path("crf.toml").write_text(text)
    Params().save(Path("crf.toml"))
    assert Path("crf.toml.1.bak").read_text() == text


def test_unsupported_images_fail_and_other_files_are_reported(cli):
    Path("in/notes.txt").write_text("notes")
    Path("in/a.cr2").write_bytes(b"raw")
    cli.run_successfully("predict", MODEL, "in", "--out", "out")
    assert "notes.txt" in cli.stderr
    assert "a.cr2" in cli.stderr

    Path("in/c.heic").write_bytes(b"image")
    tifffile.imwrite("in/d.slide", np.zeros((8, 8), np.uint8))
    assert "2 of 4" in cli.get_error_message("predict", MODEL, "in", "--out", "out")
    assert "c.heic is an image in an unsupported format" in cli.stderr
    assert "d.slide is an image in an unsupported format" in cli.stderr


def test_planning_finds_the_common_directory_once():
    images = {Path(f"/data/{index}/image.png"): Path("image.png") for index in range(50)}
    with mock.patch("os.path.commonpath", wraps=os.path.commonpath) as commonpath:
        items = plan_outputs(images, Path("out"), ["labels"], png.Producer())
    assert [item.name for item in items] == [f"{index}/image.png" for index in range(50)]
    assert commonpath.call_count == 1


def test_large_result_does_not_alias_the_image(monkeypatch):
    model = segcrf.load(MODEL)
    image = read_pixels("in/a.png")
    expected = model.predict(image).probabilities
    monkeypatch.setattr(result, "_MAX_STORED_BYTES", 0)
    large_result = model.predict(image)
    image[...] = 0
    np.testing.assert_array_equal(large_result.probabilities, expected)


@pytest.mark.parametrize("settings", [{}, {"iterations": 0}, {"smoothness": 0, "appearance": 0}])
def test_refined_result_does_not_alias_the_scores(settings):
    probabilities = np.full((40, 48, 2), 0.5, np.float32)
    refined = segcrf.refine("in/a.png", probabilities=probabilities, **settings)
    assert not np.shares_memory(refined.probabilities, probabilities)

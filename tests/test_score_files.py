"""Scores and hard labels are read with one meaning for their whole set."""

import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import zoom
from scipy.special import softmax
from support import generate_noisy_scene, read_files, read_pixels, save_image

import segcrf
from segcrf import SegcrfError
from segcrf.datasets.score_files import ScoreFileOptions, pair_score_files
from segcrf.superpixels.label_maps import convert_label_maps

STORED = Path(__file__).parent / "stored/format-1"
IMAGE, TRUTH, LOGITS = generate_noisy_scene(0)
PROBABILITIES = softmax(LOGITS, axis=-1)
STRIPES = np.broadcast_to(np.arange(96) // 32, (72, 96))
NO_CRF_OPTIONS = "--set=smoothness=0", "--set=appearance=0"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()


def write_set(scores_by_file_name, image=IMAGE):
    """Write each array to `model`, and an image of the same name to `in`."""
    for file_name, scores in scores_by_file_name.items():
        path = Path("model", file_name)
        save_image(Path("in", f"{path.stem}.png"), image)
        if path.suffix == ".npy":
            np.save(path, scores)
        else:
            save_image(path, scores)


def resize_to_square(logits, side):
    """Return (L, side, side) for `logits` (H, W, L)."""
    factors = side / logits.shape[0], side / logits.shape[1], 1
    return zoom(logits, factors, order=1, mode="nearest", grid_mode=True).transpose(2, 0, 1)


@pytest.mark.parametrize("class_axis", [0, -1])
def test_square_logits_are_stretched_to_the_image(class_axis):
    _, truth, logits = generate_noisy_scene(0, classes=21)
    square_logits = np.moveaxis(resize_to_square(logits + 5 * np.eye(21)[truth], 28), 0, class_axis)
    result = segcrf.refine(IMAGE, logits=square_logits)  # (21, 28) also has the image's aspect ratio
    assert result.probabilities.shape == (72, 96, 21)
    assert np.mean(result.labels == truth) > 0.9


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (np.random.default_rng(0).normal(size=(21, 28, 28)), "class_axis"),
        (np.zeros((6, 96, 96)), "padding"),
        (np.zeros((6, 72, 72)), "cropping"),
    ],
)
def test_ambiguous_score_shape_raises_an_error(logits, message):
    with pytest.raises(SegcrfError, match=message):
        segcrf.refine(IMAGE, logits=logits)


def test_the_values_overrule_a_shape_that_matches_by_coincidence():
    logits = np.arange(18)[:, None, None] % 2 + np.zeros((18, 24, 40))  # (18, 24) has the image's aspect ratio
    assert segcrf.refine(IMAGE, logits=logits).probabilities.shape == (72, 96, 18)


@pytest.mark.parametrize("class_axis", [0, -1])
def test_ambiguous_file_uses_the_class_axis_of_its_set(class_axis):
    write_set({"a.npy": np.moveaxis(PROBABILITIES[:6, :6], -1, class_axis)}, IMAGE[:6, :6])
    write_set({"b.npy": np.moveaxis(PROBABILITIES, -1, class_axis)})
    score_files = pair_score_files(
        {path: path.stem for path in Path("in").iterdir()}, Path("model"), ScoreFileOptions()
    )
    np.testing.assert_array_equal(score_files[Path("in/a.png")].read_probabilities((6, 6)), PROBABILITIES[:6, :6])


@pytest.mark.parametrize(("values", "mode"), [([0, 127, 255], "L"), ([[0, 0, 0], [200, 30, 30], [30, 30, 200]], "RGB")])
def test_output_is_displayed_like_the_hard_labels(cli, values, mode):
    masks = {"a.png": np.uint8(values)[STRIPES], "b.png": np.uint8(values)[STRIPES // 2 * 2]}
    write_set(masks)
    cli.run_successfully("refine", "in", "model", "--out", "out", "--probabilities", *NO_CRF_OPTIONS)
    for name, mask in masks.items():
        with Image.open(f"out/{name}") as image:
            np.testing.assert_array_equal(image.convert(mode), mask)
    assert np.load("out/b.probabilities.npy").shape == (72, 96, 3)
    assert cli.get_json("score", "out", "model")["mean_iou"] == 1


@pytest.mark.parametrize(
    ("other_values", "options", "expected"),
    [([0, 1, 255], [], 0.5), ([0, 0, 255], [], 0.7), ([0, 0, 255], ["--unlabelled=255"], 0.5)],
)
def test_meaning_of_255_depends_on_the_set(cli, other_values, options, expected):
    write_set({"a.png": np.uint8(other_values)[STRIPES], "b.png": np.uint8([0, 0, 255])[STRIPES]})
    cli.run_successfully(
        "refine", "in", "model", "--out=out", "--probabilities", "--shard=1/2", *NO_CRF_OPTIONS, *options
    )
    np.testing.assert_allclose(np.load("out/b.probabilities.npy")[0, -1], [1 - expected, expected], atol=1e-4)


def test_noisy_sparse_indices_match_the_python_call(cli):
    labels = np.random.default_rng(0).choice(np.uint8([0, 7, 15, 255]), TRUTH.shape)
    write_set({"a.png": labels})
    cli.run_successfully("refine", "in", "model", "--out", "out")
    np.testing.assert_array_equal(read_pixels("out/a.png"), segcrf.refine(IMAGE, labels=labels).labels)


def test_faint_sigmoid_is_not_read_as_labels(cli):
    write_set({"a.png": np.uint8(STRIPES), "b.png": np.uint8(255 * PROBABILITIES[..., 0])})
    assert "2 of 2" in cli.get_error_message("refine", "in", "model", "--out", "out")
    assert "--kind" in cli.stderr


def test_too_many_classes_fail_only_their_own_file(cli):
    write_set({"good.npy": TRUTH, "label.npy": np.uint16([0, 1, 4000])[STRIPES]})
    save_image(Path("in/channels.png"), IMAGE)
    with h5py.File("model/channels.h5", "w") as file:
        file.create_dataset("scores", (6_000_000, 72, 96), np.float32, chunks=(1, 72, 96))  # too large to allocate
    assert "2 of 3" in cli.get_error_message("refine", "in", "model", "--out", "out")
    assert "channels.h5: The scores have 6000000 classes" in cli.stderr
    assert "label.npy: The label 4000" in cli.stderr
    assert set(read_files(Path("out"))) == {"good.png"}


def test_stated_class_count_allows_labels_above_255(cli):
    labels = np.uint16([0, 1, 300])[STRIPES[:8]]
    write_set({"a.npy": labels}, IMAGE[:8])
    cli.run_successfully("refine", "in", "model", "--out", "out", "--set=classes=301", *NO_CRF_OPTIONS)
    np.testing.assert_array_equal(read_pixels("out/a.png"), labels)


def test_class_ids_map_channels_to_classes():
    class_ids = np.array([0, 20, 7, 15, 3, 4])
    result = segcrf.refine(IMAGE, logits=LOGITS, class_ids=class_ids)
    assert np.mean(result.labels == class_ids[segcrf.refine(IMAGE, logits=LOGITS).labels]) > 0.999
    with pytest.raises(SegcrfError, match="each of the 6 channels"):
        segcrf.refine(IMAGE, logits=LOGITS, class_ids=[0, 1, 1, 2, 3, 4])


def test_class_ids_in_an_archive_are_not_ignored(cli):
    save_image(Path("in/a.png"), IMAGE)
    np.savez("model/a.npz", cam=np.eye(3)[STRIPES], keys=[0, 7, 15])
    cli.get_error_message("refine", "in", "model", "--key=cam", "--out", "out")
    assert "--class-ids-key keys" in cli.stderr
    for key, class_ids in (("keys", [0, 7, 15]), ("", [0, 1, 2])):
        cli.run_successfully("refine", "in", "model", "--key=cam", "--out", "out", "--class-ids-key", key)
        np.testing.assert_array_equal(read_pixels("out/a.png"), np.array(class_ids)[STRIPES])


@pytest.mark.parametrize("orientation", [3, 6])
def test_tiff_scores_follow_their_orientation_tag(orientation):
    save_image(Path("in/a.png"), IMAGE)
    stored = np.rot90(PROBABILITIES, 2 if orientation == 3 else 1).transpose(2, 0, 1)
    tifffile.imwrite("model/a.tif", stored, photometric="minisblack", extratags=[(274, "H", 1, orientation, False)])
    (score_file,) = pair_score_files({Path("in/a.png"): "a"}, Path("model"), ScoreFileOptions()).values()
    np.testing.assert_array_equal(score_file.read_probabilities((72, 96)), PROBABILITIES)


def test_label_maps_are_numbered_from_zero_at_each_level():
    regions = convert_label_maps([[[-5, 2**40, -5]], [[9, 8, 7]]], (1, 3))
    assert regions.dtype == np.int32
    assert regions.tolist() == [[[0, 1, 0]], [[2, 1, 0]]]
    assert convert_label_maps([[3.0, 1.0]], (1, 2)).tolist() == [[[1, 0]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"superpixels": TRUTH.T, "theta2": 1}, "shape"),
        ({"superpixels": [TRUTH, TRUTH[1:]], "theta2": 1}, "Every level"),
        ({"superpixels": TRUTH / 2, "theta2": 1}, "fractions"),
        ({"superpixels": TRUTH}, "theta2"),
    ],
)
def test_invalid_label_maps_raise_an_error(arguments, message):
    with pytest.raises(SegcrfError, match=message):
        segcrf.refine(IMAGE, logits=LOGITS, **arguments)


def test_refine_uses_the_given_label_maps():
    label_maps = 1000 * TRUTH.astype(int) - 7
    result = segcrf.refine(IMAGE, logits=LOGITS, superpixels=label_maps, smoothness=0, appearance=0, theta2=50)
    assert np.mean(result.labels == TRUTH) > 0.99


@pytest.mark.parametrize("noise", [0, 1], ids=["perfect scores", "noisy scores"])
@pytest.mark.parametrize(
    "fixed_settings", [{"appearance": 0, "iterations": 2}, {"smoothness": 0.25, "colour_sigma": 7}]
)
def test_tune_keeps_settings_given_with_set(cli, noise, fixed_settings):
    write_set(dict.fromkeys(("a.npy", "b.npy"), noise * LOGITS + np.eye(6)[TRUTH] - 2))
    for name in "ab":
        save_image(Path(f"masks/{name}.png"), TRUTH)
    options = [f"--set={key}={value}" for key, value in fixed_settings.items()]
    cli.run_successfully("tune", "in", "model", "masks", "--kind=logits", "--out=crf.toml", "--trials=4", *options)
    assert fixed_settings.items() <= tomllib.loads(Path("crf.toml").read_text()).items()


@pytest.mark.parametrize("values", [[0, 127, 255], [[0, 0, 0], [200, 30, 30], [30, 30, 200]]])
def test_tune_reads_hard_labels_like_the_masks(cli, values):
    write_set(dict.fromkeys(("a.png", "b.png"), np.uint8(values)[STRIPES // 2 * 2]))
    for name in "ab":
        save_image(Path(f"masks/{name}.png"), np.uint8(values)[STRIPES])
    result = cli.get_json("tune", "in", "model", "masks", "--out=crf.toml", "--trials=1")
    assert result["before"]["global_accuracy"] == pytest.approx(2 / 3)
    assert result["params"]["classes"] == 3


@pytest.mark.parametrize("source", ["default", "default/model.h5"])
def test_classes_option_takes_a_run_or_a_model(cli, source):
    write_set(dict.fromkeys(("a.png", "b.png"), np.uint8(STRIPES)))
    expected = segcrf.load(STORED / source).classes
    metrics = cli.get_json("score", "model", "model", "--classes", STORED / source)
    assert [entry["name"] for entry in metrics["classes"]] == expected
    result = cli.get_json("tune", "in", "model", "model", "--out=crf.toml", "--trials=1", "--classes", STORED / source)
    assert result["params"]["classes"] == len(expected)


@pytest.mark.parametrize("values", [[0, 255, 255], [[200, 30, 30], [0, 0, 0], [30, 30, 200]]])
def test_classes_of_an_untrained_run_link_indices_to_mask_values(cli, values):
    for seed in range(3):
        save_image(Path(f"data/images/{seed}.png"), generate_noisy_scene(seed)[0])
        save_image(Path(f"data/masks/{seed}.png"), np.uint8(values)[STRIPES])
        indices = np.unique(values, axis=0, return_inverse=True)[1]
        save_image(Path(f"model/{seed}.png"), np.uint8(indices)[STRIPES])
    cli.run_successfully("init", "data", "run")
    assert cli.get_json("score", "model", "data/masks", "--classes", "run")["mean_iou"] == 1

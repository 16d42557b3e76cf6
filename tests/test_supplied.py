"""`--scores` and `--superpixels`."""

import shutil

import h5py
import numpy as np
import pytest
from support import (
    MINIMAL_OPTIONS,
    MINIMAL_PAPER_OPTIONS,
    CliRunner,
    create_tile_image,
    generate_noisy_scene,
    open_dataset,
    read_pixels,
    save_image,
)

import segcrf
from segcrf.config import ScoresConfig
from segcrf.model.supplied_files import find_score_files, read_label_maps
from segcrf.recognition.supplied_scores import SuppliedScores
from segcrf.recognition.tile_features import TileFeatures
from segcrf.stages.setup import open_run

NAMES = "train/a", "train/b", "train/c", "val/d", "test/e", "test/f"
OPTIONS = *MINIMAL_OPTIONS, "--set=image.zoom=1", "--jobs=1"


def create_label_maps(shape):
    """Return two levels of squares, int64 (2, H, W), whose ids are not consecutive."""
    ys, xs = np.indices(shape)
    return np.stack([ys // side * 1000 + xs // side - 7 for side in (6, 10)])


def write_inputs(root, shape=(45, 54), names=NAMES):
    """Write a data set, its logits in one flat directory, and its label maps in a directory for each split."""
    (root / "scores").mkdir()
    for seed, name in enumerate(names):
        split, stem = name.split("/")
        image, truth, logits = generate_noisy_scene(seed, shape)
        save_image(root / f"data/{split}/images/{stem}.png", image)
        save_image(root / f"data/{split}/masks/{stem}.png", truth)
        np.save(root / f"scores/{stem}_logits.npy", np.moveaxis(logits, -1, 0))
        (root / "maps" / split).mkdir(parents=True, exist_ok=True)
        np.save(root / f"maps/{name}.npy", create_label_maps(shape))
    (root / "data/classes.txt").write_text("\n".join("uvwxyz"))
    return root


def list_arguments(root):
    supplied = "--scores", root / "scores", "--kind=logits", "--superpixels", root / "maps"
    return root / "data", root / "run", *supplied, *OPTIONS


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A read-only directory with the inputs, and a finished `run` on both kinds."""
    root = write_inputs(tmp_path_factory.mktemp("supplied"))
    CliRunner(None).run_successfully("run", *list_arguments(root))
    return root


def test_superpixel_scores_are_the_log_of_the_mean_probabilities():
    probabilities = np.float32([[[1, 0], [0.5, 0.5], [0.2, 0.8]]])
    features = TileFeatures(create_tile_image(np.zeros((1, 3, 3))), None, np.int32([[[0, 0, 1]]]), None, probabilities)
    pixel_scores, region_scores = SuppliedScores().compute_scores(features, None)
    np.testing.assert_allclose(np.exp(pixel_scores), probabilities, atol=1e-5)
    np.testing.assert_allclose(np.exp(region_scores), [[0.75, 0.25], [0.2, 0.8]], atol=1e-5)


def test_stages_predict_and_python_agree_and_improve_the_scores(cli, trained, tmp_path):
    images = trained / "data/test/images"
    supplied = "--scores", trained / "scores", "--superpixels", trained / "maps/test"
    cli.run_successfully("predict", trained / "run", images, "--out", tmp_path, *supplied)
    expected = read_pixels(trained / "run/predictions/test/e.png")
    np.testing.assert_array_equal(read_pixels(tmp_path / "e.png"), expected)
    model = segcrf.load(trained / "run")
    paths = trained / "scores/e_logits.npy", trained / "maps/test/e.npy"
    for scores, superpixels in (paths, map(np.load, paths)):
        result = model.predict(images / "e.png", scores=scores, superpixels=superpixels)
        np.testing.assert_array_equal(result.labels, expected)
    truth = read_pixels(trained / "data/test/masks/e.png")
    assert np.mean(expected == truth) > np.mean(np.load(paths[0]).argmax(axis=0) == truth)
    assert "supplied level 2" in (trained / "run/report.html").read_text("utf-8")


def test_a_changed_file_makes_only_its_dependents_stale(cli, trained, tmp_path):
    root = shutil.copytree(trained, tmp_path / "copy")

    def count_stale_tasks():
        steps = cli.get_json("status", root / "run")["steps"]
        return {name: counts["stale"] for name, counts in steps.items() if counts["stale"]}

    def reverse_first_axis(name):
        np.save(root / name, np.load(root / name)[::-1])

    cli.run_successfully("init", *list_arguments(root))
    assert "unary" in cli.get_json("compare", root / "run", "--methods=unary")["methods"]
    reverse_first_axis("scores/a_logits.npy")
    assert count_stale_tasks() == {}
    reverse_first_axis("scores/e_logits.npy")
    assert count_stale_tasks() == {"infer": 1, "evaluate": 1}
    cli.run_successfully("compare", root / "run", "--methods=unary")
    assert "compare infer: 1 of 2" in cli.stderr
    reverse_first_axis("scores/d_logits.npy")
    assert count_stale_tasks() == {"fit-weights": 1, "infer": 2, "evaluate": 1}
    reverse_first_axis("maps/train/a.npy")
    assert count_stale_tasks() == {"superpixels": 1, "learn-dissim": 1, "fit-weights": 1, "infer": 2, "evaluate": 1}


def test_weights_are_fitted_on_the_stated_val_split_or_else_on_all_non_test_images(cli, trained, tmp_path):
    def list_fitted_names(root):
        (items,) = open_run(root / "run", read_only=True).final_plan.held_out_items
        return sorted(item.name for item in items)

    assert list_fitted_names(trained) == ["val/d"]
    write_inputs(tmp_path, names=["train/a", "train/b", "train/c", "train/d", "test/e"])
    cli.run_successfully("init", *list_arguments(tmp_path))
    assert list_fitted_names(tmp_path) == ["train/a", "train/b", "train/c", "train/d"]


def test_prediction_needs_exactly_the_inputs_of_training(cli, trained, minimal_run, tmp_path):
    image = trained / "data/test/images/e.png"
    logits = np.load(trained / "scores/e_logits.npy")
    label_maps = np.load(trained / "maps/test/e.npy")
    for run, arguments, message in [
        (trained / "run", {"superpixels": label_maps}, "trained with --scores"),
        (trained / "run", {"scores": logits}, "trained with --superpixels"),
        (trained / "run", {"scores": logits[:4], "superpixels": label_maps}, "4 classes, but the data set has 6"),
        (trained / "run", {"scores": logits, "superpixels": label_maps[0]}, "1 level"),
        (minimal_run, {"scores": logits}, "trained without --scores"),
        (minimal_run, {"superpixels": label_maps}, "trained without --superpixels"),
    ]:
        with pytest.raises(segcrf.SegcrfError, match=message):
            segcrf.load(run).predict(image, **arguments)
    command = "predict", trained / "run", image, "--out", tmp_path
    assert "trained with --scores" in cli.get_error_message(*command)
    cli.get_error_message(*command, "--scores", trained / "scores", "--superpixels", trained / "maps/val")
    assert "e.png has no superpixels" in cli.stderr


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("scores/b_logits.npy", None, "no scores for 1 image(s): b"),
        ("maps/val/d.npy", None, "no superpixels for 1 image(s): val/d"),
        ("scores/b_logits.npy", np.zeros((5, 45, 54)), "b_logits.npy has 5 classes"),
        ("maps/val/d.npy", np.zeros((2, 40, 54)), "d.npy: superpixels must have the image's shape"),
        ("maps/val/d.npy", np.zeros((45, 54)), "Give every image the same number"),
    ],
)
def test_init_rejects_a_missing_or_invalid_file(cli, tmp_path, name, array, message):
    (write_inputs(tmp_path) / name).unlink()
    if array is not None:
        np.save(tmp_path / name, array)
    assert message in cli.get_error_message("init", *list_arguments(tmp_path))


@pytest.mark.parametrize(("zoom", "shape"), [(0.5, (70, 1503)), (2, (23, 371))])
def test_zoomed_tiles_are_aligned_with_the_image(cli, tmp_path, zoom, shape):
    write_inputs(tmp_path, shape, ["train/a", "train/b", "val/d", "test/e"])
    labels = np.broadcast_to(np.arange(shape[1]) // 20 % 6, shape)
    np.save(tmp_path / "scores/e_logits.npy", 30 * np.eye(6)[labels])
    np.save(tmp_path / "maps/test/e.npy", np.stack([labels, labels]))
    options = f"--set=image.zoom={zoom}", "--set=image.tile=256", "--set=network.reach=64", "--set=fit.pixels=5000"
    cli.run_successfully("run", *list_arguments(tmp_path), *options)
    with h5py.File(tmp_path / "run/superpixels/test/e.h5") as file:
        assert len(file) > 1
        np.testing.assert_array_equal(file["0"][0, 0, :200], np.arange(200) // (20 * zoom) % 6)
    supplied = {"scores": tmp_path / "scores/e_logits.npy", "superpixels": tmp_path / "maps/test/e.npy"}
    result = segcrf.load(tmp_path / "run").predict(tmp_path / "data/test/images/e.png", **supplied)
    np.testing.assert_array_equal(result.labels, read_pixels(tmp_path / "run/predictions/test/e.png"))
    assert np.mean(result.labels == labels) > 0.95


@pytest.mark.parametrize("options", [MINIMAL_OPTIONS, MINIMAL_PAPER_OPTIONS], ids=["network", "textonboost"])
def test_supplied_superpixels_work_with_a_trained_recognizer(cli, trained, tmp_path, options):
    arguments = "--superpixels", trained / "maps", *options, "--set=image.zoom=1", "--jobs=1"
    cli.run_successfully("run", trained / "data", tmp_path, *arguments)
    result = segcrf.load(tmp_path).predict(trained / "data/test/images/e.png", superpixels=create_label_maps((45, 54)))
    np.testing.assert_array_equal(result.labels, read_pixels(tmp_path / "predictions/test/e.png"))


def test_each_color_of_a_png_is_one_superpixel(tmp_path):
    colors = np.uint8([[[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1]]])
    assert read_label_maps(save_image(tmp_path / "a.png", colors), (1, 4)).tolist() == [[[0, 1, 0, 2]]]


@pytest.mark.parametrize(
    ("mask_values", "predicted_values"),
    [
        ([1, 2, 3], [1, 2, 3]),
        ([0, 100, 200], [0, 1, 2]),
        ([[200, 0, 0], [0, 200, 0], [0, 0, 200]], [0, 1, 2]),
        ([[200, 0, 0], [0, 200, 0], [0, 0, 200]], [[200, 0, 0], [0, 200, 0], [0, 0, 200]]),
    ],
)
def test_hard_labels_are_class_indices_or_in_the_encoding_of_the_masks(tmp_path, mask_values, predicted_values):
    labels = np.broadcast_to(np.arange(48) // 16, (40, 48))
    for index in range(3):
        save_image(tmp_path / f"data/images/{index}.png", generate_noisy_scene(index, labels.shape)[0])
        save_image(tmp_path / f"data/masks/{index}.png", np.uint8(mask_values)[labels])
    values = ["#{:02X}{:02X}{:02X}".format(*value) if isinstance(value, list) else value for value in mask_values]
    legend = open_dataset(tmp_path / "data", classes=dict(zip("abc", values, strict=True))).legend
    predicted = np.minimum(labels, 1)  # a class that no file contains must keep its index
    path = save_image(tmp_path / "a.png", np.uint8(predicted_values)[predicted])
    (file,) = find_score_files({tmp_path: "a"}, path, ScoresConfig(), legend, lambda _: labels.shape).values()
    probabilities = file.read_probabilities(labels.shape)
    assert probabilities.shape[-1] == 3
    np.testing.assert_array_equal(probabilities.argmax(axis=-1), predicted)

import tomllib

import h5py
import numpy as np
import pytest
import tifffile
from scipy.special import softmax
from support import generate_noisy_scene, read_files, read_pixels, save_image

import segcrf

IMAGE, TRUTH, LOGITS = generate_noisy_scene(0)
PROBABILITIES = softmax(LOGITS, axis=-1)


def save_h5(path, scores):
    with h5py.File(path, "w") as file:
        file["output/scores"] = scores


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", np.save),
        ("a_probs.npz", lambda path, scores: np.savez(path, p=scores.transpose(2, 0, 1))),
        ("a.h5", save_h5),
        ("a.tif", lambda path, scores: tifffile.imwrite(path, scores.transpose(2, 0, 1), photometric="minisblack")),
    ],
)
def test_every_score_format_matches_the_python_call(cli, tmp_path, name, write):
    save_image(tmp_path / "images/sub/a.png", IMAGE)
    (tmp_path / "scores/sub").mkdir(parents=True)
    write(tmp_path / "scores/sub" / name, PROBABILITIES)
    cli.run_successfully(
        "refine", tmp_path / "images", tmp_path / "scores", "--out", tmp_path / "out", "--probabilities"
    )
    expected = segcrf.refine(IMAGE, probabilities=PROBABILITIES)
    np.testing.assert_array_equal(read_pixels(tmp_path / "out/sub/a.png"), expected.labels)
    np.testing.assert_allclose(np.load(tmp_path / "out/sub/a.probabilities.npy"), expected.probabilities, atol=1e-4)


def test_png_with_many_values_requires_kind(cli, tmp_path):
    image = save_image(tmp_path / "a.png", IMAGE)
    labels = LOGITS.argmax(axis=-1)
    sigmoid = np.rint(255 * PROBABILITIES[..., 0])
    cli.run_successfully(
        "refine", image, save_image(tmp_path / "labels.png", labels.astype(np.uint8)), "--out", tmp_path / "out"
    )
    np.testing.assert_array_equal(read_pixels(tmp_path / "out/a.png"), segcrf.refine(IMAGE, labels=labels).labels)

    command = "refine", image, save_image(tmp_path / "sigmoid.png", sigmoid.astype(np.uint8)), "--out", tmp_path / "out"
    cli.get_error_message(*command)
    assert "--kind" in cli.stderr
    cli.run_successfully(*command, "--kind", "probabilities")
    np.testing.assert_array_equal(
        read_pixels(tmp_path / "out/a.png"), segcrf.refine(IMAGE, probabilities=sigmoid / 255).labels
    )


def test_volumes_are_refined_with_their_spacing(cli, tmp_path):
    voxels = np.stack([IMAGE[..., 0]] * 3)
    scores = np.stack([PROBABILITIES] * 3)
    np.save(tmp_path / "ct.npy", voxels)
    np.save(tmp_path / "scores.npy", scores)
    cli.run_successfully(
        "refine", tmp_path / "ct.npy", tmp_path / "scores.npy", "--spacing", "2,1,1", "--out", tmp_path
    )
    expected = segcrf.refine(voxels, probabilities=scores, spacing=(2, 1, 1)).labels
    np.testing.assert_array_equal(np.load(tmp_path / "ct.labels.npy"), expected)


def test_batch_reports_invalid_scores_and_continues(cli, refinement_directory):
    (refinement_directory / "scores/1.npy").write_bytes(b"\x93NUMPY")
    (refinement_directory / "scores/2.npy").unlink()
    assert "2 of 8" in cli.get_error_message("refine", "images", "scores", "--kind", "logits", "--out", "out")
    assert "1.npy" in cli.stderr
    assert "2.png has no scores" in cli.stderr
    assert len(read_files(refinement_directory / "out")) == 6


def test_shards_match_one_process_and_inputs_are_not_overwritten(cli, refinement_directory):
    command = "refine", "images", "scores", "--kind", "logits", "--out"
    cli.run_successfully(*command, "unsharded")
    for shard in ("0/2", "1/2"):
        cli.run_successfully(*command, "sharded", "--shard", shard)
    assert read_files(refinement_directory / "sharded") == read_files(refinement_directory / "unsharded")
    assert "is an input" in cli.get_error_message(*command, "images")
    assert "did not write" in cli.get_error_message(*command, "masks")


def test_tuned_settings_improve_held_out_images_and_refine_reads_them(cli, refinement_directory):
    result = cli.get_json("tune", "images", "scores", "masks", "--kind", "logits", "--out", "crf.toml", "--trials", 15)
    assert result["after"]["mean_iou"] > result["before"]["mean_iou"] + 0.05
    assert tomllib.loads((refinement_directory / "crf.toml").read_text()) == result["params"]
    cli.run_successfully("refine", "images", "scores", "--kind", "logits", "--params", "crf.toml", "--out", "out")
    np.testing.assert_array_equal(
        read_pixels("out/0.png"), segcrf.refine(IMAGE, logits=LOGITS, params="crf.toml").labels
    )


def test_tune_disables_the_crf_if_it_does_not_help(cli, refinement_directory):
    for seed in range(8):
        np.save(f"scores/{seed}.npy", 0.1 + 0.4 * np.eye(6)[read_pixels(f"masks/{seed}.png")])
    assert "No CRF is best" in cli.run_successfully(
        "tune", "images", "scores", "masks", "--out", "crf.toml", "--trials", 5
    )
    result = segcrf.refine(IMAGE, probabilities=PROBABILITIES, params="crf.toml")
    np.testing.assert_allclose(result.probabilities, PROBABILITIES, atol=1e-5)


def test_tune_does_not_overwrite_a_user_file(cli, refinement_directory):
    (refinement_directory / "notes.toml").write_text("mine = 1")
    assert "did not write" in cli.get_error_message("tune", "images", "scores", "masks", "--out", "notes.toml")


def test_hard_labels_use_the_class_count_that_tune_saved(cli, refinement_directory):
    for seed in range(8):
        np.save(f"scores/{seed}.npy", np.load(f"scores/{seed}.npy")[..., : 2 if seed == 0 else 6].argmax(axis=-1))
    cli.run_successfully("tune", "images", "scores", "masks", "--out", "crf.toml", "--trials", 2)
    cli.run_successfully("refine", "images", "scores", "--params", "crf.toml", "--out", "out", "--probabilities")
    assert np.load("out/0.probabilities.npy").shape[2] == 6


def test_color_masks_require_a_class_order_and_then_match_index_masks(cli, refinement_directory):
    cli.run_successfully("refine", "images", "scores", "--kind", "logits", "--out", "out", "--overlays")
    assert read_pixels("out/0.overlay.png").shape == IMAGE.shape
    expected = cli.get_json("score", "out", "masks")["confusion_matrix"]
    colors = np.uint8([[200, 0, 0], [0, 0, 0], [0, 200, 0], [0, 0, 200], [200, 200, 0], [0, 200, 200]])
    for path in refinement_directory.glob("masks/*"):
        save_image(refinement_directory / "other_tool" / path.name, (colors // 2)[read_pixels(path)])
        save_image(path, colors[read_pixels(path)])
    tune = "tune", "images", "scores", "masks", "--kind", "logits", "--out", "crf.toml", "--trials", 1
    for command in (("score", "out", "masks"), ("score", "other_tool", "masks"), tune):
        assert "--classes" in cli.get_error_message(*command)
    lines = (f'c{n} = "{r},{g},{b}"' for n, (r, g, b) in enumerate(colors))
    (refinement_directory / "order.toml").write_text("\n".join(["[classes]", *lines]))
    assert cli.get_json("score", "out", "masks", "--classes", "order.toml")["confusion_matrix"] == expected
    assert cli.get_json(*tune, "--classes", "order.toml")["crf_helps"]


def test_probabilities_passed_as_logits_are_rejected():
    with pytest.raises(segcrf.SegcrfError, match="probabilities="):
        segcrf.refine(IMAGE, logits=PROBABILITIES)

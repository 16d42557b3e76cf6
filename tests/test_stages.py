"""The stages' results, and which artifacts a change invalidates."""

import json
import tomllib

import h5py
import numpy as np
import pytest
from support import MINIMAL_PAPER_OPTIONS, STAGES, read_files, read_pixels, save_image

import segcrf
from segcrf.stages import checkpoints, train_stumps
from segcrf.stages.setup import open_run
from segcrf.store import artifact


def run_and_list_rewritten(cli, scenes, run, *options):
    """Execute `segcrf run`, and return the artifacts that it writes. Per-image ones count as their directory."""
    previous_inodes = {path: path.stat().st_ino for path in run.rglob("*.h5")}
    cli.run_successfully("run", scenes, run, *options)
    changed = [path.relative_to(run) for path in run.rglob("*.h5") if path.stat().st_ino != previous_inodes.get(path)]
    return {
        path.with_suffix("").as_posix() if path.parts[0] == "boost" else path.parts[0].removesuffix(".h5")
        for path in changed
    }


def test_run_reaches_high_accuracy_on_the_test_split(any_run):
    metrics = json.loads((any_run / "metrics.json").read_text())
    assert (metrics["split"], metrics["held_out"], metrics["images"]) == ("test", True, 3)
    assert metrics["global_accuracy"] > 0.9
    assert np.shape(metrics["confusion_matrix"]) == (6, 6)


def test_staged_predictions_match_predict(cli, shared_scenes, any_run, tmp_path):
    cli.run_successfully("predict", any_run / "model.h5", shared_scenes / "test/images", "--out", tmp_path)
    assert read_files(tmp_path) == read_files(any_run / "predictions/test")
    result = segcrf.load(any_run / "model.h5").predict(read_pixels(shared_scenes / "test/images/scene01.png"))
    np.testing.assert_array_equal(result.labels, read_pixels(tmp_path / "scene01.png"))
    assert (result.probabilities.shape, result.uncertainty.shape) == ((117, 138, 6), (117, 138))


def test_separate_stages_with_two_jobs_match_a_single_job_run(cli, shared_scenes, any_run, tmp_path):
    options = "--config", any_run / "config.toml", "--preset", open_run(any_run).config.preset
    cli.run_successfully("init", shared_scenes, tmp_path / "run", *options)
    for stage in STAGES:
        assert cli.get_json("status", tmp_path / "run")["next"] == f"segcrf {stage} {tmp_path / 'run'}"
        cli.run_successfully(stage, tmp_path / "run", "--jobs", 2)
    assert cli.get_json("status", tmp_path / "run")["next"] is None
    assert read_files(tmp_path / "run", "*.h5") == read_files(any_run, "*.h5")


def test_boosting_resumed_from_a_checkpoint_matches_uninterrupted_training(cli, scenes, run, monkeypatch):
    train_epochs = train_stumps.train_boosting_epochs
    initial_states = []

    def train_one_epoch_and_interrupt_once(*arguments):
        initial_states.append(arguments[-1])
        for state in train_epochs(*arguments):
            yield state
            if len(initial_states) == 1:
                raise KeyboardInterrupt

    cli.run_successfully("init", scenes, run, "--set=pixel_boost.rounds=260")  # two epochs
    cli.run_successfully("train-boost", run)
    expected = read_files(run / "boost")
    (run / "boost/pixels.h5").unlink()
    monkeypatch.setattr(checkpoints, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(train_stumps, "train_boosting_epochs", train_one_epoch_and_interrupt_once)
    assert cli.get_exit_code("train-boost", run, "--jobs=1") == 130
    cli.run_successfully("train-boost", run, "--jobs=1")
    assert len(initial_states[1].stumps.filters) == 250
    assert read_files(run / "boost") == expected


MODEL_AND_DEPENDENTS = {"model", "inference", "evaluation"}


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("test", {"evaluation"}),
        ("val", {"boost/pixels", "boost/superpixels", *MODEL_AND_DEPENDENTS}),
        ("train", {"boost/pixels", "boost/superpixels", "dissimilarity", *MODEL_AND_DEPENDENTS}),
    ],
)
def test_changed_mask_rebuilds_exactly_its_dependents(cli, scenes, run, split, expected):
    path = scenes / split / "masks/scene01.png"
    labels = read_pixels(path)
    labels[:20] = 255
    save_image(path, labels)
    assert run_and_list_rewritten(cli, scenes, run) == expected


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("crf.iterations=2", MODEL_AND_DEPENDENTS),
        ("pixel_boost.rounds=50", {"boost/pixels", *MODEL_AND_DEPENDENTS}),
        ("superpixel_boost.rounds=50", {"boost/superpixels", *MODEL_AND_DEPENDENTS}),
        (
            'superpixels.levels=[{method="kmeans",spacing=20}]',
            {"superpixels", "boost/superpixels", "dissimilarity", *MODEL_AND_DEPENDENTS},
        ),
        (
            "features.words=9",
            {"codebook", "words", "boost/pixels", "boost/superpixels", "dissimilarity", *MODEL_AND_DEPENDENTS},
        ),
    ],
)
def test_changed_setting_is_logged_and_rebuilds_exactly_its_dependents(cli, scenes, run, setting, expected):
    assert run_and_list_rewritten(cli, scenes, run, "--set", setting) == expected
    assert f"Changed {setting.partition('=')[0]}" in cli.stderr
    assert cli.stderr.index("The changes mean redoing") < cli.stderr.index("to do")
    assert run_and_list_rewritten(cli, scenes, run) == set()


def test_lossless_reencoding_rebuilds_nothing(cli, scenes, run):
    image = scenes / "train/images/scene00.png"
    save_image(image.with_suffix(".bmp"), read_pixels(image))
    image.unlink()
    save_image(scenes / "train/masks/scene00.png", read_pixels(scenes / "train/masks/scene00.png"))
    assert run_and_list_rewritten(cli, scenes, run) == set()


def test_changed_test_image_invalidates_only_its_own_artifacts(cli, scenes, run):
    save_image(scenes / "test/images/scene00.png", read_pixels(scenes / "test/images/scene00.png") // 2)
    stale = {step: states["stale"] for step, states in cli.get_json("status", run)["steps"].items() if states["stale"]}
    assert stale == {"codebook assign": 1, "superpixels": 1, "infer": 1, "evaluate": 1}


def test_edited_config_file_takes_effect_and_keeps_its_comments(cli, run):
    config = run / "config.toml"
    config.write_text(config.read_text().replace("trials = 4", "trials = 0 # user comment"))
    assert "fit-weights" in cli.get_error_message("infer", run)
    cli.run_successfully("fit-weights", run)
    assert "# user comment" in config.read_text()


def test_validation_split_is_not_reported_as_held_out(cli, run):
    assert "segcrf infer" in cli.get_error_message("evaluate", run, "--split", "val")
    cli.run_successfully("infer", run, "--split", "val")
    assert cli.get_json("evaluate", run, "--split", "val")["held_out"] is False
    assert "fitted to these images" in cli.run_successfully("evaluate", run, "--split", "val")


def test_from_option_reuses_matching_artifacts_without_modifying_the_base_run(cli, scenes, run, tmp_path):
    cli.run_successfully("init", scenes, tmp_path / "sweep", "--from", run, "--set", "pixel_boost.rounds=50")
    steps = cli.get_json("status", tmp_path / "sweep")["steps"]
    incomplete_steps = {step for step, states in steps.items() if states["missing"]}
    assert incomplete_steps == {"train-boost", "fit-weights", "infer", "evaluate"}
    assert steps["train-boost"]["done"] == 1
    assert tomllib.loads((tmp_path / "sweep/config.toml").read_text())["features"]["words"] == 24
    base_files = read_files(run)
    cli.run_successfully("run", scenes, tmp_path / "sweep", *MINIMAL_PAPER_OPTIONS)
    assert read_files(run) == base_files


def test_artifacts_are_plain_hdf5(paper_run):
    with h5py.File(paper_run / "model.h5") as file:
        assert file.attrs["format_version"] == artifact.FORMAT_VERSION
        assert file["textonboost/pixels/gains"].shape == (300, 6)
        assert json.loads(file.attrs["legend"])["names"][0] == "field"

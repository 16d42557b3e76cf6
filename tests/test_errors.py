"""Error messages for invalid input, and files that must not be overwritten."""

import shutil
import subprocess
import sys

import pytest
from support import SCRIPTS_DIRECTORY, read_files, read_pixels, save_image


@pytest.mark.parametrize(
    ("setting", "expected_phrases"),
    [
        ("pixel_boost.round=5", ["pixel_boost.round", "Did you mean pixel_boost.rounds"]),
        ("pixel_boost.rounds=5", ["pixel_boost", "preset paper"]),
        ("iterations=5", ["Did you mean crf.iterations"]),
        ("features.words=999", ["features.words", "256"]),
        ("seed=many", ["seed", "integer"]),
        ("seed", ["key=value"]),
        ('features.names=["surf"]', ["surf", "texton"]),
        ('superpixels.levels=[{method="kmeans",size=3}]', ["kmeans takes spacing"]),
        ('data.unlabelled=["black"]', ["data.unlabelled", "#RRGGBB"]),
    ],
)
def test_invalid_setting_is_reported_and_nothing_is_written(cli, shared_scenes, tmp_path, setting, expected_phrases):
    message = cli.get_error_message("init", shared_scenes, tmp_path / "run", "--set", setting)
    assert all(phrase in message for phrase in expected_phrases), message
    assert not (tmp_path / "run").exists()


def test_stage_with_missing_prerequisites_reports_the_first_command_to_run(cli, shared_scenes, tmp_path):
    assert "segcrf init" in cli.get_error_message("extract", tmp_path)
    cli.run_successfully("init", shared_scenes, tmp_path)
    for stage in ("codebook", "train-boost", "infer", "evaluate", "report"):
        assert cli.get_error_message(stage, tmp_path).endswith(f"Run first: segcrf extract {tmp_path}")


def test_missing_truncated_and_mismatched_inputs_are_reported(cli, scenes, tmp_path):
    assert "does not exist" in cli.get_error_message("init", tmp_path / "nowhere", tmp_path / "run")
    assert "no preset 'fast'" in cli.get_error_message("init", scenes, tmp_path / "run", "--preset", "fast")
    image_path = scenes / "val/images/scene01.png"
    mask_path = scenes / "val/masks/scene01.png"
    save_image(mask_path, read_pixels(mask_path)[1:])
    message = cli.get_error_message("init", scenes, tmp_path / "run")
    assert f"{image_path} is 138×117" in message
    assert f"{mask_path} is 138×116" in message
    image_path.write_bytes(image_path.read_bytes()[:2000])
    assert f"Cannot read {image_path}" in cli.get_error_message("init", scenes, tmp_path / "run")


def test_directory_with_unrelated_files_is_rejected_as_a_run(cli, scenes, tmp_path):
    (tmp_path / "unrelated").mkdir()
    (tmp_path / "unrelated/config.toml").write_text("user_key = true")
    for command in (("run", scenes), ("demo",)):
        assert "contains other files" in cli.get_error_message(*command, tmp_path / "unrelated")
    assert read_files(tmp_path / "unrelated") == {"config.toml": b"user_key = true"}


def test_run_of_another_data_set_is_not_overwritten(cli, scenes, run, tmp_path):
    other_scenes = shutil.copytree(scenes, tmp_path / "other")
    expected = read_files(run)
    for path in other_scenes.glob("*/images/*"):
        save_image(path, 255 - read_pixels(path))
    assert "made for other images" in cli.get_error_message("run", other_scenes, run)
    assert read_files(run) == expected


@pytest.mark.parametrize("line", ['root = "~nobody-here"', 'splits.val = "\\u0000"', "root = " + "[" * 2000])
def test_malformed_description_is_reported_with_its_path(cli, scenes, tmp_path, line):
    (scenes / "set.toml").write_text(line)
    assert str(scenes) in cli.get_error_message("init", scenes / "set.toml", tmp_path / "run")


@pytest.mark.skipif(sys.platform != "linux", reason="the script needs os.fork")
def test_fuzzed_files_are_read_or_rejected_with_a_message():
    command = [sys.executable, SCRIPTS_DIRECTORY / "fuzz.py", "--cases=25"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout.count("refused of 25")) == (0, 17), process.stdout + process.stderr

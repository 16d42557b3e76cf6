"""The deep preset, with the real backbone. These tests need the `deep` extra."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import QUICK_OPTIONS, SEGCRF_COMMAND, CliRunner, read_files, read_pixels

import segcrf
from segcrf.config import BackboneConfig
from segcrf.workflows.synthetic_scenes import generate_scene

huggingface_hub = pytest.importorskip("huggingface_hub")
safetensors_numpy = pytest.importorskip("safetensors.numpy")
is_cuda_usable = pytest.importorskip("segcrf.features.backbones.session").is_cuda_usable

STORED_DIRECTORY = Path(__file__).parent / "stored/format-1-deep"


def build_command_without(module_name):
    """Return the command line of a segcrf in which `module_name` cannot be imported."""
    return [
        sys.executable,
        "-c",
        f"import sys; sys.modules[{module_name!r}] = None; from segcrf.cli import main; main()",
    ]


def copy_checkpoint(settings, directory):
    """Copy the architecture and the weights that `settings` name from Hugging Face's cache."""
    directory.mkdir()
    for file_name in ("config.json", "model.safetensors"):
        shutil.copy(
            huggingface_hub.try_to_load_from_cache(settings.name, file_name, revision=settings.revision),
            directory / file_name,
        )
    return directory


@pytest.fixture(scope="module")
def deep_run(shared_scenes):
    CliRunner(None).run_successfully(
        "run", shared_scenes, shared_scenes.parent / "deep", "--preset", "deep", *QUICK_OPTIONS
    )
    return shared_scenes.parent / "deep"


def test_deep_preset_is_accurate_and_staged_results_match_predict(cli, shared_scenes, deep_run, tmp_path):
    assert cli.get_json("evaluate", deep_run)["global_accuracy"] > 0.93
    cli.run_successfully("predict", deep_run, shared_scenes / "test/images", "--out", tmp_path, "--jobs", 1)
    assert read_files(tmp_path) == read_files(deep_run / "predictions/test")


def test_large_image_is_embedded_in_aligned_windows(deep_run):
    scene_image, scene_truth = generate_scene(np.random.default_rng(3), (117, 138))
    image = np.tile(scene_image, (4, 4, 1))
    truth = np.tile(scene_truth, (4, 4))
    assert np.mean(segcrf.load(deep_run).predict(image).labels == truth) > 0.85


def test_model_records_the_revision_and_the_digest_of_its_backbone(deep_run):
    settings = segcrf.load(deep_run).config.backbone
    assert re.fullmatch("[0-9a-f]{40}", settings.revision)
    assert settings.digest == "235235ae8c27b89a"  # what format 1 models of facebook/dinov2-small hold
    assert settings.precision == ("float32" if is_cuda_usable() else "int8")


def test_quantized_and_float_backbones_give_the_same_labels(shared_scenes, deep_run):
    model = segcrf.load(deep_run)
    labels = []
    for precision in ("int8", "float32"):
        settings = model.config.backbone.model_copy(update={"precision": precision})
        changed = replace(model, config=model.config.model_copy(update={"backbone": settings}))
        labels.append([changed.predict(path).labels for path in sorted(shared_scenes.glob("test/images/*"))])
    assert np.mean(np.equal(*labels)) >= 0.99


def test_backbone_directory_must_contain_matching_weights(shared_scenes, deep_run, tmp_path):
    image = shared_scenes / "test/images/scene00.png"
    settings = segcrf.load(deep_run).config.backbone
    copy_checkpoint(settings, tmp_path / "copy")
    labels = segcrf.load(deep_run, backbone=tmp_path / "copy").predict(image).labels
    np.testing.assert_array_equal(labels, read_pixels(deep_run / "predictions/test/scene00.png"))

    weights_path = copy_checkpoint(settings, tmp_path / "other") / "model.safetensors"
    tensors = safetensors_numpy.load_file(weights_path)
    safetensors_numpy.save_file(tensors | {"layernorm.bias": tensors["layernorm.bias"] + 1}, weights_path)
    with pytest.raises(segcrf.SegcrfError, match="but the model needs"):
        segcrf.load(deep_run, backbone=tmp_path / "other").predict(image)

    for directory in (tmp_path, tmp_path / "missing"):
        with pytest.raises(segcrf.SegcrfError, match=r"Cannot load the backbone .*hf download"):
            segcrf.load(deep_run, backbone=directory).predict(image)


def test_prediction_needs_no_torch_and_no_network_and_sends_no_telemetry(shared_scenes, deep_run, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    command = [*build_command_without("torch"), "predict", deep_run, shared_scenes / "test/images", "--out", tmp_path]
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("ORT_", "XDG_"))}
    environment |= {"HOME": str(home), "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, env=environment, check=True)
    assert read_files(tmp_path) == read_files(deep_run / "predictions/test")
    assert not list(home.iterdir())  # ONNX Runtime's telemetry would store a device id here


def test_offline_error_names_the_files_to_fetch_and_their_option(shared_scenes, deep_run, tmp_path):
    command = [*SEGCRF_COMMAND, "predict", deep_run, shared_scenes / "test/images", "--out", tmp_path / "out"]
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    message = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    revision = segcrf.load(deep_run).config.backbone.revision
    assert f"hf download facebook/dinov2-small --revision {revision} --local-dir DIR" in message
    assert "--backbone DIR" in message
    assert len(message.splitlines()) == 1


def test_missing_extra_error_gives_install_command(shared_scenes, tmp_path):
    command = [*build_command_without("onnxruntime"), "init", shared_scenes, tmp_path / "run", "--preset", "deep"]
    assert subprocess.run(command, capture_output=True, text=True).stderr.endswith("pip install '.[deep]'\n")


@pytest.mark.parametrize("key", ["name", "precision"])
def test_changing_backbone_in_config_toml_invalidates_embeddings(cli, deep_run, tmp_path, key):
    settings = segcrf.load(deep_run).config.backbone
    other_precision = "float32" if settings.precision == "int8" else "int8"
    value = STORED_DIRECTORY / "backbone" if key == "name" else other_precision
    config = shutil.copytree(deep_run, tmp_path / "run") / "config.toml"
    config.write_text(config.read_text().replace(f'{key} = "{getattr(settings, key)}"', f'{key} = "{value}"'))
    assert cli.get_json("status", tmp_path / "run")["steps"]["extract"]["stale"] == 13


def test_moving_the_backbone_keeps_embeddings(cli, deep_run, tmp_path):
    directory = copy_checkpoint(segcrf.load(deep_run).config.backbone, tmp_path / "copy")
    config = shutil.copytree(deep_run, tmp_path / "run") / "config.toml"
    config.write_text(config.read_text().replace(f'name = "{BackboneConfig().name}"', f'name = "{directory}"'))
    steps = cli.get_json("status", tmp_path / "run")["steps"]
    assert steps["extract"]["stale"] == steps["train-boost"]["stale"] == 0


def test_format_1_model_gives_the_same_labels_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    model = segcrf.load(STORED_DIRECTORY / "deep-model.h5", backbone=STORED_DIRECTORY / "backbone")
    labels = model.predict(STORED_DIRECTORY.parent / "format-1/scenes/test/images/scene00.png").labels
    assert np.mean(labels == read_pixels(STORED_DIRECTORY / "scene00.png")) >= 0.995

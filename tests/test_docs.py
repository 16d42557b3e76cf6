"""The commands, code, tables and links in the documentation."""

import os
import re
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.special import softmax
from support import MINIMAL_OPTIONS, SEGCRF_COMMAND, generate_noisy_scene, read_files, read_pixels, save_image

import segcrf
from segcrf.config import PRESETS, DatasetConfig, RunConfig, load_preset
from segcrf.io.text import read_toml
from segcrf.runtime.config_overrides import flatten_settings, merge_settings, parse_overrides, validate_settings
from segcrf.workflows.refinement.params import Params

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def run_page_commands(cli, shared_scenes, tmp_path, monkeypatch):
    """A function that runs a page's segcrf commands with `MINIMAL_OPTIONS`, on the directories that they name."""
    shutil.copytree(shared_scenes / "train", tmp_path / "my-data", ignore=shutil.ignore_patterns("scene0[67].png"))
    shutil.copy(shared_scenes / "classes.txt", tmp_path / "my-data")
    save_image(tmp_path / "new-images/photo.jpg", read_pixels(shared_scenes / "test/images/scene00.png"))
    monkeypatch.chdir(tmp_path)

    def run_commands(page):
        for line in "".join(read_code_blocks(page, "sh")).splitlines():
            program, *arguments = shlex.split(line, comments=True)
            # check_install.sh covers the demo, and test_clusters.py covers Dask.
            if program == "segcrf" and not {"demo", "--scheduler"} & set(arguments):
                cli.run_successfully(*arguments, *(MINIMAL_OPTIONS if arguments[0] in ("init", "run") else []))

    return run_commands


def test_tutorial_examples_run(cli, run_page_commands):
    run_page_commands("tutorial.md")
    assert "mean IoU" in cli.stdout
    assert {"photo.png", "photo.overlay.png", "photo.mask.png", "areas.csv"} == set(read_files(Path("labels")))
    exec(*read_code_blocks("tutorial.md", "python"), {})


def test_cluster_readme_command_and_python_examples_run(cli, run_page_commands):
    run_page_commands("cluster.md")
    assert "unfinished shards: 1/2" in cli.stdout
    run_page_commands("../README.md")
    run_page_commands("commands.md")
    assert Path("longer/report.html").exists()

    image, _, logits = generate_noisy_scene(0)
    exec(*read_code_blocks("../README.md", "python"), {"image": image, "probabilities": softmax(logits, axis=-1)})
    shutil.copy("new-images/photo.jpg", ".")
    images = sorted(Path("my-data/images").iterdir())[:3]
    masks = [np.uint8(read_pixels(f"my-data/masks/{path.name}") > 1) for path in images]
    settings = parse_overrides(option.removeprefix("--set=") for option in MINIMAL_OPTIONS)
    with mock.patch("segcrf.train", partial(segcrf.train, settings=settings)):
        exec("".join(read_code_blocks("python.md", "python")), {"images": images, "masks": masks})
    assert segcrf.load("model.h5").classes == ["soil", "leaf"]


def test_scribble_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(*read_code_blocks("scribbles.md", "python"), variables)
    assert variables["first"][140, 110] == 2
    assert variables["second"][[40, 140, 245], 110].tolist() == [1, 2, 3]

    save_image(tmp_path / "photo.png", variables["image"].clip(0, 255).astype(np.uint8))
    save_image(tmp_path / "strokes.png", variables["strokes"])
    for line in "".join(read_code_blocks("scribbles.md", "sh")).splitlines():
        cli.run_successfully(*shlex.split(line)[1:])
    assert read_pixels("labels/photo.mask.png")[[40, 140, 245], 110].tolist() == [1, 2, 3]


def test_shell_completion_lists_matching_commands():
    completion_variables = {"_SEGCRF_COMPLETE": "complete_bash", "COMP_WORDS": "segcrf re", "COMP_CWORD": "1"}
    process = subprocess.run(
        SEGCRF_COMMAND, env=os.environ | completion_variables, capture_output=True, text=True, check=True
    )
    assert set(process.stdout.split()) == {"refine", "report"}


def test_refine_and_migration_examples_run(cli, refinement_directory):
    Path("cams").mkdir()
    for path in refinement_directory.glob("scores/*"):
        probabilities = softmax(np.load(path), axis=-1)
        np.save(path, probabilities)
        np.savez(Path("cams", path.stem), cam=probabilities[..., 1:], keys=np.arange(1, probabilities.shape[-1]))
    for line in "".join(read_code_blocks("refine.md", "sh")).splitlines():
        cli.run_successfully(*shlex.split(line)[1:])
    assert len(list(Path("refined").iterdir())) == len(list(Path("pseudo-labels").iterdir())) == 8

    image, _, logits = generate_noisy_scene(2)
    namespaces = [{"image": image, "probabilities": softmax(logits, axis=-1)} for _ in range(3)]
    code_blocks = read_code_blocks("migrating.md", "python") + read_code_blocks("refine.md", "python")
    for code, namespace in zip(code_blocks, namespaces, strict=True):
        exec(code, namespace)
    assert np.mean(namespaces[0]["labels"] == namespaces[1]["labels"]) > 0.999


def test_refine_defaults_are_documented():
    page = (CHECKOUT / "docs/refine.md").read_text("utf-8")
    assert not [key for key, value in Params() if value is not None and f"| `{key}` | {value:g} |" not in page]


def test_every_setting_is_documented():
    page = "".join((CHECKOUT / "docs" / name).read_text("utf-8") for name in ("settings.md", "backbones.md"))
    keys = {key for name in PRESETS for key in flatten_settings(RunConfig(**load_preset(name)))}
    keys -= {"network", "backbone", "pixel_boost", "superpixel_boost"}  # a preset without such a section has None
    assert {"network.width", "seed"} <= keys
    assert not [key for key in keys if f"`{key}`" not in page]


def test_example_toml_files_are_valid(tmp_path):
    (tmp_path / "example.toml").write_text(*read_code_blocks("datasets.md", "toml"))
    assert len(validate_settings(DatasetConfig, read_toml(tmp_path / "example.toml"), "docs").classes) == 3
    voc_settings = merge_settings(load_preset("paper"), read_toml(CHECKOUT / "configs/voc2010.toml"))
    assert len(validate_settings(RunConfig, voc_settings, "voc").superpixels.levels) == 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

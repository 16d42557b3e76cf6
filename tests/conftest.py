import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import MINIMAL_OPTIONS, QUICK_OPTIONS, QUICK_PAPER_OPTIONS, CliRunner, generate_noisy_scene, save_image

from segcrf.workflows.synthetic_scenes import write_scenes


@pytest.fixture
def cli(capsys):
    return CliRunner(capsys)


@pytest.fixture(scope="session")
def shared_scenes(tmp_path_factory):
    """A read-only data set of 13 generated scenes. A test that modifies it takes `scenes` instead."""
    root = tmp_path_factory.mktemp("shared") / "scenes"
    write_scenes(root, {"train": 8, "val": 2, "test": 3}, shape=(117, 138))
    return root


@pytest.fixture(scope="session")
def paper_run(shared_scenes):
    """A read-only finished run of the paper preset. A test that modifies it takes `run` instead."""
    CliRunner(None).run_successfully(
        "run", shared_scenes, shared_scenes.parent / "run", *QUICK_PAPER_OPTIONS, "--jobs", 1
    )
    return shared_scenes.parent / "run"


@pytest.fixture(scope="session")
def default_run(shared_scenes):
    """A read-only finished run of the default preset."""
    CliRunner(None).run_successfully(
        "run", shared_scenes, shared_scenes.parent / "default", *QUICK_OPTIONS, "--jobs", 1
    )
    return shared_scenes.parent / "default"


@pytest.fixture(scope="session")
def minimal_run(shared_scenes):
    """A read-only finished run with the `MINIMAL_OPTIONS` settings, from one process with one job."""
    CliRunner(None).run_successfully(
        "run", shared_scenes, shared_scenes.parent / "minimal", *MINIMAL_OPTIONS, "--jobs", 1
    )
    return shared_scenes.parent / "minimal"


@pytest.fixture(params=["paper_run", "default_run"])
def any_run(request):
    """The read-only finished run of each recognizer."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def scenes(shared_scenes, tmp_path):
    """A writable copy of `shared_scenes`."""
    return shutil.copytree(shared_scenes, tmp_path / "scenes")


@pytest.fixture
def run(paper_run, scenes, tmp_path):
    """A writable copy of `paper_run`, whose data set is `scenes`."""
    shutil.copytree(paper_run, tmp_path / "run")
    CliRunner(None).run_successfully("init", scenes, tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def new_run(shared_scenes, tmp_path):
    """An initialized run with the settings of `default_run` and no artifacts."""
    return _initialize_run(shared_scenes, tmp_path, QUICK_OPTIONS)


@pytest.fixture
def new_minimal_run(shared_scenes, tmp_path):
    """An initialized run with the settings of `minimal_run` and no artifacts."""
    return _initialize_run(shared_scenes, tmp_path, MINIMAL_OPTIONS)


def _initialize_run(dataset_directory, parent_directory, options):
    run_directory = parent_directory / "50% $new 'run'"  # a shell needs this name quoted
    CliRunner(None).run_successfully("init", dataset_directory, run_directory, *options)
    return run_directory


@pytest.fixture
def refinement_directory(tmp_path, monkeypatch):
    """The working directory, with eight `images`, their true `masks`, and noisy logits in `scores`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scores").mkdir()
    for seed in range(8):
        image, truth, logits = generate_noisy_scene(seed)
        save_image(tmp_path / f"images/{seed}.png", image)
        save_image(tmp_path / f"masks/{seed}.png", truth)
        np.save(f"scores/{seed}.npy", logits)
    return tmp_path


@pytest.fixture(scope="session")
def real_data():
    """The directory of the real data sets."""
    if not os.environ.get("SEGCRF_DATA"):
        pytest.skip("SEGCRF_DATA is not set")
    return Path(os.environ["SEGCRF_DATA"])

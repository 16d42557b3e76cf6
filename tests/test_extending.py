"""The extension points of docs/architecture.md: an addition is its own code and one entry in a table."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import QUICK_OPTIONS, QUICK_SETTINGS, SCRIPTS_DIRECTORY, read_pixels

import segcrf
from segcrf.features import FEATURES, Feature
from segcrf.superpixels import SUPERPIXEL_METHODS
from segcrf.workflows.synthetic_scenes import generate_scene


def test_a_new_feature_and_a_new_superpixel_method_train_and_load(monkeypatch, tmp_path):
    def prepare_color(tile_image):
        return lambda points: tile_image.pixels[::2, ::2].reshape(-1, 3)[points]

    def segment_stripes(tile_image, height):
        return np.indices(tile_image.shape, np.int32)[0] // np.int32(height)

    monkeypatch.setitem(FEATURES, "color", Feature(prepare_color))
    monkeypatch.setitem(SUPERPIXEL_METHODS, "stripes", segment_stripes)
    images, masks = zip(*(generate_scene(np.random.default_rng(seed), (120, 140)) for seed in range(3)), strict=True)
    settings = {"features.names": ["color"], "superpixels.levels": [{"method": "stripes", "height": 8}]}
    segcrf.train(images, masks, settings=QUICK_SETTINGS | settings).save(tmp_path / "model.h5")
    assert np.mean(segcrf.load(tmp_path).predict(images[0]).labels == masks[0]) > 0.8


def run_python(directory, *arguments):
    """Run Python with the copy of segcrf in `directory`, and return its stdout."""
    process = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_documented_term_is_fitted_and_stored_and_older_models_lack_it(default_run, shared_scenes, tmp_path):
    # Follow the page in a copy of the package, which includes its compiled kernels.
    page = (SCRIPTS_DIRECTORY.parent / "docs/architecture.md").read_text("utf-8")
    term_source, table_entry = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    terms_directory = shutil.copytree(Path(segcrf.__file__).parent, tmp_path / "segcrf") / "crf/terms"
    (terms_directory / "long_range.py").write_text(term_source, "utf-8")
    table = (terms_directory / "__init__.py").read_text("utf-8")
    table = table.replace("import agreement,", "import long_range, agreement,").replace("\n}", f"\n    {table_entry}}}")
    (terms_directory / "__init__.py").write_text(table, "utf-8")

    run_python(tmp_path, "-m", "segcrf", "init", shared_scenes, "run", "--from", default_run)
    (tmp_path / "run/model.h5").unlink()
    shutil.rmtree(tmp_path / "run/inference")
    run_python(tmp_path, "-m", "segcrf", "run", shared_scenes, "run", *QUICK_OPTIONS, "--set=fit.trials=0")
    program = "import json, sys, segcrf; print(json.dumps(segcrf.load(sys.argv[1]).weights))"
    assert json.loads(run_python(tmp_path, "-c", program, "run"))["long_range"] == 0.5
    with pytest.raises(segcrf.SegcrfError, match="no CRF term long_range"):
        segcrf.load(tmp_path / "run")

    run_python(tmp_path, "-m", "segcrf", "predict", default_run, shared_scenes / "test/images", "--out=labels")
    expected = read_pixels(default_run / "predictions/test/scene00.png")
    np.testing.assert_array_equal(read_pixels(tmp_path / "labels/scene00.png"), expected)

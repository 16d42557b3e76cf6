"""Helpers that several test modules share."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from segcrf.cli import main
from segcrf.config import DataConfig
from segcrf.datasets.building import build_dataset
from segcrf.datasets.dataset import Index
from segcrf.datasets.discovery import discover_dataset, resolve_data_config
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.workflows.synthetic_scenes import generate_scene

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "scripts"
SEGCRF_COMMAND = [sys.executable, "-m", "segcrf"]
STAGES = ("extract", "codebook", "superpixels", "train-boost", "learn-dissim", "fit-weights", "infer", "evaluate")


def format_overrides(settings):
    """Return a `--set` option for each dotted key of `settings`."""
    return [f"--set={key}={value}" for key, value in settings.items()]


# QUICK settings train in seconds, and still segment the generated scenes accurately.
_COMMON_SETTINGS = {"features.words": 24, "features.samples": 3000, "fit.trials": 4, "fit.pixels": 45_000}
QUICK_SETTINGS = _COMMON_SETTINGS | {
    "network.members": 2,
    "network.width": 32,
    "network.steps": 300,
    "network.view_pixels": 300_000,
}
_BOOSTING_SETTINGS = {
    "pixel_boost.rounds": 300,
    "pixel_boost.pool": 300,
    "pixel_boost.samples": 6000,
    "pixel_boost.block": 2000,
    "pixel_boost.reach": 48,
    "pixel_boost.shrinkage": 0.2,
    "superpixel_boost.rounds": 100,
    "superpixel_boost.samples": 4000,
}
QUICK_OPTIONS = format_overrides(QUICK_SETTINGS)
QUICK_PAPER_OPTIONS = ["--preset=paper", *format_overrides(_COMMON_SETTINGS | _BOOSTING_SETTINGS)]

# MINIMAL settings run every stage at the least cost, for tests that assert no accuracy. They are command-line options.
_MINIMAL_SETTINGS = {
    "features.names": '["texton"]',
    "features.octaves": 1,
    "features.words": 8,
    "features.samples": 500,
    "superpixels.levels": '[{method="kmeans",spacing=30}]',
    "fit.trials": 1,
    "fit.pixels": 20_000,
}
_MINIMAL_NETWORK_SETTINGS = {
    "network.members": 2,
    "network.width": 16,
    "network.steps": 100,
    "network.samples": 2000,
    "network.view_pixels": 1,
}
MINIMAL_OPTIONS = format_overrides(_MINIMAL_SETTINGS | _MINIMAL_NETWORK_SETTINGS)
MINIMAL_PAPER_OPTIONS = [*QUICK_PAPER_OPTIONS, *format_overrides(_MINIMAL_SETTINGS | {"pixel_boost.rounds": 50})]


class CliRunner:
    """Runs the command line in this process. With `capsys`, `out` and `err` hold the last command's output."""

    def __init__(self, capsys):
        self.capsys = capsys
        self.stdout = ""
        self.stderr = ""

    def get_exit_code(self, *arguments):
        """Return the argument of `sys.exit`: a status, or an error message."""
        if self.capsys:
            self.capsys.readouterr()
        try:
            with mock.patch("sys.argv", ["segcrf", *map(str, arguments)]):
                main()
        except SystemExit as system_exit:
            code = system_exit.code
        if self.capsys:
            self.stdout, self.stderr = self.capsys.readouterr()
        return code

    def run_successfully(self, *arguments):
        """Assert that the command succeeds, and return its stdout."""
        code = self.get_exit_code(*arguments)
        assert not code, code
        return self.stdout

    def get_error_message(self, *arguments):
        """Assert that the command fails with a message, and return the message."""
        code = self.get_exit_code(*arguments)
        assert isinstance(code, str), f"exit status {code}"
        return code

    def get_json(self, *arguments):
        return json.loads(self.run_successfully(*arguments, "--json"))


def read_pixels(path):
    """Return an image file's stored values, (H, W) or (H, W, B). A palette image gives its indices."""
    with Image.open(path) as image:
        return np.array(image)


def save_image(path, image, **options):
    """Save a Pillow image or an array, (H, W) or (H, W, B), and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def read_files(root, pattern="*"):
    """Return the bytes of each file under `root` that matches `pattern`, by relative path."""
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob(pattern) if path.is_file()}


def read_run_results(run):
    """Return the bytes of every artifact and prediction, by relative path."""
    return read_files(run, "*.h5") | read_files(run, "*.png")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {seconds} seconds."
        time.sleep(0.01)


def open_dataset(path, **settings):
    data = resolve_data_config(DataConfig(path=str(path), **settings))
    return build_dataset(discover_dataset(data), data, 0, Index(), 1)


def read_labels_by_stem(dataset):
    return {item.name.rpartition("/")[2]: item.read_labels() for item in dataset.items}


def generate_noisy_scene(seed, shape=(72, 96), classes=6):
    """Return an image with a color for each class, its labels, and logits that favor them but are wrong in patches.

    The arrays are uint8 (H, W, 3), uint8 (H, W) and float32 (H, W, `classes`).
    """
    rng = np.random.default_rng(seed)
    truth = generate_scene(rng, shape)[1]
    image = rng.uniform(40, 215, (6, 3))[truth] + rng.normal(0, 8, (*shape, 3))
    logits = gaussian_filter(rng.normal(0, 10, (*shape, classes)), (2, 2, 0)) + 3 * np.eye(classes)[truth]
    return np.clip(image, 0, 255).astype(np.uint8), truth, logits.astype(np.float32)


def create_tile_image(pixels):
    """Return `pixels` (H, W, B) as the float32 tile that covers the whole image."""
    return TileImage(np.asarray(pixels, np.float32), Tile.from_shape(pixels.shape[:2]))

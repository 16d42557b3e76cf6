"""Measure `segcrf predict` on images of growing size, and how much tiling changes its labels."""

import argparse
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from benchmarking import measure_command, print_table_header, print_table_row
from PIL import Image

import segcrf
from segcrf.io.images import read_image
from segcrf.model.model import Model

MAX_TILE_SIDE = 8192

SEAM_RADIUS = 16
"""A seam is the border between two of the windows that the CRF processes. Pixels this close to one are near it."""


def measure_scaling(model_path: Path, image: np.ndarray, megapixel_counts: list[float]) -> None:
    """Print the cost of predicting a square of each size, made by mirroring or cropping `image` (H, W, 3)."""
    print_table_header("Megapixels", "Seconds", "Seconds per megapixel", "Peak memory, GB")
    for megapixels in megapixel_counts:
        side = round(1000 * math.sqrt(megapixels))
        padding = [(0, max(side - length, 0)) for length in image.shape[:2]]
        with tempfile.TemporaryDirectory() as directory:
            image_path = Path(directory, "large.bmp")
            Image.fromarray(np.pad(image, [*padding, (0, 0)], mode="symmetric")[:side, :side]).save(image_path)
            cost = measure_command("predict", model_path, image_path, "--out", Path(directory, "predictions"))
        print_table_row(
            f"{megapixels:g}", f"{cost.seconds:.0f}", f"{cost.seconds / megapixels:.2f}", f"{cost.peak_gigabytes:.2f}"
        )


def replace_tile_side(model: Model, tile_side: int) -> Model:
    image_config = model.config.image.model_copy(update={"tile": tile_side})
    return replace(model, config=model.config.model_copy(update={"image": image_config}))


def compare_tiled_labels(model: Model, image: np.ndarray, untiled_labels: np.ndarray) -> None:
    """Print one row: the fraction of the labels of `image` (H, W, 3) that equal `untiled_labels` (H, W)."""
    is_equal = model.predict(image, jobs=2).labels == untiled_labels
    tiles = model.preprocessor.list_tiles(image.shape)
    windows = [window for tile in tiles for window in model.split_into_crf_windows(tile)]
    is_near_seam = np.zeros(is_equal.shape, bool)
    for window in windows:
        top, left = (round(span.start / model.preprocessor.zoom) for span in window.core)
        if top > 0:
            is_near_seam[top - SEAM_RADIUS : top + SEAM_RADIUS] = True
        if left > 0:
            is_near_seam[:, left - SEAM_RADIUS : left + SEAM_RADIUS] = True
    seam_agreement = f"{is_equal[is_near_seam].mean():.2%}" if is_near_seam.any() else "–"
    print_table_row(len(tiles), len(windows), f"{is_equal.mean():.2%}", seam_agreement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path, help="an RGB image of about 4 megapixels")
    parser.add_argument("--megapixels", type=float, nargs="*", default=[4, 16, 100], help="the sizes to predict")
    options = parser.parse_args()

    image = read_image(options.image).pixels
    measure_scaling(options.model, image, options.megapixels)

    model = segcrf.load(options.model)
    untiled_labels = replace_tile_side(model, MAX_TILE_SIDE).predict(image).labels
    print_table_header("Tiles", "CRF windows", "All pixels", f"Within {SEAM_RADIUS} pixels of a seam")
    for tile_side in (model.preprocessor.tile_side, model.preprocessor.tile_side // 2):
        compare_tiled_labels(replace_tile_side(model, tile_side), image, untiled_labels)


if __name__ == "__main__":
    main()

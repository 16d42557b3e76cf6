"""Measure `segcrf refine` on a large generated image, with low-resolution scores and with memory-mapped ones."""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
from benchmarking import measure_command, print_table_header, print_table_row
from PIL import Image
from scipy.ndimage import gaussian_filter

from segcrf.workflows.synthetic_scenes import generate_scene

SCENE_SIDE = 1000
LABEL_COUNT = 21


def write_tiled_logits(path: Path, scene_logits: np.ndarray, repeat_count: int) -> None:
    """Write float16 (L, H, W), with `scene_logits` (L, h, w) repeated along both axes."""
    side = scene_logits.shape[1] * repeat_count
    logits = np.lib.format.open_memmap(path, "w+", np.float16, (LABEL_COUNT, side, side))
    for label, plane in enumerate(scene_logits):
        logits[label] = np.tile(plane.astype(np.float16), (repeat_count, repeat_count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=int, default=100, help="a square number")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    repeat_count = math.isqrt(options.megapixels)

    rng = np.random.default_rng(0)
    image, labels = generate_scene(rng, (SCENE_SIDE, SCENE_SIDE))
    noise = rng.normal(0, 10, (LABEL_COUNT, *labels.shape))
    logits = gaussian_filter(5.0 * (labels == np.arange(LABEL_COUNT)[:, None, None]) + noise, (0, 4, 4))
    print_table_header("Scores", "Seconds", "Peak memory, GB")
    with tempfile.TemporaryDirectory() as directory:
        image_path = Path(directory, "large.bmp")
        scores_path = Path(directory, "large.npy")
        Image.fromarray(np.tile(image, (repeat_count, repeat_count, 1))).save(image_path)
        for title, stride in (("An eighth of the size", 8), ("Full size, memory-mapped", 1)):
            write_tiled_logits(scores_path, logits[:, ::stride, ::stride], repeat_count)
            arguments = f"--out={directory}/{stride}", "--kind=logits", f"--jobs={options.jobs}"
            cost = measure_command("refine", image_path, scores_path, *arguments)
            print_table_row(title, f"{cost.seconds:.0f}", f"{cost.peak_gigabytes:.2f}")


if __name__ == "__main__":
    main()

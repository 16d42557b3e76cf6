"""Measure `segcrf predict` on generated GeoTIFFs and TIFF stacks of growing size. Needs the extra `geo`."""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import tifffile
from benchmarking import measure_command, print_table_header, print_table_row
from rasterio.windows import Window

from segcrf.workflows.synthetic_volumes import write_example_map, write_example_stack

STRIP_HEIGHT = 256
CHEAP_SETTINGS = {
    "image.zoom": 0.125,
    "image.tile": 768,
    "features.names": '["texton"]',
    "features.octaves": 1,
    "features.words": 8,
    "superpixels.levels": '[{method="kmeans",spacing=8}]',
    "network.members": 1,
    "network.width": 16,
    "network.reach": 64,
    "network.steps": 200,
    "network.view_pixels": 1,
    "crf.iterations": 1,
}
"""A model that takes little time, so that reading and writing dominate."""


def write_large_scene(path: Path, example_path: Path, side: int) -> None:
    """Repeat the example scene until it is `side` pixels square."""
    with rasterio.open(example_path) as example:
        bands = example.read()
        profile = example.profile | {"height": side, "width": side, "tiled": True, "bigtiff": "if_safer"}
    columns = np.arange(side) % bands.shape[2]
    with rasterio.open(path, "w", **profile | {"blockxsize": STRIP_HEIGHT, "blockysize": STRIP_HEIGHT}) as dataset:
        for top in range(0, side, STRIP_HEIGHT):
            rows = np.arange(top, min(top + STRIP_HEIGHT, side)) % bands.shape[1]
            dataset.write(bands[:, rows[:, None], columns], window=Window(0, top, side, len(rows)))


def write_long_stack(path: Path, example_path: Path, slice_count: int) -> None:
    """Repeat the example stack until it has `slice_count` slices of 1024×1024 pixels."""
    example = tifffile.imread(example_path)
    planes = (np.tile(example[index % len(example)], (8, 8)) for index in range(slice_count))
    shape = slice_count, 1024, 1024
    tifffile.imwrite(path, planes, shape=shape, dtype=example.dtype, imagej=True, metadata={"axes": "ZYX"})


def measure_prediction(title: str, megapixels: float, run: Path, path: Path, jobs: int) -> None:
    cost = measure_command("predict", run, path, "--out", path.with_name("labels"), "--jobs", jobs)
    print_table_row(title, f"{cost.seconds:.0f}", f"{cost.seconds / megapixels:.2f}", f"{cost.peak_gigabytes:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=int, nargs="*", default=[100, 1000], help="the sizes of the scenes")
    parser.add_argument("--slices", type=int, nargs="*", default=[100, 1000], help="the lengths of the stacks")
    parser.add_argument("--cheap", action="store_true", help="train the smallest model instead of the default one")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    settings = [f"--set={key}={value}" for key, value in CHEAP_SETTINGS.items() if options.cheap]

    print_table_header("Input", "Seconds", "Seconds per megapixel", "Peak memory, GB")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        path = directory / "large.tif"
        if options.megapixels:
            write_example_map(directory / "map")
            labels_option = f"--labels={directory}/map/training.geojson"
            measure_command("run", directory / "map/scene.tif", directory / "map-run", labels_option, *settings)
        for megapixels in options.megapixels:
            write_large_scene(path, directory / "map/scene.tif", math.isqrt(megapixels * 10**6))
            measure_prediction(
                f"GeoTIFF, {megapixels} megapixels", megapixels, directory / "map-run", path, options.jobs
            )
        path = directory / "stack" / "long.tif"
        if options.slices:
            write_example_stack(directory / "stack")
            labels_option = f"--labels={directory}/stack/scribbles.tif"
            measure_command("run", directory / "stack/cells.tif", directory / "stack-run", labels_option, *settings)
        for count in options.slices:
            write_long_stack(path, directory / "stack/cells.tif", count)
            measure_prediction(f"Stack, {count} slices", count * 1.024**2, directory / "stack-run", path, options.jobs)


if __name__ == "__main__":
    main()

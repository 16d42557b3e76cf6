"""Measure each training command on a data set, and on a larger one that is made from it by mirroring and cropping."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from bench_commands import measure_training
from benchmarking import CommandCost, get_cpu_name, print_table_header, print_table_row, read_rgb_image
from PIL import Image
from real_data import load_dataset

from segcrf.config import DataConfig
from segcrf.datasets.dataset import Dataset, Item
from segcrf.runtime.parallel import get_job_count, map_in_parallel


def write_copies(dataset: Dataset, copy_count: int, output_directory: Path) -> None:
    """Write a data set with `copy_count` distinct copies of each image, all in that image's split.

    Copy n lacks the first n // 2 rows and columns, and is mirrored if n is odd.
    """

    def write_variants(pixels: np.ndarray, directory: Path, stem: str, suffix: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for copy_index in range(copy_count):
            margin = copy_index // 2
            variant = pixels[margin:, margin:]
            if copy_index % 2 == 1:
                variant = variant[:, ::-1]
            Image.fromarray(np.ascontiguousarray(variant)).save(directory / f"{stem}-{copy_index}{suffix}")

    def write_item(item: Item) -> None:
        split_directory = output_directory / dataset.index.splits[item.name]
        write_variants(read_rgb_image(item), split_directory / "images", item.image.digest, ".bmp")
        write_variants(item.read_labels(), split_directory / "masks", item.image.digest, ".png")

    list(map_in_parallel(write_item, dataset.items, get_job_count(None)))
    (output_directory / "classes.txt").write_text("\n".join(dataset.legend.names), "utf-8")


def measure_copies(dataset: Dataset, copy_count: int, preset: str, settings: list[str]) -> dict[str, CommandCost]:
    with tempfile.TemporaryDirectory() as directory:
        write_copies(dataset, copy_count, Path(directory, "data"))
        return dict(measure_training(Path(directory, "data"), Path(directory, "run"), preset, settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--copies", type=int, default=10, help="the larger data set's copies of each image")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for segcrf init")
    options = parser.parse_args()

    dataset = load_dataset(DataConfig(path=str(options.dataset)))
    small_costs = measure_copies(dataset, 1, options.preset, options.set)
    large_costs = measure_copies(dataset, options.copies, options.preset, options.set)
    image_count = len(dataset.items)
    print(f"{get_cpu_name()}: {image_count} and {image_count * options.copies} images, `{options.preset}`")
    print_table_header("Command", "Seconds", "Seconds, large", "Ratio per image", "GB", "GB, large", "Ratio")
    for title, small_cost in small_costs.items():
        large_cost = large_costs[title]
        print_table_row(
            title,
            f"{small_cost.seconds:.1f}",
            f"{large_cost.seconds:.1f}",
            f"{large_cost.seconds / options.copies / small_cost.seconds:.2f}",
            f"{small_cost.peak_gigabytes:.2f}",
            f"{large_cost.peak_gigabytes:.2f}",
            f"{large_cost.peak_gigabytes / small_cost.peak_gigabytes:.2f}",
        )


if __name__ == "__main__":
    main()

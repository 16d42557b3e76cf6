"""Write a description of each benchmark data set under $SEGCRF_DATA, with its splits, for `segcrf run`.

MSRC-21 and VOC 2007 have standard splits. Stanford tests on every fifth name, and Dubai on parts 003, 006 and 009 of
each tile. Both validate on every fifth remaining image.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import tomli_w

from segcrf.config import DataConfig
from segcrf.datasets.building import build_dataset
from segcrf.datasets.dataset import Dataset, Index
from segcrf.datasets.discovery import discover_dataset, resolve_data_config
from segcrf.io.text import read_toml
from segcrf.runtime.files import write_text
from segcrf.runtime.parallel import get_job_count

DATASET_NAMES = ("msrc21", "voc2007", "stanford", "dubai")
DUBAI_DESCRIPTION_PATH = Path(__file__).parents[1] / "configs/dubai.toml"


def describe_dataset(dataset_name: str) -> dict[str, Any]:
    """Return the keys of a data set's TOML description."""
    if "SEGCRF_DATA" not in os.environ:
        sys.exit(f"Set SEGCRF_DATA to the directory that contains {dataset_name}.")
    root = str(Path(os.environ["SEGCRF_DATA"], dataset_name).resolve())
    if dataset_name in ("msrc21", "voc2007"):
        return {"root": root}

    description = read_toml(DUBAI_DESCRIPTION_PATH) if dataset_name == "dubai" else {}
    pairs = discover_dataset(resolve_data_config(DataConfig(path=root, **description))).pairs
    names = sorted(pair.name for pair in pairs)
    if dataset_name == "dubai":
        test_names = [name for name in names if name.endswith(("003", "006", "009"))]
    else:
        test_names = names[::5]
    remaining_names = [name for name in names if name not in test_names]
    return description | {"root": root, "splits": {"test": test_names, "val": remaining_names[::5]}}


def load_dataset(config: DataConfig) -> Dataset:
    """Index a data set without creating a run. Any splits that it does not state are drawn with seed 0."""
    resolved_config = resolve_data_config(config)
    return build_dataset(discover_dataset(resolved_config), resolved_config, 0, Index(), get_job_count(None))


def open_dataset(dataset_name: str) -> Dataset:
    """Return one of `DATASET_NAMES`, with its benchmark splits."""
    return load_dataset(DataConfig(path=".", **describe_dataset(dataset_name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="receives NAME.toml for each data set")
    output_directory = parser.parse_args().output_directory
    for dataset_name in DATASET_NAMES:
        write_text(output_directory / f"{dataset_name}.toml", tomli_w.dumps(describe_dataset(dataset_name)))


if __name__ == "__main__":
    main()

"""Train a linear probe on a data set's training split, and write every image's patch probabilities as NAME.npy.

They are the input of ``segcrf run --scores`` and of bench_refine.py.
"""

import argparse
from pathlib import Path

import numpy as np
from benchmarking import read_rgb_image
from peers import load_dinov2, train_patch_classifier
from real_data import DATASET_NAMES, open_dataset

from segcrf.runtime.parallel import get_job_count, map_in_parallel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=DATASET_NAMES)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()

    dataset = open_dataset(options.dataset)
    embed_patches = load_dinov2(scale=1)
    images = map(read_rgb_image, dataset.items)
    embedded = map_in_parallel(embed_patches, list(images), get_job_count(options.jobs), "backbone")
    embeddings = dict(zip(dataset.items, embedded, strict=True))
    training_items = dataset.get_split_items("train")
    classify_patches = train_patch_classifier(
        [embeddings[item] for item in training_items],
        [item.read_labels() for item in training_items],
        len(dataset.legend.names),
    )
    for item, patches in embeddings.items():
        path = options.output_directory / f"{item.name}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, classify_patches(patches))


if __name__ == "__main__":
    main()

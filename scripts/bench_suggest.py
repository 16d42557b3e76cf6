"""Compare the images that `suggest` chooses with random ones, by the accuracy of the models that are trained on them.

Each seed draws a pool from the training split, and labels its first images. Then either `suggest` or the pool's random
order adds more. The target is that `suggest` matches random choice with a third fewer images, the first ones included.
"""

import argparse

import numpy as np
from benchmarking import print_table_header, print_table_row, read_rgb_image
from real_data import DATASET_NAMES, open_dataset

import segcrf
from segcrf.config import SPLITS
from segcrf.datasets.dataset import Dataset, Item
from segcrf.evaluation.metrics import compute_confusion_matrix, compute_summary_metrics, format_percent
from segcrf.io.raster import Raster
from segcrf.model.model import Model
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import get_job_count, map_in_parallel
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.workflows.suggestion.candidates import describe_image
from segcrf.workflows.suggestion.patches import Patches
from segcrf.workflows.suggestion.ranking import rank_candidates


def train_model(dataset: Dataset, items: list[Item], seed: int, jobs: int) -> Model:
    images = [read_rgb_image(item) for item in items]
    masks = [item.read_labels() for item in items]
    classes = {name: label for label, name in enumerate(dataset.legend.names)}
    settings = {"data.unlabelled": [UNLABELED], "seed": seed}
    return segcrf.train(images, masks, classes=classes, settings=settings, jobs=jobs)


@limit_library_threads()
def suggest_items(model: Model, labeled: list[Item], unlabeled: list[Item], count: int, jobs: int) -> list[Item]:
    def describe_item(item: Item) -> Patches:
        ((_, patches),) = describe_image(model, Raster(read_rgb_image(item)), item.name)
        return patches

    patches = list(map_in_parallel(describe_item, unlabeled + labeled, jobs))
    indices = rank_candidates(patches[: len(unlabeled)], patches[len(unlabeled) :], count)
    return [unlabeled[index] for index in indices]


@limit_library_threads()
def evaluate_model(model: Model, items: list[Item], jobs: int) -> list[float]:
    """Return the global accuracy, the class-average recall and the mean IoU."""

    def evaluate_item(item: Item) -> np.ndarray:
        labels = model.predict(read_rgb_image(item)).labels
        return compute_confusion_matrix(item.read_labels(), labels, len(model.classes))

    return list(compute_summary_metrics(np.sum(list(map_in_parallel(evaluate_item, items, jobs)), axis=0)))


def format_scores(scores: list[list[float]]) -> list[str]:
    return [" / ".join(map(format_percent, metrics)) for metrics in scores]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", choices=DATASET_NAMES, default=["stanford", "msrc21"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pool", type=int, default=100, help="the number of images to choose from")
    parser.add_argument("--initial", type=int, default=4, help="the number of random images that are labeled first")
    parser.add_argument("--budget", type=int, default=12, help="the number of images that suggest ends with")
    parser.add_argument("--split", choices=SPLITS, default="test", help="the images to evaluate on")
    parser.add_argument("--evaluated", type=int, help="evaluate on this many random images of that split")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    jobs = get_job_count(options.jobs)
    random_counts = options.budget, options.budget * 3 // 2

    print("Global accuracy / class-average recall / mean IoU, in percent.")
    print_table_header(
        "Data set", "Seed", f"suggest, {options.budget}", *(f"random, {count}" for count in random_counts)
    )
    for dataset_name in options.datasets:
        dataset = open_dataset(dataset_name)
        training_items = dataset.get_split_items("train")
        split_items = dataset.get_split_items(options.split)
        evaluated_indices = np.random.default_rng(0).permutation(len(split_items))[: options.evaluated]
        evaluated_items = [split_items[index] for index in evaluated_indices]
        seed_scores = []
        for seed in range(options.seeds):
            order = np.random.default_rng(seed).permutation(len(training_items))
            pool = [training_items[index] for index in order[: options.pool]]
            initial = pool[: options.initial]
            initial_model = train_model(dataset, initial, seed, jobs)
            suggested = suggest_items(initial_model, initial, pool[len(initial) :], options.budget - len(initial), jobs)
            training_sets = [initial + suggested, *(pool[:count] for count in random_counts)]
            models = [train_model(dataset, items, seed, jobs) for items in training_sets]
            seed_scores.append([evaluate_model(model, evaluated_items, jobs) for model in models])
            print_table_row(dataset_name, seed, *format_scores(seed_scores[-1]))
        print_table_row(dataset_name, "mean", *format_scores(np.mean(seed_scores, axis=0).tolist()))


if __name__ == "__main__":
    main()

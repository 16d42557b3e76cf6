"""Compare the accuracy of the presets with a random forest and a linear probe, all trained on the same few labels.

There are two kinds of labels. "Five images" is the first random draw of five training images that shows every class.
"Scribbles" are random strokes inside the true regions of up to 40 training images, over 1% of their pixels.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from benchmarking import print_table_header, print_table_row, read_rgb_image
from peers import train_forest, train_probe
from real_data import DATASET_NAMES, open_dataset
from scribble_sets import draw_scribbles

import segcrf
from segcrf.config import PRESETS, SPLITS
from segcrf.datasets.dataset import Item
from segcrf.evaluation.metrics import compute_confusion_matrix, compute_summary_metrics, format_percent
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import get_job_count, map_in_parallel
from segcrf.runtime.thread_limits import limit_library_threads

type Segmenter = Callable[[np.ndarray], np.ndarray]
"""Maps an image, uint8 (H, W, 3), to its labels, uint8 (H, W)."""

PEER_TRAINERS = {"forest": train_forest, "probe": train_probe}
MAX_SCRIBBLED_IMAGES = 40


class TrainingSet(NamedTuple):
    """Images, uint8 (H, W, 3), and their masks, uint8 (H, W)."""

    images: list[np.ndarray]
    masks: list[np.ndarray]


def draw_five_images(items: list[Item], rng: np.random.Generator) -> TrainingSet:
    while True:
        drawn_items = [items[index] for index in rng.choice(len(items), 5, replace=False)]
        class_pixel_counts = np.sum([item.labels.counts for item in drawn_items], axis=0)
        if class_pixel_counts.all():
            images = [read_rgb_image(item) for item in drawn_items]
            return TrainingSet(images, [item.read_labels() for item in drawn_items])


def draw_scribbled_images(items: list[Item], rng: np.random.Generator) -> TrainingSet:
    drawn_items = [items[index] for index in rng.permutation(len(items))[:MAX_SCRIBBLED_IMAGES]]
    images = [read_rgb_image(item) for item in drawn_items]
    return TrainingSet(images, [draw_scribbles(item.read_labels(), rng) for item in drawn_items])


def train_segmenter(method: str, training_set: TrainingSet, class_names: list[str]) -> Segmenter:
    """Train `method`, which is a preset or a key of `PEER_TRAINERS`."""
    images, masks = training_set
    if method in PEER_TRAINERS:
        predictor = PEER_TRAINERS[method](images, masks, len(class_names), get_job_count(None))
        return lambda image: predictor(image).argmax(axis=-1).astype(np.uint8)
    model = segcrf.train(images, masks, method, classes=class_names, settings={"data.unlabelled": [UNLABELED]})
    return lambda image: model.predict(image).labels


@limit_library_threads()
def evaluate_segmenter(segmenter: Segmenter, items: list[Item], class_count: int) -> str:
    """Return "global accuracy / class-average recall / mean IoU", in percent."""

    def evaluate_item(item: Item) -> np.ndarray:
        return compute_confusion_matrix(item.read_labels(), segmenter(read_rgb_image(item)), class_count)

    confusion_matrix = np.sum(list(map_in_parallel(evaluate_item, items, get_job_count(None))), axis=0)
    return " / ".join(map(format_percent, compute_summary_metrics(confusion_matrix)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", choices=DATASET_NAMES, default=["stanford", "dubai"])
    parser.add_argument(
        "--methods", nargs="*", choices=[*PEER_TRAINERS, *PRESETS], default=["forest", "default", "probe", "deep"]
    )
    parser.add_argument("--split", choices=SPLITS, default="test", help="the images to evaluate on")
    options = parser.parse_args()

    print_table_header("Data set", "Labels", *options.methods)
    for dataset_name in options.datasets:
        dataset = open_dataset(dataset_name)
        class_names = list(dataset.legend.names)
        for title, draw_training_set in (("Five images", draw_five_images), ("Scribbles", draw_scribbled_images)):
            training_set = draw_training_set(dataset.get_split_items("train"), np.random.default_rng(0))
            cells = []
            for method in options.methods:
                segmenter = train_segmenter(method, training_set, class_names)
                cells.append(evaluate_segmenter(segmenter, dataset.get_split_items(options.split), len(class_names)))
            print_table_row(dataset_name, title, *cells)


if __name__ == "__main__":
    main()

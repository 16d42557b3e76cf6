"""Compare `segcrf.train` and `InteractiveSegmenter` with a random forest, on the same scribbles and one thread a side.

Times are CPU times after a warm-up. A speed is the forest's time divided by segcrf's. Areas and components are ratios
of the prediction to the truth on the scribbled images, for the classes that cover over 1% of them.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
from benchmarking import print_table_header, print_table_row
from peers import compute_forest_features, train_forest
from scribble_sets import IMAGE_COUNTS, ScribbleSet, draw_scribble_set

import segcrf
from segcrf.evaluation.metrics import compute_confusion_matrix, compute_summary_metrics
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.progress import silence_messages
from segcrf.runtime.thread_limits import limit_library_threads

type Segmenter = Callable[[np.ndarray], np.ndarray]
"""Maps an image (H, W, B) to its labels, uint8 (H, W)."""

EDITED_SIDE = 512


def measure_seconds[Value](call: Callable[[], Value]) -> tuple[float, Value]:
    start_time = time.process_time()
    value = call()
    return time.process_time() - start_time, value


def train_segcrf(data: ScribbleSet) -> Segmenter:
    classes = [f"class{index}" for index in range(data.class_count)]
    model = segcrf.train(data.images, data.masks, classes=classes, settings={"data.unlabelled": [UNLABELED]}, jobs=1)
    return lambda image: model.predict(image).labels


def train_peer(data: ScribbleSet) -> Segmenter:
    predictor = train_forest(data.images, data.masks, data.class_count)
    return lambda image: predictor(image).argmax(axis=-1).astype(np.uint8)


def compute_mean_iou(segmenter: Segmenter, data: ScribbleSet) -> float:
    matrices = [compute_confusion_matrix(mask, segmenter(image), data.class_count) for image, mask in data.scored]
    return 100 * compute_summary_metrics(np.sum(matrices, axis=0))[2]


def compare_objects(segmenter: Segmenter, data: ScribbleSet) -> np.ndarray:
    """Return the ratios of the areas and of the component counts, (2, classes over 1%)."""
    totals = np.zeros((2, 2, data.class_count))
    for image, truth in zip(data.images, data.full_masks, strict=False):
        for total, labels in zip(totals, (segmenter(image), truth), strict=True):
            for label in range(data.class_count):
                total[0, label] += np.count_nonzero((labels == label) & (truth != UNLABELED))
                total[1, label] += cv2.connectedComponents((labels == label).astype(np.uint8))[0] - 1
    predicted, true = totals
    is_common = true[0] > 0.01 * true[0].sum()
    return predicted[:, is_common] / true[:, is_common]


def measure_stroke_seconds(data: ScribbleSet) -> tuple[float, float]:
    """Return segcrf's and the forest's time from one more stroke to new labels, with cached features on both sides."""
    padding = [(0, max(EDITED_SIDE - length, 0)) for length in data.masks[0].shape]
    image = np.pad(data.images[0], [*padding, (0, 0)], mode="symmetric")[:EDITED_SIDE, :EDITED_SIDE].copy()
    mask = np.pad(data.masks[0], padding, mode="symmetric")[:EDITED_SIDE, :EDITED_SIDE].copy()
    commonest_label = np.bincount(mask[mask != UNLABELED]).argmax()
    _, strokes = cv2.connectedComponents((mask == commonest_label).astype(np.uint8))
    brush_values = np.where(mask == UNLABELED, 0, mask + 1)

    segmenter = segcrf.InteractiveSegmenter([image], jobs=1)
    segmenter.fit([np.where(strokes == 1, 0, brush_values)]).predict(0)
    own_seconds, _ = measure_seconds(lambda: segmenter.fit([brush_values]).predict(0).mask)
    features = compute_forest_features(image)
    peer_seconds, _ = measure_seconds(
        lambda: train_forest([image], [mask], data.class_count, get_features=lambda _: features)(image).argmax(axis=-1)
    )
    return own_seconds, peer_seconds


def format_range(values: Sequence[float] | np.ndarray, digits: int = 1) -> str:
    return f"{min(values):.{digits}f} to {max(values):.{digits}f}" if len(values) else ""


def measure_dataset(name: str, split: str, draw_count: int) -> list[str]:
    draws = [draw_scribble_set(name, split, index) for index in range(draw_count)]
    train_segcrf(draws[0])(draws[0].images[0])  # loads the kernels for this band count
    mean_ious, training_seconds, stroke_seconds, object_ratios = [], [], [], []
    for data in draws:
        seconds, segmenters = zip(
            *(measure_seconds(partial(train, data)) for train in (train_segcrf, train_peer)), strict=True
        )
        training_seconds.append(seconds)
        mean_ious.append([compute_mean_iou(segmenter, data) for segmenter in segmenters])
        object_ratios.append(compare_objects(segmenters[0], data))
        stroke_seconds.append(measure_stroke_seconds(data))
    cells = [f"{mean_iou:.1f}" for mean_iou in np.mean(mean_ious, axis=0)]
    for own_seconds, peer_seconds in (np.transpose(training_seconds), np.transpose(stroke_seconds)):
        cells.append(f"{format_range(peer_seconds / own_seconds)} ({np.median(own_seconds):.2f} s)")
    for ratios in np.hstack(object_ratios):
        cells.append(f"{np.median(ratios):.2f} ({format_range(ratios, 2)})" if len(ratios) else "")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", choices=IMAGE_COUNTS, default=list(IMAGE_COUNTS))
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()
    print_table_header("Data set", "Mean IoU", "The forest's", "Training speed", "Stroke speed", "Areas", "Components")
    with limit_library_threads(), silence_messages():
        train_peer(draw_scribble_set("landsat", options.split, 0))  # imports the forest's libraries
        for name in options.datasets:
            print_table_row(name, *measure_dataset(name, options.split, options.draws))


if __name__ == "__main__":
    main()

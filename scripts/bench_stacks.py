"""Score segcrf on real volumes under $SEGCRF_DATA, through its commands and with one thread.

`vnc` becomes one calibrated stack with scribbles on three slices. It is scored on the other slices, against a random
forest on the same strokes. `hippocampus` trains on its first ten volumes, and is scored on its last fifteen.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import tifffile
from benchmarking import measure_command, print_table_header, print_table_row
from peers import train_forest
from scribble_sets import draw_scribbles, get_data_directory, read_vnc

from segcrf.evaluation.metrics import compute_confusion_matrix, compute_summary_metrics, format_percent
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.thread_limits import limit_library_threads

VNC_PIXEL_MICROMETERS = 0.0046
VNC_SECTION_MICROMETERS = 0.05
VNC_CLASS_COUNT = 4


def train_and_predict(directory: Path, dataset: Path, inputs: Path, *options: str) -> float:
    """Write the labels of `inputs` into ``directory/labels``, and return the seconds that both commands took."""
    training = measure_command("run", dataset, directory / "run", "--jobs=1", *options)
    prediction = measure_command("predict", directory / "run", inputs, "--out", directory / "labels", "--jobs=1")
    return training.seconds + prediction.seconds


def score_vnc(directory: Path) -> None:
    images, truth = map(np.array, zip(*read_vnc(), strict=True))
    is_scribbled = np.arange(len(images)) % 7 == 2
    rng = np.random.default_rng(0)
    masks = np.full_like(truth, UNLABELED)
    masks[is_scribbled] = [draw_scribbles(labels, rng) for labels in truth[is_scribbled]]
    metadata = {"axes": "ZYX", "spacing": VNC_SECTION_MICROMETERS, "unit": "um"}
    resolution = (1 / VNC_PIXEL_MICROMETERS,) * 2
    stack_path = directory / "stack.tif"
    for path, array in (
        (stack_path, images[..., 0]),
        (directory / "strokes.tif", np.where(masks == UNLABELED, 0, masks + 1)),
    ):
        tifffile.imwrite(path, array, imagej=True, resolution=resolution, metadata=metadata)

    own_seconds = train_and_predict(directory, stack_path, stack_path, f"--labels={directory}/strokes.tif")
    own_labels = tifffile.imread(directory / "labels/stack.tif") - np.uint8(1)
    start_time = time.perf_counter()
    with limit_library_threads():
        forest = train_forest(images[is_scribbled], masks[is_scribbled], VNC_CLASS_COUNT)
        forest_labels = np.array([forest(image).argmax(axis=-1) for image in images], np.uint8)
    forest_seconds = time.perf_counter() - start_time

    print_table_header("vnc", "Mean IoU", "Seconds")
    for title, labels, seconds in (("segcrf", own_labels, own_seconds), ("Forest", forest_labels, forest_seconds)):
        matrix = compute_confusion_matrix(truth[~is_scribbled], labels[~is_scribbled], VNC_CLASS_COUNT)
        print_table_row(title, format_percent(compute_summary_metrics(matrix)[2]), f"{seconds:.0f}")


def score_hippocampus(directory: Path) -> None:
    source = get_data_directory("hippocampus")
    names = sorted(path.name for path in (source / "images").iterdir())
    for split, split_names in (("training", names[:10]), ("scored", names[-15:])):
        for kind in ("images", "labels"):
            (directory / split / kind).mkdir(parents=True)
            for name in split_names:
                shutil.copy(source / kind / name, directory / split / kind)
    seconds = train_and_predict(
        directory, directory / "training", directory / "scored/images", "--set=data.test_share=0"
    )

    dice_scores = []
    for name in names[-15:]:
        truth, labels = (np.asarray(nibabel.load(root / "labels" / name).dataobj) for root in (source, directory))
        for value in (1, 2):
            overlap = np.count_nonzero((truth == value) & (labels == value))
            dice_scores.append(2 * overlap / (np.count_nonzero(truth == value) + np.count_nonzero(labels == value)))
    print_table_header("hippocampus", "Mean Dice", "Seconds")
    print_table_row("segcrf", format_percent(np.mean(dice_scores)), f"{seconds:.0f}")


if __name__ == "__main__":
    benchmarks = {"vnc": score_vnc, "hippocampus": score_hippocampus}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", choices=benchmarks, default=list(benchmarks))
    for dataset_name in parser.parse_args().datasets:
        with tempfile.TemporaryDirectory() as directory_name:
            benchmarks[dataset_name](Path(directory_name))

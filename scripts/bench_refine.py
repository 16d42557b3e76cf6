"""Measure the mean IoU of a model's probabilities: unrefined, after pydensecrf, after `refine`, and after `tune`.

A source is a trained run, whose recognizer gives the probabilities, or a data set's name, for which a linear probe is
trained. `tune` gets images that the model was not trained on, and the figures are for the test split.
"""

import argparse
import operator
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarking import print_table_header, print_table_row, read_rgb_image
from peers import DEEPLAB_KERNELS, convert_to_unary_energy, run_pydensecrf, train_probe
from real_data import DATASET_NAMES, open_dataset
from scored_tiles import score_first_tile

import segcrf
from segcrf.datasets.dataset import Item
from segcrf.evaluation.metrics import SUMMARY_METRICS, compute_confusion_matrix, compute_summary_metrics
from segcrf.model.model import Model
from segcrf.runtime.parallel import get_job_count, map_in_parallel
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.stages.fit_weights import load_model
from segcrf.stages.setup import open_run
from segcrf.stages.validation_samples import get_held_out_models
from segcrf.workflows.refinement.params import Params
from segcrf.workflows.refinement.tuning import SampleLoader, tune_and_check

type Sample = tuple[np.ndarray, np.ndarray, np.ndarray]
"""An image, uint8 (H, W, 3), its probabilities, float32 (H, W, L), and its true labels, uint8 (H, W)."""

JOBS = get_job_count(None)
METRIC = "mean_iou"
TUNING_TRIAL_COUNT = 30
MAX_TUNING_IMAGES = 50
MAX_PROBE_TRAINING_IMAGES = 100


class SampleLoaders(NamedTuple):
    """A function for each image, which returns its `Sample`."""

    validation: list[SampleLoader]
    test: list[SampleLoader]


def list_run_samples(run_directory: Path) -> SampleLoaders:
    """List the first tile of each image, scored by a recognizer that was not trained on it."""
    run = open_run(run_directory, read_only=True)
    plan = run.final_plan
    final_model = load_model(plan)

    def load_sample(item: Item, model: Model) -> Sample:
        tile = score_first_tile(plan, item, model)
        return tile.image, tile.probabilities, next(run.iterate_tile_labels(item))

    return SampleLoaders(
        [partial(load_sample, item, model) for item, model in get_held_out_models(plan, final_model).items()],
        [partial(load_sample, item, final_model) for item in plan.splits["test"]],
    )


def list_probe_samples(dataset_name: str) -> SampleLoaders:
    """Train a probe on a data set's training images, and list its other images."""
    dataset = open_dataset(dataset_name)
    training_items = dataset.get_split_items("train")[:MAX_PROBE_TRAINING_IMAGES]
    images = [read_rgb_image(item) for item in training_items]
    masks = [item.read_labels() for item in training_items]
    probe = train_probe(images, masks, len(dataset.legend.names), JOBS)

    def load_sample(item: Item) -> Sample:
        image = read_rgb_image(item)
        return image, probe(image), item.read_labels()

    return SampleLoaders(
        [partial(load_sample, item) for item in dataset.get_split_items("val")],
        [partial(load_sample, item) for item in dataset.get_split_items("test")],
    )


def compare_refinements(source: str, max_test_images: int | None) -> None:
    """Print the row of one source."""
    loaders = list_probe_samples(source) if source in DATASET_NAMES else list_run_samples(Path(source))

    # The samples are loaded in advance, so that the time is that of tuning alone.
    samples = list(map_in_parallel(operator.call, loaders.validation[:MAX_TUNING_IMAGES], JOBS))
    cached_loaders = [partial(samples.__getitem__, index) for index in range(len(samples))]
    start_time = time.perf_counter()
    tuned_params = tune_and_check(cached_loaders, Params(), METRIC, TUNING_TRIAL_COUNT, None, JOBS)["params"]
    tuning_seconds = time.perf_counter() - start_time

    def compute_confusion_matrices(load_sample: SampleLoader) -> np.ndarray:
        """Return one image's matrix for each column of the table."""
        image, probabilities, true_labels = load_sample()
        peer_marginals = run_pydensecrf(image, convert_to_unary_energy(probabilities), DEEPLAB_KERNELS)
        predictions = [
            probabilities.argmax(axis=-1),
            peer_marginals.argmax(axis=-1).reshape(true_labels.shape),
            segcrf.refine(image, probabilities=probabilities).labels,
            segcrf.refine(image, probabilities=probabilities, params=tuned_params).labels,
        ]
        class_count = probabilities.shape[-1]
        return np.array(
            [compute_confusion_matrix(true_labels, labels.astype(np.uint8), class_count) for labels in predictions]
        )

    matrices = np.sum(list(map_in_parallel(compute_confusion_matrices, loaders.test[:max_test_images], JOBS)), axis=0)
    mean_ious = compute_summary_metrics(matrices)[:, list(SUMMARY_METRICS).index(METRIC)]
    percentages = [f"{100 * mean_iou:.2f}" for mean_iou in mean_ious]
    print_table_row(source, *percentages, f"{len(samples)} images, {tuning_seconds:.0f} s")


@limit_library_threads()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=DATASET_NAMES, help="run directories or data set names")
    parser.add_argument("--images", type=int, help="the number of test images; the default is all")
    options = parser.parse_args()

    print_table_header("Scores", "Unrefined", "pydensecrf, DeepLab's settings", "Defaults", "Tuned", "Tuning")
    for source in options.sources:
        compare_refinements(source, options.images)


if __name__ == "__main__":
    main()

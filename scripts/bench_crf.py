"""Compare the speed, memory and results of segcrf's CRF with pydensecrf's, on the scores of crf_problems.py.

Each side runs ten iterations on one thread, and its time includes building its filters. pydensecrf's time excludes
converting its input and output. segcrf is called through `refine`, and through its pydensecrf adapter.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from types import ModuleType

import numpy as np
from benchmarking import (
    MOSAIC_SIDE,
    build_mosaic,
    format_megapixels,
    get_cpu_name,
    measure_added_megabytes,
    print_table_header,
    print_table_row,
    read_rgb_image,
    time_calls,
)
from crf_problems import SCORE_KINDS, CrfProblem, Photograph, list_problems
from peers import DEEPLAB_KERNELS, README_KERNELS, KernelSettings, convert_to_unary_energy, run_pydensecrf, train_probe
from pydensecrf import densecrf as peer_module
from real_data import load_dataset

import segcrf
from segcrf.config import DataConfig
from segcrf.pydensecrf import densecrf as adapter_module
from segcrf.runtime.thread_limits import limit_library_threads

ALL_KERNELS = {"DeepLab": DEEPLAB_KERNELS, "README": README_KERNELS}
ITERATIONS = 10
PROBE_TRAINING_IMAGE_COUNT = 60


def load_photographs(dataset_path: Path, count: int, split: str = "test") -> list[Photograph]:
    """Return `count` evenly spaced images of a split, with the scores of a probe that is trained on others."""
    dataset = load_dataset(DataConfig(path=str(dataset_path)))

    def select_items(split_name: str, item_count: int) -> list:
        items = dataset.get_split_items(split_name)
        return items[:: max(1, len(items) // item_count)][:item_count]

    training_items = select_items("train", PROBE_TRAINING_IMAGE_COUNT)
    masks = [item.read_labels() for item in training_items]
    probe = train_probe(list(map(read_rgb_image, training_items)), masks, len(dataset.legend.names))
    images = {item: read_rgb_image(item) for item in select_items(split, count)}
    return [Photograph(image, item.read_labels(), probe(image)) for item, image in images.items()]


def run_refine(problem: CrfProblem, kernels: KernelSettings, jobs: int = 1) -> np.ndarray:
    """Return the marginals, float32 (N, L)."""
    settings = kernels._asdict() | {"iterations": ITERATIONS}
    result = segcrf.refine(problem.image, probabilities=problem.probabilities, class_axis=-1, jobs=jobs, **settings)
    return result.probabilities.reshape(-1, problem.probabilities.shape[-1])


def run_steps(module: ModuleType, image: np.ndarray, unary_energy: np.ndarray, kernels: KernelSettings) -> np.ndarray:
    """Like `run_pydensecrf`, through `stepInference`."""
    crf = module.DenseCRF2D(image.shape[1], image.shape[0], len(unary_energy))
    crf.setUnaryEnergy(unary_energy)
    crf.addPairwiseGaussian(kernels.smoothness_sigma, kernels.smoothness)
    crf.addPairwiseBilateral(kernels.appearance_sigma, kernels.colour_sigma, image, kernels.appearance)
    marginals, *buffers = crf.startInference()
    for _ in range(ITERATIONS):
        crf.stepInference(marginals, *buffers)
    return np.asarray(marginals).T


def compare_case(title: str, problems: Sequence[CrfProblem], kernels_name: str, with_adapter: bool = True) -> float:
    """Print pydensecrf's mean time, each call's speedup, and the lowest agreement. Return the first speedup."""
    kernels = ALL_KERNELS[kernels_name]
    total_seconds = np.zeros(4 if with_adapter else 2)
    equal_counts = np.zeros(len(total_seconds))
    for problem in problems:
        arguments = problem.image, convert_to_unary_energy(problem.probabilities), kernels
        calls = [
            partial(run_refine, problem, kernels),
            partial(run_pydensecrf, *arguments, ITERATIONS, adapter_module),
            partial(run_steps, adapter_module, *arguments),
        ][: len(total_seconds) - 1]
        # segcrf's first call may compile or load kernels.
        (peer_seconds,), (expected,) = time_calls([partial(run_pydensecrf, *arguments, ITERATIONS, peer_module)], 1)
        seconds, results = time_calls(calls, 2)
        total_seconds += [peer_seconds, *seconds]
        equal_counts += [np.sum(result.argmax(axis=1) == expected.argmax(axis=1)) for result in (expected, *results)]

    speedups = total_seconds[0] / total_seconds[1:]
    cells = [f"{speedup:.1f}×" for speedup in speedups] + [""] * (3 - len(speedups))
    peer_milliseconds = 1000 * total_seconds[0] / len(problems)
    print_table_row(
        title, kernels_name, f"{peer_milliseconds:.0f}", *cells, f"{equal_counts.min() / equal_counts[0]:.2%}"
    )
    return speedups[0]


def compare_threads_and_memory(problem: CrfProblem, kernels_name: str) -> None:
    """Print one row: segcrf's speedup on two threads, and both sides' memory."""
    kernels = ALL_KERNELS[kernels_name]

    def run_and_discard(jobs: int) -> None:
        run_refine(problem, kernels, jobs)

    (serial_seconds, parallel_seconds), _ = time_calls([partial(run_and_discard, jobs) for jobs in (1, 2)], 2)
    unary_energy = convert_to_unary_energy(problem.probabilities)
    segcrf_megabytes = measure_added_megabytes(partial(run_refine, problem, kernels))
    peer_megabytes = measure_added_megabytes(partial(run_pydensecrf, problem.image, unary_energy, kernels, 1))
    speedup = serial_seconds / parallel_seconds
    print_table_row(kernels_name, f"{speedup:.2f}×", round(segcrf_megabytes), round(peer_megabytes))


def print_case_header() -> None:
    print_table_header("Scores", "Kernels", "pydensecrf, ms", "`refine`", "`inference`", "`stepInference`", "Equal")


@limit_library_threads()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="RGB photographs with masks, such as MSRC-21")
    parser.add_argument("--images", type=int, default=8, help="the number of test images; 150 labels take a quarter")
    parser.add_argument("--mosaic-side", type=int, default=MOSAIC_SIDE, help="the large image's side in pixels, or 0")
    options = parser.parse_args()

    photographs = load_photographs(options.dataset, options.images)
    own_label_count = photographs[0].probabilities.shape[-1]
    print(f"{get_cpu_name()}, one thread each.")
    for label_count in (own_label_count, 2, 150):
        subset = photographs[: math.ceil(len(photographs) / 4)] if label_count == 150 else photographs
        print(f"\n{label_count} labels")
        print_case_header()
        speedups = [
            compare_case(kind, list_problems(subset, kind, label_count), kernels_name)
            for kind in SCORE_KINDS
            for kernels_name in ALL_KERNELS
        ]
        print(f"\nGeometric mean of `refine`: {geometric_mean(speedups):.1f}×")

    if options.mosaic_side:
        problems = list_problems(photographs, "The probe", own_label_count)
        mosaic = CrfProblem(*(build_mosaic(arrays, options.mosaic_side) for arrays in zip(*problems, strict=True)))
        print_case_header()
        for kernels_name in ALL_KERNELS:
            compare_case(f"The probe, {format_megapixels(mosaic.image)}", [mosaic], kernels_name, with_adapter=False)
        print_table_header("Kernels", "Speedup on two threads", "segcrf, MB", "pydensecrf, MB")
        for kernels_name in ALL_KERNELS:
            compare_threads_and_memory(mosaic, kernels_name)


if __name__ == "__main__":
    main()

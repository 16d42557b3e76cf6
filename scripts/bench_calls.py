"""Compare the time and memory of Python calls, and of their components, with those of other tools.

Each side gets one thread and a trained run's test images.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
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
from peers import (
    DEEPLAB_KERNELS,
    compute_forest_features,
    convert_to_unary_energy,
    run_pydensecrf,
    train_forest,
    train_probe,
)
from skimage import feature, segmentation

import segcrf
from segcrf.crf.weights import get_initial_weights
from segcrf.features import FEATURES
from segcrf.features.filter_bank import apply_filter_bank
from segcrf.imaging.grid import CELL_SIZE, WORD_STRIDE
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.model.model import Model
from segcrf.runtime.parallel import get_job_count
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.stages.run import Run
from segcrf.stages.setup import open_run
from segcrf.superpixels import SUPERPIXEL_METHODS

SUPERPIXEL_SPACING = 30
POINTS_PER_BATCH = 1024


class Method(NamedTuple):
    """One side of a comparison. `process` takes an image, uint8 (H, W, 3)."""

    title: str
    process: Callable[[np.ndarray], object]


def convert_to_tile_image(image: np.ndarray) -> TileImage:
    """Crop `image` (H, W, 3) to a multiple of `CELL_SIZE`, as the features require."""
    height, width = (length // CELL_SIZE * CELL_SIZE for length in image.shape[:2])
    return TileImage(image[:height, :width].astype(np.float32), Tile.from_shape((height, width)))


def compute_descriptors(feature_name: str, image: np.ndarray) -> None:
    """Compute and discard a feature's descriptors at every point of the word grid of `image` (H, W, 3)."""
    tile_image = convert_to_tile_image(image)
    describe_points = FEATURES[feature_name].prepare(tile_image)
    point_count = tile_image.lightness.size // WORD_STRIDE**2
    for points in np.array_split(np.arange(point_count), max(1, point_count // POINTS_PER_BATCH)):
        describe_points(points)


def list_component_pairs() -> list[tuple[Method, Method]]:
    """Return each of segcrf's superpixel methods and features, with the closest equivalent in another library."""

    def run_kmeans(image: np.ndarray) -> object:
        return SUPERPIXEL_METHODS["kmeans"](convert_to_tile_image(image), SUPERPIXEL_SPACING)

    def run_opencv_slic(image: np.ndarray) -> object:
        lab_image = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
        slic = cv2.ximgproc.createSuperpixelSLIC(lab_image, cv2.ximgproc.SLIC, SUPERPIXEL_SPACING)
        slic.iterate(5)
        return slic.getLabels()

    def run_skimage_slic(image: np.ndarray) -> object:
        segment_count = image[..., 0].size // SUPERPIXEL_SPACING**2
        return segmentation.slic(image, segment_count, max_num_iter=5, enforce_connectivity=False)

    def run_mean_shift(image: np.ndarray) -> object:
        return SUPERPIXEL_METHODS["meanshift"](convert_to_tile_image(image), 7, 9.5)

    def run_opencv_mean_shift(image: np.ndarray) -> object:
        return cv2.pyrMeanShiftFiltering(image, 7, 2.55 * 9.5, maxLevel=0)  # its colors range to 255, not to 100

    def run_opencv_sift(image: np.ndarray) -> object:
        grid_height, grid_width = image[::WORD_STRIDE, ::WORD_STRIDE].shape[:2]
        points = WORD_STRIDE * np.indices((grid_width, grid_height), np.float32).reshape(2, -1).T
        keypoints = cv2.KeyPoint.convert(points, size=2.7)  # type: ignore[call-overload]
        return cv2.SIFT.create().compute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), keypoints)

    def run_skimage_lbp(image: np.ndarray) -> object:
        return feature.local_binary_pattern(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), 8, 1, "nri_uniform")

    def run_filter_bank(image: np.ndarray) -> object:
        return list(apply_filter_bank(convert_to_tile_image(image)))

    kmeans = Method("K-means superpixels", run_kmeans)
    mean_shift = Method("Mean-shift superpixels", run_mean_shift)
    sift = Method("Dense SIFT", partial(compute_descriptors, "sift"))
    lbp = Method("LBP histograms", partial(compute_descriptors, "lbp"))
    return [
        (kmeans, Method("OpenCV's SLIC", run_opencv_slic)),
        (kmeans, Method("scikit-image's SLIC", run_skimage_slic)),
        (mean_shift, Method("OpenCV's mean-shift filter", run_opencv_mean_shift)),
        (sift, Method("OpenCV's SIFT", run_opencv_sift)),
        (lbp, Method("scikit-image's LBP codes", run_skimage_lbp)),
        (Method("Filter bank", run_filter_bank), Method("The forest's features", compute_forest_features)),
    ]


def compare_methods(own: Method, peer: Method, images: list[np.ndarray], input_title: str) -> None:
    """Print one row. Memory is measured on the first image. If there is only one, that call also gives the time."""
    memory_calls = [partial(measure_added_megabytes, partial(method.process, images[0])) for method in (own, peer)]
    seconds, megabytes = time_calls(memory_calls, repeat_count=1)
    if len(images) > 1:
        seconds_by_image = [
            time_calls([partial(own.process, image), partial(peer.process, image)], repeat_count=2)[0]
            for image in images
        ]
        seconds = np.mean(seconds_by_image, axis=0).tolist()
    milliseconds = [f"{1000 * value:.1f}" if value < 0.1 else f"{1000 * value:.0f}" for value in seconds]
    speedup = f"{seconds[1] / seconds[0]:.2f}×"
    print_table_row(own.title, input_title, peer.title, *milliseconds, speedup, *map(round, megabytes))


def enable_all_terms(model: Model) -> Model:
    """Replace each weight of 0 with its initial value, because inference skips a term of weight 0."""
    initial_weights = get_initial_weights()
    return replace(model, weights={key: value or initial_weights[key] for key, value in model.weights.items()})


class CallBenchmark:
    """The comparisons on one run's data set: its test images, a mosaic of them, and training images for the peers."""

    def __init__(self, run: Run, test_count: int, training_count: int, mosaic_side: int) -> None:
        self._class_names = list(run.dataset.legend.names)
        self._test_images = [read_rgb_image(item) for item in run.final_plan.splits["test"][:test_count]]
        self._mosaic = build_mosaic(self._test_images, mosaic_side)
        height, width = self._test_images[0].shape[:2]
        self._image_size = f"{width}×{height}"
        training_items = run.final_plan.splits["train"][:training_count]
        self._training_images = [read_rgb_image(item) for item in training_items]
        self._training_masks = [item.read_labels() for item in training_items]

    def _train_forest_peer(self) -> Method:
        forest = train_forest(self._training_images, self._training_masks, len(self._class_names), get_job_count(None))
        return Method("The forest", forest)

    def _train_probe_peer(self) -> Method:
        probe = train_probe(self._training_images, self._training_masks, len(self._class_names), get_job_count(None))
        return Method(
            "The probe, then pydensecrf",
            lambda image: run_pydensecrf(image, convert_to_unary_energy(probe(image)), DEEPLAB_KERNELS),
        )

    def _prepare_pydensecrf_peer(self, model: Model) -> Method:
        """Compute the test images' unary energies in advance, so that only the CRF is timed."""
        energies = {
            id(image): convert_to_unary_energy(model.predict(image).probabilities) for image in self._test_images
        }
        return Method("pydensecrf alone", lambda image: run_pydensecrf(image, energies[id(image)], DEEPLAB_KERNELS))

    def compare_prediction(self, run_directory: Path, only_mosaic: bool) -> None:
        preset = open_run(run_directory, read_only=True).config.preset
        title = f"`predict`, `{preset}`"
        model = segcrf.load(run_directory)
        model_with_all_terms = enable_all_terms(model)
        model_with_all_terms.predict(self._test_images[0][:64, :64])  # loads the kernels
        probe_peer = self._train_probe_peer() if preset == "deep" else None
        if not only_mosaic:
            own = Method(title, lambda image: model_with_all_terms.predict(image).labels)
            peer = probe_peer or self._prepare_pydensecrf_peer(model)
            compare_methods(own, peer, self._test_images, self._image_size)
        if preset != "paper":
            own = Method(title, lambda image: model.predict(image).labels)
            peer = probe_peer or self._train_forest_peer()
            compare_methods(own, peer, [self._mosaic], format_megapixels(self._mosaic))

    def compare_components(self) -> None:
        mosaic_crop = self._mosaic[:1000, :1000].copy()
        for own, peer in list_component_pairs():
            own.process(self._test_images[0])  # loads the kernels
            compare_methods(own, peer, self._test_images[:4], self._image_size)
            compare_methods(own, peer, [mosaic_crop], format_megapixels(mosaic_crop))

    def compare_training(self) -> None:
        images = self._training_images[:5]
        masks = self._training_masks[:5]
        own = Method("`train`, `default`", lambda _: segcrf.train(images, masks, classes=self._class_names, jobs=1))
        peer = Method("The forest", lambda _: train_forest(images, masks, len(self._class_names)))
        compare_methods(own, peer, images[:1], f"{len(images)} images")  # one call each, which ignores its image


@limit_library_threads()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="runs of different presets on one data set of RGB images")
    parser.add_argument("--images", type=int, default=12, help="the number of test images")
    parser.add_argument("--training-images", type=int, default=30, help="the number of images that the peers train on")
    parser.add_argument("--mosaic-side", type=int, default=MOSAIC_SIDE, help="the large image's side in pixels")
    parser.add_argument("--only-large", action="store_true", help="measure only `predict` on the large image")
    options = parser.parse_args()

    run = open_run(options.runs[0], read_only=True)
    benchmark = CallBenchmark(run, options.images, options.training_images, options.mosaic_side)
    print(get_cpu_name())
    print_table_header("Call", "Input", "Peer", "segcrf, ms", "Peer, ms", "Speedup", "segcrf, MB", "Peer, MB")
    for run_directory in options.runs:
        benchmark.compare_prediction(run_directory, options.only_large)
    if not options.only_large:
        benchmark.compare_components()
        benchmark.compare_training()


if __name__ == "__main__":
    main()

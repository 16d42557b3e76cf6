"""Small training sets with scribbles, drawn from the data sets under $SEGCRF_DATA.

Images are (H, W, B), and masks are uint8 (H, W) with `UNLABELED` between the strokes.
"""

import functools
import itertools
import math
import os
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import scipy.io
from benchmarking import read_rgb_image
from real_data import open_dataset

from segcrf.io.images import read_image
from segcrf.io.reader import read_raster
from segcrf.runtime.limits import UNLABELED

SCRIBBLED_FRACTION = 0.01
IMAGE_COUNTS = {"vnc": 1, "landsat": 1, "cracks": 3, "dubai": 5, "stanford": 5}
MAX_SCORED_PIXELS = 3_500_000

type LabeledImage = tuple[np.ndarray, np.ndarray]


class ScribbleSet(NamedTuple):
    """The `images` with their scribbled `masks` and, except in `landsat`, their `full_masks`. `scored` is held out."""

    images: list[np.ndarray]
    masks: list[np.ndarray]
    full_masks: list[np.ndarray]
    scored: list[LabeledImage]
    class_count: int


def draw_scribbles(true_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `true_labels`, uint8 (H, W), with only the pixels under random strokes labeled.

    The classes take turns. A stroke is a random walk three pixels wide, clipped to its class.
    """
    mask = np.full_like(true_labels, UNLABELED)
    present_labels = np.unique(true_labels[true_labels != UNLABELED])
    coordinates_by_label = {label: np.argwhere(true_labels == label) for label in present_labels}
    for label in itertools.cycle(rng.permutation(present_labels)):
        if np.count_nonzero(mask != UNLABELED) >= SCRIBBLED_FRACTION * mask.size:
            break
        angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.3, 8))
        steps = 5 * np.column_stack([np.cos(angles), np.sin(angles)])
        coordinates = coordinates_by_label[label]
        start_y, start_x = coordinates[rng.choice(len(coordinates))]
        points = (np.cumsum(steps, axis=0) + np.array([start_x, start_y])).astype(np.int32)
        stroke = cv2.polylines(np.zeros_like(mask), [points], isClosed=False, color=1, thickness=2)
        mask[(stroke > 0) & (true_labels == label)] = label
    return mask


def get_data_directory(name: str) -> Path:
    return Path(os.environ["SEGCRF_DATA"], name)


def read_vnc() -> list[LabeledImage]:
    """Return the 20 sections, with the classes membrane, mitochondrion, synapse and other."""
    label_by_value = np.full(256, 3, np.uint8)
    label_by_value[:129] = 0
    label_by_value[[191, 223]] = 1, 2
    paths = [sorted((get_data_directory("vnc") / name).iterdir()) for name in ("raw", "labels")]
    return [
        (read_image(image_path).pixels[..., :1], label_by_value[read_raster(mask_path).pixels[..., 0]])
        for image_path, mask_path in zip(*paths, strict=True)
    ]


def read_cracks() -> list[LabeledImage]:
    """Return the labeled photographs, with the classes road and crack. Undocumented values are unlabeled."""
    directory = get_data_directory("cracks")
    images = []
    for path in sorted(directory.glob("groundTruth/*.mat")):
        values = scipy.io.loadmat(path)["groundTruth"]["Segmentation"][0, 0]
        mask = np.where(values > 2, UNLABELED, values - 1).astype(np.uint8, order="C")
        images.append((read_image(directory / f"image/{path.stem}.jpg").pixels, mask))
    return images


@functools.cache
def read_splits(name: str, split: str) -> tuple[list[LabeledImage], list[LabeledImage]]:
    """Return a data set's training images, and those of `split`, which is "val" or "test"."""
    if name == "vnc":
        sections = read_vnc()
        others = [section for index, section in enumerate(sections) if index % 7 != 2]
        return sections[2::7], others if split == "test" else sections[2::7]
    if name == "cracks":
        images = read_cracks()
        remaining = [image for index, image in enumerate(images) if index % 5]
        training = [image for index, image in enumerate(remaining) if index % 5]
        return training, images[::5] if split == "test" else remaining[::5]
    dataset = open_dataset(name)
    training, scored = (
        [(read_rgb_image(item), item.read_labels()) for item in dataset.get_split_items(split_name)]
        for split_name in ("train", split)
    )
    return training, scored


def split_polygons(rng: np.random.Generator) -> ScribbleSet:
    """Return `landsat` with half of each class's polygons to train on, and the other half to score."""
    directory = get_data_directory("landsat")
    image = read_image(directory / "LE70220491999322EDC01_stack.gtif").pixels
    values = read_raster(directory / "training_data.gtif").pixels[..., 0]
    masks = np.full((2, *values.shape), UNLABELED, np.uint8)
    class_count = int(values.max())
    for label in range(class_count):
        count, components = cv2.connectedComponents((values == label + 1).astype(np.uint8))
        for rank, component in enumerate(rng.permutation(np.arange(1, count))):
            masks[rank % 2, components == component] = label
    return ScribbleSet([image], [masks[0]], [], [(image, masks[1])], class_count)


def draw_scribble_set(
    name: str, split: str, draw_index: int, max_scored_pixels: int = MAX_SCORED_PIXELS
) -> ScribbleSet:
    """Draw images that together show every class, and scribble on them. Each `split` has its own draws."""
    rng = np.random.default_rng([draw_index, split == "test"])
    if name == "landsat":
        return split_polygons(rng)
    training, scored = read_splits(name, split)
    class_count = 1 + max(int(mask[mask != UNLABELED].max()) for _, mask in training)
    while True:
        drawn = [training[index] for index in rng.choice(len(training), IMAGE_COUNTS[name], replace=False)]
        images, full_masks = map(list, zip(*drawn, strict=True))
        if sum(np.bincount(mask.ravel(), minlength=256) for mask in full_masks)[:class_count].all():
            break
    scored = [pair for pair in scored if pair[0] is not images[0]]
    step = math.ceil(sum(mask.size for _, mask in scored) / max_scored_pixels)
    return ScribbleSet(
        images, [draw_scribbles(mask, rng) for mask in full_masks], full_masks, scored[::step], class_count
    )

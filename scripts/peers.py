"""The peers, which are the established tools that the benchmarks compare segcrf with.

They are pydensecrf, and two common recipes for a few labeled images: a random forest, and a linear probe on DINOv2.
Images are uint8 (H, W, 3), masks are uint8 (H, W), and there are L classes. Each library is imported on first use.
"""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import cv2
import numpy as np

from segcrf.imaging.class_maps import get_pixel_centers, resample_bilinear
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import map_in_parallel

type Predictor = Callable[[np.ndarray], np.ndarray]
"""Maps an image to its class probabilities, float32 (H, W, L), on one thread."""

TRAINING_PIXEL_COUNT = 100_000
DINOV2_PATCH_SIZE = 14
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class KernelSettings(NamedTuple):
    """The sigmas and weights of the two kernels of Eq. 10, named as in `segcrf.refine`."""

    smoothness_sigma: float
    smoothness: float
    appearance_sigma: float
    colour_sigma: float
    appearance: float

    def __str__(self) -> str:
        return "σ {:g} w {:g}; σ {:g}, {:g} w {:g}".format(*self)


DEEPLAB_KERNELS = KernelSettings(1, 3, 67, 3, 4)
README_KERNELS = KernelSettings(3, 3, 80, 13, 10)
"""The settings in pydensecrf's README."""


def convert_to_unary_energy(probabilities: np.ndarray) -> np.ndarray:
    """Convert `probabilities` (..., L) of N pixels to pydensecrf's input, float32 (L, N)."""
    rows = probabilities.reshape(-1, probabilities.shape[-1])
    return np.ascontiguousarray(-np.log(np.maximum(rows, 1e-30)).T, np.float32)


def run_pydensecrf(
    image: np.ndarray,
    unary_energy: np.ndarray,
    kernels: KernelSettings,
    iterations: int = 10,
    module: ModuleType | None = None,
) -> np.ndarray:
    """Return the marginals, float32 (N, L), for an image and its `unary_energy` (L, N).

    `module` stands in for ``pydensecrf.densecrf``.
    """
    module = module or importlib.import_module("pydensecrf.densecrf")
    crf = module.DenseCRF2D(image.shape[1], image.shape[0], len(unary_energy))
    crf.setUnaryEnergy(unary_energy)
    crf.addPairwiseGaussian(kernels.smoothness_sigma, kernels.smoothness)
    crf.addPairwiseBilateral(kernels.appearance_sigma, kernels.colour_sigma, image, kernels.appearance)
    return np.asarray(crf.inference(iterations)).T


def _sample_labeled_pixels(masks: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Draw about `TRAINING_PIXEL_COUNT` pixels. Returns their flat int64 indices in each mask, and all their labels."""
    rng = np.random.default_rng(0)
    labeled_indices = [np.flatnonzero(mask != UNLABELED) for mask in masks]
    fraction = TRAINING_PIXEL_COUNT / sum(map(len, labeled_indices))
    sampled_indices = [indices[rng.random(len(indices)) < fraction] for indices in labeled_indices]
    labels = np.concatenate([mask.ravel()[indices] for mask, indices in zip(masks, sampled_indices, strict=True)])
    return sampled_indices, labels


def _classify_features(classifier: Any, features: np.ndarray, class_count: int) -> np.ndarray:
    """Return float32 probabilities (h, w, L) for `features` (h, w, F). A class that was not in training gets 0."""
    rows = features.reshape(-1, features.shape[-1])
    probabilities = np.zeros((len(rows), class_count), np.float32)
    probabilities[:, classifier.classes_] = classifier.predict_proba(rows)
    return probabilities.reshape(*features.shape[:2], class_count)


def compute_forest_features(image: np.ndarray) -> np.ndarray:
    """Return scikit-image's intensity, edge and texture features at five scales, float32 (H, W, F)."""
    from skimage.feature import multiscale_basic_features

    return multiscale_basic_features(image, sigma_min=1, sigma_max=16, channel_axis=-1, workers=1)


def train_forest(
    images: Sequence[np.ndarray],
    masks: Sequence[np.ndarray],
    class_count: int,
    jobs: int = 1,
    get_features: Callable[[np.ndarray], np.ndarray] = compute_forest_features,
) -> Predictor:
    """Train the recipe of ilastik and Weka: 50 trees of depth 16, on multiscale features."""
    from sklearn.ensemble import RandomForestClassifier

    sampled_indices, labels = _sample_labeled_pixels(masks)

    def sample_features(image_index: int) -> np.ndarray:
        features = get_features(images[image_index])
        return features.reshape(-1, features.shape[-1])[sampled_indices[image_index]]

    forest = RandomForestClassifier(50, max_depth=16, n_jobs=jobs, random_state=0)
    forest.fit(np.vstack(list(map_in_parallel(sample_features, range(len(images)), jobs))), labels)
    forest.set_params(n_jobs=1)
    return lambda image: _classify_features(forest, get_features(image), class_count)


def load_dinov2(scale: float = 1.4) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from an image to DINOv2-small's patch features, float32 (h, w, F).

    The image is enlarged `scale` times, but to at most 672 pixels a side.
    """
    import torch
    from transformers import AutoModel

    backbone = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def embed_patches(image: np.ndarray) -> np.ndarray:
        factor = min(scale, 672 / max(image.shape[:2]))
        row_count, column_count = (round(length * factor / DINOV2_PATCH_SIZE) for length in image.shape[:2])
        size = DINOV2_PATCH_SIZE * column_count, DINOV2_PATCH_SIZE * row_count
        resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA) / np.float32(255)
        batch = torch.from_numpy((resized - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1)[None]
        torch.set_num_threads(1)
        with torch.inference_mode():
            tokens = backbone(batch).last_hidden_state
        return tokens[0, 1:].numpy().reshape(row_count, column_count, -1)  # token 0 describes the whole image

    return embed_patches


def train_patch_classifier(
    embeddings: Sequence[np.ndarray], masks: Sequence[np.ndarray], class_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Train a logistic regression from patch features (h, w, F) to their probabilities, float32 (h, w, L)."""
    from sklearn.linear_model import LogisticRegression

    sampled_indices, labels = _sample_labeled_pixels(masks)
    samples = []
    for patches, mask, indices in zip(embeddings, masks, sampled_indices, strict=True):
        height, width = mask.shape
        ys, xs = np.divmod(indices, width)
        samples.append(patches[ys * patches.shape[0] // height, xs * patches.shape[1] // width])
    regression = LogisticRegression(alpha=100, max_iter=200).fit(np.vstack(samples), labels)
    return lambda patches: _classify_features(regression, patches, class_count)


def train_probe(
    images: Sequence[np.ndarray], masks: Sequence[np.ndarray], class_count: int, jobs: int = 1
) -> Predictor:
    """Train a linear probe on DINOv2-small, whose patches' probabilities are interpolated to the pixels."""
    embed_patches = load_dinov2()
    classify_patches = train_patch_classifier(list(map_in_parallel(embed_patches, images, jobs)), masks, class_count)

    def predict_probabilities(image: np.ndarray) -> np.ndarray:
        probabilities = classify_patches(embed_patches(image))
        height, width = image.shape[:2]
        ys = get_pixel_centers(0, height, probabilities.shape[0] / height)
        xs = get_pixel_centers(0, width, probabilities.shape[1] / width)
        return resample_bilinear(probabilities, ys, xs)

    return predict_probabilities

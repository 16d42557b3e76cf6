"""`segcrf.InteractiveSegmenter`: label, look, add a stroke, and look again."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from segcrf.crf.specks import measure_component_sizes
from segcrf.datasets.dataset import Index
from segcrf.imaging.tile_image import TileImage
from segcrf.io.images import as_image
from segcrf.io.raster import Raster
from segcrf.model.model import Model, TileFeatureProvider
from segcrf.model.result import Result, assemble_result
from segcrf.model.steps import compute_embedding, extract_tile_features
from segcrf.model.supplied import NO_SUPPLIED_MAPS
from segcrf.recognition.tile_features import TileFeatures
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.parallel import get_job_count
from segcrf.runtime.progress import silence_messages
from segcrf.stages.codebook import plan_codebooks
from segcrf.stages.run import Run
from segcrf.stages.stored_features import StoredTileFeatures
from segcrf.workflows.train import create_pairs, create_training_run, is_path, resolve_training_config, train_model

_MAX_WARM_START_RATIO = 1.5
"""Once the labeled pixels grow or shrink by this factor, the inputs and the smoothing are chosen again."""


class InteractiveSegmenter:
    """Trains on the strokes in some `images` again and again. The other arguments are those of `train`.

    It runs the same stages as `train`, in a temporary run directory that lasts from one `fit` to the next. Features
    and superpixels are therefore computed once.
    """

    def __init__(
        self,
        images: Iterable[Any],
        preset: str = "default",
        *,
        classes: Sequence[str] | Mapping[str, Any] | None = None,
        validation: tuple[Iterable[Any], Iterable[Any]] | None = None,
        settings: Mapping[str, Any] | None = None,
        jobs: int | None = None,
    ) -> None:
        if is_path(images) or _is_one_image(images):
            raise SegcrfError("images must be a list. For one image, pass [image].")
        self._images = [_copy_raster(as_image(image)) for image in images]
        self._config = resolve_training_config(
            preset, classes, {"data.unlabelled": [0], "data.val_share": 0.0, **(settings or {})}
        )
        self._validation_pairs = create_pairs(*validation, "val") if validation else []
        self._jobs = get_job_count(jobs)
        self._directory = tempfile.TemporaryDirectory(prefix="segcrf-")
        self._fit_numbers = itertools.count()
        self._run: Run | None = None
        self._model: Model | None = None
        self._cold_start_pixel_count = 0
        self._feature_cache: dict[object, TileFeatures] = {}
        self._feature_key: object = None
        self._was_labeled: dict[str, np.ndarray] | None = None
        self._min_stroke_size = math.inf

    @property
    def model(self) -> Model:
        """The model of the last `fit`."""
        if self._model is None:
            raise SegcrfError("There is no model yet. Call fit(masks) first.")
        return self._model

    def fit(self, masks: Iterable[Any]) -> Self:
        """Train on one mask for each image: a path, or an array (H, W) in which 0 is unlabeled."""
        # Stamps tell the index what it has read before: the images stay the same, and the masks change.
        mask_stamp = f"fit {next(self._fit_numbers)}"
        pairs = [
            replace(
                pair,
                image=replace(pair.image, read=partial(self._images.__getitem__, index)),
                mask=replace(pair.mask, version=mask_stamp),
            )
            for index, pair in enumerate(create_pairs(self._images, masks, "train"))
        ]
        index = Index() if self._run is None else self._run.dataset.index
        with silence_messages():
            run = create_training_run(
                Path(self._directory.name), self._config, pairs + self._validation_pairs, self._jobs, index
            )
            feature_key = (
                plan_codebooks(run.final_plan).fingerprint,
                run.config.image,
                run.config.superpixels,
                run.config.network,
            )
            if feature_key != self._feature_key:
                self._feature_cache.clear()
            if run.feature_cache is not None:
                run.feature_cache = self._feature_cache
            pixel_count = int(run.final_plan.class_pixel_counts.sum())
            if feature_key == self._feature_key and self._can_continue(run, pixel_count):
                run.warm_start = self._model
            self._feature_key = feature_key
            self._model = None  # a fit that fails must not leave a model that mismatches the cache
            self._model = self._protect_new_strokes(run, train_model(run))
        if run.warm_start is None:
            self._cold_start_pixel_count = pixel_count
        self._run = run
        return self

    def _protect_new_strokes(self, run: Run, model: Model) -> Model:
        """Return `model` such that it does not remove, as a speck, any stroke that was added after the first fit."""
        is_labeled = {}
        for item in run.dataset.items:
            labels = item.read_labels()
            is_labeled[item.name] = labels != UNLABELED
            if self._was_labeled is not None:
                is_new = is_labeled[item.name] & ~self._was_labeled.get(item.name, np.False_)
                if is_new.any():
                    size = measure_component_sizes(labels)[is_new].min() * run.preprocessor.zoom**2
                    self._min_stroke_size = min(self._min_stroke_size, float(size))
        self._was_labeled = is_labeled
        min_object_size = min(model.weights["min_object_size"], self._min_stroke_size)
        return replace(model, weights={**model.weights, "min_object_size": min_object_size})

    def _can_continue(self, run: Run, pixel_count: int) -> bool:
        """Return whether the last model is a good start for `run`, which has `pixel_count` labeled pixels."""
        if self._model is None or not run.final_plan.has_sparse_labels:
            return False
        is_similar = 1 / _MAX_WARM_START_RATIO < pixel_count / self._cold_start_pixel_count < _MAX_WARM_START_RATIO
        assert self._run is not None
        has_same_classes = np.array_equal(
            run.final_plan.class_pixel_counts > 0, self._run.final_plan.class_pixel_counts > 0
        )
        return is_similar and has_same_classes and run.dataset.legend == self._model.legend

    def predict(self, image: Any) -> Result:
        """Segment ``images[image]`` if `image` is an integer, and otherwise any path or array."""
        model = self.model
        if not isinstance(image, int | np.integer):
            return model.predict(image, self._jobs)
        if not -len(self._images) <= image < len(self._images):
            raise SegcrfError(f"There is no image {image}: images has {len(self._images)}.")
        index = int(image) % len(self._images)
        pixels = model.preprocessor.transform_bands(self._images[index], f"images[{index}]")
        windows = partial(
            model.predict_windows, pixels, f"images[{index}]", self._jobs, self._get_feature_provider(index, pixels)
        )
        return assemble_result((*pixels.shape[:2], len(model.classes)), windows, model.legend.values)

    def _get_feature_provider(self, index: int, pixels: np.ndarray) -> TileFeatureProvider:
        """Return the features that training stored, or else those of the image's `pixels` (H, W, B), computed once."""
        assert self._run is not None
        for item in self._run.dataset.items:
            if item.name == f"train/{index}":
                return StoredTileFeatures(self._run.final_plan, item).read_tile
        model = self.model
        model.preprocessor.check_intensities(pixels[..., : max(model.preprocessor.band_counts)], f"images[{index}]")
        get_embedding = cache(lambda: compute_embedding(model.preprocessor.resize_image(pixels), model.config))

        def get_features(tile_index: int, tile_image: TileImage) -> TileFeatures:
            if (index, tile_index) not in self._feature_cache:
                features = extract_tile_features(
                    tile_image, model.config, model.codebooks, get_embedding(), None, NO_SUPPLIED_MAPS
                )
                self._feature_cache[index, tile_index] = features
            return self._feature_cache[index, tile_index]

        return get_features


def _copy_raster(raster: Raster) -> Raster:
    """Copy the pixels, since the caller may change the array while its features are cached."""
    return replace(raster, pixels=raster.pixels.copy())


def _is_one_image(images: object) -> bool:
    """Return whether `images` is an array (H, W) or a color image (H, W, 3 or 4), and not a stack of images."""
    return isinstance(images, np.ndarray) and (images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4))

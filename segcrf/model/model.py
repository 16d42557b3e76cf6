"""The trained model. `Model.predict` is the paper's processing phase."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from segcrf.config import ModelConfig
from segcrf.crf.inference import build_energy, calibrate_marginals
from segcrf.crf.inputs import CrfInputs, Superpixels
from segcrf.crf.specks import remove_specks
from segcrf.crf.terms import list_term_names
from segcrf.crf.terms.definition import Weights
from segcrf.crf.weights import validate_weights
from segcrf.features.codebook import Codebook
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.io.images import as_image
from segcrf.io.lazy_image import LazyImage
from segcrf.io.legend import Legend
from segcrf.io.planes import Plane
from segcrf.model.neighbor_slices import NeighborScorer
from segcrf.model.preprocessor import Preprocessor
from segcrf.model.result import ProbabilityWindows, Result, assemble_result
from segcrf.model.steps import (
    check_model_config,
    compute_coherency_levels,
    compute_depth_context,
    compute_embedding,
    extract_tile_features,
)
from segcrf.model.supplied import NO_SUPPLIED_MAPS, SuppliedMaps
from segcrf.model.supplied_files import load_supplied_maps
from segcrf.recognition.recognizer import RECOGNIZERS, Recognizer
from segcrf.recognition.tile_features import TileFeatures
from segcrf.recognition.validation import check_model_array, check_model_part
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.store.artifact import compute_fingerprint, write_artifact
from segcrf.store.trees import Tree

type TileFeatureProvider = Callable[[int, TileImage], TileFeatures]
"""Return the visual words, superpixels and embedding of the tile with the given index and pixels."""


@dataclass(frozen=True)
class Model:
    """Everything that prediction needs.

    `dissimilarity` is M of Eq. 4, float32 (F, V, V), for F word maps of V words. `log_prior` is float32 (L,).
    """

    config: ModelConfig
    legend: Legend
    codebooks: dict[str, Codebook]
    recognizer: Recognizer
    dissimilarity: np.ndarray
    log_prior: np.ndarray
    weights: Weights

    @property
    def classes(self) -> list[str]:
        """The class names. A label is an index into them."""
        return list(self.legend.names)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor.from_config(self.config)

    def predict(self, image: Any, jobs: int = 1, *, scores: Any = None, superpixels: Any = None) -> Result:
        """Segment a path, a Pillow image, or an array (H, W) or (H, W, B). A large image uses `jobs` threads.

        A model that was trained with ``--scores`` needs the image's `scores`, and one that was trained with
        ``--superpixels`` its `superpixels`, (H, W) or (levels, H, W). Each is a path or an array.
        """
        if jobs < 1:
            raise SegcrfError(f"jobs is the number of threads and must be at least 1, got {jobs}.")
        image_name = image if isinstance(image, str | os.PathLike) else "The image"
        pixels = self.preprocessor.transform_bands(as_image(image), image_name)
        shape = (*pixels.shape[:2], len(self.classes))
        supplied = load_supplied_maps(self.config, self.legend, shape[:2], scores, superpixels)
        return assemble_result(
            shape, partial(self.predict_windows, pixels, image_name, jobs, supplied=supplied), self.legend.values
        )

    def predict_windows(
        self,
        image: np.ndarray,
        image_name: object,
        jobs: int = 1,
        stored_features: TileFeatureProvider | None = None,
        supplied: SuppliedMaps = NO_SUPPLIED_MAPS,
    ) -> ProbabilityWindows:
        """Yield the class probabilities of `image` (H, W, B), window by window.

        The `infer` stage passes the `stored_features` of earlier stages, in place of steps 1 to 3. Other callers pass
        the `supplied` maps from `load_supplied_maps`.
        """
        resized = self.preprocessor.resize_image(image, image_name)
        plane = image.plane if isinstance(image, LazyImage) else None
        if stored_features is None:  # a run's own images are scored whatever their values
            self._check_depth(plane, resized, image_name)
            self.preprocessor.check_intensities(image[..., : resized.shape[2]], image_name)
        tiles = self.preprocessor.list_tiles(image.shape)
        resized_maps = supplied.resize_maps(self.preprocessor)

        def recognize_tile(tile_index: int) -> CrfInputs:
            tile_image = self.preprocessor.crop_tile(resized, tiles[tile_index])
            # 1. Local features, 2. their visual words, and 3. superpixels at several levels.
            if stored_features is None:
                tile_maps = resized_maps.crop_tile(tile_image.tile)
                features = extract_tile_features(
                    tile_image, self.config, self.codebooks, embedding, depth, tile_maps, jobs // len(tiles)
                )
            else:
                features = stored_features(tile_index, tile_image)
            # 4. Unary scores of the pixels and superpixels, and the pixels' coherency (Eq. 5).
            return self.compute_crf_inputs(features)

        def infer_window(job: tuple[Tile, CrfInputs, Tile]) -> tuple[Tile, np.ndarray]:
            tile, inputs, window = job
            # 5. The energy (Eq. 2).
            inputs = inputs.crop_window(tile.to_local_window(window.padded_window))
            energy = build_energy(inputs, self.weights)
            # 6. Mean-field inference (Eq. 8).
            marginals = energy.infer_marginals(self.config.crf.iterations).reshape(*window.shape, -1)
            remove_specks(marginals, inputs.grid_scores, self.weights["min_object_size"])
            return window, calibrate_marginals(marginals, self.weights)

        with limit_library_threads():
            embedding = compute_embedding(resized, self.config) if stored_features is None else None
            depth = compute_depth_context(plane, image, self.config) if stored_features is None else None
            for tile_indices in itertools.batched(range(len(tiles)), jobs, strict=False):  # bounds the memory
                window_jobs = [
                    (tiles[index], inputs, window)
                    for index, inputs in zip(
                        tile_indices, map_in_parallel(recognize_tile, tile_indices, jobs), strict=True
                    )
                    for window in self.split_into_crf_windows(tiles[index])
                ]
                for window, probabilities in map_in_parallel(infer_window, window_jobs, jobs):
                    yield from self.preprocessor.resample_to_original(probabilities, window, image.shape)
                del window_jobs

    def _check_depth(self, plane: Plane | None, resized: np.ndarray, image_name: object) -> None:
        """Refuse a single image if the model needs its position along Z, or it is too large to be its own neighbor."""
        network = self.config.network
        if network is None or not network.depth or (plane is not None and plane.volume.depth_count > 1):
            return
        if network.location or isinstance(resized, LazyImage):
            raise SegcrfError(
                f"{image_name} has no slices along Z, but the model uses them. Pass a stack to `segcrf predict`, or "
                "train with --set network.depth=false."
            )

    def compute_crf_inputs(self, features: TileFeatures) -> CrfInputs:
        """Run the recognizer and the coherency model on one tile."""
        grid_scores, superpixel_scores = self.recognizer.compute_scores(features, self.config)
        level_offsets = np.cumsum([0, *features.region_counts[:-1]]).astype(np.uint32)
        regions = features.regions.view(np.uint32) + level_offsets[:, None, None]
        coherency = compute_coherency_levels(features.words[0], features.regions, self.dissimilarity)
        superpixels = Superpixels(regions, superpixel_scores, coherency)
        neighbors = self._neighbor_scorer.compute_mean_probabilities(features) if self.weights.get("depth") else None
        return CrfInputs(features.tile_image.pixels, grid_scores, superpixels, self.log_prior, 1, neighbors)

    @cached_property
    def _neighbor_scorer(self) -> NeighborScorer:
        return NeighborScorer(self.config, self.codebooks, self.recognizer)

    def split_into_crf_windows(self, tile: Tile) -> list[Tile]:
        max_sigma = max(self.weights["appearance_sigma"], self.weights["smoothness_sigma"])
        return self.preprocessor.split_into_crf_windows(tile, len(self.classes), max_sigma)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model as one portable HDF5 file."""
        write_artifact(Path(path), "model", compute_fingerprint(self.config, dict(self.weights)), self.to_tree())

    def to_tree(self) -> Tree:
        return {
            "method": self.config.model_dump_json(),
            "legend": self.legend.model_dump_json(),
            "codebooks": {name: codebook.to_tree() for name, codebook in self.codebooks.items()},
            self.config.recognizer_name: self.recognizer.to_tree(),
            "dissimilarity": self.dissimilarity,
            "log_prior": self.log_prior,
            "terms": ",".join(list_term_names(self.weights)),
            "weights": {key: float(value) for key, value in self.weights.items()},
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        config = ModelConfig.model_validate_json(tree["method"])
        validate_weights(tree["weights"], tree["terms"].split(","))
        return cls(
            config,
            Legend.model_validate_json(tree["legend"]),
            {name: Codebook.from_tree(codebook) for name, codebook in tree["codebooks"].items()},
            RECOGNIZERS[config.recognizer_name].from_tree(tree[config.recognizer_name]),
            tree["dissimilarity"],
            tree["log_prior"],
            tree["weights"],
        )

    def __post_init__(self) -> None:
        """Validate every array, because the kernels check no bounds."""
        check_model_config(self.config)
        class_count = len(self.classes)
        word_count = self.config.features.words
        has_every_class = len(self.legend.colors) == len(self.legend.values) == class_count
        check_model_part("legend", has_every_class, "a color and a mask value for each class")
        check_model_array("log_prior", self.log_prior, np.float32, (class_count,))
        matrices_shape = self.config.word_map_count, word_count, word_count
        check_model_array("dissimilarity", self.dissimilarity, np.float32, matrices_shape)
        check_model_part("codebooks", set(self.codebooks) == set(self.config.features.names), "one for each feature")
        for name, codebook in self.codebooks.items():
            check_model_array(f"codebooks/{name}/directions", codebook.directions, np.float32, (-1, word_count))
            check_model_array(f"codebooks/{name}/offsets", codebook.offsets, np.float32, (word_count,))
        self.recognizer.validate_arrays(self.config, class_count, max(self.preprocessor.band_counts))

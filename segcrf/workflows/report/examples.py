"""The figures of one image in the report."""

from itertools import islice

import numpy as np

from segcrf.config import SuperpixelConfig
from segcrf.crf.higher_order import compute_uncertainty
from segcrf.crf.inference import calibrate_marginals, compute_unary_scores, infer_marginals
from segcrf.crf.inputs import CrfInputs
from segcrf.datasets.dataset import Item
from segcrf.imaging.class_maps import softmax
from segcrf.model.result import Result
from segcrf.runtime.limits import UNLABELED
from segcrf.stages.fit_weights import load_model
from segcrf.stages.run import TrainingPlan
from segcrf.stages.stored_features import StoredTileFeatures
from segcrf.workflows.report.composites import draw_composite
from segcrf.workflows.report.figures import draw_heatmap, draw_outlines, encode_data_uri

_MAX_LEVEL_SIDE = 480
"""Superpixels are shown on a crop, because their outlines vanish when an image is scaled down."""

_SPARSE_UNLABELED_FRACTION = 0.75


class ReportExample:
    """An image or, if it is too large, its CRF window with the most labels. `figures` maps captions to data URIs."""

    def __init__(self, plan: TrainingPlan, item: Item, accuracy: float) -> None:
        self.name = item.name
        self.accuracy = accuracy
        self._plan = plan
        self._item = item
        self._model = model = load_model(plan)
        tiles = model.preprocessor.list_tiles(item.image.shape)
        candidates = (
            (tile_index, window, labels[tile.to_local_window(window.padded_window)])
            for tile_index, (tile, labels) in enumerate(zip(tiles, plan.run.iterate_tile_labels(item), strict=True))
            for window in model.split_into_crf_windows(tile)
        )
        self._tile_index, self._window, truth = max(candidates, key=lambda entry: np.sum(entry[2] != UNLABELED))
        self._tile = tiles[self._tile_index]
        self.is_cropped = self._window.shape != self._window.image_shape

        inputs = self._compute_crf_inputs()
        core = self._window.local_core
        palette = model.legend.palette
        self._is_valid = is_valid = self._read_validity()
        self.has_nodata = is_valid is not None and not is_valid.all()
        self._rgb, bands = draw_composite(inputs.pixels[core], is_valid)
        unary_labels = compute_unary_scores(inputs, model.weights).argmax(axis=1).reshape(truth.shape)
        marginals = infer_marginals(inputs, model.weights, model.config.crf.iterations)
        result = Result(calibrate_marginals(marginals, model.weights)[core])
        self.figures = {
            self._format_caption(bands, inputs.pixels.shape[2]): encode_data_uri(
                self._rgb, is_photo=True, is_valid=is_valid
            ),
            "Truth": encode_data_uri(_draw_truth(truth[core], palette, self._rgb), is_valid=is_valid),
            "Unary alone": encode_data_uri(palette[unary_labels[core]], is_valid=is_valid),
            "Final": encode_data_uri(palette[result.labels], is_valid=is_valid),
            "Uncertainty": draw_heatmap(result.uncertainty, 0, 1, is_valid),
        }

    def _read_validity(self) -> np.ndarray | None:
        """Return bool (h, w) for the window's core: where the image is not nodata. None if it has no nodata."""
        if not self._item.image.has_nodata or (is_valid := self._item.pair.image.read().is_valid) is None:
            return None
        tiles = self._model.preprocessor.iterate_tile_labels(np.where(is_valid, np.uint8(0), np.uint8(UNLABELED)))
        return next(islice(tiles, self._tile_index, None))[self._tile.to_local_window(self._window.core)] == 0

    def _format_caption(self, bands: tuple[int, ...], band_count: int) -> str:
        if band_count in (1, 3):
            return "Image"
        if band_count == 2:
            return "Band 1 in magenta, and 2 in green"
        noun = "Bands" if self._model.preprocessor.projection is None else "Principal components"
        return f"{noun} {', '.join(str(band + 1) for band in bands)} as RGB"

    def _compute_crf_inputs(self) -> CrfInputs:
        preprocessor = self._model.preprocessor
        tile_image = preprocessor.crop_tile(preprocessor.resize_image(self._item.pair.image.read().pixels), self._tile)
        features = StoredTileFeatures(self._plan, self._item).read_tile(self._tile_index, tile_image)
        inputs = self._model.compute_crf_inputs(features)
        return inputs.crop_window(self._tile.to_local_window(self._window.padded_window))

    def draw_levels(self) -> list[tuple[str, dict[str, str]]]:
        """Return each superpixel level's settings, with figures of its regions, its classes and both models."""
        model = self._model
        inputs = self._compute_crf_inputs()
        crop = tuple(
            slice(span.start, min(span.stop, span.start + _MAX_LEVEL_SIDE)) for span in self._window.local_core
        )
        core_crop = slice(_MAX_LEVEL_SIDE), slice(_MAX_LEVEL_SIDE)
        is_valid = None if self._is_valid is None else self._is_valid[core_crop]
        probabilities = softmax(model.weights["superpixel"] * inputs.superpixels.scores)
        uncertainty = compute_uncertainty(probabilities)
        coherency = inputs.superpixels.coherency
        lowest, highest = np.percentile(coherency, [1, 99])  # its spread depends on the data
        levels = []
        for level_index, title in enumerate(_list_level_titles(model.config.superpixels)):
            regions = inputs.superpixels.regions[level_index][crop]
            figures = {
                "Superpixels": draw_outlines(self._rgb[core_crop], regions, is_valid),
                "Recognized as": encode_data_uri(
                    model.legend.palette[probabilities.argmax(axis=1)[regions]], is_valid=is_valid
                ),
                "Coherency": draw_heatmap(coherency[level_index][crop], lowest, highest + 1e-6, is_valid),
                "Uncertainty": draw_heatmap(uncertainty[regions], 0, 1, is_valid),
            }
            levels.append((title, figures))
        return levels


def _list_level_titles(config: SuperpixelConfig) -> list[str]:
    if config.supplied_levels is not None:
        return [f"supplied level {index + 1}" for index in range(config.supplied_levels)]
    return [
        ", ".join([level.method, *(f"{key} {value:g}" for key, value in level.parameters.items())])
        for level in config.levels
    ]


def _draw_truth(labels: np.ndarray, palette: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Draw uint8 `labels` (H, W) as uint8 (H, W, 3). Scribbles and sparse polygons go over the darkened image `rgb`."""
    is_unlabeled = labels == UNLABELED
    if is_unlabeled.mean() > _SPARSE_UNLABELED_FRACTION:
        gray = (30 + 0.4 * rgb.mean(axis=2, keepdims=True)).astype(np.uint8)
        return np.where(is_unlabeled[..., None], gray, palette[labels])
    return np.where(_get_hatch_mask(labels), np.uint8(110), palette[labels])


def _get_hatch_mask(labels: np.ndarray) -> np.ndarray:
    """Return bool (H, W, 1): diagonal lines over the unlabeled pixels of `labels` (H, W). A class may be black too."""
    period = max(8, max(labels.shape) // 40)
    is_on_line = sum(np.indices(labels.shape, sparse=True)) % period < period // 4
    return ((labels == UNLABELED) & is_on_line)[..., None]

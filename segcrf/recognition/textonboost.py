"""The paper's recognizer: one classifier of boosted decision stumps for pixels, and one for superpixels.

Scores are averaged over the views of a tile, which are the tile and optionally its mirror image. In shapes, F is the
number of word maps, V the number of words in each map's vocabulary, S of superpixels and L of classes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from segcrf.config import ModelConfig
from segcrf.recognition.histograms import count_region_words, encode_histograms
from segcrf.recognition.stumps import Stumps
from segcrf.recognition.texture_layout import FILTER_LENGTH, LOCATION_CUE_COUNT, TextureLayout, compute_cues
from segcrf.recognition.tile_features import TileFeatures, get_views
from segcrf.recognition.validation import ANY_LENGTH, check_model_array, check_model_part


@dataclass(frozen=True)
class TextonBoost:
    """A `Recognizer` of two boosted classifiers.

    Attributes:
        pixels: Stumps on the texture-layout filters of `texture_layout.py`.
        superpixels: Stumps on a superpixel's word histograms. Each filter is one integer, the index of a bin.
    """

    pixels: Stumps
    superpixels: Stumps

    def to_tree(self) -> dict[str, Any]:
        return {"pixels": self.pixels.to_tree(), "superpixels": self.superpixels.to_tree()}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls(Stumps.from_tree(tree["pixels"]), Stumps.from_tree(tree["superpixels"]))

    def validate_arrays(self, config: ModelConfig, class_count: int, band_count: int) -> None:
        """Raise `SegcrfError` unless both classifiers have valid shapes, dtypes, plane indices and offsets."""
        word_plane_count = config.word_map_count * config.features.words
        cue_plane_count = LOCATION_CUE_COUNT + band_count
        for name, stumps, filter_length, plane_count in (
            ("textonboost/pixels", self.pixels, FILTER_LENGTH, word_plane_count + cue_plane_count),
            ("textonboost/superpixels", self.superpixels, 1, word_plane_count),
        ):
            _check_stump_arrays(name, stumps, filter_length, class_count)
            _check_filter_ranges(f"{name}/filters", stumps.filters, plane_count, config.reach)

    def compute_scores(self, features: TileFeatures, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 scores for each cell of `CELL_SIZE` pixels, (h, w, L), and all levels' superpixels, (S, L)."""
        return self._compute_cell_scores(features, config), self._compute_region_scores(features, config)

    def _compute_cell_scores(self, features: TileFeatures, config: ModelConfig) -> np.ndarray:
        """Return the pixel classifier's scores, float32 (h, w, L)."""
        views = get_views(features.tile_image, config)
        view_scores = []
        for view_index, (view, words) in enumerate(zip(views, features.words, strict=True)):
            layout = TextureLayout(words, config.features.words, compute_cues(view))
            flat_scores = self.pixels.compute_scores(layout.compute_responses, layout.padded_cell_count)
            scores = layout.reshape_to_grid(flat_scores)
            view_scores.append(scores if view_index == 0 else scores[:, ::-1])
        return np.mean(view_scores, axis=0)

    def _compute_region_scores(self, features: TileFeatures, config: ModelConfig) -> np.ndarray:
        """Return the superpixel classifier's scores, float32 (S, L)."""
        view_count = len(features.words)
        level_counts = [
            count_words_per_view(features.words, config.features.words, regions) for regions in features.regions
        ]
        # One column for each superpixel, ordered by view and then by level.
        responses = np.hstack(
            [encode_histograms(counts[view_index]) for view_index in range(view_count) for counts in level_counts]
        )
        scores = self.superpixels.compute_scores(lambda filters: responses[filters[:, 0]], responses.shape[1])
        return np.mean(np.split(scores, view_count), axis=0)


def count_words_per_view(words: np.ndarray, vocabulary_size: int, regions: np.ndarray) -> list[np.ndarray]:
    """Return the word counts of one level's superpixels, float32 (S, F, V), for each view.

    `words` is uint8 (views, F, H / 2, W / 2). `regions` is int32 (H, W), in the coordinates of the unmirrored tile.
    """
    region_count = int(regions.max()) + 1
    view_counts = []
    for view_index, view_words in enumerate(words):
        unmirrored_words = view_words if view_index == 0 else np.ascontiguousarray(view_words[..., ::-1])
        view_counts.append(count_region_words(unmirrored_words, vocabulary_size, regions, region_count))
    return view_counts


def _check_stump_arrays(name: str, stumps: Stumps, filter_length: int, class_count: int) -> None:
    """Raise `SegcrfError` unless there is a stump, and all arrays have the shapes and dtypes that `Stumps` lists."""
    check_model_array(f"{name}/thresholds", stumps.thresholds, np.uint8, (ANY_LENGTH,))
    stump_count = len(stumps.thresholds)
    check_model_part(f"{name}/thresholds", stump_count > 0, "at least one threshold, got none")
    check_model_array(f"{name}/filters", stumps.filters, np.int16, (stump_count, filter_length))
    check_model_array(f"{name}/gains", stumps.gains, np.float32, (stump_count, class_count))
    check_model_array(f"{name}/bias", stumps.bias, np.float32, (class_count,))


def _check_filter_ranges(name: str, filters: np.ndarray, plane_count: int, offset_limit: int) -> None:
    """Raise `SegcrfError` unless `filters`, int16 (T, K), has plane indices in column 0 and offsets in the others."""
    min_plane = filters[:, 0].min()
    max_plane = filters[:, 0].max()
    check_model_part(
        name,
        min_plane >= 0 and max_plane < plane_count,
        f"plane indices from 0 to {plane_count - 1}, got {min_plane} to {max_plane}",
    )
    max_offset = np.abs(filters[:, 1:].astype(int)).max(initial=0)
    check_model_part(name, max_offset <= offset_limit, f"offsets of magnitude {offset_limit} or less, got {max_offset}")

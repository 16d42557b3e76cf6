"""The recognizer of the presets `default` and `deep`: an ensemble of multilayer perceptrons with averaged scores.

The input is the concatenation of the input groups from `network_inputs.py`. In shapes, M is the number of ensemble
members, U the number of units in each member's first hidden layer, L the number of classes, and (h, w) the word grid.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from segcrf.config import ModelConfig
from segcrf.imaging.class_maps import resample_bilinear, softmax
from segcrf.imaging.feature_maps import FeatureMap, RegionFeatureMap
from segcrf.imaging.grid import WORD_STRIDE
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.products import AffineMap
from segcrf.recognition.network_inputs import COARSE_GRID_STEP, InputGroup, compute_network_inputs
from segcrf.recognition.region_scores import pool_region_scores
from segcrf.recognition.tile_features import TileFeatures
from segcrf.recognition.validation import ANY_LENGTH, check_model_array, check_model_part

_MAX_JOINED_UNIT_COUNT = 128

_ACTIVATIONS_PER_STRIP = 2**18
"""Grid points are scored in strips, whose first-layer activations stay in the CPU cache."""


@dataclass(frozen=True)
class Layer:
    """A fully connected layer of all members: float32 `weights` (M, inputs, outputs) and `bias` (M, 1, outputs)."""

    weights: np.ndarray
    bias: np.ndarray

    def to_tree(self) -> dict[str, Any]:
        return {"weights": self.weights, "bias": self.bias}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls(tree["weights"], tree["bias"])

    @classmethod
    def concatenate_members(cls, layers: Sequence[Layer]) -> Self:
        """Join `layers` along the member axis."""
        weights = np.concatenate([layer.weights for layer in layers])
        bias = np.concatenate([layer.bias for layer in layers])
        return cls(weights, bias)

    def get_member(self, member_index: int) -> Self:
        """Return one member's layer, with M = 1."""
        return replace(self, weights=self.weights[member_index, None], bias=self.bias[member_index, None])


@dataclass(frozen=True)
class Network:
    """A `Recognizer` of three layers. `first` reads the uint8 inputs, and a ReLU follows `first` and `second`."""

    first: Layer
    second: Layer
    third: Layer

    def to_tree(self) -> dict[str, Any]:
        return {"first": self.first.to_tree(), "second": self.second.to_tree(), "third": self.third.to_tree()}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls(Layer.from_tree(tree["first"]), Layer.from_tree(tree["second"]), Layer.from_tree(tree["third"]))

    @classmethod
    def concatenate_members(cls, networks: Sequence[Network]) -> Self:
        """Return the ensemble of all members of `networks`."""
        return cls(
            Layer.concatenate_members([network.first for network in networks]),
            Layer.concatenate_members([network.second for network in networks]),
            Layer.concatenate_members([network.third for network in networks]),
        )

    def get_member(self, member_index: int) -> Self:
        """Return an ensemble of one member."""
        return replace(
            self,
            first=self.first.get_member(member_index),
            second=self.second.get_member(member_index),
            third=self.third.get_member(member_index),
        )

    def validate_arrays(self, config: ModelConfig, class_count: int, band_count: int) -> None:
        """Raise `SegcrfError` unless the layers are finite float32, fit each other and output `class_count` scores.

        The first layer's input count depends on the input groups, so `compute_grid_scores` checks it.
        """
        member_count = ANY_LENGTH
        input_count = ANY_LENGTH
        for name, layer, output_count in (
            ("network/first", self.first, ANY_LENGTH),
            ("network/second", self.second, ANY_LENGTH),
            ("network/third", self.third, class_count),
        ):
            check_model_array(f"{name}/weights", layer.weights, np.float32, (member_count, input_count, output_count))
            check_model_part(f"{name}/weights", layer.weights.size > 0, f"no empty axis, got {layer.weights.shape}")
            member_count, _, unit_count = layer.weights.shape
            check_model_array(f"{name}/bias", layer.bias, np.float32, (member_count, 1, unit_count))
            input_count = unit_count

    def compute_scores(self, features: TileFeatures, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 scores on the word grid, (h, w, L), and for the S superpixels of all levels, (S, L).

        A superpixel's scores are the logarithms of its grid points' mean class probabilities.
        """
        grid_scores = self.compute_grid_scores(compute_network_inputs(features, config))
        grid_regions = features.regions[:, ::WORD_STRIDE, ::WORD_STRIDE]
        return grid_scores, pool_region_scores(softmax(grid_scores), grid_regions, features.region_counts)

    def compute_grid_scores(self, groups: Sequence[InputGroup]) -> np.ndarray:
        """Return the members' mean scores, float32 (h, w, L), for the `groups` from `compute_network_inputs`.

        The first layer is linear, so it commutes with interpolation. Each group is therefore projected (multiplied by
        its rows of the weights) at its own low resolution, and only the projections are interpolated.
        """
        local_group, *context_groups = groups
        assert isinstance(local_group, FeatureMap)
        height, width, channel_count = local_group.values.shape
        local_weights, *context_weights = self._split_first_layer(tuple(group.values.shape[-1] for group in groups))

        # A superpixel group's projection acts as a separate bias for each superpixel.
        biases = self.first.bias.reshape(1, -1)
        bias_indices = np.zeros((height, width), np.int32)
        projections = []
        for group, weights in zip(context_groups, context_weights, strict=True):
            if isinstance(group, RegionFeatureMap):
                biases = biases + _project_values(weights, group.values)
                bias_indices = group.regions[::WORD_STRIDE, ::WORD_STRIDE]
            else:
                projections.append(replace(group, values=_project_values(weights, group.values)))
        projections = _merge_projections(projections)

        scores = np.empty((height, width, self.third.bias.shape[2]), np.float32)
        ys = local_group.get_centers(0)
        xs = local_group.get_centers(1)
        strip_height = max(1, _ACTIVATIONS_PER_STRIP // (self.first.bias.size * width))
        for top in range(0, height, strip_height):
            strip = slice(top, top + strip_height)
            activations = np.ascontiguousarray(local_weights(local_group.values[strip].reshape(-1, channel_count)))
            for projection in projections:
                activations += _interpolate_projection(projection, ys[strip], xs).reshape(activations.shape)
            _apply_bias_and_relu(activations, biases, bias_indices[strip].ravel())
            scores[strip] = self._apply_remaining_layers(activations).reshape(-1, *scores.shape[1:])
        return scores

    def compute_sample_scores(self, inputs: np.ndarray) -> np.ndarray:
        """Return the members' mean scores, float32 (N, L), for N samples' concatenated groups, uint8 (N, D)."""
        (weights,) = self._split_first_layer((inputs.shape[1],))
        return self._apply_remaining_layers(np.maximum(weights(inputs) + self.first.bias.reshape(1, -1), 0))

    def add_score_offsets(self, offsets: np.ndarray) -> Self:
        """Return the network whose scores are larger by `offsets`, float32 (L,)."""
        return replace(self, third=Layer(self.third.weights, self.third.bias + offsets))

    @property
    def enabled_channels(self) -> np.ndarray:
        """bool (D,): the input channels that have any weight."""
        return self.first.weights.any(axis=(0, 2))

    def _split_first_layer(self, channel_counts: tuple[int, ...]) -> list[AffineMap]:
        """Return the first layer's weights for each input group, as a map from its channels to M * U units."""
        if channel_counts not in self._first_layer_cache:
            input_count = self.first.weights.shape[1]
            check_model_part(
                "network/first/weights",
                input_count == sum(channel_counts),
                f"{sum(channel_counts)} inputs on axis 1, got {input_count}",
            )
            group_weights = np.split(self.first.weights, np.cumsum(channel_counts[:-1]), axis=1)
            self._first_layer_cache[channel_counts] = [AffineMap(np.hstack(list(weights))) for weights in group_weights]
        return self._first_layer_cache[channel_counts]

    @cached_property
    def _first_layer_cache(self) -> dict[tuple[int, ...], list[AffineMap]]:
        """The results of `_split_first_layer`. This is not a dataclass field, because fields are stored."""
        return {}

    @cached_property
    def _remaining_layers(self) -> list[tuple[AffineMap, AffineMap]]:
        """The second and third layer of each member. Narrow members are joined into one, which saves calls."""
        if self.first.bias.size <= _MAX_JOINED_UNIT_COUNT:
            member_count = len(self.second.weights)
            joined_weights = np.einsum("mn,mio->mino", np.eye(member_count, dtype=np.float32), self.second.weights)
            second = AffineMap(joined_weights.reshape(self.first.bias.size, -1), self.second.bias.ravel())
            third = AffineMap(np.vstack(list(self.third.weights)) / member_count, self.third.bias.mean(axis=(0, 1)))
            return [(second, third)]
        layers = []
        for member_index in range(len(self.second.weights)):
            second = AffineMap(self.second.weights[member_index], self.second.bias[member_index, 0])
            third = AffineMap(self.third.weights[member_index], self.third.bias[member_index, 0])
            layers.append((second, third))
        return layers

    def _apply_remaining_layers(self, activations: np.ndarray) -> np.ndarray:
        """Map P points' first-layer `activations`, float32 (P, M * U), to the members' mean scores, float32 (P, L)."""
        member_inputs = np.hsplit(activations, len(self._remaining_layers))
        member_scores = []
        for inputs, (second, third) in zip(member_inputs, self._remaining_layers, strict=True):
            member_scores.append(third(second(inputs, lower_bound=0)))  # the lower bound of 0 is the ReLU
        return np.mean(member_scores, axis=0)


@compile_kernel
def _apply_bias_and_relu(activations: np.ndarray, biases: np.ndarray, bias_indices: np.ndarray) -> None:
    """Set ``activations[p] = max(activations[p] + biases[bias_indices[p]], 0)``.

    `activations` is float32 (P, M * U), `biases` is float32 (any, M * U), and `bias_indices` is int32 (P,).
    """
    for point in range(len(activations)):
        row = activations[point]
        bias = biases[bias_indices[point]]
        for unit in range(len(row)):
            row[unit] = max(row[unit] + bias[unit], np.float32(0))


def _project_values(weights: AffineMap, values: np.ndarray) -> np.ndarray:
    """Apply `weights` to the last axis of `values`, uint8 (..., D), and return float32 (..., M * U)."""
    return weights(values.reshape(-1, values.shape[-1])).reshape(*values.shape[:-1], -1)


def _interpolate_projection(projection: FeatureMap, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """Interpolate `projection` at the pixel rows `ys` and columns `xs`: float32 (len(ys), len(xs), M * U)."""
    grid_ys = projection.to_grid_coordinates(0, ys)
    grid_xs = projection.to_grid_coordinates(1, xs)
    return resample_bilinear(projection.values, grid_ys, grid_xs)


def _merge_projections(projections: Sequence[FeatureMap]) -> list[FeatureMap]:
    """Sum `projections` into fewer maps, since each remaining map must be interpolated at every word-grid point.

    Maps on the same grid are added. Those on coarse grids are then interpolated into the first map, which is on the
    fine grid and is modified in place.
    """
    sums_by_grid: dict[object, FeatureMap] = {}
    for projection in projections:
        grid = projection.step, projection.offset, projection.values.shape
        if grid in sums_by_grid:
            sums_by_grid[grid] = replace(projection, values=sums_by_grid[grid].values + projection.values)
        else:
            sums_by_grid[grid] = projection

    fine_sum, *other_sums = sums_by_grid.values()
    fine_values = fine_sum.values
    merged = [fine_sum]
    for grid_sum in other_sums:
        if grid_sum.step[0] >= COARSE_GRID_STEP or grid_sum.step[0] == 2 * fine_sum.step[0]:
            fine_values += _interpolate_projection(grid_sum, fine_sum.get_centers(0), fine_sum.get_centers(1))
        else:
            merged.append(grid_sum)
    return merged

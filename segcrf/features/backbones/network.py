"""A loaded backbone: a function from pixels to one feature vector for each patch."""

from dataclasses import dataclass

import cv2
import numpy as np

from segcrf.features.backbones.normalization import Normalization
from segcrf.features.backbones.session import Session
from segcrf.runtime.errors import SegcrfError

_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Backbone:
    """An ONNX graph whose outputs are tokens (1, N, D) or feature maps (1, D, h, w).

    Attributes:
        session: The graph, whose one input is float32 (1, 3, H, W).
        normalization: The conversion of pixels to that input.
        digests: The values of ``backbone.digest`` that identify these weights. A new model records the first.
        patch_size: The side of a patch, in pixels of the input.
        patch_offset: The index of the first patch among the tokens. The others follow it in row-major order.
        output_names: The outputs that are read, or None for all.
        fixed_shape: The input's height and width, if the graph accepts no other.
        min_side: The least height and width of the input.
        is_quantized: Whether the linear layers compute in 8-bit integers.
    """

    session: Session
    normalization: Normalization
    digests: tuple[str, ...]
    patch_size: int
    patch_offset: int = 0
    output_names: list[str] | None = None
    fixed_shape: tuple[int, int] | None = None
    min_side: int = 1
    is_quantized: bool = False

    def compute_features(self, pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Embed float32 `pixels` (H, W, B), from 0 to 255, as `shape` patches.

        Returns float32 (*shape, D): the outputs side by side, each standardized over its channels.
        """
        rgb = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
        height, width = self.fixed_shape or [max(count * self.patch_size, self.min_side) for count in shape]
        interpolation = cv2.INTER_CUBIC if height > len(pixels) else cv2.INTER_AREA
        resized = cv2.resize(rgb, (width, height), interpolation=interpolation)
        try:
            outputs = run_session(self.session, self.normalization.normalize_pixels(resized), self.output_names)
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise SegcrfError(f"The backbone failed on an input of {width}×{height} pixels: {error}") from error
        layers = []
        for output in outputs:
            grid = self._arrange_in_grid(output, height // self.patch_size, width // self.patch_size)
            layers.append(_standardize_channels(_resize_grid(grid, shape)))
        return np.concatenate(layers, axis=2)

    def _arrange_in_grid(self, output: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
        """Convert tokens (1, N, D) or a feature map (1, D, h, w) to (h, w, D)."""
        if output.ndim == 4:
            return output[0].transpose(1, 2, 0)
        patches = output[0, self.patch_offset : self.patch_offset + row_count * column_count]
        return patches.reshape(row_count, column_count, -1)


def run_session(session: Session, pixel_values: np.ndarray, output_names: list[str] | None = None) -> list[np.ndarray]:
    """Run a graph on float32 `pixel_values` (1, 3, H, W), and return its outputs as float32."""
    outputs = session.run(output_names, {session.get_inputs()[0].name: pixel_values})
    return [np.asarray(output, np.float32) for output in outputs]


def _resize_grid(grid: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize float32 `grid` (h, w, D) bilinearly to (*shape, D). OpenCV does not take this many channels."""
    for axis, new_length in enumerate(shape):
        length = grid.shape[axis]
        if length != new_length:
            coordinates = np.clip((np.arange(new_length) + 0.5) * length / new_length - 0.5, 0, length - 1)
            before = grid.take(np.floor(coordinates).astype(int), axis)
            after = grid.take(np.ceil(coordinates).astype(int), axis)
            weights = np.expand_dims((coordinates % 1).astype(np.float32), (1 - axis, 2))
            grid = before + weights * (after - before)
    return grid


def _standardize_channels(grid: np.ndarray) -> np.ndarray:
    """Give each vector of float32 `grid` (h, w, D) mean 0 and variance 1."""
    centered = grid - grid.mean(axis=2, keepdims=True)
    return centered / np.sqrt(np.square(centered).mean(axis=2, keepdims=True) + _LAYER_NORM_EPSILON)

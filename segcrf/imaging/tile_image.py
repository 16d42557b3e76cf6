"""The pixels of one tile, which are the input of the features and the superpixel methods."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from segcrf.imaging.grid import CELL_SIZE
from segcrf.imaging.tiling import Tile, Window


@dataclass(frozen=True)
class TileImage:
    """The pixels in the padded window of `tile`, after the image has been resized to the model's working resolution.

    `pixels` is float32 (H, W, B) with B bands, from 0 to 255. Features need H and W to be multiples of `CELL_SIZE`.
    """

    pixels: np.ndarray
    tile: Tile

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width in pixels."""
        return self.pixels.shape[0], self.pixels.shape[1]

    @cached_property
    def color_planes(self) -> np.ndarray:
        """float32 (B, H, W): CIELAB if there are three bands, otherwise the bands scaled to the range 0 to 100."""
        if self.pixels.shape[2] == 3:
            return np.stack(cv2.split(cv2.cvtColor(self.pixels * np.float32(1 / 255), cv2.COLOR_RGB2Lab)))
        return np.ascontiguousarray(self.pixels.transpose(2, 0, 1)) * np.float32(100 / 255)

    @cached_property
    def lightness(self) -> np.ndarray:
        """float32 (H, W), from 0 to 100: CIELAB's L if there are three bands, otherwise the mean of the bands."""
        return self.color_planes[0] if len(self.color_planes) == 3 else self.color_planes.mean(axis=0)

    def crop_window(self, window: Window) -> TileImage:
        """Return the pixels in `window` as an independent image at the origin, or `self` if `window` covers it all."""
        pixels = self.pixels[window]
        if pixels.shape == self.pixels.shape:
            return self
        cropped = TileImage(pixels, Tile.from_shape(pixels.shape[:2]))
        # Setting the cached property avoids a second color conversion.
        vars(cropped)["color_planes"] = np.ascontiguousarray(self.color_planes[:, *window])
        return cropped

    def halve_resolution(self) -> TileImage:
        """Halve the resolution by averaging 2×2 pixels. Edge padding makes the result a multiple of `CELL_SIZE`."""
        row_padding = -self.shape[0] % (2 * CELL_SIZE)
        column_padding = -self.shape[1] % (2 * CELL_SIZE)
        padded = np.pad(self.pixels, ((0, row_padding), (0, column_padding), (0, 0)), mode="edge")
        height = padded.shape[0] // 2
        width = padded.shape[1] // 2
        pixels = np.atleast_3d(cv2.resize(padded, (width, height), interpolation=cv2.INTER_LINEAR))
        return TileImage(pixels, Tile.from_shape((height, width)))

    def resize_to_shape(self, shape: tuple[int, int]) -> TileImage:
        """Resample to `shape` (height, width) by bicubic interpolation."""
        pixels = np.atleast_3d(cv2.resize(self.pixels, shape[::-1], interpolation=cv2.INTER_CUBIC))
        return TileImage(np.clip(pixels, 0, 255), self.tile.resize_to_shape(shape))

    def flip_horizontally(self) -> TileImage:
        """Flip horizontally."""
        return TileImage(np.ascontiguousarray(self.pixels[:, ::-1]), self.tile.flip_horizontally())

"""Arrays as content of an HTML page: inline images, and the points of a chart."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

_MAX_SIDE = 480
_MIN_JPEG_SIDE = 128
"""The page enlarges a smaller image, which would show JPEG's blocks."""
_COLORMAP = np.array([(13, 27, 66), (43, 88, 160), (60, 160, 170), (170, 215, 110), (253, 240, 150)])


def encode_data_uri(rgb: np.ndarray, is_photo: bool = False, is_valid: np.ndarray | None = None) -> str:
    """Scale uint8 `rgb` (H, W, 3) down to the page's size, and encode it as JPEG if it `is_photo`, or else PNG.

    A checkerboard covers the pixels where bool `is_valid` (H, W) is false.
    """
    if is_valid is not None:
        rows, columns = np.indices(is_valid.shape[:2])
        side = max(max(is_valid.shape) // 48, 1)
        checkerboard = np.where((rows // side + columns // side) % 2, np.uint8(255), np.uint8(215))
        rgb = np.where(is_valid[..., None], rgb, checkerboard[..., None])
    is_photo = is_photo and max(rgb.shape[:2]) >= _MIN_JPEG_SIDE
    image = Image.fromarray(np.ascontiguousarray(rgb))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.BICUBIC if is_photo else Image.Resampling.NEAREST, None)
    image_format = "jpeg" if is_photo else "png"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=85)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def draw_heatmap(values: np.ndarray, low: float, high: float, is_valid: np.ndarray | None = None) -> str:
    """Return a data URI of float `values` (H, W), from dark blue at `low` to yellow at `high`.

    Pixels are nodata where bool `is_valid` (H, W) is false.
    """
    stops = np.linspace(low, high, len(_COLORMAP))
    channels = [np.interp(values, stops, channel) for channel in _COLORMAP.T]
    return encode_data_uri(np.stack(channels, axis=-1).astype(np.uint8), is_valid=is_valid)


def draw_outlines(rgb: np.ndarray, regions: np.ndarray, is_valid: np.ndarray | None) -> str:
    """Return a data URI of uint8 `rgb` (H, W, 3) with the boundaries of integer `regions` (H, W) in yellow.

    Pixels are nodata where bool `is_valid` (H, W) is false.
    """
    outlined = rgb.copy()
    outlined[1:][regions[1:] != regions[:-1]] = outlined[:, 1:][regions[:, 1:] != regions[:, :-1]] = 255, 235, 60
    return encode_data_uri(outlined, is_photo=True, is_valid=is_valid)


def scale_curves(curves: dict[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
    """Return the axis limits, and each curve's xs (E,) and ys (E,) as fractions of them. Both axes start at 0."""
    x_limit = max(int(xs.max()) for xs, _ in curves.values())
    y_limit = max(np.ceil(max(ys.max() for _, ys in curves.values()) * 50) / 50, 0.02)
    points = {name: np.column_stack([xs / x_limit, ys / y_limit]).tolist() for name, (xs, ys) in curves.items()}
    return {"x_limit": x_limit, "y_limit": y_limit, "points": points}

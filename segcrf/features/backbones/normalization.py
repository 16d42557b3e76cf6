"""How a backbone expects its input pixels to be scaled and ordered."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from segcrf.features.backbones.errors import BackboneError, convert_library_errors

IMAGENET_SETTINGS = {"do_normalize": True, "image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}

_UNSUPPORTED_KEYS = ("rescale_offset", "include_top")
"""These make EfficientNet's processor shift and divide the values a second time."""


@dataclass(frozen=True)
class Normalization:
    """`mean` and `std` are float32 (3,), for RGB from 0 to 255. With `is_bgr`, the channels are then reversed."""

    mean: np.ndarray
    std: np.ndarray
    is_bgr: bool

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Read the keys of a preprocessor_config.json."""
        is_normalized = settings.get("do_normalize")
        if is_normalized is None or (is_normalized and not {"image_mean", "image_std"} <= settings.keys()):
            raise BackboneError(
                "its preprocessing is unknown. State do_normalize, image_mean and image_std in a "
                "preprocessor_config.json beside its weights."
            )
        if unsupported_keys := [key for key in _UNSUPPORTED_KEYS if settings.get(key)]:
            raise BackboneError(f"its preprocessing sets {unsupported_keys[0]}, which is not supported.")
        with convert_library_errors("image_mean and image_std must be three numbers each, and rescale_factor one"):
            scale = np.float32(1 / settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
            mean = scale * np.full(3, settings["image_mean"] if is_normalized else 0, np.float32)
            std = scale * np.full(3, settings["image_std"] if is_normalized else 1, np.float32)
        if not (np.isfinite([mean, std]).all() and (std > 0).all()):
            raise BackboneError("image_mean and image_std must be finite, and image_std and rescale_factor positive.")
        return cls(mean, std, is_bgr=bool(settings.get("do_flip_channel_order")))

    def normalize_pixels(self, rgb: np.ndarray) -> np.ndarray:
        """Convert float32 `rgb` (H, W, 3), from 0 to 255, to a network's input: float32 (1, 3, H, W)."""
        channels = ((rgb - self.mean) / self.std).transpose(2, 0, 1)
        return np.ascontiguousarray(channels[None, ::-1] if self.is_bgr else channels[None])

    def compute_digest(self, weights: Iterable[bytes | np.ndarray]) -> str:
        """Return the value of ``backbone.digest``: a hash of the contiguous `weights`, then of this normalization."""
        digest = hashlib.sha256()
        for part in (*weights, self.mean, self.std):
            digest.update(memoryview(part))
        if self.is_bgr:
            digest.update(b"BGR")
        return digest.hexdigest()[:16]

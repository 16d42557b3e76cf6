"""A frozen pretrained network's patch features. ONNX Runtime runs the network, and `backbones/` obtains its graph."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from segcrf.config import BackboneConfig
from segcrf.features.backbones.errors import BackboneError, report_missing_extra
from segcrf.features.backbones.layers import LAYER_DEPTH_FRACTIONS as LAYER_DEPTH_FRACTIONS
from segcrf.imaging.feature_maps import round_to_uint8
from segcrf.imaging.tiling import Tile, Window
from segcrf.runtime.errors import SegcrfError

if TYPE_CHECKING:
    from segcrf.features.backbones.network import Backbone

_WINDOW_SIDE = 40
_WINDOW_MARGIN = 2
"""In patches: a larger image is embedded in overlapping windows, since attention's cost is quadratic."""

_LOAD_LOCK = threading.Lock()


def resolve_backbone(settings: BackboneConfig) -> BackboneConfig:
    """Return `settings` with the weights' digest, revision and precision filled in, and with any path made absolute."""
    if settings.digest != "auto" and settings.digest_of == _format_source(settings.name, settings.revision):
        return settings
    recorded_name, _, recorded_revision = settings.digest_of.rpartition("@")
    if recorded_revision == settings.revision and recorded_name != settings.name:  # a commit of another model
        settings = settings.model_copy(update={"revision": None})
    path = Path(settings.name).expanduser()
    # Hugging Face's cache links each file to one without a suffix, so a file's link must not be followed.
    name = str(path.resolve() if path.is_dir() else path.absolute()) if path.exists() else settings.name
    backbone, revision = _open_backbone(settings.model_copy(update={"name": name}), [settings.revision])
    return settings.model_copy(
        update={
            "name": name,
            "digest": settings.digest if settings.digest in backbone.digests else backbone.digests[0],
            "digest_of": _format_source(name, revision),
            "revision": revision,
            "precision": "int8" if backbone.is_quantized else "float32",
        }
    )


def embed_image(
    settings: BackboneConfig, shape: tuple[int, ...], read_pixels: Callable[[Window], np.ndarray]
) -> np.ndarray:
    """Return the features, uint8 (h, w, D), of a grid of patches that covers an image of `shape`.

    `read_pixels` returns a window of the image as float32 (H, W, B), from 0 to 255.
    """
    backbone = load_backbone(settings)
    height, width = (max(1, round(length * settings.scale / backbone.patch_size)) for length in shape[:2])
    window_side = _WINDOW_SIDE
    if backbone.fixed_shape is not None:
        window_side = max(min(backbone.fixed_shape) // backbone.patch_size, 3 * _WINDOW_MARGIN)
    out = np.empty(0, np.uint8)
    for tile in Tile.from_shape((height, width)).split_into_tiles(window_side, _WINDOW_MARGIN, alignment=1):
        rows, columns = (
            slice(span.start * length // count, -(-span.stop * length // count))
            for span, length, count in zip(tile.padded_window, shape, tile.image_shape, strict=False)
        )
        features = backbone.compute_features(read_pixels((rows, columns)), tile.shape)
        out = out if out.size else np.empty((height, width, features.shape[2]), np.uint8)
        # A few channels have very large magnitudes, so arcsinh compresses them into the range of uint8.
        out[tile.core] = round_to_uint8(128 + 40 * np.arcsinh(features[tile.local_core]))
    return out


def load_backbone(settings: BackboneConfig) -> Backbone:
    """Load the network `settings.name`. Raises `SegcrfError` if its weights do not match `settings.digest`."""
    with _LOAD_LOCK:
        return _load_verified_backbone(settings)


@functools.lru_cache(maxsize=1)
def _load_verified_backbone(settings: BackboneConfig) -> Backbone:
    # Where the recorded revision is out of reach, the main branch may have the same weights.
    backbone, _ = _open_backbone(settings, list(dict.fromkeys([settings.revision, None])))
    if settings.digest not in backbone.digests:
        raise SegcrfError(
            f"{settings.name} has the weights {backbone.digests[0]}, but the model needs {settings.digest}, those of "
            f"{settings.digest_of}. Pass a copy of them with --backbone, or train again with "
            "--set backbone.digest=auto."
        )
    return backbone


def _open_backbone(settings: BackboneConfig, revisions: list[str | None]) -> tuple[Backbone, str | None]:
    """Return the backbone at the first of `revisions` to be found, and its commit if it is from Hugging Face."""
    with report_missing_extra("deep", "The deep preset"):
        from segcrf.features.backbones import checkpoint, dinov2, exported, onnx_file

    try:
        if settings.name.lower().endswith(".onnx") and not Path(settings.name).is_dir():
            return onnx_file.open_onnx_file(Path(settings.name).expanduser()), None
        found = checkpoint.find_checkpoint(settings.name, revisions)
        if found.read_config().get("model_type") in dinov2.MODEL_TYPES:
            # Settings with a digest and no precision are those of a format 1 model, which computes in float32.
            is_undecided = settings.precision is None and settings.digest == "auto"
            return dinov2.open_dinov2(found, None if is_undecided else settings.precision == "int8"), found.revision
        return exported.open_exported(found, settings.name, has_digest=settings.digest != "auto"), found.revision
    except BackboneError as error:
        raise SegcrfError(f"Cannot load the backbone {settings.name}: {error}") from error.__cause__


def _format_source(name: str, revision: str | None) -> str:
    """Return the value of ``backbone.digest_of``."""
    return name if revision is None else f"{name}@{revision}"

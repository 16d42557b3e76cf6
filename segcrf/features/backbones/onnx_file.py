"""A backbone from an ONNX graph: a user's own file, or the export of a checkpoint.

The graph's settings have the keys of transformers' config.json and preprocessor_config.json.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from onnx import external_data_helper

from segcrf.features.backbones.checkpoint import Checkpoint
from segcrf.features.backbones.errors import BackboneError, convert_library_errors
from segcrf.features.backbones.network import Backbone, run_session
from segcrf.features.backbones.normalization import Normalization
from segcrf.features.backbones.probing import draw_probe_input, find_patch_offset, is_feature_map
from segcrf.features.backbones.session import Session, create_session, is_cuda_usable

FEATURE_MAP_PATCH_SIZE = 16
"""A convolutional network has no patches, so its feature maps are resized to a grid of this spacing."""

FEATURE_MAP_MIN_SIDE = 32
"""The usual total stride of a convolutional network. One without padding fails on a smaller input."""

_PROBE_GRID_SHAPE = (8, 12)


def open_onnx_file(path: Path) -> Backbone:
    """Load a user's graph. Its metadata has its settings, or else JSON files in its directory do."""
    if not path.is_file():
        raise BackboneError("there is no such file. Pass its path as --set backbone.name=FILE or as --backbone FILE.")
    session = create_session(path, is_cuda_usable())
    # Hugging Face's repositories keep their graphs in onnx/, below the JSON files.
    is_nested = path.parent.name == "onnx" and not Checkpoint(path.parent).read_processor_config()
    checkpoint = Checkpoint(path.parent.parent if is_nested else path.parent)
    metadata = read_metadata(session)
    stated_by_metadata = {"do_normalize": True} if "image_mean" in metadata else {}
    settings = checkpoint.read_config() | checkpoint.read_processor_config() | stated_by_metadata | metadata
    normalization = Normalization.from_settings(settings)
    digests = (normalization.compute_digest(_hash_files(path)),)
    fixed_shape = get_fixed_shape(session)

    stated_patch_size = settings.get("patch_size")
    patch_size = stated_patch_size if isinstance(stated_patch_size, int) and stated_patch_size > 0 else None
    cell_side = max(patch_size or FEATURE_MAP_PATCH_SIZE, 8)  # a convolutional network may state its first stride
    shape = fixed_shape or (_PROBE_GRID_SHAPE[0] * cell_side, _PROBE_GRID_SHAPE[1] * cell_side)
    with convert_library_errors(f"it fails on an input of {shape[1]}×{shape[0]} pixels"):
        values = run_session(session, draw_probe_input(shape))
    outputs = dict(zip([output.name for output in session.get_outputs()], values, strict=True))

    if map_names := [name for name, output in outputs.items() if is_feature_map(output, shape)]:
        return Backbone(
            session, normalization, digests, FEATURE_MAP_PATCH_SIZE, 0, map_names, fixed_shape, FEATURE_MAP_MIN_SIDE
        )
    token_names = [name for name, output in outputs.items() if output.ndim == 3 and output.shape[1] > 1]
    if not token_names:
        shapes = ", ".join(str(output.shape) for output in values)
        raise BackboneError(f"no output is a feature map (1, D, h, w) or tokens (1, N, D). Their shapes are {shapes}.")
    if patch_size is None:
        raise BackboneError("it returns tokens, so state patch_size in its metadata or in a config.json beside it.")
    token_count = outputs[token_names[0]].shape[1]
    token_names = [name for name in token_names if outputs[name].shape[1] == token_count]
    offset = find_patch_offset(lambda pixels: run_session(session, pixels, token_names)[-1], shape, patch_size)
    return Backbone(session, normalization, digests, patch_size, offset, token_names, fixed_shape)


def read_metadata(session: Session) -> dict[str, Any]:
    """Return the entries of a graph's metadata whose values are JSON."""
    settings = {}
    for key, text in session.get_modelmeta().custom_metadata_map.items():
        with suppress(ValueError):
            settings[key] = json.loads(text)
    return settings


def get_fixed_shape(session: Session) -> tuple[int, int] | None:
    """Check that a graph's input is one image. Return its height and width if they are fixed."""
    inputs = session.get_inputs()
    shape = [length if isinstance(length, int) else None for length in inputs[0].shape] if inputs else []
    is_image = len(shape) == 4 and shape[0] in (1, None) and shape[1] in (3, None)
    if len(inputs) != 1 or not is_image or inputs[0].type != "tensor(float)":
        actual = ", ".join(f"{value.type} {value.shape}" for value in inputs)
        raise BackboneError(f"it must have one input, float32 (1, 3, height, width), but it has {actual or 'none'}.")
    height, width = shape[2:]
    return None if height is None or width is None else (height, width)


def _hash_files(path: Path) -> list[bytes]:
    """Hash the graph's file, and the files in which it keeps weights."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    external_tensors = filter(external_data_helper.uses_external_data, tensors)
    locations = {external_data_helper.ExternalDataInfo(tensor).location for tensor in external_tensors}
    hashes = []
    for file_path in [path, *(path.parent / location for location in sorted(locations))]:
        with file_path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").digest())
    return hashes

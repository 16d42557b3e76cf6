"""The export of a transformers model to ONNX. This is the only module that imports torch."""

import inspect
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnxscript  # noqa: F401  (torch imports it only during an export, where its absence would blame the model)
import torch
from transformers import AutoImageProcessor, AutoModel

from segcrf.features.backbones.errors import BackboneError, convert_library_errors
from segcrf.features.backbones.layers import select_layers
from segcrf.features.backbones.network import run_session
from segcrf.features.backbones.normalization import Normalization
from segcrf.features.backbones.onnx_file import FEATURE_MAP_MIN_SIDE, FEATURE_MAP_PATCH_SIZE
from segcrf.features.backbones.probing import draw_probe_input, find_patch_offset, is_feature_map
from segcrf.features.backbones.session import create_session

_PROCESSOR_KEYS = ("do_rescale", "rescale_factor", "image_mean", "image_std", "do_flip_channel_order")
_PROBE_COLORS = ((255, 128, 0), (10, 60, 200))
_EXAMPLE_GRID_SHAPE = (9, 11)
_VERIFIED_GRID_SHAPES = ((5, 4), (12, 14), (1, 2))
_DEFAULT_IMAGE_SIDE = 224
_OPSET_VERSION = 23
"""The first with attention as one operator, which is a third faster."""


class _LayerReader(torch.nn.Module):
    """A transformers model as a function from its input, float32 (1, 3, H, W), to the layers that are read."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._parameter_names = set(inspect.signature(model.forward).parameters)
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> list[torch.Tensor]:
        return [state.clone() for state in select_layers(self.compute_states(pixel_values))]

    def compute_states(self, pixel_values: torch.Tensor) -> list[torch.Tensor]:
        """Return each layer's input, then the output: tokens (1, N, D) or feature maps (1, D, h, w)."""
        options: dict[str, Any] = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in self._parameter_names:
            options["interpolate_pos_encoding"] = True
        outputs = self.model(pixel_values, **options)
        return [*outputs.hidden_states[:-1], outputs.last_hidden_state]

    def run_states(self, pixel_values: np.ndarray) -> list[np.ndarray]:
        """Call `compute_states` on a NumPy array."""
        with torch.no_grad():
            return [state.numpy() for state in self.compute_states(torch.from_numpy(pixel_values))]


def export_checkpoint(directory: Path, processor_settings: Mapping[str, Any] | None) -> bytes:
    """Return an ONNX graph of the checkpoint, with the fields of a `Backbone` in its metadata.

    `processor_settings` replace those of the checkpoint's image processor.
    """
    with _silence_libraries():
        reader = _LayerReader(_load_model(directory))
        processor_settings = processor_settings or _read_processor_settings(directory)
        layout = _find_layout(reader)
        former_digests = _list_former_digests(reader.model, Normalization.from_settings(processor_settings))
        metadata = {**layout, "processor": processor_settings, "former_digests": former_digests}
        try:
            return _export_graph(reader, metadata, is_dynamic=True)
        except BackboneError:  # many architectures branch on the input's size
            return _export_graph(reader, metadata, is_dynamic=False)


def _load_model(directory: Path) -> Any:
    with convert_library_errors("transformers cannot load it"):
        model, loading_info = AutoModel.from_pretrained(
            directory, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    if model.main_input_name != "pixel_values":
        raise BackboneError("it is not a model of images alone.")
    # transformers draws missing weights at random. The pooler is unused.
    if missing_names := sorted(name for name in loading_info["missing_keys"] if "pooler" not in name):
        raise BackboneError(f"its weights lack {missing_names[0]}.")
    return model


def _read_processor_settings(directory: Path) -> dict[str, Any]:
    """Return the settings of the image processor, after checking them against its output for uniform images."""
    with convert_library_errors("transformers cannot run its image processor, so its preprocessing is unknown"):
        processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False, backend="pil")
        settings = {key: value for key in _PROCESSOR_KEYS if (value := getattr(processor, key, None)) is not None}
        settings["do_normalize"] = bool(getattr(processor, "do_normalize", False))
        normalization = Normalization.from_settings(settings)
        for color in _PROBE_COLORS:
            image = np.full((64, 64, 3), color, np.uint8)
            actual = processor(image, return_tensors="np")["pixel_values"]
            center = actual[0, :, actual.shape[2] // 2, actual.shape[3] // 2]
            expected = normalization.normalize_pixels(image.astype(np.float32))[0, :, 0, 0]
            if not np.allclose(center, expected, atol=1e-3):
                raise BackboneError(f"its {type(processor).__name__} does more than scale and reorder the channels.")
    return settings


def _find_layout(reader: _LayerReader) -> dict[str, int]:
    """Establish how the model's states map to the image, and return that as fields of `Backbone`."""
    shape = _get_native_shape(reader.model.config)
    with convert_library_errors("it does not compute hidden states from an image alone"):
        states = reader.run_states(draw_probe_input(shape))
    if all(is_feature_map(state, shape) for state in select_layers(states)):
        return {"patch_size": FEATURE_MAP_PATCH_SIZE, "patch_offset": 0, "min_side": FEATURE_MAP_MIN_SIDE}
    patch_size = getattr(reader.model.config, "patch_size", None)
    if not isinstance(patch_size, int) or any(
        state.ndim != 3 or state.shape[1] != states[0].shape[1] for state in states
    ):
        raise BackboneError(
            "its patch tokens cannot be identified: it is neither a convolutional network nor a transformer with one "
            "patch_size in all its layers."
        )
    # The first state precedes all attention, so each of its tokens depends on one patch alone.
    offset = find_patch_offset(lambda pixels: reader.run_states(pixels)[0], shape, patch_size)
    return {"patch_size": patch_size, "patch_offset": offset, "min_side": 1}


def _get_native_shape(config: Any) -> tuple[int, int]:
    """Return the height and width of the images that the model was trained on."""
    size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIDE
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _export_graph(reader: _LayerReader, metadata: dict[str, Any], is_dynamic: bool) -> bytes:
    """Export for any input size if `is_dynamic`, or else for the native one. Verify the graph against torch."""
    example_shape = _get_native_shape(reader.model.config)
    verified_shapes = [example_shape]
    if is_dynamic:
        example_shape, *verified_shapes = (
            (max(rows * metadata["patch_size"], metadata["min_side"]), columns * metadata["patch_size"])
            for rows, columns in (_EXAMPLE_GRID_SHAPE, *_VERIFIED_GRID_SHAPES)
        )
    with convert_library_errors("torch cannot export it to ONNX"):
        program = torch.onnx.export(
            reader,
            (torch.from_numpy(draw_probe_input(example_shape)),),
            dynamic_shapes=(dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),) if is_dynamic else None,
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
        graph = program.model_proto.SerializeToString()
        session = create_session(graph, use_cuda=False)
        for shape in verified_shapes:
            pixel_values = draw_probe_input(shape)
            expected_layers = select_layers(reader.run_states(pixel_values))
            for actual, expected in zip(run_session(session, pixel_values), expected_layers, strict=True):
                if actual.shape != expected.shape or not np.abs(actual - expected).max() <= 0.01 * expected.std():
                    raise BackboneError("its export to ONNX does not reproduce torch's output.")
    return graph


def _list_former_digests(model: Any, normalization: Normalization) -> list[str]:
    """Return the digest that a format 1 model has for these weights. It depends on transformers' names for them."""
    tensors = [tensor for name, tensor in sorted(model.state_dict().items()) if "pooler" not in name]
    return [normalization.compute_digest(tensor.contiguous().numpy().tobytes() for tensor in tensors)]


@contextmanager
def _silence_libraries() -> Iterator[None]:
    """Hide torch's and transformers' progress bars, warnings and dumps of failed traces. Failures are raised."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)

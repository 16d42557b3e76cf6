"""DINOv2, with or without registers, built as an ONNX graph from its checkpoint.

DINOv2 is a vision transformer. Its tokens are a class token, any registers, and then one token for each patch.
"""

import math
import re
from typing import Literal

import cv2
import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError

from segcrf.features.backbones.checkpoint import Checkpoint
from segcrf.features.backbones.errors import BackboneError, convert_library_errors
from segcrf.features.backbones.graph_builder import GraphBuilder
from segcrf.features.backbones.layers import select_layers
from segcrf.features.backbones.network import Backbone
from segcrf.features.backbones.normalization import IMAGENET_SETTINGS, Normalization
from segcrf.features.backbones.session import create_session, is_cuda_usable
from segcrf.runtime.progress import log_message

MODEL_TYPES = ("dinov2", "dinov2_with_registers")

_MIN_QUANTIZED_SIMILARITY = 0.985
"""The least mean cosine between quantized and float32 features at which quantization is chosen."""

_PROBE_GRID_SHAPE = (16, 16)

_TENSOR_RENAMES = {
    r"^dinov2(_with_registers)?\.": "",  # the prefix in a checkpoint with a classifier
    r"attention\.attention\.query": "attention.q_proj",
    r"attention\.attention\.key": "attention.k_proj",
    r"attention\.attention\.value": "attention.v_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"mlp\.weights_out": "mlp.down_proj",
}
"""From a checkpoint's names to canonical ones. Stored digests hash the tensors in the order of the latter."""


class _Architecture(BaseModel):
    """The keys of config.json that the tensors' shapes do not determine, with transformers' defaults."""

    model_type: str
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu"] = "gelu"
    num_channels: Literal[3] = 3


def open_dinov2(checkpoint: Checkpoint, quantize: bool | None) -> Backbone:
    """Build the network. With `quantize`, its linear layers compute in 8-bit integers, which only a CPU runs.

    None chooses quantization if there is no CUDA device and the features stay close to those of float32.
    """
    if quantize is not None:
        if quantize and is_cuda_usable():
            log_message("The backbone runs on the CPU, because backbone.precision is int8. CUDA needs float32.")
        return _build_backbone(checkpoint, quantize)
    exact = _build_backbone(checkpoint, quantize=False)
    if is_cuda_usable():
        return exact
    quantized = _build_backbone(checkpoint, quantize=True)
    return quantized if _measure_similarity(exact, quantized) >= _MIN_QUANTIZED_SIMILARITY else exact


def _measure_similarity(first: Backbone, second: Backbone) -> float:
    """Return the mean cosine between two backbones' features of a generated image.

    The image has edges and uniform regions, since the latter produce the very large tokens that quantize worst.
    """
    blocks = np.random.default_rng(0).uniform(0, 255, (5, 5, 3)).astype(np.float32)
    pixels = cv2.resize(blocks, (256, 256), interpolation=cv2.INTER_NEAREST)
    features = np.stack([backbone.compute_features(pixels, _PROBE_GRID_SHAPE) for backbone in (first, second)])
    directions = features / np.linalg.norm(features, axis=3, keepdims=True)
    return float((directions[0] * directions[1]).sum(axis=2).mean())


def _build_backbone(checkpoint: Checkpoint, quantize: bool) -> Backbone:
    try:
        architecture = _Architecture.model_validate(checkpoint.read_config())
    except ValidationError as error:
        detail = error.errors()[0]
        raise BackboneError(f"config.json has {detail['loc'][0]} = {detail['input']!r}. {detail['msg']}.") from None
    normalization = Normalization.from_settings(IMAGENET_SETTINGS | checkpoint.read_processor_config())
    tensors = _read_tensors(checkpoint)
    builder = _Dinov2Builder(architecture, tensors, quantize)
    with convert_library_errors("its weights lack a tensor of DINOv2, or have one of another shape"):
        graph = builder.serialize_graph(builder.add_network())
    session = create_session(graph, not quantize and is_cuda_usable(), builder.external_tensors)
    return Backbone(
        session,
        normalization,
        digests=(normalization.compute_digest(tensors[name] for name in sorted(tensors)),),
        patch_size=builder.patch_size,
        patch_offset=builder.prefix_token_count,
        is_quantized=quantize,
    )


def _read_tensors(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Return the float32 tensors under their canonical names, without those of a classifier."""
    tensors = {}
    for name, values in checkpoint.iterate_tensors():
        for pattern, replacement in _TENSOR_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if "weights_in" in name:  # the gated perceptron's two input layers, stacked
            gate, up = np.array_split(values, 2)
            tensors[name.replace("weights_in", "gate_proj")] = gate
            tensors[name.replace("weights_in", "up_proj")] = up
        elif name.startswith(("embeddings.", "encoder.", "layernorm.")):
            tensors[name] = values
    return tensors


class _Dinov2Builder(GraphBuilder):
    """Each `_add` method takes and returns the name of a value in the graph: tokens, float32 (1, N, D)."""

    def __init__(self, architecture: _Architecture, tensors: dict[str, np.ndarray], quantize: bool) -> None:
        super().__init__()
        self._architecture = architecture
        self._tensors = tensors
        self._quantize = quantize

    @property
    def patch_size(self) -> int:
        return self._tensors["embeddings.patch_embeddings.projection.weight"].shape[-1]

    @property
    def prefix_token_count(self) -> int:
        return self._get_prefix_tokens().shape[1]

    def add_network(self) -> list[str]:
        """Append the whole network, and return the outputs of the layers that are read."""
        states = [self._add_embeddings()]
        for index in range(self._architecture.num_hidden_layers):
            attended = self._add_attention(states[-1], f"encoder.layer.{index}")
            states.append(self._add_perceptron(attended, f"encoder.layer.{index}"))
        states[-1] = self._add_layer_norm(states[-1], "layernorm")
        # A shallow network has one layer at two depths, and a graph's outputs must have distinct names.
        return [self.add_node("Identity", state) for state in select_layers(states)]

    def _get_prefix_tokens(self) -> np.ndarray:
        """Return the tokens that precede the patches, float32 (1, 1 + register count, D)."""
        class_token = self._tensors["embeddings.cls_token"] + self._tensors["embeddings.position_embeddings"][:, :1]
        if self._architecture.model_type == "dinov2":
            return class_token
        return np.concatenate([class_token, self._tensors["embeddings.register_tokens"]], axis=1)

    def _add_embeddings(self) -> str:
        weight, bias = self._get_layer("embeddings.patch_embeddings.projection")
        patches = self.add_node("Conv", self.INPUT_NAME, weight, bias, strides=[self.patch_size] * 2)
        resized = self._add_position_embeddings(patches)
        flattened = self.add_node("Reshape", self.add_node("Add", patches, resized), np.array([0, 0, -1], np.int64))
        patch_tokens = self.add_node("Transpose", flattened, perm=[0, 2, 1])
        return self.add_node("Concat", self._get_prefix_tokens(), patch_tokens, axis=1)

    def _add_position_embeddings(self, patches: str) -> str:
        """Interpolate the stored square grid of position embeddings to the shape of `patches`, (1, D, h, w)."""
        positions = self._tensors["embeddings.position_embeddings"][0, 1:]
        side = math.isqrt(len(positions))
        # These reproduce torch's bicubic interpolation, which has another kernel when it antialiases.
        kernel: dict[str, float] = {"cubic_coeff_a": -0.75}
        if self._architecture.model_type == "dinov2_with_registers":
            kernel = {"cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
        # Resizing an identity matrix gives one axis's interpolation weights. Their products are much faster than
        # resizing every channel.
        identity = np.eye(side, dtype=np.float32)[None, None]
        matrices = []
        for axis in (2, 3):
            length = self.add_node("Shape", patches, start=axis, end=axis + 1)
            sizes = self.add_node("Concat", np.array([1, 1], np.int64), length, np.array([side], np.int64), axis=0)
            matrices.append(self.add_node("Resize", identity, "", "", sizes, mode="cubic", **kernel))
        row_weights, column_weights = matrices
        rows_resized = self.add_node("MatMul", row_weights, positions.T.reshape(1, -1, side, side))
        return self.add_node("MatMul", rows_resized, self.add_node("Transpose", column_weights, perm=[0, 1, 3, 2]))

    def _add_attention(self, tokens: str, layer: str) -> str:
        normalized = self._add_layer_norm(tokens, f"{layer}.norm1")
        projections = [self._add_projection(normalized, f"{layer}.attention.{part}_proj") for part in "qkv"]
        attended = self.add_node("MultiHeadAttention", *projections, num_heads=self._architecture.num_attention_heads)
        return self._add_residual(tokens, attended, f"{layer}.attention.o_proj", f"{layer}.layer_scale1")

    def _add_perceptron(self, tokens: str, layer: str) -> str:
        normalized = self._add_layer_norm(tokens, f"{layer}.norm2")
        if f"{layer}.mlp.gate_proj.weight" in self._tensors:  # SwiGLU, in the giant model
            gate = self._add_projection(normalized, f"{layer}.mlp.gate_proj")
            activation = self.add_node("Mul", gate, self.add_node("Sigmoid", gate))
            hidden = self.add_node("Mul", activation, self._add_projection(normalized, f"{layer}.mlp.up_proj"))
            return self._add_residual(tokens, hidden, f"{layer}.mlp.down_proj", f"{layer}.layer_scale2")
        hidden = self.add_node("Gelu", self._add_projection(normalized, f"{layer}.mlp.fc1"))
        return self._add_residual(tokens, hidden, f"{layer}.mlp.fc2", f"{layer}.layer_scale2")

    def _add_residual(self, tokens: str, hidden: str, projection: str, layer_scale: str) -> str:
        """Add the `projection` of `hidden` to `tokens`. The factors of `layer_scale` are folded into its weights."""
        weight, bias = self._get_layer(projection)
        factors = self._tensors[f"{layer_scale}.lambda1"]
        update = self.add_linear(hidden, weight * factors[:, None], bias * factors, self._is_quantized(projection))
        return self.add_node("Add", tokens, update)

    def _add_projection(self, tokens: str, name: str) -> str:
        return self.add_linear(tokens, *self._get_layer(name), self._is_quantized(name))

    def _is_quantized(self, name: str) -> bool:
        # Quantizing the first layer would cause as much error as quantizing all the others.
        return self._quantize and not name.startswith("encoder.layer.0.")

    def _add_layer_norm(self, tokens: str, name: str) -> str:
        epsilon = self._architecture.layer_norm_eps
        return self.add_node("LayerNormalization", tokens, *self._get_layer(name), epsilon=epsilon)

    def _get_layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a layer's float32 weight (N, ...) and bias (N,), which is zero if the layer has none."""
        weight = self._tensors[f"{name}.weight"]
        return weight, self._tensors.get(f"{name}.bias", np.zeros(len(weight), np.float32))

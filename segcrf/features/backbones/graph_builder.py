"""Assembly of an ONNX graph, one node at a time."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

type Operand = str | np.ndarray
"""The name of a value in the graph, or a constant."""

_MICROSOFT_DOMAIN = "com.microsoft"
_MICROSOFT_OPERATORS = {"DynamicQuantizeMatMul", "MultiHeadAttention"}
_OPSET_VERSION = 21
_IR_VERSION = 10
_MAX_INLINE_SIZE = 64
_MIN_SCALE = np.array(1e-20, np.float32)

_MAX_QUANTIZED_WEIGHT = 64
"""With AVX2, two products of a uint8 and a weight are summed in an int16. Larger weights would saturate it."""


class GraphBuilder:
    """A graph with one input, float32 (1, 3, H, W).

    The weights stay outside it, in `external_tensors`, since a serialized graph is limited to 2 GB.
    """

    INPUT_NAME = "pixel_values"

    def __init__(self) -> None:
        self.external_tensors: dict[str, np.ndarray] = {}
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Append an ONNX `operator`, and return the name of its output. "" omits an optional operand."""
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        output_name = f"{operator}_{len(self._nodes)}"
        domain = _MICROSOFT_DOMAIN if operator in _MICROSOFT_OPERATORS else None
        self._nodes.append(helper.make_node(operator, input_names, [output_name], domain=domain, **attributes))
        return output_name

    def add_linear(self, values: str, weight: np.ndarray, bias: np.ndarray, quantize: bool) -> str:
        """Append ``values @ weight.T + bias``, for float32 `weight` (N, K) and `bias` (N,).

        With `quantize`, the product is computed in 8-bit integers. Each row of `weight` and of `values` has its own
        scale, because a transformer has a few tokens that are hundreds of times larger than the rest.
        """
        if not quantize:
            return self.add_node("Add", self.add_node("MatMul", values, weight.T), bias)
        weight_scales = np.maximum(np.abs(weight).max(axis=1) / _MAX_QUANTIZED_WEIGHT, _MIN_SCALE)
        quantized = np.rint(weight / weight_scales[:, None]).astype(np.int8)
        magnitudes = self.add_node("ReduceMax", self.add_node("Abs", values), np.array([-1], np.int64))
        row_scales = self.add_node("Max", magnitudes, _MIN_SCALE)
        scaled = self.add_node("Div", values, row_scales)
        product = self.add_node("DynamicQuantizeMatMul", scaled, quantized.T, weight_scales)
        return self.add_node("Add", self.add_node("Mul", product, row_scales), bias)

    def serialize_graph(self, output_names: list[str]) -> bytes:
        """Return the graph as the content of an ONNX file. Its outputs are float32."""
        inputs = [helper.make_tensor_value_info(self.INPUT_NAME, TensorProto.FLOAT, [1, 3, "height", "width"])]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
        graph = helper.make_graph(self._nodes, "backbone", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", _OPSET_VERSION), helper.make_opsetid(_MICROSOFT_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self._initializers)}"
        if array.size <= _MAX_INLINE_SIZE:  # shape inference must be able to read shapes and indices
            tensor = numpy_helper.from_array(array, name)
        else:
            data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = TensorProto(name=name, dims=array.shape, data_type=data_type, data_location=TensorProto.EXTERNAL)
            tensor.external_data.add(key="location", value=name)
            self.external_tensors[name] = np.ascontiguousarray(array)
        self._initializers.append(tensor)
        return name

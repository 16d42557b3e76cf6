"""ONNX Runtime's sessions, which run a graph on one CPU thread or on a CUDA device."""

import functools
import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np

from segcrf.features.backbones.errors import BackboneError, convert_library_errors
from segcrf.features.backbones.graph_builder import GraphBuilder
from segcrf.runtime.progress import log_message

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this on import

import onnxruntime

onnxruntime.disable_telemetry_events()  # in case the caller had imported it already

type Session = onnxruntime.InferenceSession

_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_CUDA_OPTIONS = {
    "use_tf32": "0",  # keeps float32 precision, so that the features match a CPU's
    "cudnn_conv_algo_search": "HEURISTIC",  # the default benchmarks every new image size
}
_FATAL_SEVERITY = 4


def create_session(
    graph: bytes | Path, use_cuda: bool, external_tensors: Mapping[str, np.ndarray] | None = None
) -> Session:
    """Load a serialized ONNX `graph`. `external_tensors` are the contiguous weights that it names but does not hold."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_SEVERITY  # errors are raised, and need no log
    providers = [(_CUDA_PROVIDER, _CUDA_OPTIONS), _CPU_PROVIDER] if use_cuda else [_CPU_PROVIDER]
    tensors = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (external_tensors or {}).items()
    }
    if tensors:
        options.add_external_initializers(list(tensors), list(tensors.values()))  # the session copies them
    with convert_library_errors("ONNX Runtime cannot load it"):
        return onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)


@functools.cache
def is_cuda_usable() -> bool:
    """Return whether ONNX Runtime's CUDA provider is installed, and finds its libraries and a device."""
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return False
    with redirect_stdout(sys.stderr):  # it prints its failures, which must not mix with the output of --json
        onnxruntime.preload_dlls()  # finds the CUDA libraries that were installed as Python packages
    builder = GraphBuilder()
    graph = builder.serialize_graph([builder.add_node("Relu", builder.INPUT_NAME)])
    with suppress(BackboneError):
        if _CUDA_PROVIDER in create_session(graph, use_cuda=True).get_providers():
            return True
    log_message("ONNX Runtime's CUDA provider finds no usable device, so the backbone runs on the CPU.")
    return False

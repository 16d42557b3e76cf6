"""A backbone of any other architecture, which torch exports once into the disk cache."""

import hashlib
import json

from segcrf.features.backbones.checkpoint import Checkpoint
from segcrf.features.backbones.errors import BackboneError, report_missing_extra
from segcrf.features.backbones.network import Backbone
from segcrf.features.backbones.normalization import IMAGENET_SETTINGS, Normalization
from segcrf.features.backbones.onnx_file import get_fixed_shape, read_metadata
from segcrf.features.backbones.session import create_session, is_cuda_usable
from segcrf.kernels import disk_cache
from segcrf.runtime.progress import log_message

_MAX_GRAPH_BYTES = 2**31
"""The size limit of a protocol buffer, which holds an ONNX graph."""


def open_exported(checkpoint: Checkpoint, name: str, has_digest: bool) -> Backbone:
    """Load the cached export of the backbone `name`, after creating it if necessary.

    A checkpoint that states no preprocessing is refused, unless the caller `has_digest`: then ImageNet's is
    assumed, and the digest, which covers the preprocessing, verifies it.
    """
    config = checkpoint.read_config()
    if "pretrained_cfg" in config or config.get("model_type") == "timm_wrapper":
        raise BackboneError(
            "it is a timm model, and only transformers' models are exported. Export it to ONNX with timm, and pass "
            "--set backbone.name=FILE.onnx."
        )
    processor_config = checkpoint.read_processor_config()
    if not (processor_config or has_digest):
        raise BackboneError(
            "it has no preprocessor_config.json, so its image preprocessing is unknown. Add the one that it was "
            "trained with."
        )
    if sum(path.stat().st_size for path in checkpoint.list_weight_paths()) >= _MAX_GRAPH_BYTES:
        raise BackboneError("its weights exceed 2 GB. Export it to ONNX, and pass --set backbone.name=FILE.onnx.")

    weights_hash = checkpoint.compute_weights_hash()
    exporter_digest = disk_cache.compute_source_digest("segcrf.features.backbones.export")
    key = json.dumps([weights_hash.hex(), config, processor_config, exporter_digest], sort_keys=True)
    file_name = f"backbone-{hashlib.sha256(key.encode()).hexdigest()[:24]}.graph"
    graph = disk_cache.read_cached(file_name)
    if graph is None:
        with report_missing_extra("torch", f"The backbone {name} is not a DINOv2, so its export to ONNX"):
            from segcrf.features.backbones.export import export_checkpoint
        log_message(f"Exporting {name} to ONNX. Later commands reuse the result.")
        graph = export_checkpoint(checkpoint.directory, None if processor_config else IMAGENET_SETTINGS)
        disk_cache.write_cached(file_name, graph)

    session = create_session(graph, is_cuda_usable())
    metadata = read_metadata(session)
    normalization = Normalization.from_settings(metadata["processor"])
    return Backbone(
        session,
        normalization,
        digests=(normalization.compute_digest([weights_hash]), *metadata["former_digests"]),
        patch_size=metadata["patch_size"],
        patch_offset=metadata["patch_offset"],
        fixed_shape=get_fixed_shape(session),
        min_side=metadata["min_side"],
    )

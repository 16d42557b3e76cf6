"""A checkpoint: a directory with a model's settings and weights, in the layout of Hugging Face's transformers."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy, for safetensors)
import numpy as np
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from safetensors import safe_open

from segcrf.features.backbones.errors import BackboneError, convert_library_errors, summarize_error

_MAX_TIMEOUT_SECONDS = 86_400

_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX_FILE = "model.safetensors.index.json"
_FILE_PATTERNS = ["config.json", "*processor_config.json", _WEIGHTS_FILE, _SHARD_INDEX_FILE, "model-*.safetensors"]


@dataclass(frozen=True)
class Checkpoint:
    """`revision` is the commit on Hugging Face that `directory` holds, or None for a user's own directory."""

    directory: Path
    revision: str | None = None

    def read_config(self) -> dict[str, Any]:
        """Return the architecture's settings, which are empty if their file is missing."""
        return _read_json(self.directory / "config.json")

    def read_processor_config(self) -> dict[str, Any]:
        """Return the settings of the image preprocessing, which are empty if their file is missing."""
        nested_config = _read_json(self.directory / "processor_config.json").get("image_processor")
        return nested_config or _read_json(self.directory / "preprocessor_config.json")

    def list_weight_paths(self) -> list[Path]:
        shard_names = set(_read_json(self.directory / _SHARD_INDEX_FILE).get("weight_map", {}).values())
        if (self.directory / _WEIGHTS_FILE).is_file() or not shard_names:
            return [self.directory / _WEIGHTS_FILE]
        return [self.directory / name for name in sorted(shard_names)]

    def list_missing_files(self) -> list[str]:
        paths = [self.directory / "config.json", *self.list_weight_paths()]
        return [path.name for path in paths if not path.is_file()]

    def iterate_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each tensor's name, and its values as float32."""
        for path in self.list_weight_paths():
            with convert_library_errors(f"{path} is damaged, so download it again"), safe_open(path, "np") as file:
                for name in file.offset_keys():
                    yield name, file.get_tensor(name).astype(np.float32, copy=False)

    def compute_weights_hash(self) -> bytes:
        """Hash the tensors' values. Their names, their order and their division into files have no effect."""
        hashes = [hashlib.sha256(values.tobytes()).digest() for _, values in self.iterate_tensors()]
        return hashlib.sha256(b"".join(sorted(hashes))).digest()


def find_checkpoint(name: str, revisions: list[str | None]) -> Checkpoint:
    """Return the directory `name`, or else the Hugging Face model `name` at the first of `revisions` to be found.

    None stands for the main branch. Hugging Face's cache is searched first, so a cached model needs no network.
    """
    directory = Path(name).expanduser()
    if directory.is_dir():
        checkpoint = Checkpoint(directory)
    elif directory.is_absolute() or name.startswith("."):
        raise BackboneError(f"there is no such directory. {_describe_download(None, None)}")
    else:
        checkpoint = _find_cached(name, revisions[0]) or _download_checkpoint(name, revisions)
    if missing_files := checkpoint.list_missing_files():
        advice = _describe_download(None, None) if checkpoint.revision is None else "Choose another backbone."
        raise BackboneError(f"it has no {' and no '.join(missing_files)}. {advice}")
    return checkpoint


def _find_cached(name: str, revision: str | None) -> Checkpoint | None:
    with suppress(OSError, HFValidationError):
        checkpoint = _get_snapshot(name, revision, local_files_only=True)
        # transformers' AutoModel caches a model without its preprocessing.
        if checkpoint.read_processor_config() and not checkpoint.list_missing_files():
            return checkpoint
    return None


def _download_checkpoint(name: str, revisions: list[str | None]) -> Checkpoint:
    reasons = []
    for revision in revisions:
        try:
            return _get_snapshot(name, revision, local_files_only=False)
        except Exception as error:  # the HTTP client's errors and the hub's share no base class
            reasons.append(summarize_error(error).split(". ")[0].removeprefix("Got: "))
    raise BackboneError(
        f"it is neither a directory nor in Hugging Face's cache, and its download failed ({reasons[0]}). "
        f"{_describe_download(name, revisions[0])}"
    )


def _get_snapshot(name: str, revision: str | None, local_files_only: bool) -> Checkpoint:
    # Users of slow mirrors set HF_HUB_ETAG_TIMEOUT to years, on which the HTTP client overflows.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    path = huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns=_FILE_PATTERNS, local_files_only=local_files_only
    )
    return Checkpoint(Path(path), revision=Path(path).name)  # the cache names each snapshot by its commit


def _describe_download(name: str | None, revision: str | None) -> str:
    revision_option = "" if revision is None else f" --revision {revision}"
    return (
        f"On a machine with network access, run `hf download {name or 'NAME'}{revision_option} --local-dir DIR`, which "
        f"fetches config.json, preprocessor_config.json and {_WEIGHTS_FILE}. Copy DIR to this machine, and pass "
        "--set backbone.name=DIR to train, or --backbone DIR to predict."
    )


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with convert_library_errors(f"{path} is not a JSON object"):
        return dict(json.loads(path.read_bytes()))

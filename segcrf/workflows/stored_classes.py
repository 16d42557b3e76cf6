"""The classes of a run or a model, as the settings with which a user would state them."""

import json
from pathlib import Path

from segcrf.config import DatasetConfig
from segcrf.io.decoding import report_decoding_errors
from segcrf.io.legend import Legend
from segcrf.io.text import read_text
from segcrf.model.legend_settings import convert_legend_to_settings
from segcrf.runtime.errors import SegcrfError


def resolve_class_source(path: Path | None, dataset_config: DatasetConfig) -> tuple[Path | None, DatasetConfig]:
    """Interpret the `path` of ``--classes``, and return the class file, if it is one, and the settings.

    The classes of a run directory or a model file become settings, over which `dataset_config` takes precedence.
    """
    if path is None or not (path.is_dir() or path.suffix.lower() in (".h5", ".hdf5")):
        return path, dataset_config
    settings = convert_legend_to_settings(_read_legend(path))
    return None, DatasetConfig(**settings | dataset_config.model_dump(exclude_none=True))


def _read_legend(path: Path) -> Legend:
    from segcrf.store.artifact import Artifact  # loads h5py

    model_path = path / "model.h5" if path.is_dir() else path
    if model_path.is_file():
        return Artifact(model_path, "model").read_value(lambda tree: Legend.model_validate_json(tree["legend"]))
    index_path = path / "index.json"  # a run that is not trained yet
    if not index_path.is_file():
        raise SegcrfError(f"--classes must be a class file, a run directory or a model file, got {path}.")
    with report_decoding_errors(index_path):
        return Legend.model_validate(json.loads(read_text(index_path))["legend"])

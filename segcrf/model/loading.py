"""`segcrf.load`."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from segcrf.imaging.grid import CELL_SIZE
from segcrf.imaging.tile_image import TileImage
from segcrf.imaging.tiling import Tile
from segcrf.model.model import Model
from segcrf.model.steps import compute_depth_context, extract_tile_features
from segcrf.model.supplied import SuppliedMaps
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.store.artifact import Artifact
from segcrf.store.errors import DamagedArtifactError


def load(path: str | os.PathLike[str], backbone: str | os.PathLike[str] | None = None) -> Model:
    """Open a model file, or the one in a run directory. `backbone` is its backbone's directory or ONNX file."""
    model_path = Path(path) / "model.h5" if Path(path).is_dir() else Path(path)
    if not model_path.is_file():
        raise SegcrfError(
            f"There is no model at {model_path}. MODEL comes first; train one with: segcrf run DATASET RUN"
        )
    try:
        model = Artifact(model_path, "model").read_value(Model.from_tree)
        _check_shapes(model, model_path)
    except DamagedArtifactError as error:
        raise SegcrfError(f"{error} Use the model.h5 of a run: copy it again, or rerun segcrf fit-weights.") from None
    if backbone is None:
        return model
    if model.config.backbone is None:
        raise SegcrfError(f"{model_path} uses no backbone. Omit that option.")
    backbone_config = model.config.backbone.model_copy(update={"name": str(Path(backbone).expanduser().absolute())})
    return replace(model, config=model.config.model_copy(update={"backbone": backbone_config}))


def _check_shapes(model: Model, model_path: Path) -> None:
    """Score a blank image, because the lengths of descriptors and of the recognizer's input are known only in use."""
    shape = 2 * CELL_SIZE, 2 * CELL_SIZE
    blank = TileImage(np.zeros((*shape, max(model.preprocessor.band_counts)), np.float32), Tile.from_shape(shape))
    level_count = model.config.superpixels.supplied_levels
    label_maps = None if level_count is None else np.zeros((level_count, *shape), np.int32)
    supplied = SuppliedMaps(np.zeros((*shape, len(model.classes)), np.float32), label_maps)
    dtype = {"8-bit": np.uint8, "16-bit": np.uint16, "float": np.float32}[min(model.preprocessor.intensity_ranges)]
    try:
        with limit_library_threads():
            depth = compute_depth_context(None, blank.pixels.astype(dtype), model.config)
            features = extract_tile_features(
                blank, model.config, model.codebooks, embedding=None, depth=depth, supplied=supplied
            )
            if model.config.backbone is None:  # a backbone is loaded only to predict
                model.recognizer.compute_scores(features, model.config)
    except ValueError as error:
        raise DamagedArtifactError(model_path, f"has arrays of mismatched shapes ({error})") from None

"""Semantic segmentation on ordinary CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from segcrf.runtime.errors import SegcrfError

if TYPE_CHECKING:
    from segcrf.model.loading import load
    from segcrf.model.model import Model
    from segcrf.model.result import Result
    from segcrf.workflows.interactive import InteractiveSegmenter
    from segcrf.workflows.refinement.refine import refine
    from segcrf.workflows.train import train

__all__ = ["InteractiveSegmenter", "Model", "Result", "SegcrfError", "load", "refine", "train"]

# Imported on first use, so that the command line starts quickly.
_MODULE_BY_NAME = {
    "InteractiveSegmenter": "segcrf.workflows.interactive",
    "Model": "segcrf.model.model",
    "Result": "segcrf.model.result",
    "load": "segcrf.model.loading",
    "refine": "segcrf.workflows.refinement.refine",
    "train": "segcrf.workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'segcrf' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)

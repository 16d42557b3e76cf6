"""`segcrf.refine`: the CRF on another model's scores. The guide is the image whose edges the result follows."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from segcrf.config import ScoreKind
from segcrf.io.scores import ScoreOptions, create_score_map
from segcrf.model.result import Result, assemble_result
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import UNLABELED
from segcrf.workflows.refinement.guide import as_array, prepare_guide
from segcrf.workflows.refinement.inference import refine_windows
from segcrf.workflows.refinement.params import Params, resolve_params


def refine(
    image: Any,
    *,
    probabilities: Any = None,
    logits: Any = None,
    cams: Any = None,
    labels: Any = None,
    confidence: float = 0.7,
    unlabelled: int | None = UNLABELED,
    class_axis: int | None = None,
    class_ids: Any = None,
    resized: bool = False,
    superpixels: Any = None,
    spacing: Sequence[float] | None = None,
    intensity: Sequence[float] | None = None,
    params: Params | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    jobs: int = 1,
    **settings: Any,
) -> Result:
    """Align a model's output with the edges of `image`, a path or an array (H, W) or (H, W, B).

    Pass one of these, as an array or a CPU tensor, of any size. One that suggests padding, cropping or
    transposing is refused unless `resized` is true.

    - `probabilities` or `logits`, (H, W, L) or (L, H, W), or one channel for a sigmoid. `class_axis` is needed only
      where both orders are possible. `class_ids` lists each channel's class, if the channels are a subset of them.
    - `cams`, class activation maps in the same shapes, for the classes from 1. Class 0 has the pixels where they are
      below the setting `background`.
    - `labels` (H, W), which are correct with probability `confidence`, among the setting `classes`. Pixels with the
      value `unlabelled` prefer no class.

    `superpixels` are integer label maps, (H, W) or (levels, H, W), for the terms that `theta1` and `theta2` weight.
    A volume is (D, H, W) or (D, H, W, B), with the voxel `spacing` along its three axes. `intensity` is the
    (black, white) of an image with an unusual range. `params` is a file from ``segcrf tune``, and `settings`
    override single keys of it, such as ``appearance=4``. A large image is processed by `jobs` threads.
    """
    scores_by_kind: dict[ScoreKind, Any] = {
        "probabilities": probabilities,
        "logits": logits,
        "cams": cams,
        "labels": labels,
    }
    kinds = [kind for kind, scores in scores_by_kind.items() if scores is not None]
    if len(kinds) != 1:
        raise SegcrfError("Pass exactly one of probabilities=, logits=, cams= and labels=.")
    kind = kinds[0]
    params = resolve_params(params, settings)
    scores = as_array(scores_by_kind[kind], f"The {kind}")
    guide = prepare_guide(image, _is_volume(getattr(image, "shape", ()), scores.shape, spacing), intensity)
    if kind == "labels" and params.classes in (None, 2) and _is_black_and_white(scores):
        scores = scores > 0
    options = ScoreOptions(class_axis, confidence, unlabelled, params.classes, params.background, resized)
    class_ids = None if class_ids is None else as_array(class_ids, "class_ids")
    score_map = create_score_map(scores, kind, guide.shape[:-1], options, class_ids)
    if superpixels is not None:
        if not params.uses_superpixels:
            raise SegcrfError("superpixels= has no effect while theta1 and theta2 are 0. Set one, such as theta2=2.")
        from segcrf.superpixels.label_maps import convert_label_maps  # loads OpenCV

        superpixels = convert_label_maps(superpixels, guide.shape[:-1]) if guide.ndim == 3 else None
    windows = partial(refine_windows, guide, score_map, params, spacing, jobs, superpixels)
    return assemble_result((*guide.shape[:-1], score_map.class_count), windows, input_bytes=score_map.resident_bytes)


def _is_volume(image_shape: Sequence[int], score_shape: Sequence[int], spacing: Sequence[float] | None) -> bool:
    if spacing is not None:
        return len(spacing) == 3
    if len(image_shape) == 3 and len(score_shape) == 4 and 1 not in score_shape:
        return tuple(image_shape) in (score_shape[1:], score_shape[:-1])
    return len(image_shape) == 4


def _is_black_and_white(labels: np.ndarray) -> bool:
    """Return whether `labels`, of any shape, contain 255 and no other value but 0."""
    return bool(labels.max() == 255 and np.isin(labels, (0, 255)).all())

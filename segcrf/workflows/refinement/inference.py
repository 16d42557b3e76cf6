"""Build `refine`'s energy and run inference on it. A large image is refined in overlapping windows."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from segcrf.crf.energy import Energy, convert_to_scores
from segcrf.crf.inputs import Superpixels, TermInputs
from segcrf.crf.terms import build_terms
from segcrf.imaging.tiling import split_into_windows
from segcrf.io.scores import ScoreMap
from segcrf.model.result import ProbabilityWindows
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.thread_group import open_thread_group
from segcrf.workflows.refinement.params import Params

_MIN_PIXELS_PER_THREAD = 100_000

_MAX_WINDOW_VALUE_COUNT = 45_000_000
"""The limit on a window's pixels × (classes + `_FILTER_VALUE_COUNT`). Each value takes up to about 16 bytes."""

_FILTER_VALUE_COUNT = 10
_MAX_CONCURRENT_WINDOWS = 2
"""Further threads share a window, so that memory does not grow with their number."""

_MARGIN_RANGE = 16, 256
"""In pixels. Within it, the margin is the widest kernel's σ."""


def refine_windows(
    guide: np.ndarray,
    score_map: ScoreMap,
    params: Params,
    spacing: Sequence[float] | None = None,
    jobs: int = 1,
    label_maps: np.ndarray | None = None,
) -> ProbabilityWindows:
    """Yield the marginals of a prepared `guide` (..., B). `label_maps`, int32 (K, H, W), are the user's superpixels."""
    shape = guide.shape[:-1]
    check_spacing(spacing, shape)
    max_pixel_count = _MAX_WINDOW_VALUE_COUNT // (score_map.class_count + _FILTER_VALUE_COUNT)
    windows = split_into_windows(
        shape, max_pixel_count, _compute_margins(params, [1] * len(shape) if spacing is None else spacing)
    )
    concurrent_count = max(1, min(jobs, len(windows), _MAX_CONCURRENT_WINDOWS))

    def refine_window(window: tuple[tuple[slice, ...], tuple[slice, ...]]) -> tuple[tuple[slice, ...], np.ndarray]:
        padded, core = window
        probabilities = score_map.read_probabilities(padded)
        superpixels = None
        if label_maps is not None:
            superpixels = create_superpixels(guide[padded], probabilities, params, label_maps[:, *padded])
        thread_count = jobs // concurrent_count
        marginals = compute_refined_marginals(guide[padded], probabilities, params, spacing, thread_count, superpixels)
        local_core = [
            slice(inner.start - outer.start, inner.stop - outer.start)
            for inner, outer in zip(core, padded, strict=True)
        ]
        return core, marginals[*local_core]

    for batch in itertools.batched(windows, concurrent_count, strict=False):  # bounds the unread results
        yield from map_in_parallel(refine_window, batch, concurrent_count)


def check_spacing(spacing: Sequence[float] | None, shape: tuple[int, ...]) -> None:
    if spacing is not None and (len(spacing) != len(shape) or not all(0 < step < math.inf for step in spacing)):
        raise SegcrfError(f"spacing must have a positive number for each of the {len(shape)} axes, got {spacing}.")


def _compute_margins(params: Params, spacing: Sequence[float]) -> list[int]:
    reach = max(
        params.appearance_sigma * (params.appearance > 0),
        3 * params.smoothness_sigma * (params.smoothness > 0),
        2 * params.superpixel_size * params.uses_superpixels,
    )
    low, high = _MARGIN_RANGE
    return [min(max(math.ceil(reach / step), low), high) for step in spacing]


def create_superpixels(
    guide: np.ndarray, probabilities: np.ndarray, params: Params, label_maps: np.ndarray | None = None
) -> Superpixels:
    """Pool `probabilities` (H, W, L) over `label_maps` (K, H, W), or else over a segmentation of `guide` (H, W, B)."""
    if guide.ndim != 3:
        raise SegcrfError("The superpixel terms are for images, not volumes. Set theta1 and theta2 to 0.")
    # These load OpenCV.
    from segcrf.superpixels.label_maps import convert_label_maps
    from segcrf.workflows.refinement.superpixels import pool_over_superpixels

    regions = None if label_maps is None else convert_label_maps(label_maps, guide.shape[:-1])
    unary = probabilities.reshape(-1, probabilities.shape[-1])
    return pool_over_superpixels(guide, unary, params.superpixel_size, regions)


def compute_refined_marginals(
    guide: np.ndarray,
    probabilities: np.ndarray,
    params: Params,
    spacing: Sequence[float] | None = None,
    jobs: int = 1,
    superpixels: Superpixels | None = None,
) -> np.ndarray:
    """Return float32 marginals (..., L), from a prepared `guide` (..., B) and float32 `probabilities` (..., L)."""
    shape = guide.shape[:-1]
    unary = probabilities.reshape(-1, probabilities.shape[-1])
    check_spacing(spacing, shape)
    if params.uses_superpixels and superpixels is None:
        superpixels = create_superpixels(guide, probabilities, params)

    weights = params.model_dump() | {
        # A difference in every band counts the same, whatever the number of bands.
        "colour_sigma": params.colour_sigma * math.sqrt(guide.shape[-1] / 3),
        "superpixel": 1,
        "uncertainty": 1,
        "uncertainty_scale": 0.999,
        "preference_coherency": 0,
        "size_exponent": 0,
    }
    inputs = TermInputs(guide, superpixels, 1 if spacing is None else spacing)
    with open_thread_group(max(1, min(jobs, len(unary) // _MIN_PIXELS_PER_THREAD))) as threads:
        if params.temperature == 1:
            energy = Energy(
                unary, build_terms(inputs, weights, threads), unary_is_probabilities=True, skip_converged=True
            )
        else:
            scores = convert_to_scores(unary, params.temperature)
            energy = Energy(scores, build_terms(inputs, weights, threads), overwrite_unary=True, skip_converged=True)
        return energy.infer_marginals(params.iterations, threads).reshape(*shape, -1)

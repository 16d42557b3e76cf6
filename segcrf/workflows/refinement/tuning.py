"""`tune`: fit `refine`'s settings to some labeled images, and evaluate them on the others."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segcrf.crf.inputs import Superpixels
from segcrf.crf.loss import SmoothLoss
from segcrf.crf.search import SearchRange, minimize_loss
from segcrf.evaluation.bootstrap import compute_paired_interval, resample_summary_metrics
from segcrf.evaluation.metrics import SUMMARY_METRICS, compute_confusion_matrix, compute_summary_metrics, format_percent
from segcrf.imaging.tiling import draw_labeled_window
from segcrf.io.score_values import DEFAULT_BACKGROUND, change_background
from segcrf.model.result import Result
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.seeds import create_rng
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.workflows.refinement.inference import compute_refined_marginals
from segcrf.workflows.refinement.params import NO_CRF, Params
from segcrf.workflows.refinement.superpixels import pool_over_superpixels, pool_scores

_HELD_OUT_FRACTION = 0.3
_MAX_TOTAL_PIXELS = 2_500_000
"""The images of the search are cropped to about this many pixels in total."""

_PAIRWISE_RANGES = {
    "appearance": SearchRange(0, 30, 1.5),
    "appearance_sigma": SearchRange(2, 300, 2.5),
    "colour_sigma": SearchRange(3, 100, 2),
    "smoothness": SearchRange(0, 30, 2),
    "temperature": SearchRange(0.1, 20, 1.6),
    "smoothness_sigma": SearchRange(0.5, 20, 3),
}
_SUPERPIXEL_RANGES = {
    "theta2": SearchRange(0, 20, 1.5),
    "theta1": SearchRange(0, 30, 3),
    "coherency": SearchRange(0, 4, 1),
}
_BACKGROUND_RANGE = {"background": SearchRange(0.01, 1, 1.5)}
_BACKGROUND_TRIAL_COUNT = 12
_STRONG_KERNELS = (
    {"smoothness": 3.0, "smoothness_sigma": 1.0, "appearance": 4.0, "appearance_sigma": 67.0, "colour_sigma": 3.0},
    {"smoothness": 3.0, "smoothness_sigma": 3.0, "appearance": 5.0, "appearance_sigma": 50.0, "colour_sigma": 10.0},
)
"""DeepLab's kernels, and wider ones. A local search from the mild defaults rarely reaches them."""

SampleLoader = Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Reads one image's guide (..., B), float32 probabilities (..., L) and uint8 true labels (...).

CAMs are converted with the default `background`.
"""


@dataclass(frozen=True)
class _Sample:
    """The arrays of a `SampleLoader`, with their superpixels if those are computed in advance."""

    guide: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray
    superpixels: Superpixels | None = None

    def infer_marginals(self, params: Params, spacing: Sequence[float] | None) -> np.ndarray:
        """Return float32 (..., L)."""
        probabilities = self.probabilities
        superpixels = self.superpixels
        if params.background is not None:
            probabilities = change_background(probabilities, DEFAULT_BACKGROUND, params.background)
            if superpixels is not None and params.theta1:
                rows = probabilities.reshape(-1, probabilities.shape[-1])
                superpixels = replace(superpixels, scores=pool_scores(rows, superpixels.regions))
        return compute_refined_marginals(self.guide, probabilities, params, spacing, superpixels=superpixels)

    def compute_confusion(self, params: Params, spacing: Sequence[float] | None) -> np.ndarray:
        """Return the confusion matrix (L, L) of the refined labels."""
        marginals = self.infer_marginals(params, spacing)
        return compute_confusion_matrix(self.labels, Result(marginals).labels, marginals.shape[-1])


@limit_library_threads()
def tune_and_check(
    loaders: Sequence[SampleLoader],
    initial: Params,
    metric: str,
    trials: int,
    spacing: Sequence[float] | None,
    jobs: int,
    fixed_keys: Collection[str] = (),
) -> dict[str, Any]:
    """Tune on most of the images, and score the held-out rest before and after. Return what ``tune --json`` prints.

    The settings in `fixed_keys` keep their `initial` values. If refining does not help, the returned settings disable
    the CRF, unless a fixed weight enables it.
    """
    if len(loaders) < 2:
        raise SegcrfError("Tuning needs at least two labeled images: one to tune on, and one to evaluate on.")
    order = create_rng(0, "held out").permutation(len(loaders))
    held_out_count = math.ceil(_HELD_OUT_FRACTION * len(loaders))
    held_out_loaders = [loaders[index] for index in order[:held_out_count]]
    samples = _load_cropped_samples([loaders[index] for index in order[held_out_count:]], initial, jobs)
    fixed_settings = {key: getattr(initial, key) for key in (*fixed_keys, "classes")}
    unrefined, tuned = _search_params(samples, initial, fixed_settings, metric, trials, spacing, jobs)
    del samples

    def compute_confusions(load_sample: SampleLoader) -> list[np.ndarray]:
        sample = _Sample(*load_sample())
        return [sample.compute_confusion(params, spacing) for params in (unrefined, tuned)]

    confusions = np.array(list(map_in_parallel(compute_confusions, held_out_loaders, jobs, "check")))
    before, after = confusions.swapaxes(0, 1)
    metrics_before = _name_metrics(compute_summary_metrics(before.sum(axis=0)))
    metrics_after = _name_metrics(compute_summary_metrics(after.sum(axis=0)))
    intervals = compute_paired_interval(resample_summary_metrics(after), resample_summary_metrics(before))
    crf_helps = metrics_after[metric] > metrics_before[metric]
    fallback = unrefined.model_copy(update=fixed_settings)
    return {
        "metric": metric,
        "tuned_on": len(loaders) - held_out_count,
        "held_out": held_out_count,
        "before": metrics_before,
        "after": metrics_after,
        "interval": _name_metrics(intervals),
        "crf_helps": crf_helps,
        "params": (tuned if crf_helps or fallback.uses_crf else fallback).model_dump(exclude_none=True),
    }


def _name_metrics(values: np.ndarray) -> dict[str, Any]:
    """Key the rows of `values` (3, ...) by the names of the summary metrics."""
    return dict(zip(SUMMARY_METRICS, values.tolist(), strict=True))


def _load_cropped_samples(loaders: Sequence[SampleLoader], params: Params, jobs: int) -> list[_Sample]:
    def load_cropped_sample(index: int) -> _Sample:
        guide, probabilities, labels = loaders[index]()
        area_fraction = _MAX_TOTAL_PIXELS / len(loaders) / labels.size
        window = draw_labeled_window(labels, area_fraction, create_rng(0, "tune", index))
        guide = guide[window].copy()
        probabilities = np.ascontiguousarray(probabilities[window])
        superpixels = None
        if labels.ndim == 2:
            unary = probabilities.reshape(-1, probabilities.shape[-1])
            superpixels = pool_over_superpixels(guide, unary, params.superpixel_size)
        return _Sample(guide, probabilities, labels[window].copy(), superpixels)

    return list(map_in_parallel(load_cropped_sample, range(len(loaders)), jobs, "read"))


def _search_params(
    samples: Sequence[_Sample],
    initial: Params,
    fixed_settings: Mapping[str, Any],
    metric: str,
    trials: int,
    spacing: Sequence[float] | None,
    jobs: int,
) -> tuple[Params, Params]:
    """Return the settings with the best `metric` on `samples`: without a CRF, and with or without one.

    The threshold of CAMs is fitted for both, if `initial` has one.
    """

    def infer_marginals(sample_index: int, settings: Mapping[str, float]) -> np.ndarray:
        return samples[sample_index].infer_marginals(Params.model_validate(settings), spacing)

    def sum_confusions(params: Params) -> np.ndarray:
        return np.sum(
            list(map_in_parallel(lambda sample: sample.compute_confusion(params, spacing), samples, jobs)), axis=0
        )

    def compute_metric(confusion_matrix: np.ndarray) -> float:
        return float(compute_summary_metrics(confusion_matrix)[list(SUMMARY_METRICS).index(metric)])

    loss = SmoothLoss([sample.labels for sample in samples], infer_marginals, jobs, [metric])
    ranges = _PAIRWISE_RANGES | _SUPERPIXEL_RANGES if samples[0].labels.ndim == 2 else _PAIRWISE_RANGES
    unrefined = NO_CRF.model_copy(update={"background": initial.background})
    if initial.background is not None and "background" not in fixed_settings:
        ranges = ranges | _BACKGROUND_RANGE
        unrefined = Params.model_validate(
            minimize_loss(
                loss, len(samples), [unrefined.model_dump()], _BACKGROUND_RANGE, _BACKGROUND_TRIAL_COUNT, "background"
            )
        )
    free_ranges = {key: search_range for key, search_range in ranges.items() if key not in fixed_settings}
    start = initial.model_dump() | {"background": unrefined.background}
    starts = [{**start, **kernels, **fixed_settings} for kernels in ({}, *_STRONG_KERNELS)]
    search_trials = max(trials - len(_STRONG_KERNELS), 1)  # the starts count as trials
    fitted = Params.model_validate(minimize_loss(loss, len(samples), starts, free_ranges, search_trials, "tune"))
    candidates = unrefined.model_copy(update=fixed_settings), fitted
    return unrefined, max(candidates, key=lambda params: compute_metric(sum_confusions(params)))


def format_tuning_result(result: dict[str, Any]) -> str:
    """Format the result of `tune_and_check` as a table."""
    lines = [
        f"Tuned on {result['tuned_on']} image(s). Percent on {result['held_out']} other(s):",
        "",
        f"{'':<20}  before   after   95% interval of the gain",
    ]
    for key, title in SUMMARY_METRICS.items():
        before = format_percent(result["before"][key])
        after = format_percent(result["after"][key])
        low, high = result["interval"][key]
        interval = f"{100 * low:+.1f} to {100 * high:+.1f}" if result["held_out"] > 2 else "(too few images)"
        lines.append(f"{title:<20}  {before:>6}  {after:>6}   {interval}")
    if not result["crf_helps"]:
        if Params(**result["params"]).uses_crf:
            consequence = "The saved settings still refine, because --set fixes a weight above 0."
        else:
            consequence = "The saved settings leave the labels as they are."
        lines += ["", f"No CRF is best: refining did not raise {SUMMARY_METRICS[result['metric']]}. {consequence}"]
    return "\n".join(lines)

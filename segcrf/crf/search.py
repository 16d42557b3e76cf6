"""The optimizer of every weight fit: a deterministic trust-region method that needs no derivatives."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from segcrf.runtime.progress import create_progress_bar

REGULARIZATION = 0.05
"""The strength of the pull towards the initial weights, for one image. It is divided by the number of images."""

_INITIAL_RADIUS = 0.7
_FINAL_RADIUS = 0.03


class SearchRange(NamedTuple):
    """The limits of a weight, and a typical change of it: `step` is a factor, or a difference if `low` ≤ 0.

    `fitted_on` says where a model fits the weight: on scattered pixels of all images, on crops,
    or on both in turn. A term that links neighboring pixels needs crops.
    """

    low: float
    high: float
    step: float
    fitted_on: Literal["points", "crops", "both"] = "crops"

    def add_steps(self, value: float, step_count: float) -> float:
        moved = value + step_count * self.step if self.low <= 0 else value * self.step**step_count
        return min(max(moved, self.low), self.high)

    def count_steps(self, start: float, end: float) -> float:
        return (end - start) / self.step if self.low <= 0 else math.log(end / start, self.step)


def minimize_loss(
    compute_loss: Callable[[Mapping[str, float]], float],
    image_count: int,
    starts: Sequence[Mapping[str, float]],
    ranges: Mapping[str, SearchRange],
    max_evaluations: int,
    title: str,
) -> Mapping[str, float]:
    """Return the weights with the lowest loss, after about `max_evaluations` changes to the best of `starts`.

    Only the keys of `ranges` change. Moving n steps from the start costs a fraction of the loss that grows as n², and
    shrinks with the `image_count` behind the loss.
    COBYQA fits a quadratic model to the values that it has seen, so it relies on the loss being smooth.
    """
    from scipy.optimize import minimize  # slow to import, and every stage imports this module

    if not (max_evaluations and ranges):
        return starts[0]
    regularization = REGULARIZATION / image_count
    start_losses = [compute_loss(weights) for weights in starts]
    best_loss = start_loss = min(start_losses)
    best = start = starts[start_losses.index(start_loss)]
    origin = {key: limits.add_steps(start[key], 0) for key, limits in ranges.items()}

    def compute_relative_loss(step_counts: np.ndarray) -> float:
        nonlocal best, best_loss
        progress_bar.update()
        moves = zip(ranges.items(), step_counts.tolist(), strict=True)
        weights = {**start, **{key: limits.add_steps(origin[key], count) for (key, limits), count in moves}}
        loss = start_loss if weights == start else compute_loss(weights)
        loss += start_loss * regularization * float(step_counts @ step_counts)
        if loss < best_loss:
            best = weights
            best_loss = loss
        return loss / start_loss

    if start_loss > 0:
        bounds = [
            (limits.count_steps(origin[key], limits.low), limits.count_steps(origin[key], limits.high))
            for key, limits in ranges.items()
        ]
        options = {"maxfev": max_evaluations, "initial_tr_radius": _INITIAL_RADIUS, "final_tr_radius": _FINAL_RADIUS}
        with create_progress_bar(title, max_evaluations, " trials") as progress_bar:
            minimize(compute_relative_loss, np.zeros(len(ranges)), method="COBYQA", bounds=bounds, options=options)
    return best

"""The methods of the paper's Table 1, and the ablations of its own method."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from segcrf.baselines.methods import infer_kohli, infer_ladicky, infer_shotton, infer_vineet
from segcrf.crf.inference import compute_unary_scores, infer_marginals
from segcrf.crf.inputs import CrfInputs
from segcrf.crf.search import SearchRange
from segcrf.crf.terms import TERMS
from segcrf.crf.terms.definition import Weights
from segcrf.crf.weights import get_search_ranges
from segcrf.imaging.class_maps import softmax
from segcrf.runtime.errors import SegcrfError, format_list


@dataclass(frozen=True)
class InferenceOptions:
    """What the methods need beside their weights. `label_costs` (L, L) are the co-occurrence costs."""

    iterations: int
    label_costs: np.ndarray


@dataclass(frozen=True)
class BaselineMethod:
    """`infer_marginals` returns float32 (..., L). Only the weights in `search_ranges` are tuned."""

    title: str
    solver: str
    infer_marginals: Callable[[CrfInputs, Weights, InferenceOptions], np.ndarray]
    search_ranges: dict[str, SearchRange]
    fixed_weights: dict[str, float] = field(default_factory=dict)

    @property
    def uses_coherency(self) -> bool:
        return bool({"coherency", "preference_coherency"} & self.search_ranges.keys())


def _infer_by_mean_field(inputs: CrfInputs, weights: Weights, options: InferenceOptions) -> np.ndarray:
    return infer_marginals(inputs, weights, options.iterations)


def _define_ablation(title: str, **fixed_weights: float) -> BaselineMethod:
    disabled_terms = [term for term in TERMS.values() if fixed_weights.get(term.strength.key) == 0]
    unused_keys = {*fixed_weights, *(weight.key for term in disabled_terms for weight in term.weights)}
    ranges = {key: search_range for key, search_range in get_search_ranges().items() if key not in unused_keys}
    return BaselineMethod(title, "mean-field", _infer_by_mean_field, ranges, fixed_weights)


_NO_SUPERPIXEL_TERMS = {"theta1": 0.0, "theta2": 0.0}
_DENSE_CRF = _define_ablation("Krähenbühl and Koltun", **_NO_SUPERPIXEL_TERMS)
_PRIOR_RANGES = {"prior": get_search_ranges()["prior"]}
_GRID_RANGES = {"grid_contrast": SearchRange(0.1, 100, 2.5), "grid_base": SearchRange(0.02, 50, 3)}
_HIGHER_ORDER_RANGES = {"cliques": SearchRange(0.001, 20, 2.5), "cooccurrence": SearchRange(0.01, 100, 3)}
_ROBUST_RANGES = {"cliques": _HIGHER_ORDER_RANGES["cliques"], "truncation": SearchRange(0.05, 0.49, 1.6)}
_GRAPH_CUTS = "α-expansion, scipy's Dinic max-flow"

BASELINE_METHODS = {
    "unary": BaselineMethod(
        "Unary",
        "argmax",
        lambda inputs, weights, _: softmax(compute_unary_scores(inputs, weights)),
        _PRIOR_RANGES,
        _NO_SUPERPIXEL_TERMS,
    ),
    "shotton": BaselineMethod(
        "Shotton et al.",
        _GRAPH_CUTS,
        lambda inputs, weights, _: infer_shotton(inputs, weights),
        _PRIOR_RANGES | _GRID_RANGES,
        _NO_SUPERPIXEL_TERMS,
    ),
    "kohli": BaselineMethod(
        "Kohli et al.",
        _GRAPH_CUTS,
        lambda inputs, weights, _: infer_kohli(inputs, weights),
        _PRIOR_RANGES | _GRID_RANGES | _ROBUST_RANGES,
        _NO_SUPERPIXEL_TERMS,
    ),
    "ladicky": BaselineMethod(
        "Ladický et al.",
        _GRAPH_CUTS,
        lambda inputs, weights, options: infer_ladicky(inputs, weights, options.label_costs),
        _PRIOR_RANGES
        | _HIGHER_ORDER_RANGES
        | _GRID_RANGES
        | _ROBUST_RANGES
        | {"clique_edges": SearchRange(0.01, 100, 3)},
        _NO_SUPERPIXEL_TERMS,
    ),
    "dense": _DENSE_CRF,
    "vineet": BaselineMethod(
        "Vineet et al.",
        "mean-field",
        lambda inputs, weights, options: infer_vineet(inputs, weights, options.label_costs, options.iterations),
        _HIGHER_ORDER_RANGES | _DENSE_CRF.search_ranges,
        _NO_SUPERPIXEL_TERMS,
    ),
    "baek": _define_ablation("Baek et al."),
    "no-coherency": _define_ablation("without coherency", coherency=0, preference_coherency=0),
    "no-uncertainty": _define_ablation("without uncertainty", uncertainty=0),
    "no-models": _define_ablation("without both", coherency=0, preference_coherency=0, uncertainty=0),
    "no-theta1": _define_ablation("θ1 = 0", theta1=0),
    "no-theta2": _define_ablation("θ2 = 0", theta2=0),
}
REFERENCE_METHODS = ("dense", "baek")
"""`compare` reports every other method's difference from these."""


def parse_method_names(text: str | None) -> list[str]:
    """Return the methods in a comma-separated list, or all of them, in the table's order."""
    requested = {name.strip() for name in text.split(",")} if text else set(BASELINE_METHODS)
    if unknown := requested - set(BASELINE_METHODS):
        raise SegcrfError(
            f"There is no method {format_list(sorted(unknown))}. Choose from {', '.join(BASELINE_METHODS)}."
        )
    return [name for name in BASELINE_METHODS if name in requested]

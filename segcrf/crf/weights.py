"""All weights of a trained model: those of its unary, and those of each term."""

from collections.abc import Container, Iterable

from segcrf.crf.search import SearchRange
from segcrf.crf.terms import TERMS
from segcrf.crf.terms.definition import Weight, Weights
from segcrf.runtime.errors import SegcrfError, format_list

_BASE_WEIGHTS = (
    # w0 of Eq. 17.
    Weight("unary", 0.6),
    # The exponent of the class frequencies. It undoes part of the recognizer's class balancing.
    Weight("prior", 0.0, SearchRange(-3, 3, step=0.4, fitted_on="points"), bounds=(-1000, 1000)),
    # The exponent of the final marginals. Mean-field is overconfident, so it is below 1. It changes no label.
    Weight("calibration", 0.4, bounds=(0.01, 1000)),
    # In pixels. A smaller connected component joins its surroundings after inference.
    Weight("min_object_size", 0.0),
)


def _list_weights(term_names: Iterable[str]) -> list[Weight]:
    return [*_BASE_WEIGHTS, *(weight for name in term_names for weight in TERMS[name].weights)]


def get_initial_weights(**overrides: float) -> dict[str, float]:
    return {weight.key: weight.initial for weight in _list_weights(TERMS)} | overrides


def get_search_ranges() -> dict[str, SearchRange]:
    """Return the range of each weight that `fit-weights` varies."""
    return {weight.key: weight.search for weight in _list_weights(TERMS) if weight.search is not None}


def apply_alternatives(weights: Weights, keys: Container[str]) -> Weights:
    """Return `weights`, with its `Weight.alternative` for each of the `keys` that has one."""
    selected = [weight for weight in _list_weights(TERMS) if weight.key in keys]
    return {**weights, **{weight.key: weight.alternative for weight in selected if weight.alternative is not None}}


def list_crop_strengths() -> list[str]:
    """Return the key of each term's strength that cannot be fitted on scattered pixels."""
    strengths = [term.strength for term in TERMS.values()]
    return [weight.key for weight in strengths if weight.search is None or weight.search.fitted_on == "crops"]


def validate_weights(weights: Weights, term_names: list[str]) -> None:
    """Raise an error unless `weights` has exactly the keys of these terms, each within its bounds."""
    if unknown_terms := [name for name in term_names if name not in TERMS]:
        raise SegcrfError(f"this version has no CRF term {format_list(unknown_terms)}")
    expected = {weight.key: weight.bounds for weight in _list_weights(term_names)}
    if mismatched_keys := expected.keys() ^ weights.keys():
        raise SegcrfError(f"missing or unknown weights: {format_list(sorted(mismatched_keys))}")
    for key, (low, high) in expected.items():
        if not low <= weights[key] <= high:
            raise SegcrfError(f"the weight {key} must be from {low} to {high}, got {weights[key]}")

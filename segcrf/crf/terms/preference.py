"""Eq. 14, first part: a pixel prefers the labels of its superpixels, weighted by both models (Eq. 5 and 6)."""

from segcrf.crf.coherency import MAX_COHERENCY_EXPONENT
from segcrf.crf.energy import BiasTerm
from segcrf.crf.higher_order import compute_preference_costs, compute_uncertainty
from segcrf.crf.inputs import TermInputs
from segcrf.crf.search import SearchRange
from segcrf.crf.terms.definition import TermDefinition, Weight, Weights
from segcrf.imaging.class_maps import softmax
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup

_REFERENCE_SIZE = 2000
"""A superpixel of this many pixels has the weight 1, whatever `size_exponent` is."""


def build_preference_term(inputs: TermInputs, weights: Weights, _threads: ThreadGroup = SINGLE_THREAD) -> BiasTerm:
    superpixels = inputs.get_superpixels()
    probabilities = softmax(weights["superpixel"] * superpixels.scores)
    uncertainty = compute_uncertainty(probabilities, weights["uncertainty"], weights["uncertainty_scale"])
    # Every label costs at least 1, and a cost that all labels share has no effect.
    costs = compute_preference_costs(probabilities, uncertainty) - 1
    if weights["size_exponent"] != 0:
        costs *= (superpixels.sizes[:, None] / _REFERENCE_SIZE) ** weights["size_exponent"]
    coherency = superpixels.raise_coherency(weights["preference_coherency"])
    return BiasTerm(-weights["theta1"] * costs, superpixels.flat_regions, coherency)


DEFINITION = TermDefinition(
    build_preference_term,
    strength=Weight("theta1", 20.0, SearchRange(0, 200, step=10, fitted_on="points")),
    parameters=(
        # Scales a superpixel's scores to log-probabilities.
        Weight("superpixel", 1.2, SearchRange(0.05, 20, step=1.5, fitted_on="points")),
        # The exponent of M_unc. 0 disables the uncertainty model.
        Weight("uncertainty", 0.15, SearchRange(0, 2, step=0.2, fitted_on="points"), alternative=0.45),
        # The largest M_unc. Far below the pole at 1, Eq. 15 is nearly linear in the log-probabilities.
        Weight("uncertainty_scale", 0.25, bounds=(0, 0.999)),
        # The exponent of N_c M_coh in this term. 0 disables the coherency model.
        Weight(
            "preference_coherency",
            1.0,
            SearchRange(0.01, MAX_COHERENCY_EXPONENT, step=1.7, fitted_on="points"),
            bounds=(0, MAX_COHERENCY_EXPONENT),
        ),
        # The exponent of N_c. A larger superpixel is recognized from more evidence.
        Weight("size_exponent", 0.0, SearchRange(0, 1, step=0.2, fitted_on="points"), bounds=(0, 1), alternative=0.25),
    ),
)

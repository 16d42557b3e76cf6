"""Eq. 14, second part: a superpixel's pixels prefer the same label, weighted by the coherency model (Eq. 5)."""

from segcrf.crf.coherency import MAX_COHERENCY_EXPONENT
from segcrf.crf.higher_order import AgreementFilter
from segcrf.crf.inputs import TermInputs
from segcrf.crf.mean_field import PottsTerm
from segcrf.crf.search import SearchRange
from segcrf.crf.terms.definition import TermDefinition, Weight, Weights
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup


def build_agreement_term(inputs: TermInputs, weights: Weights, threads: ThreadGroup = SINGLE_THREAD) -> PottsTerm:
    superpixels = inputs.get_superpixels()
    coherency = superpixels.raise_coherency(weights["coherency"])
    return PottsTerm(AgreementFilter(superpixels.flat_regions, coherency, threads), weights["theta2"])


DEFINITION = TermDefinition(
    build_agreement_term,
    strength=Weight("theta2", 1.0, SearchRange(0, 12, step=1.5, fitted_on="both")),
    # The exponent of N_c M_coh; 0 disables the coherency model.
    parameters=(
        Weight(
            "coherency",
            1.0,
            SearchRange(0.01, MAX_COHERENCY_EXPONENT, step=1.7, fitted_on="points"),
            bounds=(0, MAX_COHERENCY_EXPONENT),
        ),
    ),
)

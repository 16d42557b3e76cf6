"""The terms of the energy. To add one, write a file like `smoothness.py` and enter it in `TERMS`."""

from segcrf.crf.energy import Term
from segcrf.crf.inputs import TermInputs
from segcrf.crf.terms import agreement, appearance, depth, preference, smoothness
from segcrf.crf.terms.definition import TermDefinition, Weights
from segcrf.runtime.thread_group import SINGLE_THREAD, ThreadGroup

TERMS: dict[str, TermDefinition] = {
    "smoothness": smoothness.DEFINITION,  # Eq. 10, first kernel
    "appearance": appearance.DEFINITION,  # Eq. 10, second kernel
    "preference": preference.DEFINITION,  # Eq. 14, first part: the uncertainty model
    "agreement": agreement.DEFINITION,  # Eq. 14, second part: the coherency model
    "depth": depth.DEFINITION,  # Eq. 10, first kernel, between the slices of a volume
}
"""Models store these names."""


def list_term_names(weights: Weights) -> list[str]:
    """Return the terms that `weights` has a strength for. A model that is older than a term has none."""
    return [name for name, definition in TERMS.items() if definition.strength.key in weights]


def build_terms(inputs: TermInputs, weights: Weights, threads: ThreadGroup = SINGLE_THREAD) -> list[Term]:
    """Build each applicable term whose strength in `weights` is not 0."""
    definitions = [TERMS[name] for name in list_term_names(weights)]
    enabled = [term for term in definitions if weights[term.strength.key] != 0 and term.is_applicable(inputs)]
    return [term.build(inputs, weights, threads) for term in enabled]

"""Eq. 10, first kernel: nearby pixels prefer the same label."""

import numpy as np

from segcrf.crf.inputs import TermInputs
from segcrf.crf.mean_field import PottsTerm
from segcrf.crf.pairwise import build_smoothness_filter
from segcrf.crf.search import SearchRange
from segcrf.crf.terms.definition import TermDefinition, Weight, Weights
from segcrf.runtime.thread_group import ThreadGroup


def build_smoothness_term(inputs: TermInputs, weights: Weights, threads: ThreadGroup) -> PottsTerm:
    sigma = np.divide(weights["smoothness_sigma"], inputs.spacing)
    return PottsTerm(build_smoothness_filter(inputs.pixels.shape[:-1], sigma, threads), weights["smoothness"])


DEFINITION = TermDefinition(
    build_smoothness_term,
    strength=Weight("smoothness", 2.0, SearchRange(0, 12, step=1.5)),
    parameters=(Weight("smoothness_sigma", 3.0, bounds=(0.1, 1000)),),
)

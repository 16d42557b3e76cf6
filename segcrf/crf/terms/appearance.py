"""Eq. 10, second kernel: nearby pixels of similar color prefer the same label."""

import numpy as np

from segcrf.crf.inputs import TermInputs
from segcrf.crf.mean_field import PottsTerm
from segcrf.crf.pairwise import build_appearance_filter
from segcrf.crf.search import SearchRange
from segcrf.crf.terms.definition import TermDefinition, Weight, Weights
from segcrf.runtime.thread_group import ThreadGroup


def build_appearance_term(inputs: TermInputs, weights: Weights, threads: ThreadGroup) -> PottsTerm:
    spatial_sigma = np.divide(weights["appearance_sigma"], inputs.spacing)
    bilateral_filter = build_appearance_filter(inputs.pixels, spatial_sigma, weights["colour_sigma"], threads)
    return PottsTerm(bilateral_filter, weights["appearance"])


DEFINITION = TermDefinition(
    build_appearance_term,
    strength=Weight("appearance", 1.5, SearchRange(0, 12, step=1.5)),
    # Superpixels already join nearby pixels of similar color. The alternative joins distant ones of nearly equal color.
    parameters=(
        Weight("appearance_sigma", 40.0, SearchRange(8, 120, step=2), bounds=(0.1, 1000), alternative=100.0),
        Weight("colour_sigma", 12.0, SearchRange(4, 30, step=1.7), bounds=(0.1, 1000), alternative=6.0),
    ),
)

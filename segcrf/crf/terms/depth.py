"""A voxel prefers the labels of the voxels above and below it: the smoothness kernel of Eq. 10 along Z.

The other slices send one message, from their recognizer's probabilities, so a volume is still inferred slice by slice.
"""

import numpy as np

from segcrf.crf.energy import BiasTerm
from segcrf.crf.inputs import TermInputs
from segcrf.crf.search import SearchRange
from segcrf.crf.terms.definition import TermDefinition, Weight, Weights
from segcrf.runtime.thread_group import ThreadGroup


def build_depth_term(inputs: TermInputs, weights: Weights, _threads: ThreadGroup) -> BiasTerm:
    assert inputs.neighbor_probabilities is not None
    scores = inputs.neighbor_probabilities.reshape(-1, inputs.neighbor_probabilities.shape[-1])
    pixels = np.arange(len(scores), dtype=np.uint32)[None]  # each pixel is its own region
    return BiasTerm(scores, pixels, np.full(pixels.shape, weights["depth"], np.float32))


DEFINITION = TermDefinition(
    build_depth_term,
    strength=Weight("depth", 3.0, SearchRange(0, 20, step=3, fitted_on="both")),
    is_applicable=lambda inputs: inputs.neighbor_probabilities is not None,
)

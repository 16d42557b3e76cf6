"""A trained model's energy and marginals, from its recognizer's output and its weights."""

from functools import partial

import numpy as np

from segcrf.crf.energy import Energy
from segcrf.crf.inputs import CrfInputs
from segcrf.crf.terms import build_terms
from segcrf.crf.terms.definition import Weights
from segcrf.imaging.class_maps import apply_in_place, apply_power


def compute_unary_scores(inputs: CrfInputs, weights: Weights) -> np.ndarray:
    """Return -ψ_i of Eq. 9 at every pixel, float32 (H × W, L)."""
    grid_scores = np.float32(weights["unary"]) * inputs.grid_scores + np.float32(weights["prior"]) * inputs.log_prior
    return inputs.interpolate_grid(grid_scores).reshape(-1, inputs.class_count)


def build_energy(inputs: CrfInputs, weights: Weights) -> Energy:
    """Return the energy of Eq. 2."""
    return Energy(compute_unary_scores(inputs, weights), build_terms(inputs.term_inputs, weights), overwrite_unary=True)


def infer_marginals(inputs: CrfInputs, weights: Weights, iterations: int) -> np.ndarray:
    """Return Q of Eq. 8, float32 (H, W, L)."""
    return build_energy(inputs, weights).infer_marginals(iterations).reshape(*inputs.pixels.shape[:2], -1)


def calibrate_marginals(marginals: np.ndarray, weights: Weights) -> np.ndarray:
    """Raise `marginals`, float32 (H, W, L), to the calibration exponent and normalize them, in place."""
    return apply_in_place(partial(apply_power, power=weights["calibration"]), marginals)

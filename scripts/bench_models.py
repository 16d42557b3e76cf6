"""Measure the coherency and uncertainty models on a run's out-of-fold scores, and bound their gain with oracles.

The oracle coherency knows which pixels have their superpixel's dominant label. The oracle uncertainty knows which
superpixels are recognized as that label. Each variant has its own fitted weights, and no pairwise kernels.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from segcrf.crf.coherency import find_dominant_labels
from segcrf.crf.fitting import ValidationSample, ValidationSet, fit_energy_weights, sample_pixels
from segcrf.crf.higher_order import compute_uncertainty
from segcrf.crf.inference import infer_marginals
from segcrf.crf.inputs import CrfInputs
from segcrf.crf.loss import select_evenly
from segcrf.crf.weights import get_search_ranges
from segcrf.evaluation.metrics import compute_confusion_matrix, compute_summary_metrics, format_percent
from segcrf.imaging.class_maps import softmax
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.stages.fit_weights import load_model
from segcrf.stages.run import Run
from segcrf.stages.setup import open_run
from segcrf.stages.stored_features import StoredTileFeatures
from segcrf.stages.train_boost import get_trainer
from segcrf.stages.validation_samples import get_held_out_models

POINTS_PER_IMAGE = 1000
VARIANTS = {
    "Neither model": ("learned", {"coherency": 0, "preference_coherency": 0, "uncertainty": 0}),
    "Both models": ("learned", {}),
    "Oracle coherency": ("oracle coherency", {}),
    "Oracle uncertainty": ("oracle uncertainty", {}),
}
"""The inputs of each variant, and the weights that it fixes."""


def add_oracles(inputs: CrfInputs, labels: np.ndarray) -> dict[str, CrfInputs]:
    """Return a tile's `inputs` as they are, and with each oracle, given its uint8 `labels` (H, W)."""
    superpixels = inputs.superpixels
    all_labels = np.broadcast_to(labels, superpixels.regions.shape)
    dominant = find_dominant_labels(superpixels.regions, len(superpixels.scores), all_labels, all_labels != UNLABELED)
    is_minority = (dominant[superpixels.regions] != labels) & (labels != UNLABELED)
    coherency = np.where(is_minority, np.float32(0.1), np.float32(1))
    scores = superpixels.scores * (superpixels.scores.argmax(axis=1) == dominant)[:, None]  # else uniform
    return {
        "learned": inputs,
        "oracle coherency": replace(inputs, superpixels=replace(superpixels, coherency=coherency)),
        "oracle uncertainty": replace(inputs, superpixels=replace(superpixels, scores=scores)),
    }


def collect_points(run: Run) -> dict[str, list[ValidationSample]]:
    """Return scattered labeled pixels of each held-out image's first tile, for each kind of inputs."""
    plan = run.final_plan
    samples: dict[str, list[ValidationSample]] = {}
    for item, model in get_held_out_models(plan, load_model(plan)).items():
        tile_index, tile_image, labels = next(run.iterate_labeled_tiles(item))
        inputs = model.compute_crf_inputs(StoredTileFeatures(plan, item).read_tile(tile_index, tile_image))
        pixels = select_evenly((labels.ravel() != UNLABELED) * POINTS_PER_IMAGE / labels.size)
        ys, xs = np.divmod(pixels[:, None], labels.shape[1])
        if len(pixels):
            for name, variant in add_oracles(inputs, labels).items():
                samples.setdefault(name, []).append(sample_pixels(variant, labels, ys, xs, 1))
    return samples


def print_aucs(samples: dict[str, list[ValidationSample]]) -> None:
    coherency, is_dominant, entropy, is_misrecognized = [], [], [], []
    for learned, coherent, certain in zip(*samples.values(), strict=True):
        superpixels = learned.inputs.superpixels
        regions = superpixels.regions.ravel()
        coherency.append(superpixels.coherency.ravel())
        is_dominant.append(coherent.inputs.superpixels.coherency.ravel() == 1)
        entropy.append(compute_uncertainty(softmax(superpixels.scores))[regions])
        is_misrecognized.append(~certain.inputs.superpixels.scores.any(axis=1)[regions])
    for title, truth, scores in (("coherency", is_dominant, coherency), ("uncertainty", is_misrecognized, entropy)):
        print(f"AUC of {title}: {roc_auc_score(np.concatenate(truth), np.concatenate(scores)):.2f}")


def score_variant(run: Run, points: list[ValidationSample], fixed_weights: dict[str, float]) -> np.ndarray:
    """Fit the weights on `points`, and return the three summary metrics there, (3,)."""
    fixed_weights = fixed_weights | {"smoothness": 0, "appearance": 0}
    ranges = {
        key: limits._replace(fitted_on="points")
        for key, limits in get_search_ranges().items()
        if limits.fitted_on != "crops" and key not in fixed_weights
    }
    infer = partial(infer_marginals, iterations=run.config.crf.iterations)
    initial = get_trainer(run).initial_weights | fixed_weights
    weights = fit_energy_weights(ValidationSet(points, points), initial, ranges, infer, run.config, run.jobs, "fit")
    matrices = [
        compute_confusion_matrix(
            sample.labels, infer(sample.inputs, weights).argmax(axis=-1).astype(np.uint8), sample.inputs.class_count
        )
        for sample in points
    ]
    return compute_summary_metrics(np.sum(matrices, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    opened_run = open_run(parser.parse_args().run, read_only=True)
    with limit_library_threads():
        points_by_inputs = collect_points(opened_run)
        print_aucs(points_by_inputs)
        for variant_title, (inputs_name, fixed) in VARIANTS.items():
            metrics = score_variant(opened_run, points_by_inputs[inputs_name], fixed)
            print(f"{variant_title}: {' / '.join(map(format_percent, metrics))}", flush=True)

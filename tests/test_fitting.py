"""The smooth loss, its optimizer, and the held-out scores that weights are fitted on."""

import shutil

import numpy as np
import pytest
from scipy.special import softmax

import segcrf
from segcrf.crf.fitting import batch_points
from segcrf.crf.inference import infer_marginals
from segcrf.crf.loss import SmoothLoss, select_evenly
from segcrf.crf.search import SearchRange, minimize_loss
from segcrf.evaluation.metrics import SUMMARY_METRICS, compute_confusion_matrix, compute_summary_metrics
from segcrf.stages.fit_weights import load_model, plan_model
from segcrf.stages.setup import open_run
from segcrf.stages.train_boost import get_trainer
from segcrf.stages.validation_samples import collect_validation_set

IMAGE_COUNT = 40
RANGES = {"mix": SearchRange(0, 5, step=0.5), "scale": SearchRange(0.1, 10, step=2)}


def create_mixing_loss(noise=0.0, requested_weights=None):
    """Return a loss on two independent estimates of the labels, whose best mix has the ratio 1 to 0.25."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(IMAGE_COUNT, 2000), dtype=np.uint8)
    first, second = (np.eye(3)[labels] + rng.normal(0, sigma, (*labels.shape, 3)) for sigma in (1, 2))
    first += np.random.default_rng(1).normal(0, noise, first.shape)

    def infer_marginals(index, weights):
        if requested_weights is not None and index == 0:
            requested_weights.append(weights)
        return softmax(weights["scale"] * (first[index] + weights["mix"] * second[index]), axis=1).astype(np.float32)

    return SmoothLoss(list(labels), infer_marginals, jobs=1, metrics=SUMMARY_METRICS)


def test_the_fit_finds_the_optimum_within_its_budget_and_ignores_rounding():
    requested_weights = []
    start = {"mix": 2.0, "scale": 1.0}
    fitted = minimize_loss(
        create_mixing_loss(0, requested_weights), IMAGE_COUNT, [start], {"mix": RANGES["mix"]}, 15, "fit"
    )
    assert fitted["mix"] == pytest.approx(0.25, abs=0.15)
    assert len(requested_weights) <= 16
    perturbed = minimize_loss(create_mixing_loss(1e-4), IMAGE_COUNT, [start], {"mix": RANGES["mix"]}, 15, "fit")
    assert perturbed["mix"] == pytest.approx(fitted["mix"], abs=0.02)


def test_the_loss_does_not_reward_confidence():
    loss = create_mixing_loss()
    assert loss({"mix": 0.3, "scale": 3}) == pytest.approx(loss({"mix": 0.3, "scale": 1}), rel=1e-3)


def test_the_fit_starts_from_the_best_start_and_never_returns_worse():
    starts = [{"mix": 5.0, "scale": 1.0}, {"mix": 0.25, "scale": 1.0}]
    loss = create_mixing_loss()
    assert loss(minimize_loss(loss, IMAGE_COUNT, starts, RANGES, 2, "fit")) <= loss(starts[1])
    assert minimize_loss(loss, IMAGE_COUNT, starts, RANGES, 0, "fit") == starts[0]


@pytest.mark.parametrize("metric_index", range(3))
def test_the_loss_of_confident_marginals_is_one_minus_the_metric(metric_index):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 900_000, p=[0.9, 0.09, 0.01]).astype(np.uint8)  # more pixels than the loss samples
    predicted = np.where(rng.random(len(labels)) < 0.03, np.uint8(2), labels)
    marginals = np.eye(3, dtype=np.float32)[predicted]
    loss = SmoothLoss([labels], lambda index, weights: marginals, 1, [list(SUMMARY_METRICS)[metric_index]])
    expected = compute_summary_metrics(compute_confusion_matrix(labels, predicted, 3))[metric_index]
    assert 1 - loss({}) == pytest.approx(expected, abs=0.01)


def test_even_selection_keeps_each_pixel_at_its_rate():
    rates = np.repeat([0.01, 0, 1], 10_000)
    np.testing.assert_allclose(np.bincount(select_evenly(rates) // 10_000), [100, 0, 10_000], atol=2)


def test_textonboost_members_hold_out_every_image_and_share_the_rounds(paper_run):
    run = open_run(paper_run)
    held_out = [item for items in run.final_plan.held_out_items for item in items]
    assert set(held_out) == set(run.final_plan.training_items)
    members = get_trainer(run).load_members(run.final_plan)
    model_stumps = load_model(run.final_plan).recognizer.pixels
    assert [4 * len(member.pixels.gains) for member in members] == [len(model_stumps.gains)] * 4


def test_batched_points_have_the_marginals_of_the_separate_images(default_run):
    plan = open_run(default_run, read_only=True).final_plan
    model = load_model(plan)
    points = collect_validation_set(plan, model).points
    weights = {**model.weights, "smoothness": 0, "appearance": 0, "theta1": 10, "theta2": 3, "size_exponent": 0.5}
    batches = batch_points(points)
    assert len(batches) < len(points)
    expected, actual = (
        np.concatenate([infer_marginals(sample.inputs, weights, 2) for sample in samples])
        for samples in (points, batches)
    )
    assert np.abs(actual - expected).mean() < 1e-3
    assert np.array_equal(*(np.concatenate([sample.labels for sample in samples]) for samples in (points, batches)))


def test_refitting_the_same_scores_with_another_seed_gives_the_same_weights(default_run, tmp_path):
    run = open_run(shutil.copytree(default_run, tmp_path / "run"), jobs=1)
    task = plan_model(run.final_plan)  # planning fixes the recognizer, its members' images and the fingerprints
    run.config = run.config.model_copy(update={"seed": 7})
    assert task.compute()["weights"] == pytest.approx(segcrf.load(default_run).weights)

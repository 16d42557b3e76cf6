import json

import numpy as np
from scipy.sparse import csr_array
from support import read_pixels

import segcrf
from segcrf.baselines.methods import PnPottsTerm
from segcrf.baselines.table import BASELINE_METHODS
from segcrf.evaluation.bootstrap import compute_paired_interval, resample_summary_metrics


def test_pn_potts_message_is_the_product_over_the_other_pixels():
    rng = np.random.default_rng(0)
    marginals = rng.dirichlet([1, 1], 5)
    rewards = rng.random((3, 2))
    is_member = rng.random((5, 3)) < 0.6
    expected = [
        sum(
            rewards[c] * marginals[is_member[:, c] & (np.arange(5) != i)].prod(axis=0)
            for c in range(3)
            if is_member[i, c]
        )
        + np.zeros(2)
        for i in range(5)
    ]
    np.testing.assert_allclose(
        PnPottsTerm(csr_array(is_member.astype(float)), rewards).compute_message(marginals), expected
    )


def test_the_interval_is_paired_over_images():
    correct_counts = np.random.default_rng(0).integers(50, 95, 40)

    def resample_metrics(counts):
        return resample_summary_metrics(np.array([[[n, 100 - n], [100 - n, n]] for n in counts]))

    np.testing.assert_allclose(
        compute_paired_interval(resample_metrics(correct_counts + 1), resample_metrics(correct_counts))[0], 0.01
    )
    low, high = compute_paired_interval(resample_metrics(correct_counts[::-1]), resample_metrics(correct_counts))[0]
    assert low < 0 < high


def test_compare_scores_every_method_and_resumes(cli, run):
    table = cli.get_json("compare", run)
    methods = table["methods"]
    metrics = json.loads((run / "metrics.json").read_text())
    assert list(methods) == list(BASELINE_METHODS)
    assert all(method["global_accuracy"] > 0.85 and method["seconds"] > 0 for method in methods.values())
    assert methods["baek"]["confusion_matrix"] == metrics["confusion_matrix"]
    assert methods["baek"]["weights"].items() <= segcrf.load(run).weights.items()
    assert "theta1" not in methods["no-theta1"]["weights"]
    assert (
        methods["baek"]["minus_dense"]["mean_iou"]["difference"]
        == -methods["dense"]["minus_baek"]["mean_iou"]["difference"]
    )
    assert json.loads((run / "compare.json").read_text()) == table
    assert read_pixels(run / "compare.png").shape[1] == 204 * (2 + len(BASELINE_METHODS))

    assert cli.run_successfully("compare", run).strip() == (run / "compare.md").read_text().strip()
    assert "to do" not in cli.stderr
    assert "no method best" in cli.get_error_message("compare", run, "--methods", "dense,best")

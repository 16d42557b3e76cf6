"""The tables of `compare`, its seeds, and the names in an evaluation."""

import csv
import io
import shutil

import h5py
import numpy as np
import pytest
from support import read_pixels

from segcrf.evaluation.metrics import summarize_confusion
from segcrf.stages.seeds import open_seed_run
from segcrf.stages.setup import open_run
from segcrf.workflows.report.tables import encode_csv, format_latex


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


def test_tables_escape_class_names():
    summary = summarize_confusion(np.array([[3, 1, 0], [0, 4, 0], [0, 0, 0]]), ["=1+1", 'a_b & 5%, "c"', "[x]\\"])
    table = {"split": "test", "images": 1, "methods": {"no-theta1": {"title": "θ1 = 0", "seconds": 0.002, **summary}}}
    assert parse_csv(encode_csv(table))[:5] == [
        ["class", "metric", "no-theta1"],
        ["'=1+1", "recall", "75.0000"],
        ['a_b & 5%, "c"', "recall", "100.0000"],
        ["[x]\\", "recall", ""],
        ["", "global_accuracy", "87.5000"],
    ]
    lines = format_latex(table).splitlines()
    assert r"Recall & $\theta_{1}$ = 0 \\" in lines
    assert r'a\_b \& 5\%, "c" & 100.0 \\' in lines
    assert r"{[}x]\textbackslash{} & -- \\" in lines


def test_compare_retrains_for_each_seed_and_resumes(cli, minimal_run, tmp_path):
    run = shutil.copytree(minimal_run, tmp_path / "run")
    command = "compare", run, "--methods=unary", "--seeds=2"
    assert "--tune-only" in cli.get_error_message(*command[:-1], "--seeds=2", "--shard=0/2")
    table = cli.get_json(*command)
    statistics = table["methods"]["unary"]["over_seeds"]["mean_iou"]
    first, second = statistics["values"]
    assert table["seeds"] == [0, 1]
    assert first == table["methods"]["unary"]["mean_iou"] != second
    assert statistics["mean"] == pytest.approx((first + second) / 2)
    assert statistics["standard_deviation"] == pytest.approx(abs(first - second) / np.sqrt(2))
    assert (run / "seeds/1/superpixels/test/scene00.h5").samefile(run / "superpixels/test/scene00.h5")
    assert ["", "mean_iou_mean", f"{50 * (first + second):.4f}"] in parse_csv((run / "compare.csv").read_bytes())
    assert r"$\pm$" in (run / "compare.tex").read_text("utf-8")

    assert "Over 2 seeds" in cli.run_successfully(*command)
    assert "to do" not in cli.stderr
    assert cli.get_json("compare", run / "seeds/1", "--methods=unary")["methods"]["unary"]["mean_iou"] == second
    assert "to do" not in cli.stderr


def test_another_seed_keeps_the_folds(cli, shared_scenes, tmp_path):
    def list_split_names(run):
        return [[item.name for item in items] for plan in run.all_plans for items in plan.splits.values()]

    cli.run_successfully("init", shared_scenes, tmp_path / "run", "--folds=2")
    run = open_run(tmp_path / "run")
    assert list_split_names(open_run(open_seed_run(run, 5).directory.root)) == list_split_names(run)


def test_evaluation_rows_have_their_image_names(minimal_run, shared_scenes):
    with h5py.File(minimal_run / "evaluation/test.h5") as file:
        assert file["names"].dtype.kind == "S"
        rows = dict(zip(file["names"].asstr("utf-8"), file["confusions"], strict=True))
    assert len(rows) == 3
    for name, confusion in rows.items():
        truth = read_pixels(shared_scenes / f"{name.replace('/', '/masks/')}.png")
        assert np.trace(confusion) == np.sum(truth == read_pixels(minimal_run / f"predictions/{name}.png"))

"""The results of `compare`: as JSON, as tables, and side by side as in the paper's Fig. 5."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from segcrf.baselines.table import BASELINE_METHODS, REFERENCE_METHODS
from segcrf.evaluation.bootstrap import compute_paired_interval, resample_summary_metrics
from segcrf.evaluation.metrics import SUMMARY_METRICS, format_percent, summarize_confusion
from segcrf.io.png import write_png
from segcrf.runtime.files import write_atomically, write_text
from segcrf.stages.compare import load_baseline_weights, load_outcomes
from segcrf.stages.run import HELD_OUT_SPLITS, Run
from segcrf.workflows.report.composites import draw_composite
from segcrf.workflows.report.tables import encode_csv, format_latex, format_seed_statistics, list_recalls

_FIGURE_ROW_COUNT = 8
_PANEL_SIDE = 200
_PANEL_GAP = 4
_HEADER_HEIGHT = 24


def write_comparison(runs: Sequence[Run], method_names: Sequence[str], split: str | None) -> dict[str, Any]:
    """Write the ``compare.*`` files of the first of `runs`, which differ by their seeds. Return the JSON's content."""
    run = runs[0]
    split = run.resolve_split(split)
    table: dict[str, Any] = {
        "split": split,
        "held_out": split in HELD_OUT_SPLITS,
        "images": len(run.list_evaluation_items(split)),
        "trials": run.config.fit.trials,
        "methods": _summarize_methods(run, method_names, split),
    }
    if len(runs) > 1:
        table["seeds"] = [seed_run.config.seed for seed_run in runs]
        summaries = [table["methods"], *(_summarize_methods(seed_run, method_names, split) for seed_run in runs[1:])]
        for name, method in table["methods"].items():
            method["over_seeds"] = {
                key: _compute_seed_statistics([summary[name][key] for summary in summaries]) for key in SUMMARY_METRICS
            }
    write_text(run.directory.get_comparison_path(".json"), json.dumps(table, indent=1, ensure_ascii=False) + "\n")
    write_text(run.directory.get_comparison_path(".md"), format_markdown(table))
    write_text(run.directory.get_comparison_path(".tex"), format_latex(table))
    with write_atomically(run.directory.get_comparison_path(".csv")) as temporary_path:
        temporary_path.write_bytes(encode_csv(table))
    write_png(run.directory.get_comparison_path(".png"), _draw_side_by_side(run, method_names, split))
    return table


def _compute_seed_statistics(values: list[float]) -> dict[str, Any]:
    """Summarize one metric's `values`, one for each seed. The standard deviation is the sample's (N - 1)."""
    return {"mean": float(np.mean(values)), "standard_deviation": float(np.std(values, ddof=1)), "values": values}


def _summarize_methods(run: Run, method_names: Sequence[str], split: str) -> dict[str, dict[str, Any]]:
    images = run.list_evaluation_items(split)
    confusions: dict[str, list[np.ndarray]] = {name: [] for name in method_names}
    seconds: dict[str, list[float]] = {name: [] for name in method_names}
    for plan, item in images:
        for name, outcome in load_outcomes(plan, item, method_names).items():
            confusions[name].append(outcome.confusion)
            seconds[name].append(outcome.seconds)

    summaries = {}
    for name in method_names:
        method = BASELINE_METHODS[name]
        weights = load_baseline_weights(images[0][0], name)
        summaries[name] = {
            "title": method.title,
            "solver": method.solver,
            "seconds": float(np.median(seconds[name])),
            "weights": {key: weights[key] for key in method.search_ranges},
            **summarize_confusion(np.sum(confusions[name], axis=0), run.dataset.legend.names),
        }
    resamples = {name: resample_summary_metrics(np.array(confusions[name])) for name in method_names}
    for name, summary in summaries.items():
        for reference in REFERENCE_METHODS:
            if reference in summaries and reference != name:
                intervals = compute_paired_interval(resamples[name], resamples[reference]).tolist()
                summary[f"minus_{reference}"] = {
                    key: {"difference": summary[key] - summaries[reference][key], "interval": interval}
                    for key, interval in zip(SUMMARY_METRICS, intervals, strict=True)
                }
    return summaries


def format_markdown(table: dict[str, Any]) -> str:
    methods = list(table["methods"].values())
    rows = [["Recall", *(method["title"] for method in methods)]]
    for class_name, recalls in list_recalls(table).items():
        rows.append([_escape_markdown(class_name), *map(format_percent, recalls)])
    for key, title in SUMMARY_METRICS.items():
        rows.append([f"**{title}**", *(format_percent(method[key]) for method in methods)])
    rows.append(["**inference, ms**", *(f"{1000 * method['seconds']:.0f}" for method in methods)])

    titles_by_solver: dict[str, list[str]] = {}
    for method in methods:
        titles_by_solver.setdefault(method["solver"], []).append(method["title"])
    caveat = "" if table["held_out"] else ", which the models were fitted to"
    paragraphs = [
        f"Per cent on {table['images']} image(s) of the {table['split']} split{caveat}. "
        f"Each method had up to {table['trials']} tuning trials on the validation images.",
        _format_table(rows),
        "Inference is the median CPU time for an image on one thread. It includes Eq. 5 and 6, but not features, "
        "superpixels or the recognizers. Solvers:",
        "\n".join(f"- {solver}: {', '.join(titles)}" for solver, titles in titles_by_solver.items()),
    ]
    difference_tables = []
    for reference in REFERENCE_METHODS:
        key = f"minus_{reference}"
        rows = [
            [method["title"], *map(_format_difference, method[key].values())] for method in methods if key in method
        ]
        if rows:
            header = [f"Minus {BASELINE_METHODS[reference].title}", *SUMMARY_METRICS.values()]
            difference_tables.append(_format_table([header, *rows]))
    if difference_tables:
        legend = "Differences are in points, with 95% paired bootstrap intervals over images; bold ones exclude 0."
        paragraphs += [*difference_tables, legend]
    if "seeds" in table:
        seeds = table["seeds"]
        rows = [[method["title"], *map(format_seed_statistics, method["over_seeds"].values())] for method in methods]
        paragraphs += [
            _format_table([[f"Over {len(seeds)} seeds", *SUMMARY_METRICS.values()], *rows]),
            f"Mean ± standard deviation over seeds {seeds[0]} to {seeds[-1]}. The other tables are of seed {seeds[0]}.",
        ]
    return "\n\n".join(paragraphs) + "\n"


def _format_difference(entry: dict[str, Any]) -> str:
    low, high = entry["interval"]
    text = f"{100 * entry['difference']:+.2f} [{100 * low:+.2f}, {100 * high:+.2f}]"
    return f"**{text}**" if low > 0 or high < 0 else text


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _format_table(rows: list[list[str]]) -> str:
    """Left-align the first column, and right-align the others."""
    widths = [max(4, *map(len, column)) for column in zip(*rows, strict=True)]
    separator = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first_cell, *other_cells in (rows[0], separator, *rows[1:]):
        cells = [first_cell.ljust(widths[0]), *map(str.rjust, other_cells, widths[1:], strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _draw_side_by_side(run: Run, method_names: Sequence[str], split: str) -> Image.Image:
    """Show images with several classes, in the order of their digests, so that no result affects the choice."""
    images = sorted(run.list_evaluation_items(split), key=lambda image: run.dataset.has_class[image[1].name].sum() < 2)
    palette = run.dataset.legend.palette
    rows = []
    for plan, item in images[:_FIGURE_ROW_COUNT]:
        _, tile_image, truth = next(run.iterate_labeled_tiles(item))
        predictions = [outcome.labels for outcome in load_outcomes(plan, item, method_names).values()]
        arrays = [draw_composite(tile_image.pixels).rgb, *(palette[labels] for labels in (truth, *predictions))]
        panels = [Image.fromarray(array[tile_image.tile.local_core]) for array in arrays]
        for panel in panels:
            panel.thumbnail((_PANEL_SIDE, _PANEL_SIDE))
        rows.append(panels)

    row_tops = np.cumsum([_HEADER_HEIGHT, *(row[0].height + _PANEL_GAP for row in rows)]).tolist()
    figure = Image.new("RGB", ((_PANEL_SIDE + _PANEL_GAP) * len(rows[0]), row_tops[-1]), "white")
    for column, title in enumerate(["image", "truth", *method_names]):
        left = column * (_PANEL_SIDE + _PANEL_GAP)
        ImageDraw.Draw(figure).text((left + 2, 3), title, "black", ImageFont.load_default(15))
        for row, top in zip(rows, row_tops, strict=False):
            figure.paste(row[column], (left, top))
    return figure

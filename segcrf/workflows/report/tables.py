"""The table of `compare` as CSV and as LaTeX: a column for each method, and a row for each class and metric."""

import csv
import io
import re
from typing import Any

from segcrf.evaluation.metrics import SUMMARY_METRICS, format_percent
from segcrf.workflows.measuring.cells import format_cell

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, these would be arguments of the preceding \\.
        **{character: f"{{{character}}}" for character in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "–": "--",
        "±": r"$\pm$",
    }
)


def list_recalls(table: dict[str, Any]) -> dict[str, list[float | None]]:
    """Return each method's recall by class name. It is None for a class without pixels."""
    class_entries = zip(*(method["classes"] for method in table["methods"].values()), strict=True)
    return {entries[0]["name"]: [entry["recall"] for entry in entries] for entries in class_entries}


def format_seed_statistics(statistics: dict[str, Any]) -> str:
    return f"{100 * statistics['mean']:.2f} ± {100 * statistics['standard_deviation']:.2f}"


def encode_csv(table: dict[str, Any]) -> bytes:
    """Encode the table, with scores in percent. The byte-order mark tells Excel that the file is UTF-8."""
    methods = table["methods"].values()
    rows = [(name, "recall", recalls) for name, recalls in list_recalls(table).items()]
    for key in SUMMARY_METRICS:
        rows.append(("", key, [method[key] for method in methods]))
        if "seeds" in table:
            for statistic in ("mean", "standard_deviation"):
                rows.append(("", f"{key}_{statistic}", [method["over_seeds"][key][statistic] for method in methods]))

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["class", "metric", *table["methods"]])
    for class_name, metric, fractions in rows:
        cells = ["" if fraction is None else f"{100 * fraction:.4f}" for fraction in fractions]
        writer.writerow([format_cell(class_name), metric, *cells])
    writer.writerow(["", "inference_ms", *(f"{1000 * method['seconds']:.1f}" for method in methods)])
    return text.getvalue().encode("utf-8-sig")


def format_latex(table: dict[str, Any]) -> str:
    """Return a ``tabular`` environment that needs no package."""
    methods = table["methods"].values()
    blocks = [
        [["Recall", *(method["title"] for method in methods)]],
        [[name, *map(format_percent, recalls)] for name, recalls in list_recalls(table).items()],
        [[title, *(format_percent(method[key]) for method in methods)] for key, title in SUMMARY_METRICS.items()],
    ]
    if "seeds" in table:
        seed_rows = []
        for key, title in SUMMARY_METRICS.items():
            cells = [format_seed_statistics(method["over_seeds"][key]) for method in methods]
            seed_rows.append([f"{title}, {len(table['seeds'])} seeds", *cells])
        blocks.append(seed_rows)
    blocks.append([["inference, ms", *(f"{1000 * method['seconds']:.0f}" for method in methods)]])

    lines = [
        f"% Percent on {table['images']} image(s) of the {table['split']} split.",
        rf"\begin{{tabular}}{{l{'r' * len(methods)}}}",
        r"\hline",
    ]
    for rows in blocks:
        lines += [" & ".join(map(_escape_latex, row)) + r" \\" for row in rows]
        lines.append(r"\hline")
    return "\n".join([*lines, r"\end{tabular}", ""])


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(_LATEX_ESCAPES)
    return re.sub("θ([0-9]*)", r"$\\theta_{\1}$", escaped)

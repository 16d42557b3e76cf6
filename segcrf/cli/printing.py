"""Print the commands' results on stdout."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from segcrf.runtime.errors import SegcrfError


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    from segcrf.evaluation.metrics import format_metrics

    if as_json:
        print(json.dumps(metrics))
        return
    heading = f"Scores in percent on {metrics['images']} image(s)"
    if metrics.get("split") == "blocks":
        heading += ", cross-validated over whole strokes, polygons or blocks of labels"
    elif "split" in metrics:
        heading += f" of the {metrics['split']} split"
    if not metrics.get("held_out", True):
        heading += ". The model was fitted to these images, so it will do worse on new ones"
    print(f"{heading}:\n\n{format_metrics(metrics)}")
    if metrics.get("split") == "test" and metrics["images"] < 3:
        print("\nSo few images give an unreliable score. segcrf run --folds 3 cross-validates on the training images.")


def print_paths(paths: Mapping[str, Path], as_json: bool = False) -> None:
    """With `as_json`, print to stderr, so that stdout stays valid JSON."""
    print("", *(f"{title}: {path}" for title, path in paths.items()), sep="\n", file=sys.stderr if as_json else None)


def print_suggestions(suggestions: Sequence[Mapping[str, Any]], failure_count: int, as_json: bool) -> None:
    """Print a line for each suggestion, and then raise an error if any file failed."""
    if as_json:
        print(json.dumps(suggestions))
    elif suggestions:
        print("Rank  Uncertainty  Label next")
        for suggestion in suggestions:
            print(f"{suggestion['rank']:4}  {suggestion['uncertainty']:11.3f}  {_format_location(suggestion)}")
    else:
        print("There is nothing to suggest: the inputs have no unlabeled image.")
    if failure_count:
        raise SegcrfError(f"{failure_count} image(s) failed; see above.")


def _format_location(suggestion: Mapping[str, Any]) -> str:
    parts = [suggestion["image"]]
    parts += [f"{key} {suggestion[key]}" for key in ("time", "slice") if key in suggestion]
    if "axis" in suggestion:
        parts[-1] += f" along axis {suggestion['axis']}"
    if "window" in suggestion:
        parts.append("{width}×{height} pixels at x {x}, y {y}".format_map(suggestion["window"]))
    if "bounds" in suggestion:
        parts.append("map x {0:.10g} to {2:.10g}, y {1:.10g} to {3:.10g}".format(*suggestion["bounds"]))
    return ", ".join(parts)


def print_batch_summary(outcomes: Sequence[object], output_directory: Path) -> None:
    """Print the number of images that succeeded, and raise an error if any of the `outcomes` is a `SegcrfError`."""
    failure_count = sum(isinstance(outcome, SegcrfError) for outcome in outcomes)
    print(f"Wrote the labels of {len(outcomes) - failure_count} image(s) to {output_directory}")
    if failure_count:
        raise SegcrfError(f"{failure_count} of {len(outcomes)} image(s) failed; see above.")

"""The arguments and options that several commands share. Every flag is named explicitly, as part of the interface."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from segcrf.runtime.shards import Shard

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="The run directory.")]
JobsOption = Annotated[
    int | None, typer.Option("--jobs", min=1, metavar="N", help="Threads. [default: the cores this process may use]")
]
ShardOption = Annotated[str | None, typer.Option("--shard", metavar="I/N", help="Do only part I of N, from 0.")]
SchedulerOption = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
SplitOption = Annotated[
    str | None,
    typer.Option("--split", help="test, cross-validation, blocks, val or train. [default: the held-out one]"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override one setting.")]
OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The directory for the labels. Subdirectories are mirrored.")
]
OverlaysOption = Annotated[bool, typer.Option("--overlays", help="Also write NAME.overlay.png.")]
ProbabilitiesOption = Annotated[bool, typer.Option("--probabilities", help="Also write NAME.probabilities.npy.")]
UncertaintyOption = Annotated[bool, typer.Option("--uncertainty", help="Also write NAME.uncertainty.png.")]
ScoresOption = Annotated[
    Path | None, typer.Option("--scores", metavar="DIR", help="Another model's scores, in place of the recognizer.")
]
SuperpixelsOption = Annotated[
    Path | None, typer.Option("--superpixels", metavar="DIR", help="Label maps, in place of segcrf's superpixels.")
]
KindOption = Annotated[
    Literal["probabilities", "logits", "cams", "labels"] | None,
    typer.Option("--kind", help="[default: floats are probabilities, and integers labels]"),
]
KeyOption = Annotated[str | None, typer.Option("--key", help="The name of the scores' array in an .npz or .h5 file.")]
ClassIdsKeyOption = Annotated[
    str | None, typer.Option("--class-ids-key", metavar="K", help="The array in each file with its channels' classes.")
]
ClassAxisOption = Annotated[int | None, typer.Option("--class-axis", help="0 or -1, where the files allow both.")]
ResizedOption = Annotated[
    bool, typer.Option("--resized", help="The scores cover the whole image, even if their size suggests padding.")
]


def collect_score_settings(
    kind: str | None, key: str | None, class_ids_key: str | None, class_axis: int | None, is_resized: bool
) -> dict[str, object]:
    """Return the keys of the ``scores`` section whose options were given."""
    settings = {
        "kind": kind,
        "key": key,
        "class_ids_key": class_ids_key,
        "class_axis": class_axis,
        "resized": is_resized or None,
    }
    return {name: value for name, value in settings.items() if value is not None}


def parse_shard(text: str | None) -> Shard | None:
    return None if text is None else Shard.from_text(text)


def list_output_kinds(**flags: bool) -> list[str]:
    """Return "labels", and the name of each flag that is set."""
    return ["labels", *(kind for kind, is_requested in flags.items() if is_requested)]

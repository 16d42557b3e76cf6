"""The names that users and stored files depend on. They must not follow a rename in the source."""

import h5py
import pytest
import typer
from support import SCRIPTS_DIRECTORY

from segcrf.cli import app

STAGE_FLAGS = "--jobs --scheduler"
SCORE_FLAGS = "--kind --key --class-ids-key --class-axis --resized"
SUPPLIED_FLAGS = f"{SCORE_FLAGS} --scores --superpixels"
INIT_FLAGS = f"{SUPPLIED_FLAGS} --labels --field --preset --config --set --folds --group --from --jobs"
SCORE_FILE_FLAGS = f"{SCORE_FLAGS} --out --params --set --confidence --unlabelled --spacing --jobs"
OUTPUT_FLAGS = "--overlays --probabilities --uncertainty --scheduler --shard"
FLAGS_BY_COMMAND = {
    "demo": "--preset --jobs",
    "run": f"{INIT_FLAGS} --scheduler --json",
    "init": f"{INIT_FLAGS} --json",
    "status": "--shards --json",
    "report": "--split --jobs",
    "compare": f"{STAGE_FLAGS} --methods --seeds --split --tune-only --shard --json",
    "extract": f"{STAGE_FLAGS} --shard",
    "codebook": f"{STAGE_FLAGS} --shard --step",
    "superpixels": f"{STAGE_FLAGS} --shard",
    "train-boost": STAGE_FLAGS,
    "learn-dissim": STAGE_FLAGS,
    "fit-weights": STAGE_FLAGS,
    "infer": f"{STAGE_FLAGS} --shard --split",
    "evaluate": f"{STAGE_FLAGS} --split --json",
    "predict": f"{OUTPUT_FLAGS} {SUPPLIED_FLAGS} --out --masks --areas --objects --export --backbone --jobs",
    "suggest": "--top --backbone --jobs --json",
    "score": f"{SCORE_FLAGS} --background --classes --set --jobs --json",
    "refine": f"{SCORE_FILE_FLAGS} {OUTPUT_FLAGS}",
    "tune": f"{SCORE_FILE_FLAGS} --metric --trials --classes --json",
}


def test_commands_and_flags_keep_their_names():
    actual = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert actual == {name: set(flags.split()) for name, flags in FLAGS_BY_COMMAND.items()}


def list_stored_keys(run):
    """Every "file:key" of a run's HDF5 files. Files of one directory differ only by image, so they count as one."""
    keys = set()
    for path in run.rglob("*.h5"):
        kind = path.relative_to(run).parts[0]
        with h5py.File(path) as file:
            names = ["/"]
            file.visit(names.append)
            keys |= {f"{kind}:{name}" for name in names}
            keys |= {f"{kind}:{name}@{attribute}" for name in names for attribute in file[name].attrs}
    return keys


@pytest.mark.parametrize(("preset", "fixture"), [("default", "default_run"), ("paper", "paper_run")])
def test_a_new_run_has_every_key_of_format_1(preset, fixture, request):
    expected = list_stored_keys(SCRIPTS_DIRECTORY.parent / "tests/stored/format-1" / preset)
    assert "model.h5:weights@theta1" in expected
    assert expected <= list_stored_keys(request.getfixturevalue(fixture))

"""Refuse pickled arrays, since loading one can run any code. The error has the command that converts them."""

import shlex
from pathlib import Path

from segcrf.runtime.errors import SegcrfError

TORCH_SUFFIXES = {".pt", ".pth"}

_LOAD_NUMPY = "np.load(p, allow_pickle=True).item()"
_LOAD_TORCH = '__import__("torch").load(p, "cpu")'

# Pipelines save one array, a dictionary of named arrays, or a dictionary from class ids to maps.
_CONVERTER = (
    "import sys, pathlib, numpy as np; out, *paths = map(pathlib.Path, sys.argv[1:]); out.mkdir(exist_ok=True); "
    'array = lambda a: a.detach().numpy() if hasattr(a, "detach") else a; '
    "name = lambda d: dict(scores=array(d)) if not isinstance(d, dict) "
    "else dict(zip(d, map(array, d.values()))) if isinstance(next(iter(d)), str) "
    "else dict(scores=list(map(array, d.values())), class_ids=list(d)); "
    '[np.savez(out / (p.stem + ".npz"), **name({load})) for p in paths]'
)


class PickleError(SegcrfError):
    """One such error stops a whole batch, since its command converts every file."""


def create_pickle_error(path: Path) -> PickleError:
    """Return the error for a torch file, or for an ``.npy`` file of Python objects."""
    code = _CONVERTER.format(load=_LOAD_TORCH if path.suffix.lower() in TORCH_SUFFIXES else _LOAD_NUMPY)
    directory = path.parent.absolute()
    command = shlex.join(["python", "-c", code, f"{directory}-npz", str(directory)])
    return PickleError(
        f"{path} is pickled, and loading a pickle can run any code. If you trust the files, this converts them to "
        f".npz:\n{command}/*{path.suffix}"
    )

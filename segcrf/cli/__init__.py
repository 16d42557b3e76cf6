"""The command line. Each command imports what it needs when it runs, so that ``--help`` is fast."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from segcrf.cli import models, refinement, runs, stages
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.signals import handle_stop_signals

app = typer.Typer(
    help="Semantic segmentation on ordinary CPUs. Start with: segcrf demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (runs, stages, models, refinement):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"segcrf {version('segcrf')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _configure_process() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Each library reads these when it loads. A job is one thread, so their pools would only oversubscribe the CPU.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    # After a stop signal, Python's resource tracker frees joblib's semaphores, and would call them leaked.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    if not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Imports create many objects and no garbage. Scanning them, at startup and at exit, takes 0.2 seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def main() -> None:
    _configure_process()
    try:
        with handle_stop_signals():
            app(prog_name="segcrf")
    except SegcrfError as error:
        sys.exit(f"segcrf: {error}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"segcrf: {prefix}{error.strerror or error}. Fix that, and run the command again.")
    except MemoryError:
        sys.exit("segcrf: Out of memory. Lower --jobs or the image.tile setting, and run the command again.")

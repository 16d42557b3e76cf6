"""Repetitions of a run with other seeds, for ``compare --seeds``."""

from dataclasses import replace

from segcrf.runtime.errors import SegcrfError
from segcrf.stages.run import Run
from segcrf.stages.setup import link_matching_artifacts
from segcrf.stages.status import format_command
from segcrf.store.directory import RunDirectory


def open_seed_run(run: Run, seed: int, read_only: bool = False) -> Run:
    """Return the run in ``seeds/SEED``, which has the settings, splits and folds of `run`, but another `seed`.

    It is a complete run directory, so that a remote worker can open it. Artifacts that no seed affects are linked.
    """
    directory = RunDirectory(run.directory.root / "seeds" / str(seed))
    data = run.config.data.model_copy(update={"split_seed": run.config.split_seed})
    config = run.requested_config.model_copy(update={"seed": seed, "data": data})
    seed_run = replace(run, directory=directory, requested_config=config, plan_cache={})
    is_current = directory.is_run() and directory.read_config() == config
    if read_only:
        if not is_current:
            command = format_command(run, "compare")
            raise SegcrfError(f"{directory.root} is not ready. Run first, with the same --seeds: {command} --tune-only")
        return seed_run
    if not directory.is_run():
        directory.check_available()
    if not is_current:
        directory.write_config(config)
    directory.write_index(run.dataset.index)
    run.supplied.write_digest_cache(directory)
    link_matching_artifacts(seed_run, run.directory.root)
    return seed_run

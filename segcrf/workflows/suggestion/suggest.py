"""`suggest` for files and directories."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from segcrf.datasets.sources import is_run_directory
from segcrf.features.backbone import load_backbone
from segcrf.model.loading import load
from segcrf.model.model import Model
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.progress import log_message
from segcrf.runtime.thread_limits import limit_library_threads
from segcrf.runtime.workers import LocalWorkers
from segcrf.store.directory import RunDirectory
from segcrf.workflows.batch import list_inputs, report_skipped_files
from segcrf.workflows.suggestion.candidates import Candidate, list_candidates
from segcrf.workflows.suggestion.ranking import rank_candidates


def suggest_candidates(
    model_path: Path, inputs: Sequence[Path], count: int, jobs: int, backbone_directory: Path | None = None
) -> tuple[list[dict[str, Any]], int]:
    """Return the best `count` suggestions in order, and the number of files that failed, whose errors are logged."""
    model = load(model_path, backbone_directory)
    if model.config.scores is not None or model.config.superpixels.supplied_levels is not None:
        raise SegcrfError(f"{model_path} was trained with --scores or --superpixels, which suggest does not take.")
    if model.config.backbone is not None:
        load_backbone(model.config.backbone)  # fail once, not for every image
    # Every directory lies in the root, so segcrf's own outputs are skipped wherever they are.
    listing = list_inputs(inputs, output_directory=Path(Path.cwd().anchor))
    failure_count = len(report_skipped_files(listing, None))
    process_file = partial(_process_file, model, _read_labeled_digests(model_path))
    unlabeled = []
    labeled = []
    with limit_library_threads():
        for outcome in LocalWorkers(jobs).map(process_file, list(listing.images), "suggest"):
            if isinstance(outcome, SegcrfError):
                log_message(f"segcrf: {outcome}")
                failure_count += 1
            else:
                unlabeled += [candidate for candidate in outcome if not candidate.is_labeled]
                labeled += [candidate.patches for candidate in outcome if candidate.is_labeled]
        indices = rank_candidates([candidate.patches for candidate in unlabeled], labeled, count)
    if labeled:
        log_message(f"Left out {len(labeled)} image(s) or slice(s) that the run already has labels for.")
    suggestions = [
        {"rank": rank, **unlabeled[index].location, "uncertainty": round(unlabeled[index].uncertainty, 4)}
        for rank, index in enumerate(indices, 1)
    ]
    return suggestions, failure_count


def _read_labeled_digests(model_path: Path) -> set[str]:
    """Return the digests of the data set's images, if the model is in its run directory."""
    root = model_path if model_path.is_dir() else model_path.parent
    if not is_run_directory(root):
        return set()
    index = RunDirectory(root).read_index()
    return {statistics.digest for name, (_, statistics) in index.images.items() if name in index.splits}


def _process_file(
    model: Model, labeled_digests: set[str], path: Path, thread_count: int
) -> list[Candidate] | SegcrfError:
    try:
        return list_candidates(model, labeled_digests, path, thread_count)
    except SegcrfError as error:
        return SegcrfError(str(error))  # without the traceback, whose frames hold the image

"""`refine` for files and directories."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

from segcrf.config import DatasetConfig
from segcrf.datasets.hard_labels import LabelContext
from segcrf.datasets.score_files import ScoreFile, ScoreFileOptions, pair_score_files
from segcrf.datasets.standalone_masks import find_declaration_for_masks
from segcrf.io.legend import Legend
from segcrf.io.png import Producer
from segcrf.io.rendering import convert_to_rgb
from segcrf.io.writer import OUTPUT_SUFFIXES, VOLUME_OUTPUT_SUFFIXES, write_outputs
from segcrf.model.result import ProbabilityWindows
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.shards import Shard
from segcrf.runtime.workers import Workers
from segcrf.workflows.areas import ClassAreas, ExistingAreaTables
from segcrf.workflows.batch import BatchItem, list_inputs, plan_outputs, report_skipped_files, run_batch
from segcrf.workflows.refinement.guide_files import get_guide_suffixes, read_guide
from segcrf.workflows.refinement.inference import refine_windows
from segcrf.workflows.refinement.params import Params


def refine_files(
    images_path: Path,
    scores_path: Path,
    output_directory: Path,
    output_kinds: Collection[str],
    workers: Workers,
    *,
    options: ScoreFileOptions,
    params: Params,
    dataset_config: DatasetConfig,
    spacing: Sequence[float] | None = None,
    shard: Shard | None = None,
) -> list[ClassAreas | SegcrfError]:
    """Write each image's outputs, and return each one's outcome. `dataset_config` describes hard labels."""
    is_volume = options.is_volume
    if is_volume and "overlay" in output_kinds:
        raise SegcrfError("A volume has no overlay. Omit --overlays.")
    scores_path = scores_path.absolute()  # a cluster's workers have other working directories
    listing = list_inputs([images_path], output_directory, get_guide_suffixes(is_volume))
    score_files = pair_score_files(
        {path: relative_path.with_suffix("").as_posix() for path, relative_path in listing.images.items()},
        scores_path,
        options,
        lambda path: read_guide(path, is_volume).shape[:-1],
        lambda: LabelContext(find_declaration_for_masks(scores_path, None, dataset_config), dataset_config.instances),
    )
    score_paths = [score_file.path for score_file in score_files.values()]
    producer = Producer(_get_output_legend(score_files.values()))
    suffixes = VOLUME_OUTPUT_SUFFIXES if is_volume else OUTPUT_SUFFIXES
    items = plan_outputs(listing.images, output_directory, output_kinds, producer, shard, suffixes, score_paths)
    area_tables = ExistingAreaTables(output_directory, [item.name for item in items])

    format_errors = report_skipped_files(listing, shard, score_paths)
    refine_item = partial(_refine_item, scores_path, params, spacing, producer)
    tasks = [(item, partial(refine_item, score_files.get(item.input_path))) for item in items]
    return [*run_batch(tasks, producer, area_tables, workers, "refine"), *format_errors]


def _get_output_legend(score_files: Iterable[ScoreFile]) -> Legend | None:
    """Return the legend of hard labels that are colors or gray levels, so that the output is displayed like them."""
    encoding = next((file.label_encoding for file in score_files if file.label_encoding is not None), None)
    if encoding is None or encoding.legend is None or not encoding.is_renumbered:
        return None
    legend = encoding.legend
    if legend.encoding == "colour":
        return legend
    if len(legend.names) == 2:
        return None  # a binary mask becomes 0 and 1, which every tool reads
    white = 255 if max(legend.values) <= 255 else 65535
    return legend.model_copy(update={"colors": [0x010101 * (255 * value // white) for value in legend.values]})


def _refine_item(
    scores_path: Path,
    params: Params,
    spacing: Sequence[float] | None,
    producer: Producer,
    score_file: ScoreFile | None,
    item: BatchItem,
    thread_count: int,
) -> ClassAreas:
    if score_file is None:
        raise SegcrfError(f"{item.input_path} has no scores in {scores_path}.")
    guide = read_guide(item.input_path, score_file.options.is_volume)
    score_map = score_file.open_score_map(guide.shape[:-1])

    def iterate_windows() -> ProbabilityWindows:
        with score_file.report_errors():
            yield from refine_windows(guide, score_map, params, spacing, thread_count)

    shape = *guide.shape[:-1], score_map.class_count
    write_outputs(item.output_paths, shape, iterate_windows(), producer, lambda: convert_to_rgb(guide))
    return {}

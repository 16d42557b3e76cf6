"""Batches: one command over many images, each with its own output files in one directory."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segcrf.datasets.sources import list_visible_files, normalize_filename
from segcrf.io import png
from segcrf.io.decoding import IMAGE_SUFFIXES, VOLUME_SUFFIXES, remove_suffix
from segcrf.io.receipts import has_receipt
from segcrf.io.signatures import has_valid_signature, read_model_digest
from segcrf.io.writer import OUTPUT_SUFFIXES, check_replaceable, is_unedited_output
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.files import remove_stale_temporary_files
from segcrf.runtime.progress import log_message
from segcrf.runtime.shards import Shard, select_shard
from segcrf.runtime.workers import Workers
from segcrf.workflows.areas import ExistingAreaTables

_OTHER_IMAGE_SUFFIXES = {
    *(".avif", ".heic", ".heif", ".jxl", ".j2k", ".jpe", ".tga", ".exr", ".hdr", ".psd", ".pnm", ".pcx"),
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2"),
    *(".svs", ".ndpi", ".scn", ".mrxs", ".czi", ".nd2", ".lif", ".lsm", ".oib", ".ims", ".vsi", ".dm3", ".dm4"),
    *(".dcm", ".nii", ".nrrd", ".mha", ".mrc", ".fits", ".img", ".ecw", ".sid", ".btf", ".gtiff"),
}
_LABEL_SUFFIXES = (".png", ".tif", ".nii.gz")
_IMAGE_MAGIC_NUMBERS = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class InputListing:
    """The files that a command's inputs contain.

    `images` maps each image's absolute path to its path relative to the input that contains it. `other_files` are
    the files in input directories whose suffixes the command does not read.
    """

    images: dict[Path, Path]
    other_files: list[Path]


@dataclass(frozen=True)
class BatchItem:
    """One image. `name` is its outputs' path in the output directory, without a suffix."""

    input_path: Path
    name: str
    output_paths: dict[str, Path]


type ItemProcessor[Result] = Callable[[BatchItem, int], Result]
"""Writes an item's outputs with the given number of threads."""


def list_inputs(
    inputs: Sequence[Path], output_directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES | VOLUME_SUFFIXES
) -> InputListing:
    """List the files in `inputs`, except segcrf's earlier outputs in `output_directory`."""
    listing = InputListing({}, [])
    real_output_directory = output_directory.resolve()
    for input_path in inputs:
        root = Path(os.path.abspath(input_path))  # noqa: PTH100  (a symbolic link keeps its own name)
        if not root.exists():
            raise SegcrfError(f"{input_path} does not exist.")
        if not root.is_dir():
            listing.images[root] = Path(root.name)
        for path in list_visible_files(root):
            is_in_output_directory = path.resolve().is_relative_to(real_output_directory)
            if is_in_output_directory and (png.is_segcrf_png(path) or has_valid_signature(path) or has_receipt(path)):
                continue
            if path.name.lower().endswith(tuple(suffixes)):
                listing.images[path] = path.relative_to(root)
            else:
                listing.other_files.append(path)
    if not listing.images:
        detail = f" These files have other formats: {format_list(listing.other_files)}." if listing.other_files else ""
        raise SegcrfError(f"Found no image in {format_list(inputs)}.{detail}")
    return listing


def report_skipped_files(
    listing: InputListing, shard: Shard | None, used_paths: Iterable[Path] = ()
) -> list[SegcrfError]:
    """Log the files that the command does not read, and return an error for each one that is an image.

    A file that shares an image's name, such as a camera's raw file, is no error. `used_paths` are not reported.
    """
    image_stems = set(map(remove_suffix, listing.images))
    ignored_paths = {*listing.images, *used_paths}
    errors = []
    skipped_paths = []
    for path in select_shard([path for path in listing.other_files if path not in ignored_paths], shard):
        if remove_suffix(path) not in image_stems and _is_image_file(path):
            errors.append(SegcrfError(f"{path} is an image in an unsupported format. Convert it to PNG or TIFF."))
            log_message(f"segcrf: {errors[-1]}")
        else:
            skipped_paths.append(path)
    if skipped_paths:
        log_message(f"Skipped {len(skipped_paths)} file(s) in other formats: {format_list(skipped_paths, 20)}.")
    return errors


def _is_image_file(path: Path) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_IMAGE_SUFFIXES:
        return True
    if suffix in (".ovr", ".msk") or not (path.is_file() and os.access(path, os.R_OK)):  # GDAL's sidecars are TIFFs
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(_IMAGE_MAGIC_NUMBERS)


def plan_outputs(
    images: Mapping[Path, Path],
    output_directory: Path,
    kinds: Collection[str],
    producer: png.Producer,
    shard: Shard | None = None,
    suffixes: Mapping[str, str] = OUTPUT_SUFFIXES,
    other_inputs: Iterable[Path] = (),
    suffixes_by_image: Mapping[Path, Mapping[str, str]] | None = None,
) -> list[BatchItem]:
    """Return the items of `shard`, or raise an error before anything is written.

    An item's outputs are the requested `kinds`, and every other kind that segcrf wrote for it earlier, so that none
    becomes stale. `other_inputs` are further files that must not be overwritten. `suffixes_by_image` replaces the
    `suffixes` of some images, which then have no output of the kinds that it lacks.
    """
    output_directory = output_directory.absolute()  # a cluster's workers have other working directories
    all_suffixes = {path: (suffixes_by_image or {}).get(path, suffixes) for path in images}
    requested = {path: {kind: own[kind] for kind in kinds if kind in own} for path, own in all_suffixes.items()}
    items = [
        BatchItem(path, name, {kind: output_directory / (name + suffix) for kind, suffix in requested[path].items()})
        for path, name in _choose_output_names(images, requested).items()
    ]
    input_by_output: dict[str, Path] = {}
    for item in items:
        for path in item.output_paths.values():
            first_input = input_by_output.setdefault(normalize_filename(str(path)), item.input_path)
            if first_input != item.input_path:
                raise SegcrfError(f"{first_input} and {item.input_path} would both be written to {path}. Rename one.")

    real_inputs = {path.resolve() for path in (*images, *other_inputs)}
    shard_items = list(select_shard(items, shard))
    for item in shard_items:
        for kind, suffix in all_suffixes[item.input_path].items():
            path = output_directory / (item.name + suffix)
            if not os.path.lexists(path):
                continue
            if kind in kinds:
                if path.resolve() in real_inputs:
                    raise SegcrfError(f"{path} is an input, and would be overwritten. Choose another --out.")
                check_replaceable(path)
            elif path.resolve() not in real_inputs and normalize_filename(str(path)) not in input_by_output:
                if is_unedited_output(path):
                    item.output_paths[kind] = path
                else:
                    log_message(f"{path} is not updated, because segcrf did not write it, or it was edited since.")

    for directory in {item.output_paths["labels"].parent for item in items}:
        _check_single_model(directory, producer, input_by_output)
    remove_stale_temporary_files(path for item in shard_items for path in item.output_paths.values())
    return shard_items


def _choose_output_names(images: Mapping[Path, Path], suffixes: Mapping[Path, Mapping[str, str]]) -> dict[Path, str]:
    """Name each image by its relative path without the extension.

    Names that collide keep their extensions, and if they still collide, the directories that distinguish them.
    """
    names = {path: remove_suffix(relative_path).as_posix() for path, relative_path in images.items()}
    for path in _find_collisions(names, suffixes):
        names[path] = images[path].as_posix()
    if colliding_paths := _find_collisions(names, suffixes):
        common_directory = Path(os.path.commonpath(list(images)))
        for path in colliding_paths:
            names[path] = path.relative_to(common_directory).as_posix()
    return names


def _find_collisions(names: Mapping[Path, str], suffixes: Mapping[Path, Mapping[str, str]]) -> list[Path]:
    """Return the images that would share an output file with another image."""
    file_names = {
        path: [normalize_filename(name + suffix) for suffix in suffixes[path].values()] for path, name in names.items()
    }
    counts = Counter(file_name for own_names in file_names.values() for file_name in own_names)
    return [path for path, own_names in file_names.items() if any(counts[name] > 1 for name in own_names)]


def _check_single_model(directory: Path, producer: png.Producer, planned_outputs: Collection[str]) -> None:
    """Raise an error if `directory` has labels of another model that no shard of the batch will replace."""
    stale_paths = [
        path
        for path in sorted(path for suffix in _LABEL_SUFFIXES for path in directory.glob(f"*{suffix}"))
        if normalize_filename(str(path)) not in planned_outputs and _is_from_another_model(path, producer)
    ]
    if stale_paths:
        raise SegcrfError(
            f"{directory} has results of another model that this command would not replace: "
            f"{format_list(path.name for path in stale_paths)}. Choose another --out, or move them."
        )


def _is_from_another_model(labels_path: Path, producer: png.Producer) -> bool:
    if labels_path.suffix != ".png":
        earlier_digest = read_model_digest(labels_path)
        return earlier_digest not in (None, producer.model_digest) and has_valid_signature(labels_path)
    earlier_producer = png.read_producer(labels_path)
    return earlier_producer is not None and earlier_producer.differs_from(producer) and png.is_unedited_png(labels_path)


def run_batch[Result](
    tasks: Sequence[tuple[BatchItem, ItemProcessor[Result]]],
    producer: png.Producer,
    area_tables: ExistingAreaTables,
    workers: Workers,
    title: str,
) -> list[Result | SegcrfError]:
    """Process each item, and return its result or its error. An error is logged, and the batch continues.

    Afterwards, delete what has become stale: another model's outputs for a failed image, and the tables that
    count labels which have changed.
    """
    outcomes = []
    logged_messages = set()
    for outcome in workers.map(_run_task, tasks, title):
        if isinstance(outcome, SegcrfError) and str(outcome) not in logged_messages:  # a bad setting fails every image
            logged_messages.add(str(outcome))
            log_message(f"segcrf: {outcome}")
        outcomes.append(outcome)

    changed_results: dict[str, Result | None] = {}
    for (item, _), outcome in zip(tasks, outcomes, strict=True):
        if not isinstance(outcome, SegcrfError):
            changed_results[item.name] = outcome
        elif _is_from_another_model(item.output_paths["labels"], producer):
            stale_paths = [path for path in item.output_paths.values() if is_unedited_output(path)]
            for path in stale_paths:
                path.unlink(missing_ok=True)
            log_message(f"Removed another model's results for {item.input_path}: {format_list(stale_paths)}.")
            changed_results[item.name] = None
    area_tables.remove_stale_tables(changed_results)
    return outcomes


def _run_task[Result](task: tuple[BatchItem, ItemProcessor[Result]], thread_count: int) -> Result | SegcrfError:
    item, process_item = task
    try:
        return process_item(item, thread_count)
    except SegcrfError as error:
        return SegcrfError(str(error))  # without the traceback, whose frames hold the image

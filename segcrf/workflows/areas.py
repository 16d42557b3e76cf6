"""A batch's tables in its output directory: areas.csv, with each class's size in each image, and objects.csv."""

import csv
import hashlib
import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segcrf.io import receipts
from segcrf.io.png import read_embedded_legend
from segcrf.runtime.files import write_atomically
from segcrf.runtime.progress import log_message
from segcrf.runtime.shards import Shard
from segcrf.workflows.measuring.calibration import UNCALIBRATED, Calibration
from segcrf.workflows.measuring.cells import Row, format_cell, sort_columns

REQUIRED_COLUMNS = {"areas": ("image", "class", "pixels", "share"), "objects": ("image", "object", "class", "pixels")}
"""The kinds of table, each with its first columns."""

type ClassAreas = Mapping[str, int]
"""One image's pixel counts by class name. It is empty if the classes have no names."""


@dataclass(frozen=True)
class ImageSummary:
    """What `predict` measured in one image. `digests` has a text for each kind of table that changes with its rows."""

    digests: Mapping[str, str]
    area_rows: list[Row]
    objects_path: Path | None
    """A temporary CSV file with the image's rows of objects.csv, if it has any."""
    export_entries: list[Any]
    """Each exported plane's entry for the export's index."""


def get_table_path(kind: str, output_directory: Path, shard: Shard | None) -> Path:
    return output_directory / (f"{kind}.csv" if shard is None else f"{kind}.{shard.file_stem}.csv")


def compute_area_digest(rows: Iterable[Row], calibration: Calibration) -> str:
    """Hash all that determines one image's `rows` of an area table."""
    counts = [(row["class"], row["pixels"]) for row in rows]
    return hashlib.sha256(f"{counts} {calibration}".encode()).hexdigest()


class ExistingAreaTables:
    """The tables in an output directory, as they are before a batch replaces any labels.

    A table's receipt has a digest of each image's rows, which shows whether the table is still correct. An area table
    of photographs is *unsigned*: it needs no receipt, since it can be checked against itself, the label PNGs, and the
    batch's `image_names` and `class_names`.
    """

    def __init__(self, output_directory: Path, image_names: Collection[str], class_names: Sequence[str] = ()) -> None:
        self._output_directory = output_directory
        self._reserved_paths: set[Path] = set()
        self._unsigned_tables: dict[Path, dict[str, list[Row]]] = {}
        for path in self._list_tables("areas"):
            table = None if receipts.has_receipt(path) else _read_unsigned_table(path)
            if table is not None and _has_known_names(table, output_directory, image_names, class_names):
                self._unsigned_tables[path] = table

    def reserve_path(self, path: Path) -> None:
        """Declare that the batch will write a table to `path`, or raise an error if that would destroy a file."""
        self._reserved_paths.add(path)
        if not self._is_unchanged_unsigned_table(path):
            receipts.check_receipt(path)

    def replace_table(self, kind: str, path: Path, summaries: Mapping[str, ImageSummary]) -> None:
        """Write the rows of each image in `summaries`, which are by name. Images may differ in their columns."""
        digests = {format_cell(name): summary.digests[kind] for name, summary in summaries.items()}
        columns = set(REQUIRED_COLUMNS[kind])
        for summary in summaries.values():
            columns.update(next(iter(_iterate_rows(kind, summary)), ()))
        self.reserve_path(path)  # again, since a user may have saved it while the batch ran
        is_unsigned = kind == "areas" and all(self._has_label_png(name) for name in summaries)
        is_unsigned &= columns == set(REQUIRED_COLUMNS[kind])
        if is_unsigned == receipts.has_receipt(path):
            receipts.remove_with_receipt(path)  # the earlier table is verified in the other way
        with (
            write_atomically(path) if is_unsigned else receipts.write_with_receipt(path, digests) as temporary_path,
            # The byte-order mark tells Excel that the file is UTF-8.
            temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
        ):
            writer = csv.DictWriter(file, sort_columns(columns))
            writer.writeheader()
            for summary in summaries.values():
                writer.writerows(_iterate_rows(kind, summary))

    def _has_label_png(self, name: str) -> bool:
        return read_embedded_legend(self._output_directory / f"{name}.png") is not None

    def remove_stale_tables(self, results: Mapping[str, object]) -> None:
        """Delete each unedited table that is wrong for an image in `results`, whose labels have been replaced.

        A result that is not an `ImageSummary` makes every table with that image wrong.
        """
        for kind in REQUIRED_COLUMNS:
            new_digests = {
                format_cell(name): result.digests[kind] if isinstance(result, ImageSummary) else None
                for name, result in results.items()
            }
            for path in self._list_tables(kind):
                if any(new_digests.get(name, digest) != digest for name, digest in self._read_digests(path).items()):
                    receipts.remove_with_receipt(path)
                    if path not in self._reserved_paths:
                        log_message(
                            f"Removed {path}, which counted the earlier labels. predict --{kind} writes a new one."
                        )

    def _list_tables(self, kind: str) -> list[Path]:
        paths = [self._output_directory / f"{kind}.csv", *self._output_directory.glob(f"{kind}.*-of-*.csv")]
        return list(filter(os.path.lexists, paths))

    def _read_digests(self, path: Path) -> Mapping[str, str]:
        """Return the digest of each image's rows, or nothing if the table was edited."""
        if self._is_unchanged_unsigned_table(path):
            return {name: compute_area_digest(rows, UNCALIBRATED) for name, rows in self._unsigned_tables[path].items()}
        return receipts.read_notes(path) or {}

    def _is_unchanged_unsigned_table(self, path: Path) -> bool:
        return path in self._unsigned_tables and _read_unsigned_table(path) == self._unsigned_tables[path]


def _iterate_rows(kind: str, summary: ImageSummary) -> Iterable[Row]:
    if kind == "areas":
        yield from summary.area_rows
    elif summary.objects_path is not None:
        with summary.objects_path.open(encoding="utf-8", newline="") as file:
            yield from csv.DictReader(file)


def _read_unsigned_table(path: Path) -> dict[str, list[Row]] | None:
    """Return each image's rows in an unsigned area table, or None if it was edited.

    Such a table is verified by its redundancy: its names and counts must encode to exactly the file's bytes again.
    """
    table: dict[str, list[Row]] = {}
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(REQUIRED_COLUMNS["areas"])
    try:
        content = path.read_bytes()
        _header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
        for image_cell, class_cell, count, _fraction in rows:
            table.setdefault(image_cell, []).append({"class": class_cell, "pixels": count})
        for image_cell, image_rows in table.items():
            counts = [int(row["pixels"]) for row in image_rows]
            for row, pixel_count in zip(image_rows, counts, strict=True):
                writer.writerow([image_cell, row["class"], pixel_count, f"{pixel_count / max(sum(counts), 1):.6f}"])
    except OSError, ValueError, csv.Error:
        return None
    return table if text.getvalue().encode("utf-8-sig") == content else None


def _has_known_names(
    table: Mapping[str, list[Row]], output_directory: Path, image_names: Collection[str], class_names: Sequence[str]
) -> bool:
    """Return whether the names in `table` are the batch's, or those of the label PNGs in `output_directory`."""
    batch_cells = {format_cell(name) for name in image_names}
    for image_cell, rows in table.items():
        class_cells = [row["class"] for row in rows]
        if image_cell in batch_cells and class_cells == [format_cell(name) for name in class_names]:
            continue
        legend = read_embedded_legend(output_directory / (image_cell.removeprefix("'") + ".png"))
        if legend is None or class_cells != [format_cell(name) for name in legend.names]:
            return False
    return True

"""The outputs that cover a whole batch of `predict`: its tables and its export."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from segcrf.io.legend import Legend
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.files import TEMPORARY_SUFFIX
from segcrf.runtime.shards import Shard
from segcrf.runtime.signals import register_shutdown_hook
from segcrf.workflows.areas import ExistingAreaTables, ImageSummary, get_table_path
from segcrf.workflows.batch import BatchItem
from segcrf.workflows.measuring.exporting import Export
from segcrf.workflows.measuring.recording import RecordingSettings


@dataclass(frozen=True)
class BatchOutputRequest:
    """The options --areas, --objects and --export."""

    with_areas: bool = False
    with_objects: bool = False
    export_format: str | None = None


class BatchOutputs:
    """The `request` for the `items` of one shard. The constructor raises an error if it would destroy a file."""

    def __init__(
        self,
        request: BatchOutputRequest,
        output_directory: Path,
        items: Sequence[BatchItem],
        shard: Shard | None,
        legend: Legend,
        model_digest: str,
    ) -> None:
        self._names = [item.name for item in items]
        self.tables = ExistingAreaTables(output_directory, self._names, legend.names)
        is_requested = {"areas": request.with_areas, "objects": request.with_objects}
        self._table_paths = {
            kind: get_table_path(kind, output_directory, shard) for kind in is_requested if is_requested[kind]
        }
        for path in self._table_paths.values():
            self.tables.reserve_path(path)
        export = None
        if request.export_format is not None:
            export = Export(request.export_format, output_directory.absolute() / request.export_format, legend, shard)
            export.check_outputs(self._names)
        # In the output directory, which a cluster's workers share.
        temporary_directory = output_directory.absolute() / f".parts-{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
        self._settings = RecordingSettings(
            legend, model_digest, temporary_directory, request.with_areas, request.with_objects, export
        )

    @contextmanager
    def open_recording(self) -> Iterator[RecordingSettings]:
        """Yield the settings for each image's `ImageRecording`. Call `write_files` within the block."""
        remove_directory = partial(shutil.rmtree, self._settings.temporary_directory, ignore_errors=True)
        try:
            with register_shutdown_hook(remove_directory):
                if self._settings.with_objects or self._settings.export is not None:
                    self._settings.temporary_directory.mkdir(parents=True)
                yield self._settings
        finally:
            remove_directory()

    def write_files(self, outcomes: Sequence[ImageSummary | SegcrfError]) -> None:
        """Write the outputs from the outcome of each item, without the items that failed."""
        summaries = {
            name: outcome
            for name, outcome in zip(self._names, outcomes, strict=True)
            if isinstance(outcome, ImageSummary)
        }
        for kind, path in self._table_paths.items():
            self.tables.replace_table(kind, path, summaries)
        if self._settings.export is not None:
            self._settings.export.write_index(
                [entry for summary in summaries.values() for entry in summary.export_entries]
            )

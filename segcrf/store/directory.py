"""The paths in a run directory, and its two text files."""

import json
import re
import shlex
import tomllib
import zlib
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from segcrf.config import RunConfig
from segcrf.datasets.dataset import Index
from segcrf.datasets.sources import CONFIG_SIGNATURE, INDEX_SIGNATURE, is_run_directory
from segcrf.io.text import read_text, read_toml
from segcrf.runtime.config_overrides import validate_settings
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.files import TEMPORARY_SUFFIX, write_atomically, write_text
from segcrf.runtime.progress import log_message
from segcrf.runtime.shards import Shard

_CONFIG_HEADER = f"{CONFIG_SIGNATURE}. Edit them, and the next command redoes what depends on the change.\n"


@dataclass(frozen=True)
class RunDirectory:
    root: Path

    @property
    def config_path(self) -> Path:
        return self.root / "config.toml"

    @property
    def index_path(self) -> Path:
        return self.root / "index.json"

    @property
    def metrics_path(self) -> Path:
        return self.root / "metrics.json"

    @property
    def report_path(self) -> Path:
        return self.root / "report.html"

    def get_comparison_path(self, suffix: str) -> Path:
        return self.root / f"compare{suffix}"

    def get_artifact_path(self, stem: str, name: str | None = None) -> Path:
        """Return ``STEM.h5``, or ``STEM/NAME.h5`` where there is one artifact for each image or split."""
        return self.root / (f"{stem}.h5" if name is None else f"{stem}/{name}.h5")

    def get_prediction_path(self, image_name: str) -> Path:
        return self.root / f"predictions/{image_name}.png"

    def get_fold_directory(self, fold_index: int) -> RunDirectory:
        return RunDirectory(self.root / f"folds/{fold_index}")

    def is_run(self) -> bool:
        return is_run_directory(self.root)

    def check_available(self) -> None:
        """Raise an error unless the directory is absent, empty or a run."""
        if self.root.is_file():
            raise SegcrfError(f"{self.root} is a file. Choose a new or empty directory for the run.")
        names = [path.name for path in self.root.glob("*") if not path.name.endswith((TEMPORARY_SUFFIX, ".DS_Store"))]
        if names and not self.is_run():  # a concurrent `init` may just have created the run
            raise SegcrfError(
                f"{self.root} contains other files ({format_list(sorted(names), 3)}). Choose a new or empty directory."
            )

    def read_config(self) -> RunConfig:
        if not self.is_run():
            command = f"segcrf init DATASET {shlex.quote(str(self.root))}"
            raise SegcrfError(f"{self.root} is not a segcrf run. Create one with: {command}")
        return validate_settings(RunConfig, read_toml(self.config_path), self.config_path)

    def write_config(self, config: RunConfig) -> None:
        """Write `config`. A file that the user has edited keeps its comments and formatting."""
        settings = config.model_dump(exclude_none=True)
        text = _format_config(settings)
        if self.config_path.is_file():
            existing_text = read_text(self.config_path)
            if existing_text != _format_config(read_toml(self.config_path)):
                text = _update_toml(existing_text, settings)
        write_text(self.config_path, text)

    def read_index(self) -> Index:
        """Return the stored index, or an empty one if the file is missing or fails its checksum."""
        if not self.index_path.is_file():
            return Index()
        content = self.index_path.read_bytes()
        if not _has_valid_checksum(content):
            if _is_foreign_json(content):
                raise SegcrfError(f"segcrf did not write {self.index_path}, and needs that name. Move the file away.")
            log_message(
                f"{self.index_path} is damaged or was edited. Rebuilding it: the data is read, and its splits drawn, "
                "again."
            )
            return Index()
        version = re.search(rb'\n"format_version":([0-9]+),', content)
        if version is None or int(version[1]) > Index().format_version:
            raise SegcrfError(f"{self.index_path} comes from a newer segcrf. Upgrade segcrf to read it.")
        return Index.model_validate_json(b"{" + content.partition(b"\n")[2])

    def write_index(self, index: Index) -> None:
        """Write `index`. A file that fails its checksum may hold a user's edits, so a copy of it is kept."""
        if self.index_path.is_file() and not _has_valid_checksum(content := self.index_path.read_bytes()):
            backup_path = self.root / f"index.{zlib.crc32(content):08x}.bak"
            with write_atomically(backup_path) as temporary_path:
                temporary_path.write_bytes(content)
            log_message(f"The earlier {self.index_path} is kept as {backup_path.name}.")
        body = index.model_dump_json().removeprefix("{")
        write_text(self.index_path, f"{_format_checksum_line(body.encode())}\n{body}")

    def record_shard(self, step_name: str, shard: Shard) -> None:
        """Create an empty marker file, from which later steps learn how this step was sharded."""
        directory = self._get_shard_directory(step_name)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / shard.file_stem).touch()

    def read_shard_count(self, step_name: str) -> int | None:
        """Return the shard count of the step's most recent sharded command."""
        markers = self._get_shard_directory(step_name).glob("*-of-*")
        latest = max(markers, key=lambda path: path.stat().st_mtime_ns, default=None)
        count = latest.name.rpartition("-")[2] if latest else ""
        return int(count) if count.isdecimal() else None

    def _get_shard_directory(self, step_name: str) -> Path:
        return self.root / "shards" / step_name.replace(" ", "-")


def _format_config(settings: Mapping[str, Any]) -> str:
    return f"{_CONFIG_HEADER}\n{tomli_w.dumps(settings)}"


def _update_toml(text: str, settings: Mapping[str, Any]) -> str:
    """Return the TOML `text` with the values of `settings`, changing only the keys that differ."""
    import tomlkit

    def update_table(table: MutableMapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        for key in old.keys() - new.keys():
            del table[key]
        for key, value in new.items():
            # The order within a setting, such as data.classes, is significant, so only sections are merged.
            if table is document and isinstance(value, dict) and isinstance(old.get(key), dict):
                update_table(table[key], old[key], value)
            elif repr(old.get(key)) != repr(value):
                table[key] = value

    document = tomlkit.parse(text)
    update_table(document, tomllib.loads(text), settings)
    return tomlkit.dumps(document)


def _format_checksum_line(body: bytes) -> str:
    """Return the first line of index.json, which opens the JSON object that `body` completes."""
    return f"{INDEX_SIGNATURE}{zlib.crc32(body)},"


def _has_valid_checksum(content: bytes) -> bool:
    first_line, _, body = content.partition(b"\n")
    return first_line == _format_checksum_line(body).encode()


def _is_foreign_json(content: bytes) -> bool:
    """Return whether `content` is valid JSON that is no index, not even a damaged or reformatted one."""
    if content.startswith(INDEX_SIGNATURE.encode()) or b'"data_from_run"' in content:
        return False
    try:
        json.loads(content)
    except ValueError, RecursionError:
        return False
    return True

"""The classes of masks that belong to no data set, as `refine`, `tune` and `score` take them."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from segcrf.config import DatasetConfig
from segcrf.datasets.class_files import READERS, read_classes
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.discovery import apply_class_settings
from segcrf.datasets.legend_inference import infer_legend
from segcrf.datasets.statistics import MaskStatistics, compute_mask_statistics
from segcrf.io.legend import Legend
from segcrf.io.masks import RawMask
from segcrf.io.text import read_toml
from segcrf.runtime.config_overrides import validate_settings
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.progress import log_message


def find_declaration_for_masks(
    mask_directory: Path, class_file: Path | None, settings: DatasetConfig
) -> ClassDeclaration:
    """Apply `settings` to the classes in `class_file`, or else to those of a class file in or above the directory."""
    class_file = class_file or _find_class_file(mask_directory.resolve())
    if class_file is None:
        declaration = ClassDeclaration()
    elif class_file.suffix.lower() == ".toml":
        description = validate_settings(DatasetConfig, read_toml(class_file), class_file)
        declaration = apply_class_settings(ClassDeclaration(), description)
    else:
        declaration = read_classes(class_file)
    return apply_class_settings(declaration, settings)


def _find_class_file(mask_directory: Path) -> Path | None:
    for directory in (mask_directory, *mask_directory.parents[:2]):
        for name in READERS:
            if (directory / name).is_file():
                return directory / name
    return None


def infer_legend_from_files(
    paths: list[Path], read: Callable[[Path], RawMask], declaration: ClassDeclaration, instances: bool | None, jobs: int
) -> Legend:
    """Return the legend of the masks at `paths`, and log its notes. See `infer_legend`."""
    return infer_legend_with_logging(compute_file_statistics(paths, read, jobs), declaration, instances)


def compute_file_statistics(
    paths: Iterable[Path], read: Callable[[Path], RawMask], jobs: int
) -> dict[str, MaskStatistics]:
    paths = list(paths)
    statistics = map_in_parallel(lambda path: compute_mask_statistics(read(path)), paths, jobs, "check masks")
    return dict(zip(map(str, paths), statistics, strict=True))


def infer_legend_with_logging(
    masks: Mapping[str, MaskStatistics], declaration: ClassDeclaration, instances: bool | None
) -> Legend:
    legend, notes = infer_legend(masks, declaration, instances)
    for note in notes:
        log_message(note)
    return legend

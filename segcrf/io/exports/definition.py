"""What an export format receives, and what it provides."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads a submodule on first use, which takes a good part of a second

from segcrf.imaging.components import label_components
from segcrf.io.geometry import Geometry
from segcrf.io.legend import Legend
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.shards import Shard

IGNORED_NAME = "__ignore__"
"""LabelMe's name for pixels that have no class. segcrf reads it in every format."""

_BACKGROUND_NAME = re.compile(r"_*(back ?ground|bg|class 0|#000000)_*", re.IGNORECASE)


class LabelFile:
    """uint8 labels of `shape` (H, W) in a binary PGM file, which NumPy and GDAL both access by window."""

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self.path = path
        self.shape = shape
        self._header_size = path.write_bytes(f"P5\n{shape[1]} {shape[0]}\n255\n".encode())

    def write_window(self, window: tuple[slice, ...], labels: np.ndarray) -> None:
        """Write uint8 `labels` (h, w). The file is mapped only during the call, so it occupies no memory."""
        np.memmap(self.path, np.uint8, "r+", self._header_size, self.shape)[window] = labels

    def read_labels(self) -> np.ndarray:
        """Return uint8 (H, W)."""
        return np.fromfile(self.path, np.uint8, offset=self._header_size).reshape(self.shape)


@dataclass(frozen=True)
class ExportedPlane:
    """A 2D image or a slice of a stack. Its labels are `UNLABELED` at nodata, and its image is at `image_path`."""

    name: str
    image_path: Path
    label_file: LabelFile
    legend: Legend
    geometry: Geometry


@dataclass(frozen=True)
class ExportFormat:
    """How to fill one tool's directory."""

    image_directory: str
    """Where the copies of the images go, relative to the export's directory."""
    write_image: Callable[[Path, str, np.ndarray], Path]
    """Takes that directory, a name and pixels (H, W, B), and returns the path of a file that the tool opens."""
    write_plane: Callable[[Path, ExportedPlane], Any]
    """Takes the export's directory, and writes one plane's files. Its result is an entry for `write_index`."""
    get_index_path: Callable[[Path, Shard | None], Path] | None = None
    """Takes the export's directory, and returns the path of the file that describes all planes."""
    write_index: Callable[[Path, Legend, Sequence[Any]], None] | None = None
    """Takes that path, the classes, and the entry of each plane."""
    is_for_maps: bool = False
    """Whether it needs the ``geo`` extra, keeps a scene's georeference, and takes scenes of any size."""


class Segment(NamedTuple):
    """A connected component. `mask` is bool (h, w), and covers its bounding box from `top` and `left`."""

    label: int
    top: int
    left: int
    mask: np.ndarray


def iterate_segments(labels: np.ndarray, joins_corners: bool = True) -> Iterator[Segment]:
    """Yield the components of uint8 `labels` (H, W), those of `UNLABELED` included."""
    ids = label_components(labels, joins_corners=joins_corners)
    for index, (rows, columns) in enumerate(scipy.ndimage.find_objects(ids + 1)):
        mask = ids[rows, columns] == index
        yield Segment(int(labels[rows.start, columns.start + mask[0].argmax()]), rows.start, columns.start, mask)


def find_background_label(legend: Legend) -> int | None:
    """Return the class that gets no shapes, since the tools call all pixels outside the shapes background."""
    if "background" in legend.names:
        return legend.names.index("background")
    return 0 if _BACKGROUND_NAME.fullmatch(legend.names[0]) else None


def get_shape_names(legend: Legend) -> dict[int, str]:
    """Return the name of each label but the background's, and that of `UNLABELED`."""
    background_label = find_background_label(legend)
    names = {label: name for label, name in enumerate(legend.names) if label != background_label}
    return names | {UNLABELED: IGNORED_NAME}

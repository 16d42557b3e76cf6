"""YOLO segmentation, as Ultralytics trains on it: one polygon for each object, with each hole joined to it by a cut.

Vertices lie a quarter of a pixel inside the object's edge. The polygon then covers the same pixels for a reader that
truncates coordinates and draws the outline, as Ultralytics does, and for one that tests pixel centers.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import yaml

from segcrf.io.exports.definition import ExportedPlane, ExportFormat, get_shape_names, iterate_segments
from segcrf.io.exports.images import write_png
from segcrf.io.legend import Legend
from segcrf.io.receipts import write_text_with_receipt
from segcrf.runtime.limits import UNLABELED


def _list_exported_labels(legend: Legend) -> list[int]:
    """Return the label of each YOLO class index. The format cannot mark pixels as unlabeled."""
    return [label for label in get_shape_names(legend) if label != UNLABELED]


def _write_polygons(directory: Path, plane: ExportedPlane) -> None:
    index_by_label = {label: index for index, label in enumerate(_list_exported_labels(plane.legend))}
    lines = []
    for segment in iterate_segments(plane.label_file.read_labels()):
        if segment.label in index_by_label:
            subpixels = _trace_polygon(segment.mask.repeat(2, axis=0).repeat(2, axis=1))
            vertices = ((subpixels + 0.5) / 2 + (segment.left, segment.top)) / plane.label_file.shape[::-1]
            coordinates = " ".join(f"{value:.7f}" for value in vertices.ravel().tolist())
            lines.append(f"{index_by_label[segment.label]} {coordinates}\n")
    write_text_with_receipt(directory / "labels" / f"{plane.name}.txt", "".join(lines))


def _trace_polygon(mask: np.ndarray) -> np.ndarray:
    """Return the vertices, int32 (N, 2) as x and y, of a closed path along every border of one component.

    `mask` is bool (h, w). A cut runs from the top of each hole straight up to the next border, and back.
    """
    contours, hierarchy = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    is_outer = hierarchy[0, :, 3] < 0
    outer_index = int(is_outer.argmax())
    rings = [np.roll(contour[:, 0], -contour[:, 0, 1].argmin(), axis=0) for contour in contours]
    point_indices: dict[tuple[int, int], tuple[int, int]] = {}
    if len(rings) > 1:
        for ring_index, ring in enumerate(rings):
            point_indices |= {(x, y): (ring_index, index) for index, (x, y) in enumerate(ring.tolist())}
    cuts = defaultdict(list)
    for hole_index in np.flatnonzero(~is_outer).tolist():
        x, y = rings[hole_index][0].tolist()
        while y > 0 and mask[y - 1, x]:
            y -= 1
        ring_index, point_index = point_indices[x, y]
        cuts[ring_index].append((point_index, hole_index))

    pieces = []
    pending: list[int | np.ndarray] = [outer_index]  # rings to expand, and finished pieces; holes can chain deeply
    while pending:
        item = pending.pop()
        if isinstance(item, np.ndarray):
            pieces.append(item)
            continue
        closed_ring = np.concatenate([rings[item], rings[item][:1]])
        stop = len(closed_ring)
        for point_index, hole_index in sorted(cuts[item], reverse=True):
            pending += [closed_ring[point_index:stop], hole_index]
            stop = point_index + 1
        pending.append(closed_ring[:stop])
    path = np.concatenate(pieces)[:-1]
    directions = np.sign(path - np.roll(path, 1, axis=0))
    return path[(directions != np.roll(directions, -1, axis=0)).any(axis=1)]


def _write_description(path: Path, legend: Legend, _entries: Sequence[None]) -> None:
    """Write data.yaml. Ultralytics requires a validation split, and resolves both relative to this file."""
    names = {index: legend.names[label] for index, label in enumerate(_list_exported_labels(legend))}
    description = {"train": FORMAT.image_directory, "val": FORMAT.image_directory, "names": names}
    write_text_with_receipt(path, yaml.safe_dump(description, allow_unicode=True, sort_keys=False))


FORMAT = ExportFormat(
    "images", write_png, _write_polygons, lambda directory, _shard: directory / "data.yaml", _write_description
)

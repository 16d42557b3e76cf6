"""LabelMe: a JSON file of polygons beside each image.

A polygon has no holes, but covers the earlier ones. So each object's outline is followed by those of the objects
inside it, which include ``_background_`` for a hole.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from segcrf.io.exports.definition import IGNORED_NAME, ExportedPlane, ExportFormat, get_shape_names, iterate_segments
from segcrf.io.exports.images import write_png_or_tiff
from segcrf.io.legend import Legend
from segcrf.io.receipts import write_text_with_receipt
from segcrf.runtime.limits import UNLABELED

_BACKGROUND_NAME = "_background_"


def _write_document(directory: Path, plane: ExportedPlane) -> None:
    names = get_shape_names(plane.legend)
    labels = plane.label_file.read_labels()
    outlines = []
    # Components that join at corners can cross each other. These are either nested or apart.
    for segment in iterate_segments(labels, joins_corners=False):
        offset = segment.left, segment.top
        (contour,), _ = cv2.findContours(
            segment.mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=offset
        )
        outlines.append((segment.mask.size, segment.label, contour[:, 0]))
    outlines.sort(key=lambda outline: -outline[0])  # an inner outline has the smaller bounding box

    is_covered = np.zeros(labels.shape, np.uint8)
    shapes: list[dict[str, object]] = []
    for _, label, points in outlines:
        if label in names or is_covered[points[0, 1], points[0, 0]]:
            cv2.fillPoly(is_covered, [points], [int(label in names)])
            shapes.append(
                {
                    "label": names.get(label, _BACKGROUND_NAME),
                    "points": np.resize(points, (max(len(points), 3), 2)).tolist(),  # a line needs 3 vertices too
                    "group_id": None,
                    "shape_type": "polygon",
                    "flags": {},
                }
            )
    document = {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": plane.image_path.name,
        "imageData": None,
        "imageHeight": labels.shape[0],
        "imageWidth": labels.shape[1],
    }
    write_text_with_receipt(directory / f"{plane.name}.json", json.dumps(document))


def _write_class_list(path: Path, legend: Legend, _entries: Sequence[None]) -> None:
    """Write the file for LabelMe's ``--labels``. Its converters require the first two names."""
    class_names = [name for label, name in get_shape_names(legend).items() if label != UNLABELED]
    write_text_with_receipt(path, "\n".join([IGNORED_NAME, _BACKGROUND_NAME, *class_names, ""]))


# LabelMe refuses a 16-bit gray PNG, but opens a TIFF of any dtype and band count.
FORMAT = ExportFormat(
    ".", write_png_or_tiff, _write_document, lambda directory, _shard: directory / "labels.txt", _write_class_list
)

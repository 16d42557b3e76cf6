"""COCO instances, as CVAT imports them. Each object is a run-length encoded (RLE) mask, so its holes are exact."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segcrf.io.exports.definition import (
    ExportedPlane,
    ExportFormat,
    Segment,
    find_background_label,
    get_shape_names,
    iterate_segments,
)
from segcrf.io.exports.images import write_png
from segcrf.io.legend import Legend
from segcrf.io.receipts import check_receipt, write_text_with_receipt
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import UNLABELED
from segcrf.runtime.shards import Shard

type _Entry = tuple[dict[str, Any], list[dict[str, Any]]]
"""An image's record and those of its annotations. `_write_document` assigns their ids."""


def _encode_plane(_directory: Path, plane: ExportedPlane) -> _Entry:
    height, width = plane.label_file.shape
    background_label = find_background_label(plane.legend)
    labels = plane.label_file.read_labels()
    # An image without annotations would be read back as one that nobody has labeled yet.
    skipped_label = None if np.all(labels == background_label) else background_label
    annotations = [
        {
            "category_id": segment.label + 1,
            "segmentation": _encode_rle(segment, height, width),
            "area": int(np.count_nonzero(segment.mask)),
            "bbox": [segment.left, segment.top, *segment.mask.shape[::-1]],
            "iscrowd": 0,
        }
        for segment in iterate_segments(labels)
        if segment.label != skipped_label
    ]
    return {"file_name": plane.image_path.name, "height": height, "width": width}, annotations


def _encode_rle(segment: Segment, height: int, width: int) -> dict[str, Any]:
    """Encode the lengths of alternating runs of 0 and 1 in column-major order, without a mask of the whole image."""
    from pycocotools.mask import frPyObjects

    columns, rows = np.nonzero(np.diff(segment.mask.T, axis=1, prepend=False, append=False))
    boundaries = (columns + segment.left) * height + rows + segment.top
    # A run that continues from the bottom of one column to the top of the next has no boundary there.
    distinct_boundaries, repeat_counts = np.unique(boundaries, return_counts=True)
    lengths = np.diff(distinct_boundaries[repeat_counts == 1], prepend=0, append=math.prod((height, width)))
    size = [height, width]
    encoded = frPyObjects({"size": size, "counts": np.trim_zeros(lengths, "b").tolist()}, height, width)
    return {"size": size, "counts": encoded["counts"].decode()}


def _get_document_path(directory: Path, shard: Shard | None) -> Path:
    """Return the shard's own document, unless the documents of another shard count would annotate its images too."""
    path = directory / "annotations" / f"instances_{'default' if shard is None else shard.file_stem}.json"
    for other_path in (path.with_name("instances_default.json"), *path.parent.glob("instances_*-of-*.json")):
        is_same_partition = other_path == path or (shard and other_path.stem.endswith(f"-of-{shard.shard_count}"))
        if other_path.exists() and not is_same_partition:
            raise SegcrfError(f"{other_path} was exported with another --shard. Choose another --out, or move it.")
    return path


def _write_document(path: Path, legend: Legend, entries: Sequence[_Entry]) -> None:
    """Write `entries`, and keep those of other images that an earlier call exported."""
    entry_by_name = {Path(entry[0]["file_name"]).stem: entry for entry in (*_read_entries(path), *entries)}
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, name in enumerate(sorted(entry_by_name), 1):
        image, image_annotations = entry_by_name[name]
        images.append(image | {"id": image_id})
        for annotation in image_annotations:
            annotations.append(annotation | {"id": len(annotations) + 1, "image_id": image_id})

    names = dict.fromkeys(range(len(legend.names)), "background") | get_shape_names(legend)
    if all(annotation["category_id"] != UNLABELED + 1 for annotation in annotations):
        del names[UNLABELED]
    document = {
        "info": {"description": "Pre-labels predicted by segcrf"},
        "licenses": [],
        "categories": [{"id": label + 1, "name": name, "supercategory": ""} for label, name in names.items()],
        "images": images,
        "annotations": annotations,
    }
    write_text_with_receipt(path, json.dumps(document))


def _read_entries(path: Path) -> list[_Entry]:
    """Return the entries of the document at `path` whose images still exist."""
    check_receipt(path)
    if not path.exists():
        return []
    document = json.loads(path.read_bytes())
    entry_by_id: dict[int, _Entry] = {image["id"]: (image, []) for image in document["images"]}
    for annotation in document["annotations"]:
        entry_by_id[annotation["image_id"]][1].append(annotation)
    image_directory = path.parent.with_name(FORMAT.image_directory)
    return [entry for entry in entry_by_id.values() if (image_directory / entry[0]["file_name"]).exists()]


FORMAT = ExportFormat("images", write_png, _encode_plane, _get_document_path, _write_document)

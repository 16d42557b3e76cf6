"""Label Studio's JSON export: tasks whose annotations have regions in percent of the image, or brush masks."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field, RootModel

from segcrf.datasets.annotations import (
    ClassName,
    ImageAnnotation,
    ImageLocator,
    ImageSide,
    Record,
    compute_digest,
    create_region_dataset,
    has_keys,
    open_base64,
    pair_annotations,
    read_json,
)
from segcrf.datasets.regions import (
    ImageShape,
    Region,
    draw_regions,
    encode_bitmap,
    fill_polygons,
    get_box_vertices,
    get_ellipse_vertices,
    rotate_vertices,
)
from segcrf.datasets.sources import (
    DirectoryListing,
    DiscoveredDataset,
    find_split_in_stem,
    normalize_filename,
    to_posix_path,
)
from segcrf.io.decoding import IMAGE_SUFFIXES
from segcrf.io.formats.pillow import decode_with_pillow
from segcrf.io.masks import RawMask
from segcrf.runtime.errors import SegcrfError, format_list

_LABEL_KEYS = "polygonlabels", "brushlabels", "bitmasklabels", "rectanglelabels", "ellipselabels", "labels"
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")
"""The random text that Label Studio puts before the name of an uploaded file."""


class _Value(Record):
    """A region. Lengths are in percent of the image's width and height."""

    labels: list[ClassName] = Field([], validation_alias=AliasChoices(*_LABEL_KEYS))
    points: list[tuple[float, float]] | None = None
    rle: list[Annotated[int, Field(ge=0, le=255)]] | None = None
    bitmask: str | None = Field(None, alias="imageDataURL")
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0
    radius_x: float = Field(0, alias="radiusX")
    radius_y: float = Field(0, alias="radiusY")
    rotation: float = 0

    @property
    def has_area(self) -> bool:
        return bool(self.points or self.rle or self.bitmask or self.height or self.radius_y)


class _Result(Record):
    id: str | int | None = None
    value: _Value = _Value.model_construct()
    original_height: ImageSide | None = None
    original_width: ImageSide | None = None


class _Annotation(Record):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(Record):
    data: dict[str, Any]
    annotations: list[_Annotation] = Field([], validation_alias=AliasChoices("annotations", "completions"))


_Document = RootModel[
    Annotated[list[_Task], BeforeValidator(lambda tasks: [tasks] if isinstance(tasks, dict) else tasks)]
]


def discover_label_studio(listing: DirectoryListing) -> DiscoveredDataset | None:
    paths = [path for path in listing.list_by_suffix([".json"]) if has_keys(path, "original_width")]
    paths = paths or [path for path in listing.list_by_suffix([".json"]) if has_keys(path, "data", "result", "value")]
    if not paths:
        return None
    locator = ImageLocator(listing, _normalize_uploaded_path)
    annotations = []
    values: list[_Value] = []
    multiply_annotated = []
    for path in paths:
        split = find_split_in_stem(path)
        for task in read_json(path, _Document, "Label Studio JSON (JSON-MIN is not read)").root:
            stated_path = _get_image_path(task, path)
            submitted = [annotation for annotation in task.annotations if not annotation.was_cancelled]
            if len(submitted) > 1:
                multiply_annotated.append(stated_path)
            submitted.sort(key=lambda annotation: (annotation.ground_truth, annotation.updated_at or ""))
            results = submitted[-1].result if submitted else []
            task_values = list(_iterate_labeled_values(results, f"{stated_path} in {path}"))
            values += task_values
            image_path = locator.find_image(stated_path, path, split)
            annotation = ImageAnnotation(
                document=path,
                stated_path=stated_path,
                image_path=image_path or locator.find_image(_UPLOAD_PREFIX.sub("", f"./{stated_path}"), path, split),
                content=compute_digest(task_values),
                draw=partial(_draw_mask, task_values),
                shape=_get_original_shape(results),
                split=split,
                is_annotated=bool(submitted),
            )
            annotations.append(annotation)
    if all(value.height for value in values):
        raise SegcrfError(f"{paths[0]} has no polygon, brush mask or ellipse. Boxes alone are no segmentation.")

    notes = []
    if multiply_annotated:
        notes.append(
            f"Of the several annotations of {format_list(multiply_annotated, 3)}, the one marked as ground truth is "
            "used, or else the latest."
        )
    pairs, unpaired = pair_annotations(listing, annotations)
    class_names = sorted({value.labels[0] for value in values})
    return create_region_dataset("Label Studio", pairs, unpaired, class_names, paths[0], notes)


def _normalize_uploaded_path(path: str) -> str:
    """Return `path` as an upload stores it: with underscores for spaces, and without other special characters."""
    return re.sub(r"[^-\w./]", "", normalize_filename(path).replace(" ", "_"))


def _get_image_path(task: _Task, document: Path) -> str:
    """Return the path in the one field of `task.data` that is an image's URL."""
    paths = {}
    for key, url in task.data.items():
        if isinstance(url, str):
            path = unquote(url.rpartition("?d=")[2].partition("?")[0]).lstrip("/")  # ?d= precedes a local file
            if to_posix_path(path).suffix.lower() in IMAGE_SUFFIXES:
                paths[key] = path
    if "image" not in paths and len(paths) != 1:
        raise SegcrfError(f"A task in {document} has {len(paths)} images in its data. Put one under the key image.")
    return paths.get("image") or paths.popitem()[1]


def _get_original_shape(results: list[_Result]) -> ImageShape | None:
    for result in results:
        if result.original_height and result.original_width:
            return result.original_height, result.original_width
    return None


def _iterate_labeled_values(results: list[_Result], label: str) -> Iterator[_Value]:
    """Yield each region once. Its geometry is repeated, under one id, in the result of every control tag."""
    values_by_id: dict[object, list[_Value]] = {}
    for index, result in enumerate(results):
        values_by_id.setdefault((index,) if result.id is None else result.id, []).append(result.value)
    for values in values_by_id.values():
        class_names = list(dict.fromkeys(name for value in values for name in value.labels))
        for value in values:
            if value.has_area and len(class_names) != 1:
                raise SegcrfError(f"A region of {label} has {len(class_names)} labels. Give it exactly one.")
            if value.has_area:
                yield value.model_copy(update={"labels": class_names})
                break


def _draw_mask(values: list[_Value], shape: ImageShape) -> RawMask:
    """Label Studio's regions have no depth, so a smaller one covers a larger one."""
    return draw_regions([_decode_region(value, shape) for value in values], shape, smallest_on_top=True)


def _decode_region(value: _Value, shape: ImageShape) -> Region:
    (name,) = value.labels
    if value.rle or value.bitmask:
        alpha = _decode_brush(value.rle, shape) if value.rle else _decode_bitmask(value.bitmask or "", shape)
        return encode_bitmap(name, alpha > alpha.max() // 2, shape)  # strokes are translucent, with smoothed edges
    pixels_per_percent = np.array(shape[::-1]) / 100
    if value.points:
        return fill_polygons(name, [np.array(value.points) * pixels_per_percent], shape)
    # x and y are the pivot: the center of an ellipse, or the top left corner of a rectangle.
    if value.radius_y:
        vertices = get_ellipse_vertices((value.x, value.y), (value.radius_x, value.radius_y))
    else:
        vertices = get_box_vertices(value.x, value.y, value.x + value.width, value.y + value.height)
    pivot = np.array([value.x, value.y]) * pixels_per_percent
    return fill_polygons(name, [rotate_vertices(vertices * pixels_per_percent, value.rotation, pivot)], shape)


def _decode_bitmask(data_url: str, shape: ImageShape) -> np.ndarray:
    """Return the alpha channel of an embedded PNG, uint8 (H, W)."""
    bitmask = decode_with_pillow(open_base64(data_url), "a bitmask")
    if not bitmask.has_alpha or bitmask.pixels.shape[:2] != shape:
        raise ValueError("a bitmask is not a transparent PNG of the image's size")
    return bitmask.pixels[..., -1]


def _decode_brush(rle: list[int], shape: ImageShape) -> np.ndarray:
    """Return the alpha channel, uint8 (H, W), of a brush mask's row-major RGBA values.

    The bit stream has the number of values, their bit width, and four bit widths for run lengths. Each run then has a
    flag for repetition, the index of its length's width, its length, and one repeated value or all of its values.
    """
    bits = f"{int.from_bytes(bytes(rle)):0{8 * len(rle)}b}"
    position = 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("the RLE of a brush mask is truncated")
        return int(bits[position - count : position], 2)

    value_count = read_bits(32)
    if value_count != 4 * math.prod(shape):
        raise ValueError(f"the RLE of a brush mask has {value_count // 4} pixels, but its image has {math.prod(shape)}")
    value_width = read_bits(5) + 1
    length_widths = [read_bits(4) + 1 for _ in range(4)]
    alpha = np.zeros(math.prod(shape), np.uint8)
    start = 0
    while start < value_count:
        is_repeated = read_bits(1)
        stop = start + read_bits(length_widths[read_bits(2)]) + 1
        if is_repeated:
            alpha[start // 4 : stop // 4] = read_bits(value_width)  # alpha is every fourth value
        else:
            values = [read_bits(value_width) for _ in range(start, stop)]
            alpha[start // 4 : stop // 4] = values[3 - start % 4 :: 4]
        start = stop
    return alpha.reshape(shape)

"""CVAT for images 1.1: an XML file with an ``<image>`` element of shapes for each image."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from segcrf.datasets.annotations import (
    ImageAnnotation,
    ImageLocator,
    compute_digest,
    create_region_dataset,
    normalize_region_name,
    pair_annotations,
)
from segcrf.datasets.regions import (
    ImageShape,
    Region,
    check_run_lengths,
    draw_regions,
    encode_bitmap,
    fill_polygons,
    get_box_vertices,
    get_ellipse_vertices,
    rotate_vertices,
)
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset, find_split_in_stem, parse_split_name
from segcrf.io.decoding import check_size, report_decoding_errors
from segcrf.io.masks import RawMask
from segcrf.runtime.errors import SegcrfError

_ATTRIBUTES_BY_TAG = {
    "polygon": ("points",),
    "mask": ("rle", "left", "top", "width", "height"),
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
}
"""The shapes that have an area, and the attributes that each requires."""

_HEADER_BYTE_COUNT = 4096

type _Shape = tuple[str, str, Mapping[str, str]]
"""A class name, and the tag and attributes of its element."""


def discover_cvat(listing: DirectoryListing) -> DiscoveredDataset | None:
    paths = list(filter(_has_annotations_element, listing.list_by_suffix([".xml"])))
    if not paths:
        return None
    locator = ImageLocator(listing)
    annotations = []
    declared_names = []
    used_names: set[str] = set()
    tag_counts: Counter[str] = Counter()
    for path in paths:
        with report_decoding_errors(path):
            root = ElementTree.parse(path).getroot()
            if root.find("track") is not None:
                raise SegcrfError(f"{path} has the tracks of 'CVAT for video'. Export it as 'CVAT for images 1.1'.")
            declared_names += [normalize_region_name(name.text or "") for name in root.iterfind("meta//label/name")]
            for element in root.iterfind("image"):
                shapes = _list_shapes(element)
                used_names.update(name for name, _, _ in shapes)
                tag_counts.update(child.tag for child in element)
                annotations.append(_create_annotation(path, element, shapes, locator))
    if not tag_counts.keys() & {"polygon", "mask", "ellipse"}:
        raise SegcrfError(f"{paths[0]} has no polygon, mask or ellipse. Boxes and lines alone are no segmentation.")

    notes = [
        f"{count} <{tag}> shapes are not used, since they have no area."
        for tag, count in tag_counts.items()
        if tag not in (*_ATTRIBUTES_BY_TAG, "tag")
    ]
    class_names = [name for name in declared_names if name in used_names] + sorted(used_names)
    pairs, unpaired = pair_annotations(listing, annotations)
    return create_region_dataset("CVAT", pairs, unpaired, class_names, paths[0], notes)


def _has_annotations_element(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotations" in file.read(_HEADER_BYTE_COUNT).replace(b"\0", b"")  # UTF-16 too


def _get_attributes(element: ElementTree.Element, *names: str) -> list[str]:
    if missing_names := [name for name in names if name not in element.attrib]:
        raise ValueError(f"a <{element.tag}> element has no attribute {missing_names[0]}")
    return [element.attrib[name] for name in names]


def _list_shapes(image_element: ElementTree.Element) -> list[_Shape]:
    """Return the shapes that have an area, from the lowest z_order to the highest."""
    shapes: list[_Shape] = []
    for element in sorted(image_element, key=lambda element: int(element.get("z_order", 0))):
        if element.tag in _ATTRIBUTES_BY_TAG:
            label = _get_attributes(element, "label", *_ATTRIBUTES_BY_TAG[element.tag])[0]
            shapes.append((normalize_region_name(label), element.tag, element.attrib))
    return shapes


def _create_annotation(
    path: Path, element: ElementTree.Element, shapes: list[_Shape], locator: ImageLocator
) -> ImageAnnotation:
    name, height, width = _get_attributes(element, "name", "height", "width")
    subset = element.get("subset", "")
    stated_path = f"{subset}/{name}" if subset else name  # a project's images are in a directory for each subset
    split = parse_split_name(subset) or find_split_in_stem(path)
    return ImageAnnotation(
        document=path,
        stated_path=stated_path,
        image_path=locator.find_image(stated_path, path, split),
        content=compute_digest(shapes),
        draw=partial(_draw_mask, shapes),
        shape=(max(int(height), 0), max(int(width), 0)),
        split=split,
        is_annotated=bool(shapes),
    )


def _draw_mask(shapes: list[_Shape], image_shape: ImageShape) -> RawMask:
    return draw_regions([_decode_region(*shape, image_shape) for shape in shapes], image_shape, smallest_on_top=False)


def _decode_region(name: str, tag: str, attributes: Mapping[str, str], image_shape: ImageShape) -> Region:
    values = [attributes[key] for key in _ATTRIBUTES_BY_TAG[tag]]
    if tag == "polygon":
        points = [point.split(",") for point in values[0].strip("; ").split(";")]
        return fill_polygons(name, [[(float(x), float(y)) for x, y in points]], image_shape)
    if tag == "mask":
        left, top, width, height = (int(float(value)) for value in values[1:])
        return encode_bitmap(name, _decode_rle(values[0], (height, width)), image_shape, top, left)
    numbers = list(map(float, values))
    vertices = get_box_vertices(*numbers) if tag == "box" else get_ellipse_vertices(numbers[:2], numbers[2:])
    rotated = rotate_vertices(vertices, float(attributes.get("rotation", 0)), vertices.mean(axis=0))
    return fill_polygons(name, [rotated], image_shape)


def _decode_rle(text: str, box_shape: ImageShape) -> np.ndarray:
    """Return the bitmap of a mask's bounding box, bool (h, w), from alternating row-major runs of 0 and 1."""
    check_size("A <mask> element", *box_shape)
    lengths = np.array(text.split(","), np.int64)
    check_run_lengths(lengths, box_shape)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(box_shape)

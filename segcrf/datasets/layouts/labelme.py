"""LabelMe: one JSON file of shapes for each image, which it may also embed."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image, ImageDraw
from pydantic import Field

from segcrf.datasets.annotations import (
    IGNORED,
    ClassName,
    ImageLocator,
    ImageSide,
    Record,
    create_drawn_source,
    create_region_dataset,
    has_keys,
    open_base64,
    read_class_list,
    read_json,
)
from segcrf.datasets.regions import BACKGROUND, ImageShape
from segcrf.datasets.sources import (
    DirectoryListing,
    DiscoveredDataset,
    Pair,
    Source,
    create_file_source,
    find_split_in_path,
    to_posix_path,
)
from segcrf.io.decoding import IMAGE_SUFFIXES, report_decoding_errors
from segcrf.io.images import decode_image, read_image
from segcrf.io.masks import MaskValue, RawMask
from segcrf.io.raster import Raster
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_CLASSES

# The sizes at which LabelMe's own converters draw lines and points.
_LINE_WIDTH = 10
_POINT_RADIUS = 5

_Coordinate = Annotated[float, Field(gt=-1e6, lt=1e6)]


class _Shape(Record):
    label: ClassName
    points: Annotated[list[tuple[_Coordinate, _Coordinate]], Field(min_length=1)]
    shape_type: (
        Literal["polygon", "rectangle", "oriented_rectangle", "circle", "line", "linestrip", "point", "points", "mask"]
        | None
    ) = None
    mask: str | None = None


class _Document(Record):
    shapes: list[_Shape]
    image_path: str | None = Field(None, alias="imagePath")
    image_data: str | None = Field(None, alias="imageData")
    height: ImageSide | None = Field(None, alias="imageHeight")
    width: ImageSide | None = Field(None, alias="imageWidth")


def discover_labelme(listing: DirectoryListing) -> DiscoveredDataset | None:
    document_paths = [path for path in listing.list_by_suffix([".json"]) if has_keys(path, "shapes")]
    if not document_paths:
        return None
    finder = _ImageFinder(listing, document_paths)
    pairs = []
    unpaired = {*document_paths, *listing.list_by_suffix(IMAGE_SUFFIXES)}
    used_names: set[str] = set()
    for path in document_paths:
        source = create_file_source(path, _read_document)
        document = source.read()  # read again for drawing, since embedded images would fill the memory
        image_path = finder.find_image(path, document)
        if image_path is not None:
            image = create_file_source(image_path, read_image)
        elif document.image_data:
            image = Source(source.label, source.version, partial(_read_embedded_image, source))
        else:
            continue
        shape = (document.height, document.width) if document.height and document.width else None
        mask = create_drawn_source(source.label, source.version, partial(_draw_mask, source), shape, image)
        name = listing.get_name(path)
        pairs.append(Pair(name, image, mask, find_split_in_path(name)))
        unpaired -= {path, image_path}
        used_names.update(drawn.label for drawn in document.shapes)

    notes = []
    if finder.renamed_paths:
        notes.append(
            f"The imagePath of {format_list(finder.renamed_paths, 3)} is an image with another JSON file, so the "
            "image with the same stem is used."
        )
    list_paths = listing.list_by_name("labels.txt", "classes.txt", "class_names.txt")
    if not list_paths:
        return create_region_dataset("LabelMe", pairs, unpaired, sorted(used_names), listing.root, notes)
    class_names = [*read_class_list(list_paths[0]).values(), *(used_names & {IGNORED})]
    return create_region_dataset("LabelMe", pairs, unpaired, class_names, list_paths[0], notes)


class _ImageFinder:
    """Finds each document's image file. `renamed_paths` collects the documents whose imagePath is out of date."""

    def __init__(self, listing: DirectoryListing, document_paths: list[Path]) -> None:
        self.renamed_paths: list[Path] = []
        self._locator = ImageLocator(listing)
        self._document_stems = {path.with_suffix("") for path in document_paths}
        self._images_by_stem: dict[Path, list[Path]] = {}
        for path in listing.list_by_suffix(IMAGE_SUFFIXES):
            self._images_by_stem.setdefault(path.with_suffix(""), []).append(path)

    def find_image(self, path: Path, document: _Document) -> Path | None:
        """Return the file at imagePath, as LabelMe does, or else the one with the document's stem."""
        stated_path = document.image_path or ""
        stated_image = self._locator.find_relative_image(stated_path, path)
        same_stem_images = self._images_by_stem.get(path.with_suffix(""), [])
        if stated_image is not None:
            # Renumbering images with their documents leaves imagePath at another document's image.
            has_other_document = stated_image.with_suffix("") in self._document_stems
            if stated_image in same_stem_images or not (same_stem_images and has_other_document):
                return stated_image
            self.renamed_paths.append(path)
        if len(same_stem_images) > 1:
            suffix = to_posix_path(stated_path).suffix.lower()
            same_stem_images = [
                image for image in same_stem_images if image.suffix.lower() == suffix
            ] or same_stem_images
        if len(same_stem_images) == 1:
            return same_stem_images[0]
        if document.image_data:
            return None
        if same_stem_images:
            raise SegcrfError(
                f"{path} may annotate {same_stem_images[0]} or {same_stem_images[1]}. Correct its imagePath."
            )
        return self._locator.find_image(stated_path, path)


def _read_document(path: Path) -> _Document:
    return read_json(path, _Document, "LabelMe")


def _read_embedded_image(source: Source[_Document]) -> Raster:
    with report_decoding_errors(source.label):
        return decode_image(open_base64(source.read().image_data or ""), source.label)


def _draw_mask(source: Source[_Document], image_shape: ImageShape) -> RawMask:
    """Draw with Pillow, as LabelMe's converters do: a shape includes its outline, and covers the earlier shapes."""
    shapes = source.read().shapes
    names = list(dict.fromkeys([BACKGROUND, *(shape.label for shape in shapes)]))
    if len(names) > MAX_CLASSES + 1:
        raise SegcrfError(f"{source.label} has {len(names)} classes; the limit is {MAX_CLASSES}. Merge some.")
    canvas = Image.new("L", image_shape[::-1])
    for shape in shapes:
        _draw_shape(ImageDraw.Draw(canvas), shape, names.index(shape.label))
    return RawMask(np.asarray(canvas), [MaskValue(name=name) for name in names])


def _draw_shape(draw: ImageDraw.ImageDraw, shape: _Shape, code: int) -> None:
    xs, ys = zip(*shape.points, strict=True)
    match shape.shape_type:
        case "rectangle":
            draw.rectangle((min(xs), min(ys), max(xs), max(ys)), fill=code)
        case "circle":
            draw.circle(shape.points[0], math.dist(*shape.points), fill=code)
        case "point" | "points":
            for point in shape.points:
                draw.circle(point, _POINT_RADIUS, fill=code)
        case "line" | "linestrip":
            draw.line(shape.points, fill=code, width=_LINE_WIDTH)
        case "mask":
            bitmap = decode_image(open_base64(shape.mask or ""), "a shape's mask").pixels[..., 0] > 0
            draw.bitmap((int(min(xs)), int(min(ys))), Image.fromarray(bitmap), fill=code)
        case _ if len(shape.points) > 2:
            draw.polygon(shape.points, fill=code)

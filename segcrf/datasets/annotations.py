"""What the layouts of annotation tools share: parsing JSON, class lists, and locating the annotated images."""

import base64
import hashlib
import io
import posixpath
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from segcrf.config import SPLITS, Split
from segcrf.datasets.class_files import read_classes
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.pairing import parse_directory
from segcrf.datasets.regions import BACKGROUND, ImageShape
from segcrf.datasets.sources import (
    DirectoryListing,
    DiscoveredDataset,
    Pair,
    Source,
    create_file_source,
    find_split_in_path,
    list_path_tails,
    normalize_filename,
    to_posix_path,
)
from segcrf.io.decoding import IMAGE_SUFFIXES, check_size, report_decoding_errors
from segcrf.io.images import read_image
from segcrf.io.masks import MaskValue, RawMask
from segcrf.io.raster import Raster
from segcrf.io.text import normalize_class_name, read_lines, read_text
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_CLASSES

IGNORED = "__ignore__"
"""The name of a region whose pixels are unlabeled."""

_BACKGROUND_NOTE = "Pixels outside the shapes are background. For unlabelled: --set 'data.unlabelled=[0]'."


def normalize_region_name(label: str) -> str:
    """Return the class name for a tool's `label`. LabelMe and its converters call the background _background_."""
    name = normalize_class_name(label)
    if not name:
        raise ValueError("a class name is empty")
    return BACKGROUND if name == "_background_" else name


ClassName = Annotated[str, AfterValidator(normalize_region_name)]
ImageSide = Annotated[int, Field(gt=0)]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


def read_json[Document: BaseModel](path: Path, schema: type[Document], format_name: str) -> Document:
    try:
        return schema.model_validate_json(read_text(path))
    except ValidationError as error:
        raise SegcrfError(f"{path} is not valid {format_name}{format_problem(error)}. Export it again.") from None


def format_problem(error: ValidationError) -> str:
    """Format the first problem, as in " at shapes.0.label: Field required"."""
    problem = error.errors()[0]
    location = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))  # without union member types
    return f" at {location}: {problem['msg']}" if location else f": {problem['msg']}"


def has_keys(path: Path, *keys: str) -> bool:
    """Return whether a JSON file's text contains all `keys`. A damaged file still does, and is then reported."""
    text = read_text(path)
    return all(f'"{key}"' in text for key in keys)


def open_base64(text: str) -> io.BytesIO:
    """Return the content of base64 `text`, which may be a data URL."""
    return io.BytesIO(base64.b64decode(text.rpartition(",")[2]))


def read_class_list(path: Path) -> dict[int, str]:
    """Return the names in a class file by their indices. It need not list the background, so one name is enough."""
    lines = [line for line in read_lines(path) if line != IGNORED]
    is_labelme_list = read_lines(path)[:2] == [IGNORED, "_background_"]  # LabelMe takes each line as it stands
    if is_labelme_list or len(lines) < 2:
        return dict(enumerate(map(normalize_region_name, lines)))
    names: dict[int, str] = {}
    for position, (name, mask_values) in enumerate(read_classes(path).classes.items()):
        indices = [mask_value.value for mask_value in mask_values if mask_value.value is not None]
        names |= dict.fromkeys(indices or [position], normalize_region_name(name))
    return dict(sorted(names.items()))


def create_region_dataset(
    layout: str,
    pairs: list[Pair],
    unpaired: Iterable[Path],
    class_names: Iterable[str],
    class_source: object,
    notes: Sequence[str] = (),
) -> DiscoveredDataset:
    """Return the data set of a layout whose masks hold named regions. `class_source` is named in error messages."""
    classes: dict[str, list[MaskValue]] = {name: [] for name in class_names}
    unlabeled = [] if classes.pop(IGNORED, None) is None else [MaskValue(name=IGNORED)]
    if (class_count := len({BACKGROUND, *classes})) > MAX_CLASSES:
        raise SegcrfError(
            f"{class_source} has {class_count} classes with the background; the limit is {MAX_CLASSES}. Merge some."
        )
    return DiscoveredDataset(
        layout,
        pairs,
        ClassDeclaration(classes, str(class_source), unlabeled),
        unpaired=sorted(unpaired),
        notes=[_BACKGROUND_NOTE, *notes],
        has_named_regions=True,
    )


def compute_digest(content: object) -> str:
    """Hash the `repr` of `content`, which must contain no arrays: theirs is abbreviated."""
    return hashlib.sha256(repr(content).encode()).hexdigest()


def create_drawn_source(
    label: str, content: str, draw: Callable[[ImageShape], RawMask], shape: ImageShape | None, image: Source[Raster]
) -> Source[RawMask]:
    """Return the source of a mask that `draw` rasterizes at `shape`, or at the shape of `image` if none is stated.

    `content` is any text that changes when the annotation does.
    """

    @cache
    def get_shape() -> ImageShape:
        height, width = shape or image.read().pixels.shape[:2]
        check_size(label, height, width)
        return height, width

    def read() -> RawMask:
        with report_decoding_errors(label):
            return draw(get_shape())

    return Source(label, compute_digest((content, shape or image.version)), read)


class ImageLocator:
    """Finds the file that an annotation names by a path from another machine. Paths are compared by `normalize`."""

    def __init__(self, listing: DirectoryListing, normalize: Callable[[str], str] = normalize_filename) -> None:
        self._listing = listing
        self._normalize = normalize
        self._path_by_relative: dict[str, Path] = {}
        self._paths_by_tail: dict[str, list[Path]] = {}
        self._in_mask_directory: set[Path] = set()
        parse = cache(parse_directory)
        for path in listing.list_by_suffix(IMAGE_SUFFIXES):
            relative = listing.files[path]
            self._path_by_relative[normalize(str(relative))] = path
            for tail in list_path_tails(relative) + list_path_tails(relative.with_suffix("")):
                self._paths_by_tail.setdefault(normalize(tail), []).append(path)
            if parse(relative.parent)[0]:
                self._in_mask_directory.add(path)

    def find_relative_image(self, stated_path: str, document: Path) -> Path | None:
        """Return the image at exactly `stated_path` from the directory of `document`."""
        relative = posixpath.normpath(self._listing.files[document].parent / to_posix_path(stated_path))
        return self._path_by_relative.get(self._normalize(relative))

    def find_image(self, stated_path: str, document: Path, split: Split | None = None) -> Path | None:
        """Return the image near `document`, or else the one whose path ends most like `stated_path`."""
        for directory in (".", "images", "../images"):
            path = self.find_relative_image(f"{directory}/{stated_path}", document)
            if path is not None and path not in self._in_mask_directory:
                return path
        tails = map(self._normalize, list_path_tails(to_posix_path(stated_path)))
        candidates = next((self._paths_by_tail[tail] for tail in tails if tail in self._paths_by_tail), [])
        preferences: list[Callable[[Path], bool]] = [
            lambda path: path not in self._in_mask_directory,
            lambda path: path.is_relative_to(document.parent),
            lambda path: split is not None and find_split_in_path(str(self._listing.files[path])) == split,
        ]
        for is_preferred in preferences:
            if len(candidates) > 1:
                candidates = list(filter(is_preferred, candidates)) or candidates
        if len(candidates) > 1:
            raise SegcrfError(f"{stated_path} in {document} may be {candidates[0]} or {candidates[1]}. Remove one.")
        return candidates[0] if candidates else None


@dataclass(frozen=True)
class ImageAnnotation:
    """One image's entry in a `document` that annotates many. `image_path` is None if `stated_path` does not exist.

    See `create_drawn_source` for `content`, `draw` and `shape`, and `Pair` for `split` and `is_annotated`.
    """

    document: Path
    stated_path: str
    image_path: Path | None
    content: str
    draw: Callable[[ImageShape], RawMask]
    shape: ImageShape | None
    split: Split | None
    is_annotated: bool


def pair_annotations(listing: DirectoryListing, annotations: Sequence[ImageAnnotation]) -> tuple[list[Pair], set[Path]]:
    """Return a pair for each annotation whose image exists, and the unpaired and the missing images."""
    annotation_by_image: dict[Path, ImageAnnotation] = {}
    unpaired = set(listing.list_by_suffix(IMAGE_SUFFIXES))
    for annotation in annotations:
        path = annotation.image_path
        if path is None:
            unpaired.add(annotation.document.parent / annotation.stated_path)
        elif path in annotation_by_image:
            annotation_by_image[path] = _merge_duplicates(listing, annotation_by_image[path], annotation)
        else:
            annotation_by_image[path] = annotation
    if annotations and not annotation_by_image:
        raise SegcrfError(
            f"None of the images in {annotations[0].document}, such as {annotations[0].stated_path}, is in "
            f"{listing.root}. Copy them there."
        )

    pairs = []
    for path, annotation in annotation_by_image.items():
        name = listing.get_name(path)
        image = create_file_source(path, read_image)
        label = f"{annotation.stated_path} in {annotation.document}"
        mask = create_drawn_source(label, annotation.content, annotation.draw, annotation.shape, image)
        split = annotation.split or find_split_in_path(name)
        pairs.append(Pair(name, image, mask, split, is_annotated=annotation.is_annotated))
    return pairs, unpaired - annotation_by_image.keys()


def _merge_duplicates(listing: DirectoryListing, first: ImageAnnotation, second: ImageAnnotation) -> ImageAnnotation:
    """Merge two entries of one image, as in all.json and test.json. The more held-out split applies."""
    if first.is_annotated and second.is_annotated and first.content != second.content:
        if first.document == second.document:
            raise SegcrfError(f"{first.document} has two different annotations of {first.image_path}. Remove one.")
        setting = shlex.quote(f"data.masks={listing.files[first.document]}")
        raise SegcrfError(
            f"{first.document} and {second.document} annotate {first.image_path} differently. Choose the files to "
            f"read with a pattern, as in: --set {setting}"
        )
    split = max(filter(None, (first.split, second.split)), key=SPLITS.index, default=None)
    return replace(first if first.is_annotated else second, split=split)

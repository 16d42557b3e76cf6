"""Open an image and its labels as volumes on one grid, if the image is a stack, a NIfTI volume or a scene."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from segcrf.config import DataConfig
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.polygon_classes import assign_polygon_classes
from segcrf.io.decoding import IMAGE_SUFFIXES, POLYGON_SUFFIXES, TIFF_SUFFIXES
from segcrf.io.masks import read_mask
from segcrf.io.reader import is_tiff
from segcrf.io.volume import Volume
from segcrf.io.volumes import PlainImage, is_nifti, is_scene, open_volume, read_position_tags, report_missing_extra
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_BANDS, MAX_PIXELS


@dataclass(frozen=True)
class VolumePair:
    """An `image` and its aligned `labels`. Polygons also declare their classes."""

    image: Volume
    labels: Volume
    declared: ClassDeclaration | None = None
    notes: list[str] = field(default_factory=list)


def open_volume_pair(image_path: Path, labels_path: Path, data: DataConfig) -> VolumePair | None:
    """Return None for an ordinary image and its mask, which are read whole."""
    if data.labels is None and _is_ordinary_pair(image_path, labels_path):
        return None
    image = open_volume(image_path, has_band_pages=data.pages == "bands")
    if labels_path.suffix.lower() in POLYGON_SUFFIXES:
        return _open_polygons(image or PlainImage(image_path), labels_path, data)
    if image is None:
        return None
    labels = open_volume(labels_path, has_band_pages=image.plane_count == 1, is_mask=True) or PlainImage(labels_path)
    if is_nifti(image_path):
        return _align_nifti_labels(image, labels, data)
    # In a directory, a few pages are bands wherever the mask can be read as one plane.
    may_have_band_pages = data.labels is None and data.pages is None and image.plane_count > 1
    if may_have_band_pages and image.plane_count * image.band_count <= MAX_BANDS and _is_one_plane(labels, image):
        return None
    return VolumePair(image, image.align_labels(labels))


def _is_ordinary_pair(image_path: Path, labels_path: Path) -> bool:
    """Recognize most pairs in a directory cheaply. GeoTIFFs that are on one grid need no rasterio."""
    if image_path.suffix.lower() not in TIFF_SUFFIXES:
        return image_path.suffix.lower() in IMAGE_SUFFIXES
    if not is_scene(image_path):
        return False
    tags = read_position_tags(image_path) if is_tiff(image_path) else {}
    if tags and math.prod(tags[name][0] for name in ("ImageWidth", "ImageLength")) > MAX_PIXELS:
        return False
    return not is_scene(labels_path) or bool(tags and is_tiff(labels_path) and tags == read_position_tags(labels_path))


def _is_one_plane(labels: Volume, image: Volume) -> bool:
    """Return whether `labels` has one page, or a binary page for each class."""
    if labels.plane_count == 1:
        return True
    try:
        mask = read_mask(labels.path)
    except SegcrfError:
        return False
    class_count = sum(bool(value.value) for value in mask.values)
    return mask.is_one_based and (labels.plane_count != image.plane_count or class_count > 1)


def _align_nifti_labels(image: Volume, labels: Volume, data: DataConfig) -> VolumePair:
    from segcrf.io.formats.nifti import NiftiVolume

    if data.pages is None and image.time_count > labels.time_count == 1:
        image = NiftiVolume(image.path, has_band_axis=True)
    labels = image.align_labels(labels)
    if data.labels is not None and data.empty_slices != "background" and isinstance(labels, NiftiVolume):
        labels.exclude_unpainted_cross_sections()
    return VolumePair(image, labels)


def _open_polygons(image: Volume, path: Path, data: DataConfig) -> VolumePair:
    with report_missing_extra("geo", path):
        from segcrf.io.formats.polygons import PolygonLabels, read_features
    features = read_features(path, data.layer)
    values, declared = assign_polygon_classes(features.columns, path, data)
    labels = PolygonLabels(features, values, image, 0 if data.unlabelled == [] else None)
    notes = [f"The classes are from {declared.source}."]
    if labels.outside_count:
        notes.append(f"{labels.outside_count} of the {len(values)} polygons lie outside the image, and are not used.")
    return VolumePair(image, labels, declared, notes)

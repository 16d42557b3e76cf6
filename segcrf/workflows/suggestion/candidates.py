"""Predict each input, and describe its candidates: the image itself, a stack's slices, or a scene's windows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segcrf.datasets.statistics import compute_array_digest
from segcrf.imaging.tiling import Tile
from segcrf.io.geometry import Geometry
from segcrf.io.images import count_data_bands, read_image
from segcrf.io.planes import MAX_WHOLE_PLANE_VALUES
from segcrf.io.raster import Raster
from segcrf.io.volume import Volume
from segcrf.io.volumes import open_volume_for_bands
from segcrf.model.model import Model
from segcrf.model.volume_prediction import VolumePredictor
from segcrf.runtime.parallel import map_in_parallel
from segcrf.workflows.suggestion.patches import Patches, describe_patches, join_patches

_WINDOW_SIDE = 512
_MAX_WHOLE_IMAGE_PIXELS = 64_000_000
"""A larger image is suggested by window, even if it is no map."""

type _Prediction = tuple[tuple[slice, ...], np.ndarray, np.ndarray, np.ndarray | None]
"""A window, its float32 probabilities (h, w, L), its transformed pixels (h, w, B), and its validity (h, w) or None."""


@dataclass(frozen=True)
class Candidate:
    """`location` has the keys of ``suggest --json`` that say where it is. A run has the labels if `is_labeled`."""

    location: dict[str, Any]
    patches: Patches
    is_labeled: bool

    @property
    def uncertainty(self) -> float:
        return float(np.average(self.patches.uncertainty, weights=self.patches.areas))


def list_candidates(model: Model, labeled_digests: Container[str], path: Path, thread_count: int) -> list[Candidate]:
    """Return the candidates in one file that are not all nodata. `labeled_digests` identify the training images."""
    volume = open_volume_for_bands(path, model.preprocessor.input_band_counts)
    if volume is not None:
        return _list_volume_candidates(model, labeled_digests, volume, thread_count)
    raster = read_image(path)
    is_labeled = compute_array_digest(raster.pixels) in labeled_digests
    windows = describe_image(model, raster, path, thread_count)
    return [Candidate({"image": str(path), **location}, patches, is_labeled) for location, patches in windows]


def describe_image(
    model: Model, raster: Raster, name: object, thread_count: int = 1
) -> list[tuple[dict[str, Any], Patches]]:
    """Return the location within `raster` and the patches of each of its candidates."""
    pixels = model.preprocessor.transform_bands(raster, name)
    predictions = (
        (window, probabilities, pixels[window], None if raster.is_valid is None else raster.is_valid[window])
        for window, probabilities in model.predict_windows(pixels, name, thread_count)
    )
    band_count = pixels.shape[2] if pixels.shape[2] in model.preprocessor.band_counts else count_data_bands(pixels)
    return list(_describe_plane(model, predictions, (pixels.shape[0], pixels.shape[1]), band_count, raster.geometry))


def _list_volume_candidates(
    model: Model, labeled_digests: Container[str], volume: Volume, thread_count: int
) -> list[Candidate]:
    predictor = VolumePredictor(model, volume)
    transform = model.preprocessor.create_band_transform(predictor.samples, volume.path)
    band_count = len(transform.transform_pixels(predictor.samples.T).T)
    if band_count not in model.preprocessor.band_counts:
        band_count = count_data_bands(predictor.samples.T[None])

    def list_plane_candidates(index: int) -> list[Candidate]:
        location: dict[str, Any] = {"image": str(volume.path)}
        if volume.time_count > 1:
            location["time"] = index // volume.depth_count
        if volume.depth_count > 1:
            location |= locate_slice(volume, index)
        # The labels of a scene may cover only a few of its windows.
        is_labeled = (
            volume.plane_count > 1
            and volume.value_count <= MAX_WHOLE_PLANE_VALUES
            and compute_array_digest(volume.read_image(index).pixels) in labeled_digests
        )
        predictions = (
            (window, probabilities, transform.transform_pixels(raster.pixels), raster.is_valid)
            for window, probabilities, raster in predictor.predict_plane(
                index, max(thread_count // volume.plane_count, 1)
            )
        )
        windows = _describe_plane(model, predictions, volume.plane_shape, band_count, volume.geometry)
        return [Candidate(location | window_location, patches, is_labeled) for window_location, patches in windows]

    planes = map_in_parallel(list_plane_candidates, range(volume.plane_count), thread_count)
    return [candidate for candidates in planes for candidate in candidates]


def _describe_plane(
    model: Model, predictions: Iterable[_Prediction], shape: tuple[int, int], band_count: int, geometry: Geometry
) -> Iterator[tuple[dict[str, Any], Patches]]:
    """Cut the predicted windows along the edges of the candidates, and yield each one's location and patches."""
    is_split = geometry.transform is not None or math.prod(shape) > _MAX_WHOLE_IMAGE_PIXELS
    row_edges, column_edges = (
        np.linspace(0, length, (math.ceil(length / _WINDOW_SIDE) if is_split else 1) + 1).astype(int).tolist()
        for length in shape
    )
    parts = defaultdict(list)
    for (rows, columns), probabilities, pixels, is_valid in predictions:
        scaled = model.preprocessor.crop_pixels(pixels[..., :band_count], Tile.from_shape(probabilities.shape[:2]).core)
        for top, bottom, local_rows in _split_span(rows, row_edges):
            for left, right, local_columns in _split_span(columns, column_edges):
                part = local_rows, local_columns
                part_is_valid = None if is_valid is None else is_valid[part]
                pixel_count = (bottom - top) * (right - left)
                patches = describe_patches(scaled[part], probabilities[part], part_is_valid, pixel_count)
                parts[top, left, bottom, right].append(patches)
    for (top, left, bottom, right), candidate_parts in sorted(parts.items()):
        patches = join_patches(candidate_parts)
        if len(patches.areas):
            is_whole = (bottom - top, right - left) == shape
            yield {} if is_whole else _locate_window(top, left, bottom, right, geometry), patches


def _split_span(span: slice, edges: list[int]) -> Iterator[tuple[int, int, slice]]:
    """Yield each interval between `edges` that overlaps `span`, and that overlap relative to `span`."""
    for start, stop in itertools.pairwise(edges):
        overlap = slice(max(start, span.start) - span.start, min(stop, span.stop) - span.start)
        if overlap.start < overlap.stop:
            yield start, stop, overlap


def locate_slice(volume: Volume, index: int) -> dict[str, int]:
    """Return the plane's index in the file. A NIfTI file may store its planes along any axis, in either order."""
    window = Tile.from_shape(volume.plane_shape).core
    first_box, second_box, box = (volume.to_stored_box(plane, window)[::-1] for plane in (0, 1, index))
    axis = next(axis for axis in range(3) if first_box[axis] != second_box[axis])
    return {"slice": box[axis].start} | ({} if volume.geometry.affine is None else {"axis": axis})


def _locate_window(top: int, left: int, bottom: int, right: int, geometry: Geometry) -> dict[str, Any]:
    location: dict[str, Any] = {"window": {"x": left, "y": top, "width": right - left, "height": bottom - top}}
    if geometry.transform is not None:
        corners = [(x, y, 1) for x in (left, right) for y in (top, bottom)]
        points = corners @ np.reshape(geometry.transform, (2, 3)).T
        location["bounds"] = [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
    return location

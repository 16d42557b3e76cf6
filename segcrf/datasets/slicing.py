"""Replace each stack or scene of a data set by its labeled planes or windows, each of which becomes one item."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from segcrf.config import DataConfig
from segcrf.datasets.sources import DiscoveredDataset, Pair, Source, create_file_source
from segcrf.datasets.statistics import VolumeStatistics, compute_array_digest
from segcrf.datasets.volume_pairs import VolumePair
from segcrf.imaging.tiling import Tile, Window
from segcrf.io.colors import BLACK, TRANSPARENT
from segcrf.io.masks import RawMask, count_values
from segcrf.io.planes import MAX_WHOLE_PLANE_VALUES, Plane, compute_moments, sample_volume
from segcrf.io.volume import Volume, has_isolated_planes
from segcrf.runtime.errors import SegcrfError

_MAX_WHOLE_SCENE_PIXELS = 4096**2
_MAX_WINDOW_SIDE = 2048
_CONTEXT_MARGIN = 192
"""The pixels that a scene's window keeps around its labels."""


def compute_volume_statistics(pair: VolumePair) -> VolumeStatistics:
    """Read the labels once to find where they are, and a stack once for its digest."""
    image = pair.image
    content = hashlib.sha256(f"{image.shape} {image.geometry.axes} {image.geometry.spacing}".encode())
    painted_counts = []
    windows = []
    if image.plane_count > 1:
        for index in range(image.plane_count):
            content.update(compute_array_digest(image.read_stored(index).pixels).encode())
            painted_counts.append(_count_painted_pixels(pair.labels.read_mask(index)))
    elif math.prod(image.plane_shape) > _MAX_WHOLE_SCENE_PIXELS or image.value_count > MAX_WHOLE_PLANE_VALUES:
        windows = _find_labeled_windows(pair)
    means, deviations = compute_moments(sample_volume(image))
    return VolumeStatistics(
        digest=content.hexdigest()[:32] if painted_counts else "",
        means=means,
        deviations=deviations,
        painted_counts=painted_counts,
        windows=[(rows.start, rows.stop, columns.start, columns.stop) for rows, columns in windows],
    )


def _count_painted_pixels(mask: RawMask) -> int:
    is_empty = [value.value == 0 or value.color in (BLACK, TRANSPARENT) or value.is_nodata for value in mask.values]
    return int(count_values(mask.indices, len(mask.values))[np.logical_not(is_empty)].sum())


def _find_labeled_windows(pair: VolumePair) -> list[Window]:
    """Split a scene into blocks, and crop each to its labels and their context."""
    side = min(_MAX_WINDOW_SIDE, math.isqrt(MAX_WHOLE_PLANE_VALUES // pair.image.band_count))
    windows = []
    for block in Tile.from_shape(pair.image.plane_shape).split_into_tiles(side, 0):
        is_labeled = pair.labels.read_stored(0, block.core).is_valid
        if is_labeled is None:
            windows.append(block.core)
        elif is_labeled.any():
            rows, columns = block.core
            windows.append((_crop_span(rows, is_labeled.any(axis=1)), _crop_span(columns, is_labeled.any(axis=0))))
    if not windows:
        raise SegcrfError(f"{pair.labels.path} labels no pixel of {pair.image.path}. Check that they belong together.")
    return windows


def _crop_span(span: slice, is_labeled: np.ndarray) -> slice:
    """Shrink `span` to where bool `is_labeled` (its length,) holds, with a margin."""
    first, last = (span.start + np.flatnonzero(is_labeled)[[0, -1]]).tolist()
    return slice(max(first - _CONTEXT_MARGIN, span.start), min(last + 1 + _CONTEXT_MARGIN, span.stop))


def slice_volumes(
    discovered: DiscoveredDataset,
    volumes: Mapping[str, VolumePair],
    statistics: Mapping[str, VolumeStatistics],
    data: DataConfig,
) -> DiscoveredDataset:
    """Return `discovered` with the planes or windows of the pairs in `volumes`, which are keyed by name."""
    counts = [np.array(volume.painted_counts) for volume in statistics.values() if volume.painted_counts]
    empty_count = sum(np.count_nonzero(own_counts == 0) for own_counts in counts)
    keeps_empty_slices = data.empty_slices == "background"
    notes = [note for volume in volumes.values() for note in volume.notes]
    if data.empty_slices is None and empty_count:
        keeps_empty_slices = not _is_partly_painted(counts, len(discovered.pairs) == 1)
        if keeps_empty_slices:
            notes.append(
                f"The {empty_count} slices that hold only 0 are used like the others. If they are not painted yet, "
                "pass --set data.empty_slices=unlabelled."
            )
        else:
            notes.append(
                f"Left out, since they are not painted: {empty_count} slices. If they show only background, pass "
                "--set data.empty_slices=background."
            )
    pairs = []
    for pair in discovered.pairs:
        if pair.name in volumes:
            pairs += _list_parts(pair, volumes[pair.name], statistics[pair.name], keeps_empty_slices)
        else:
            pairs.append(pair)
    if not pairs:
        raise SegcrfError(f"Every slice of the labels of {data.path} holds only 0. Paint some, and save them again.")
    declared = next((volume.declared for volume in volumes.values() if volume.declared), discovered.declared)
    return replace(discovered, pairs=pairs, declared=declared, notes=discovered.notes + notes)


def _is_partly_painted(painted_counts: list[np.ndarray], is_only_stack: bool) -> bool:
    """Return whether empty slices are unpainted. Each stack has the int64 painted pixel count of its planes, (N,).

    An object spans adjacent slices and tapers toward its ends. Thick slices hide the tapering, so a data set of several
    stacks is judged by adjacency alone.
    """
    counts = np.concatenate([np.pad(own_counts, (0, 1)) for own_counts in painted_counts])
    if has_isolated_planes(counts > 0) or not counts.any():
        return True
    if not is_only_stack:
        return False
    (counts,) = painted_counts
    is_empty = np.pad(counts == 0, 1)
    end_counts = counts[(counts > 0) & (is_empty[:-2] | is_empty[2:])]
    return bool(2 * np.median(end_counts) >= np.median(counts[counts > 0]))


def _list_parts(pair: Pair, volumes: VolumePair, statistics: VolumeStatistics, keeps_empty_slices: bool) -> list[Pair]:
    planes = {"": Plane(volumes.image, 0)}
    if statistics.painted_counts:
        indices = [index for index, count in enumerate(statistics.painted_counts) if count or keeps_empty_slices]
        planes = {f"{index:04}": Plane(volumes.image, index) for index in indices}
    elif statistics.windows:
        planes = {
            f"y{top}-x{left}": Plane(volumes.image, 0, (slice(top, bottom), slice(left, right)))
            for top, bottom, left, right in statistics.windows
        }
    return [
        replace(
            pair,
            name=f"{pair.name}/{part_name}" if part_name else pair.name,
            image=_create_source(volumes.image, plane, part_name, volumes, plane.read_image),
            mask=_create_source(
                volumes.labels, plane, part_name, volumes, partial(volumes.labels.read_mask, plane.index, plane.window)
            ),
            plane=plane,
            volume_name=pair.name,
            volume_digest=statistics.digest,
        )
        for part_name, plane in planes.items()
    ]


def _create_source[Content](
    volume: Volume, plane: Plane, part_name: str, volumes: VolumePair, read: Callable[[], Content]
) -> Source[Content]:
    label = f"{volume.path} ({part_name})" if part_name else str(volume.path)
    version = f"{volume.version} {volumes.image.version} {volumes.image.shape} {plane.window}"
    return Source(label, version, create_file_source(volume.path, lambda _: read()).read)

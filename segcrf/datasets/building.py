"""Build a `Dataset` from discovered pairs: read what changed, infer the legend, and assign the splits."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from segcrf.config import DataConfig
from segcrf.datasets.dataset import Dataset, Index, Item, StatisticsCache, read_pair_labels
from segcrf.datasets.legend_inference import infer_legend
from segcrf.datasets.slicing import compute_volume_statistics, slice_volumes
from segcrf.datasets.sources import DiscoveredDataset, Pair, Source, create_file_source
from segcrf.datasets.split_assignment import assign_splits, group_items
from segcrf.datasets.statistics import (
    FileStatistics,
    VolumeStatistics,
    compute_image_statistics,
    compute_label_statistics,
    compute_mask_statistics,
)
from segcrf.datasets.volume_pairs import open_volume_pair
from segcrf.io.masks import find_sidecar, read_sidecar
from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.progress import log_message

READER_VERSION = 2
"""Part of every stamp in index.json. Increase it when any file is read differently, so that all are read again."""


def build_dataset(discovered: DiscoveredDataset, data: DataConfig, seed: int, previous: Index, jobs: int) -> Dataset:
    """Read the files that changed since the `previous` index, infer the legend, and draw the missing splits."""
    discovered, volume_statistics = _expand_volumes(discovered, data, previous, jobs)
    pairs = {pair.name: pair for pair in discovered.pairs}
    index, notes = _build_index(pairs, discovered, data, previous, jobs)
    index.volumes = volume_statistics
    assert index.legend is not None
    items = [Item(pair, index.images[name][1], index.labels[name][1], index.legend) for name, pair in pairs.items()]
    if unlabeled_names := [item.name for item in items if not any(item.labels.counts)]:
        notes.append(f"Left out, since nothing in them is labeled: {format_list(unlabeled_names)}.")
    items = [item for item in items if any(item.labels.counts)]
    items.sort(key=_get_sort_key)
    if not items:
        raise SegcrfError("No pixel of any image is labeled. Check data.unlabelled, and the images' nodata pixels.")
    unpaired = [str(path) for path in discovered.unpaired]
    groups = group_items(items, data)
    dataset = Dataset(discovered.layout, items, groups, index.legend, index, unpaired, discovered.notes + notes)
    assign_splits(dataset, data, seed, previous)
    return dataset


def _get_sort_key(item: Item) -> tuple[str, int, str]:
    if item.pair.plane is not None and item.pair.volume_digest:
        return item.pair.volume_digest, item.pair.plane.index, item.labels.digest
    return item.image.digest, 0, item.labels.digest


def _expand_volumes(
    discovered: DiscoveredDataset, data: DataConfig, previous: Index, jobs: int
) -> tuple[DiscoveredDataset, StatisticsCache[VolumeStatistics]]:
    """Return the data set with slices and windows in place of its stacks and scenes, and the statistics of those."""
    volumes = {}
    for pair in discovered.pairs:
        if pair.paths is not None and (volume_pair := open_volume_pair(*pair.paths, data)):
            volumes[pair.name] = volume_pair
    if not volumes:
        return discovered, {}
    cache = _update_statistics(
        {name: f"{pair.image.version} {pair.labels.version} {pair.image.shape}" for name, pair in volumes.items()},
        lambda name: compute_volume_statistics(volumes[name]),
        previous.volumes,
        jobs,
        "check volumes",
    )
    return slice_volumes(discovered, volumes, {name: entry[1] for name, entry in cache.items()}, data), cache


def _build_index(
    pairs: dict[str, Pair], discovered: DiscoveredDataset, data: DataConfig, previous: Index, jobs: int
) -> tuple[Index, list[str]]:
    """Return an index without splits, and the notes on its legend."""
    images = _update_statistics(
        {name: pair.image.version for name, pair in pairs.items()},
        lambda name: compute_image_statistics(pairs[name].image.read()),
        previous.images,
        jobs,
        "check images",
    )
    masks = _update_statistics(
        {name: _get_mask_stamp(pair.mask) for name, pair in pairs.items()},
        lambda name: compute_mask_statistics(pairs[name].mask.read()),
        previous.masks,
        jobs,
        "check masks",
    )
    label_stamps = {}
    for name, pair in pairs.items():
        image_stamp, image = images[name]
        _, mask = masks[name]
        check_same_size(pair.image.label, image.shape, pair.mask.label, mask.shape)
        label_stamps[name] = f"{mask.digest} {image_stamp}" if image.has_nodata else mask.digest
    mask_names = {name: pair.mask.label for name, pair in pairs.items()}
    if len(set(mask_names.values())) < len(pairs):  # several masks come from one file
        mask_names = {name: f"of {name}" for name in pairs}
    legend, notes = infer_legend(
        {mask_names[name]: masks[name][1] for name in pairs},
        discovered.declared,
        data.instances,
        is_painted=data.labels is not None,
        volume_names={
            mask_names[name]: pair.volume_name
            for name, pair in pairs.items()
            if pair.volume_name and pair.name != pair.volume_name
        },
    )
    labels = _update_statistics(
        label_stamps,
        lambda name: compute_label_statistics(
            read_pair_labels(pairs[name], images[name][1], legend), len(legend.names)
        ),
        previous.labels if previous.legend == legend else {},
        jobs,
        "check labels",
    )
    index = Index(legend=legend, images=images, masks=masks, labels=labels)
    _log_changed_readings(previous, index)
    return index, notes


def check_same_size(name: object, shape: Sequence[int], other_name: object, other_shape: Sequence[int]) -> None:
    """Raise an error unless the two shapes (H, W) are equal."""
    if tuple(shape) == tuple(other_shape):
        return
    hint = "Make them the same size."
    if tuple(shape) == tuple(other_shape[::-1]):
        hint = "One is rotated, perhaps by its EXIF tag: save both upright."
    raise SegcrfError(f"{name} is {shape[1]}×{shape[0]}, but {other_name} is {other_shape[1]}×{other_shape[0]}. {hint}")


def _get_mask_stamp(mask: Source) -> str:
    sidecar_path = find_sidecar(Path(mask.label))
    return (
        mask.version
        if sidecar_path is None
        else f"{mask.version} {create_file_source(sidecar_path, read_sidecar).version}"
    )


def _update_statistics[Statistics](
    source_stamps: Mapping[str, str],
    compute_statistics: Callable[[str], Statistics],
    cache: StatisticsCache[Statistics],
    jobs: int,
    progress_title: str,
) -> StatisticsCache[Statistics]:
    """Return the statistics of each name: from `cache` if its stamp is unchanged, and otherwise computed."""
    stamps = {name: f"{READER_VERSION}/{stamp}" for name, stamp in source_stamps.items()}
    stale_names = [name for name, stamp in stamps.items() if name not in cache or cache[name][0] != stamp]
    computed = dict(
        zip(stale_names, map_in_parallel(compute_statistics, stale_names, jobs, progress_title), strict=True)
    )
    return {name: (stamp, computed[name] if name in computed else cache[name][1]) for name, stamp in stamps.items()}


def _log_changed_readings(previous: Index, index: Index) -> None:
    """Name the pairs that another reader version decoded differently. The inferred settings may rest on that."""
    caches: list[tuple[Mapping[str, tuple[str, FileStatistics]], Mapping[str, tuple[str, FileStatistics]]]] = [
        (previous.images, index.images),
        (previous.labels, index.labels),
    ]
    changed_names = set()
    for previous_cache, cache in caches:
        for name in previous_cache.keys() & cache.keys():
            stamp, statistics = previous_cache[name]
            if not stamp.startswith(f"{READER_VERSION}/") and statistics.digest != cache[name][1].digest:
                changed_names.add(name)
    if changed_names:
        log_message(
            f"The pixels or labels of {format_list(sorted(changed_names))} differ from those that an older segcrf "
            "read, so what depends on them is redone. To infer the image settings again too, run `segcrf init` with "
            "--set image.bands=auto --set image.range=auto --set image.zoom=auto"
        )

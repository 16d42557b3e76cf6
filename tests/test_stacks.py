"""TIFF stacks: their axes, their labels as a data set, and their outputs."""

import pickle

import numpy as np
import pytest
import tifffile
from support import open_dataset, save_image
from volume_support import (
    create_image,
    create_labels,
    encode_values,
    open_labeled,
    read_item_labels,
    write_thresholded,
    write_tiff,
)

from segcrf import SegcrfError
from segcrf.io.geometry import Geometry
from segcrf.io.volumes import open_volume, open_volume_for_bands
from segcrf.io.writer import check_replaceable
from segcrf.stages.setup import initialize_run, open_run

LABELS = create_labels()
IMAGE = create_image(LABELS)
IMAGEJ = {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "ZYX", "spacing": 3, "unit": "micron"}}
OME_SIZES = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3000, "PhysicalSizeZUnit": "nm"}
CALIBRATED = Geometry("ZYX", (3, 0.5, 0.25), "um")


def read_planes(volume):
    return np.stack([volume.read_image(index).pixels for index in range(volume.plane_count)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Geometry("ZYX")),
        ({"metadata": None, "compression": "lzw", "resolution": (300, 300)}, Geometry("ZYX")),
        (IMAGEJ, CALIBRATED),
        (IMAGEJ | {"truncate": True, "byteorder": ">"}, CALIBRATED),
        ({"ome": True, "metadata": {"axes": "ZYX"} | OME_SIZES}, CALIBRATED),
        (IMAGEJ | {"metadata": {"axes": "TYX", "unit": "um"}}, Geometry("TYX", (0.5, 0.25), "um")),
    ],
    ids=["shaped", "plain", "imagej", "one header", "ome", "time-lapse"],
)
def test_planes_and_geometry_survive_a_round_trip(tmp_path, options, expected):
    volume = pickle.loads(pickle.dumps(open_volume(write_tiff(tmp_path / "a.tif", np.uint16(IMAGE), **options))))
    np.testing.assert_array_equal(read_planes(volume)[..., 0], IMAGE)
    paths = write_thresholded(volume, tmp_path, ["labels", "uncertainty", "overlay", "probabilities"])
    for geometry in (volume.geometry, open_volume(paths["labels"]).geometry, open_volume(paths["overlay"]).geometry):
        assert (geometry.axes, geometry.unit) == (expected.axes, expected.unit)
        assert geometry.spacing == pytest.approx(expected.spacing)
    np.testing.assert_array_equal(tifffile.imread(paths["labels"]), encode_values(LABELS))
    np.testing.assert_array_equal(np.load(paths["probabilities"]).argmax(axis=-1), LABELS)
    assert tifffile.imread(paths["overlay"]).shape == (*LABELS.shape, 3)
    assert not tifffile.imread(paths["uncertainty"]).any()


@pytest.mark.parametrize(("axes", "options"), [("TZCYX", {"imagej": True}), ("CZTYX", {"ome": True})])
def test_channels_are_bands_and_time_is_not_depth(tmp_path, axes, options):
    hyperstack = np.stack([IMAGE, 255 - IMAGE], axis=1).reshape(2, 3, 2, 30, 40)
    stored = hyperstack.transpose(["TZCYX".index(axis) for axis in axes])
    image_path = write_tiff(tmp_path / "a.tif", stored, metadata={"axes": axes}, **options)
    dataset = open_labeled(image_path, write_tiff(tmp_path / "labels.tif", LABELS + 1))
    plane = dataset.items[3].pair.plane
    np.testing.assert_array_equal(plane.read_image().pixels, np.dstack([IMAGE[3], 255 - IMAGE[3]]))
    assert [plane.get_neighbor(offset).index for offset in (-1, 1, 5)] == [3, 4, 5]
    with tifffile.TiffFile(write_thresholded(plane.volume, tmp_path)["labels"]) as file:
        assert file.series[0].axes == "TZYX"
        np.testing.assert_array_equal(file.asarray(), encode_values(LABELS).reshape(2, 3, 30, 40))


def test_lookup_table_of_a_stack_is_not_applied(tmp_path):
    colormap = np.uint16([[0], [257], [0]] * np.arange(256))
    path = write_tiff(tmp_path / "a.tif", IMAGE, photometric="palette", colormap=colormap, **IMAGEJ)
    np.testing.assert_array_equal(read_planes(open_volume(path)), IMAGE[..., None])


def test_only_painted_slices_are_items_and_all_train(tmp_path):
    scribbles = np.zeros_like(LABELS)
    scribbles[[1, 4], 22] = LABELS[[1, 4], 22] + 1
    scribbles[[1, 4], 5] = LABELS[[1, 4], 5] + 1
    for plane in IMAGE:
        write_tiff(tmp_path / "a.tif", plane, append=True)
    dataset = open_labeled(tmp_path / "a.tif", write_tiff(tmp_path / "labels.tif", scribbles))
    assert dataset.index.splits == {"a/0001": "train", "a/0004": "train"}
    assert dataset.legend.values == [1, 2, 3]
    np.testing.assert_array_equal(read_item_labels(dataset), scribbles[[1, 4]] - np.uint8(1))


@pytest.mark.parametrize(
    ("radii", "settings", "expected"),
    [
        ([0, 9, 0, 0, 9, 0], {}, [1, 4]),
        ([0, 9, 9, 9, 0, 0], {}, [1, 2, 3]),
        ([0, 3, 9, 9, 3, 0], {}, range(6)),
        ([0, 9, 0, 0, 9, 0], {"empty_slices": "background"}, range(6)),
        ([0, 3, 9, 9, 3, 0], {"empty_slices": "unlabelled"}, [1, 2, 3, 4]),
    ],
)
def test_empty_slices_are_background_only_around_a_tapering_object(tmp_path, radii, settings, expected):
    mask = np.hypot(*np.ogrid[-15:15, -20:20]) < np.reshape(radii, (-1, 1, 1))
    labels_path = write_tiff(tmp_path / "labels.tif", np.uint8(255 * mask))
    dataset = open_labeled(write_tiff(tmp_path / "a.tif", IMAGE), labels_path, **settings)
    np.testing.assert_array_equal(read_item_labels(dataset), mask[list(expected)])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS[:5], "6 plane.* has 5 plane"),
        (LABELS[0], "data.pages=bands"),
        (LABELS[..., :39], "40×30, but .* 39×30"),
        (0 * LABELS, "holds only 0"),
    ],
)
def test_mismatched_label_stack_raises_an_error(tmp_path, labels, message):
    with pytest.raises(SegcrfError, match=message):
        open_labeled(write_tiff(tmp_path / "a.tif", IMAGE), write_tiff(tmp_path / "labels.tif", labels))


@pytest.mark.parametrize("options", [IMAGEJ, {"metadata": None}], ids=["imagej", "plain"])
def test_truncated_stack_raises_an_error(tmp_path, options):
    path = write_tiff(tmp_path / "a.tif", IMAGE, compression="zlib", **options)
    with tifffile.TiffFile(path) as file:
        size = file.pages[4].offset
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(SegcrfError, match=r"lacks .* of its planes"):
        open_volume(path)


def test_pages_are_bands_if_the_mask_or_the_model_says_so(tmp_path):
    image_path = write_tiff(tmp_path / "images/a.tif", IMAGE)
    mask_path = save_image(tmp_path / "masks/a.png", LABELS[0])
    for dataset in (open_dataset(tmp_path), open_labeled(image_path, mask_path, pages="bands")):
        assert [item.image.bands for item in dataset.items] == [6]
    assert open_volume_for_bands(image_path, [6]) is None
    assert open_volume_for_bands(image_path, [1]).plane_count == 6


def test_slices_of_one_stack_stay_in_one_split(tmp_path):
    for index in range(7):
        image = create_image(LABELS, index)
        image[0] = 0  # equal slices do not make two stacks copies
        write_tiff(tmp_path / f"images/s{index}.tif", image)
        write_tiff(tmp_path / f"masks/s{index}.tif", LABELS)
    dataset = open_dataset(tmp_path)
    file_splits = {(item.file_name, dataset.index.splits[item.name]) for item in dataset.items}
    assert len(dataset.items) == 42
    assert len(file_splits) == 7
    assert {split for _, split in file_splits} == {"train", "val", "test"}


def test_edited_output_is_protected_and_counts_as_labels(tmp_path):
    image_path = write_tiff(tmp_path / "a.tif", IMAGE)
    path = write_thresholded(open_volume(image_path), tmp_path)["labels"]
    check_replaceable(path)
    with pytest.raises(SegcrfError, match="own prediction"):
        open_labeled(image_path, path)
    write_tiff(path, LABELS + 1)
    assert len(open_labeled(image_path, path).items) == 6
    with pytest.raises(SegcrfError, match="edited since"):
        write_thresholded(open_volume(image_path), tmp_path)


def test_run_follows_moved_files_and_other_painted_slices(tmp_path):
    def write_labels(root, index):
        return write_tiff(root / "labels.tif", np.uint8((LABELS + 1) * (np.arange(6) == index)[:, None, None]))

    image_path = write_tiff(tmp_path / "old/a.tif", IMAGE)
    layers = [("test", {"data.labels": str(write_labels(tmp_path / "old", 1))})]
    initialize_run(image_path, tmp_path / "old/run", layers=layers, jobs=1)
    write_labels((tmp_path / "old").rename(tmp_path / "new"), 4)
    assert open_run(tmp_path / "new/run", 1).dataset.index.splits == {"a/0004": "train"}


@pytest.mark.parametrize(("scale", "expected"), [(1, None), (9, "volume")])
def test_stacks_are_normalized_if_their_scales_differ(tmp_path, scale, expected):
    for index, own_scale in enumerate([1, scale]):
        write_tiff(tmp_path / f"data/images/{index}.tif", np.uint16(create_image(LABELS, index)) * own_scale)
        write_tiff(tmp_path / f"data/masks/{index}.tif", LABELS)
    run = initialize_run(
        tmp_path / "data", tmp_path / "run", layers=[("test", {"data.test_share": 0.0, "data.val_share": 0.0})], jobs=1
    )
    assert run.config.image.normalization == expected
    run = initialize_run(
        tmp_path / "data", tmp_path / "run", layers=[("test", {"image.normalization": "shared"})], jobs=1
    )
    assert run.config.image.range["16-bit"] == [[51, 209 * scale]]

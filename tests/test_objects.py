"""The tables of `predict`: objects.csv and areas.csv."""

import csv
import itertools
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from support import read_files, read_pixels, save_image

import segcrf
from segcrf.imaging.components import ComponentTracker
from segcrf.io.geometry import Geometry
from segcrf.workflows.batch import BatchItem
from segcrf.workflows.measuring.batch_outputs import BatchOutputRequest, BatchOutputs
from segcrf.workflows.measuring.recording import ImageRecording

STORED = Path(__file__).parent / "stored/format-1"
MODEL = STORED / "default/model.h5"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The working directory, with two images in `in`."""
    monkeypatch.chdir(tmp_path)
    pixels = read_pixels(STORED / "scenes/test/images/scene00.png")
    save_image(Path("in/a.png"), pixels[:40, :48])
    save_image(Path("in/=b.png"), pixels[-40:, -48:])


def read_table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def measure_naively(labels, values, is_valid):
    """Return a tuple of statistics for each component of the whole array, in the order of `Components`."""
    rows = []
    for label in np.unique(labels):
        ids, count = ndimage.label((labels == label) & is_valid, np.ones((3,) * labels.ndim))
        for is_member in (ids == index + 1 for index in range(count)):
            points = np.argwhere(is_member)
            extent = *points.min(axis=0), *points.max(axis=0), *points.sum(axis=0)
            rows.append((label, len(points), np.flatnonzero(is_member)[0], *extent, values[is_member].sum()))
    return sorted(rows)


def split_randomly(window, rng, depth):
    """Partition `window` by recursive cuts, so that adjacent windows need not share their corners."""
    axis = rng.integers(len(window))
    span = window[axis]
    if depth == 0 or span.stop - span.start < 2:
        return [window]
    cut = int(rng.integers(span.start + 1, span.stop))
    halves = [(*window[:axis], half, *window[axis + 1 :]) for half in (slice(span.start, cut), slice(cut, span.stop))]
    return [part for half in halves for part in split_randomly(half, rng, depth - 1)]


@pytest.mark.parametrize(("shape", "class_count"), [((23, 31), 3), ((1, 9), 2), ((7, 9, 8), 9)])
@pytest.mark.parametrize("seed", range(6))
def test_components_of_shuffled_windows_match_whole_array(shape, class_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=shape).astype(np.uint8)
    values = rng.integers(256, size=shape).astype(np.uint8)
    is_valid = rng.random(shape) > 0.15 * seed
    windows = split_randomly(tuple(slice(0, length) for length in shape), rng, seed)
    rng.shuffle(windows)
    tracker = ComponentTracker(shape)
    parts = [tracker.add_window(window, labels[window], [values[window]], is_valid[window]) for window in windows]
    actual = sorted(tuple(row) for part in parts for row in np.column_stack(part))
    assert actual == measure_naively(labels, values, is_valid)


def test_tracker_memory_does_not_grow_with_plane_count():
    def measure_peak_memory(plane_count):
        rng = np.random.default_rng(0)
        tracker = ComponentTracker((plane_count, 48, 48))
        tracemalloc.start()
        for index in range(plane_count):
            labels = np.uint8(rng.random((1, 48, 48)) < 0.05)
            tracker.add_window((slice(index, index + 1), slice(0, 48), slice(0, 48)), labels, [labels])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak_memory(100) < 1.5 * measure_peak_memory(10)


def record_images(*images, affine=None):
    """Measure each (labels, geometry, is_valid) one index of its first axis at a time. Return both tables."""
    legend = segcrf.load(MODEL).legend
    items = [BatchItem(Path(f"{index}.tif"), str(index), {}) for index in range(len(images))]
    outputs = BatchOutputs(BatchOutputRequest(True, True), Path("out"), items, None, legend, "digest")
    with outputs.open_recording() as settings:
        summaries = []
        for item, (labels, geometry, is_valid) in zip(items, images, strict=True):
            recording = ImageRecording(settings, item.name, item.input_path, labels.shape, geometry, affine)
            probabilities = np.eye(6, dtype=np.float32)[labels] * 0.7 + 0.05
            pixels = np.stack([labels * 1000, np.indices(labels.shape)[-1]], axis=-1)
            for index in range(len(labels)):
                window = (slice(index, index + 1), *(slice(0, length) for length in labels.shape[1:]))
                window_is_valid = None if is_valid is None else is_valid[window]
                recording.add_window(window, probabilities[window], pixels[window], window_is_valid)
            summaries.append(recording.finish_image())
        outputs.write_files(summaries)
    return read_table("out/objects.csv"), read_table("out/areas.csv")


def create_box_labels():
    """Return labels (4, 6, 8) with a box of class 1 that is 2 planes deep, 3 rows high and 4 columns wide."""
    labels = np.zeros((4, 6, 8), int)
    labels[1:3, 2:5, 3:7] = 1
    return labels


def test_object_across_planes_has_one_row_in_physical_units():
    objects, areas = record_images((create_box_labels(), Geometry("ZYX", (2, 0.5, 0.25), "um"), None))
    assert len(objects) == 2
    assert objects[1] == {
        **{"image": "0", "object": "2", "class": areas[1]["class"], "pixels": "24", "volume": "6", "unit": "um^3"},
        **{"centroid_x": "4.5", "centroid_y": "3", "centroid_z": "1.5"},
        **{"world_x": "1.125", "world_y": "1.5", "world_z": "3"},
        **{"min_x": "3", "min_y": "2", "min_z": "1", "max_x": "6", "max_y": "4", "max_z": "2"},
        **{"mean_confidence": "0.75", "mean_band_1": "1000", "mean_band_2": "4.5"},
    }
    assert list(areas[1].values())[2:] == ["24", "0.125000", "6", "um^3"]


def test_time_points_are_measured_separately():
    objects, areas = record_images((create_box_labels(), Geometry("TYX", (0.5, 0.5), "um"), None))
    boxes = [(row["time"], row["area"], row["unit"]) for row in objects if row["class"] == areas[1]["class"]]
    assert boxes == [("1", "3", "um^2"), ("2", "3", "um^2")]
    assert [row["object"] for row in objects] == list("123456")
    assert [(row["time"], row["pixels"]) for row in areas[1::6]] == [("0", "0"), ("1", "12"), ("2", "12"), ("3", "0")]


def test_sheared_affine_gives_volume_and_world_position():
    affine = (0.5, 0, 0, -40), (0, 0.5, 4, -30), (0, 0, 3, 12), (0, 0, 0, 1)
    objects, _ = record_images((create_box_labels(), Geometry("ZYX", (5, 0.5, 0.5), "mm"), None), affine=affine)
    assert [objects[1][key] for key in ("volume", "world_x", "world_y", "world_z")] == ["18", "-37.75", "-22.5", "16.5"]


def test_unknown_plane_spacing_leaves_the_volume_empty():
    objects, _ = record_images((create_box_labels(), Geometry("ZYX", (np.nan, 0.5, 0.5), "um"), None))
    assert [objects[1][key] for key in ("volume", "world_x", "world_z")] == ["", "2.25", ""]


@pytest.mark.parametrize(
    ("crs", "transform", "pixel_area", "pixel_ground_area"),
    [
        ("EPSG:32633", (30, 0, 500_000, 0, -30, 5_000_000), 900, 900 / 0.9996**2),  # UTM's scale on its meridian
        ("EPSG:2263", (10, 0, 1_000_000, 0, -10, 200_000), 9.29034, 9.29034),  # US survey feet
        ("EPSG:3857", (10, 0, 0, 0, -10, 8_399_738), 100, 25.0844),  # at 60 degrees north
        ("EPSG:4326", (0.001, 0, 179.996, 0, -0.001, 60.003), 111.412 * 55.8, 111.412 * 55.8),
    ],
)
def test_map_areas_are_in_square_meters(crs, transform, pixel_area, pixel_ground_area):
    objects, areas = record_images((create_box_labels()[1], Geometry("YX", transform=transform, crs=crs), None))
    (box,) = [row for row in objects if row["pixels"] == "12"]
    for row in (box, areas[1]):
        assert row["unit"] == "m^2"
        assert float(row["area"]) == pytest.approx(12 * pixel_area, rel=1e-4)
        assert float(row["ground_area"]) == pytest.approx(12 * pixel_ground_area, rel=1e-4)
    assert float(box["world_x"]) == pytest.approx(transform[2] + 5 * transform[0], rel=1e-9)
    assert float(box["world_y"]) == pytest.approx(transform[5] + 3.5 * transform[4], rel=1e-9)


def test_nodata_splits_objects_and_has_no_area():
    labels = np.zeros((3, 5), int)
    is_valid = np.indices(labels.shape)[1] != 2
    objects, areas = record_images((labels, Geometry(), is_valid), (labels, Geometry(), labels > 0))
    assert [(row["image"], row["pixels"], row["unit"]) for row in objects] == [("0", "6", "pixel")] * 2
    assert [list(row.values())[2:] for row in areas[::6]] == [["12", "1.000000"], ["0", "0.000000"]]


def test_images_of_different_kinds_share_one_table():
    labels = create_box_labels()
    objects, _ = record_images((labels[0], Geometry(), None), (labels, Geometry("ZYX", (1, 1, 1)), None))
    assert [(row["area"], row["volume"]) for row in objects] == [("48", ""), ("", "168"), ("", "24")]


def test_predict_writes_the_objects_of_its_labels(cli):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", "--objects", "--probabilities")
    objects = read_table("out/objects.csv")
    assert list(objects[0])[:4] == ["image", "object", "class", "pixels"]
    classes = segcrf.load(MODEL).classes
    for name, cell in (("a", "a"), ("=b", "'=b")):
        confidence = np.load(f"out/{name}.probabilities.npy").max(axis=-1)
        expected = sorted(measure_naively(read_pixels(f"out/{name}.png"), confidence, True), key=lambda row: row[2])
        rows = [row for row in objects if row["image"] == cell]
        assert [(row["class"], int(row["pixels"])) for row in rows] == [(classes[row[0]], row[1]) for row in expected]
        actual_confidence = [float(row["mean_confidence"]) for row in rows]
        np.testing.assert_allclose(actual_confidence, [row[-1] / row[1] for row in expected], rtol=1e-5)
    assert not list(Path("out").glob(".*.partial"))


def test_shards_write_the_rows_of_one_call(cli):
    for options in ([], ["--shard=0/2"], ["--shard=1/2"]):
        cli.run_successfully("predict", MODEL, "in", "--out", "out", "--objects", *options)
    shard_rows = itertools.chain(*(read_table(f"out/objects.{index}-of-2.csv") for index in range(2)))
    assert list(shard_rows) == read_table("out/objects.csv")


def test_edited_object_table_is_neither_replaced_nor_removed(cli):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", "--objects")
    path = Path("out/objects.csv")
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    expected = read_files(Path("out"))
    assert "objects.csv exists" in cli.get_error_message("predict", MODEL, "in", "--out", "out", "--objects")
    assert read_files(Path("out")) == expected
    shutil.copyfile("in/=b.png", "in/a.png")
    cli.run_successfully("predict", MODEL, "in", "--out", "out")
    assert path.read_bytes() == expected["objects.csv"]


def test_object_table_is_removed_only_when_its_labels_change(cli):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", "--objects")
    cli.run_successfully("predict", MODEL, "in/a.png", "--out", "out")
    assert Path("out/objects.csv").exists()
    shutil.copyfile("in/=b.png", "in/a.png")
    cli.run_successfully("predict", MODEL, "in/a.png", "--out", "out")
    assert set(read_files(Path("out"))) == {"a.png", "=b.png"}


def test_calibrated_area_table_is_replaced_unless_edited(cli):
    image = create_box_labels(), Geometry("ZYX", (2, 1, 1), "um"), None
    for _ in range(2):
        record_images(image)
        cli.run_successfully("predict", MODEL, "in", "--out", "out", "--areas")
    record_images(image)
    path = Path("out/areas.csv")
    path.write_bytes(path.read_bytes().replace(b",48,", b",50,"))
    with pytest.raises(segcrf.SegcrfError, match=r"areas\.csv exists"):
        record_images(image)

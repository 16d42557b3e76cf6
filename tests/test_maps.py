"""Scenes: label rasters and polygons on their grid, many bands, windows, and their outputs."""

import sys

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio.control import GroundControlPoint
from support import open_dataset, save_image
from volume_support import (
    BOXES,
    CRS,
    TRANSFORM,
    create_image,
    create_labels,
    create_polygon,
    encode_values,
    open_labeled,
    write_geojson,
    write_scene,
    write_thresholded,
)

from segcrf import SegcrfError
from segcrf.datasets import slicing
from segcrf.io import scratch
from segcrf.io.volumes import open_volume
from segcrf.stages.setup import initialize_run

LABELS = create_labels()[0]
BANDS = create_image(np.stack([LABELS] * 3))


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "scene.tif", BANDS)


def draw_boxes(labels, background=255):
    expected = np.full(LABELS.shape, background, np.uint8)
    for label, (left, top, right, bottom) in zip(labels, BOXES.values(), strict=True):
        expected[top:bottom, left:right] = label
    return expected


@pytest.mark.parametrize(("suffix", "crs"), [(".shp", CRS), (".gpkg", "EPSG:3857"), (".geojson", "EPSG:4326")])
def test_polygons_are_reprojected_onto_the_scene(scene, suffix, crs):
    path = scene.with_name(f"labels{suffix}")
    geometries = shapely.to_wkb([shapely.geometry.shape(create_polygon(box, crs)) for box in BOXES.values()])
    pyogrio.raw.write(path, geometries, [np.array([30, 10, 20])], ["code"], crs=crs, geometry_type="Polygon")
    dataset = open_labeled(scene, path)
    assert dataset.legend.values == [10, 20, 30]
    np.testing.assert_array_equal(dataset.items[0].read_labels(), draw_boxes([2, 0, 1]))


def test_projected_geojson_without_a_crs_is_in_the_scene_crs(scene):
    path = write_geojson(scene.with_name("a.geojson"), BOXES.values(), CRS, kind=[1, 1, 1])
    dataset = open_labeled(scene, path, unlabelled=[])
    np.testing.assert_array_equal(dataset.items[0].read_labels(), draw_boxes([1, 1, 1], background=0))


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ({"name": ["b", "a", " b"]}, {}, {"a": 1, "b": 2}),
        ({"name": ["b", "a", "b"]}, {"classes": ["b", "a"]}, {"b": 1, "a": 2}),
        ({"number": [7, 8, 9], "area": [0.5, 0.5, 1], "name": ["b", "a", "b"]}, {}, {"a": 1, "b": 2}),
        ({"code": [5.0, 9.0, 5.0], "name": ["b", "a", "b"]}, {}, {"b": 5, "a": 9}),
        ({"number": [0, 1, 2], "class": [4, 5, 6]}, {}, {"class 4": 4, "class 5": 5, "class 6": 6}),
        ({"code": [1, 1, 2], "name": ["b", "a", "b"]}, {"field": "CODE"}, {"class 1": 1, "class 2": 2}),
    ],
)
def test_class_column_gives_names_and_values(scene, columns, settings, expected):
    legend = open_labeled(scene, write_geojson(scene.with_name("a.json"), BOXES.values(), **columns), **settings).legend
    assert list(zip(legend.names, legend.values, strict=True)) == list(expected.items())


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"code": [1, 1, 2], "name": ["b", "a", "b"]}, {}, r"disagree.*\n  --field code .*\n  --field name"),
        ({"code": [1, 1, 2]}, {"field": "kind"}, "no column kind .* one of: code"),
        ({"code": [1, None, 2]}, {}, "no value in the column code, such as number 2"),
        ({"number": [1, 2, 3], "class": ["a", "a", "a"]}, {}, "at least two classes"),
        ({}, {}, "no column"),
    ],
)
def test_unusable_columns_raise_an_error(scene, columns, settings, message):
    with pytest.raises(SegcrfError, match=message):
        open_labeled(scene, write_geojson(scene.with_name("a.geojson"), BOXES.values(), **columns), **settings)


def test_smaller_polygon_is_on_top_even_below_one_pixel(scene):
    boxes = [(5.1, 5.1, 5.3, 5.3), (0, 0, 20, 20), (100, 0, 120, 20)]
    dataset = open_labeled(scene, write_geojson(scene.with_name("a.geojson"), boxes, code=[1, 2, 2]))
    assert dataset.items[0].labels.counts == [1, 399]
    assert "1 of the 3 polygons lie outside" in " ".join(dataset.notes)


def test_labels_outside_the_scene_raise_an_error(scene):
    polygons = write_geojson(scene.with_name("a.geojson"), [(100, 0, 120, 20)] * 2, code=[1, 2])
    raster = write_scene(scene.with_name("a.tif"), LABELS[None], transform=TRANSFORM @ TRANSFORM.translation(100, 0))
    for path in (polygons, raster):
        with pytest.raises(SegcrfError, match=r"outside the scene .* at x 501000 to"):
            open_labeled(scene, path)


def test_label_raster_is_aligned_by_its_transform(tmp_path):
    finer = LABELS[5:25, 8:].repeat(2, axis=0).repeat(2, axis=1)
    transform = TRANSFORM @ TRANSFORM.translation(8, 5) @ TRANSFORM.scale(0.5)
    scene = write_scene(tmp_path / "images/a.tif", BANDS)
    path = write_scene(tmp_path / "masks/a.tif", finer[None], transform=transform)
    expected = np.full_like(LABELS, 255)
    expected[5:25, 8:] = LABELS[5:25, 8:]
    for dataset in (open_labeled(scene, path, unlabelled=[]), open_dataset(tmp_path)):
        np.testing.assert_array_equal(dataset.items[0].read_labels(), expected)


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected"), [("int16", -9999, -9999), ("float32", np.nan, 0), ("uint8", 1, 0)]
)
def test_output_keeps_position_and_nodata(tmp_path, monkeypatch, dtype, nodata, expected):
    monkeypatch.setattr(scratch, "_MAX_IN_MEMORY_BYTES", 0)
    bands = BANDS.astype(dtype)
    bands[:, :4, :9] = nodata
    volume = open_volume(write_scene(tmp_path / "scene.tif", bands, nodata=nodata))
    assert (volume.geometry.spacing, volume.geometry.unit) == ((10, 10), "m")
    values = np.int16(encode_values(LABELS))
    values[:4, :9] = expected
    for kind, path in write_thresholded(volume, tmp_path / "out", ["labels", "uncertainty", "overlay"]).items():
        with rasterio.open(path) as dataset:
            assert (dataset.crs, dataset.transform) == (CRS, TRANSFORM)
            np.testing.assert_array_equal(dataset.dataset_mask() == 0, values == expected)
            if kind == "labels":
                np.testing.assert_array_equal(dataset.read(1), values)
                assert dataset.tags(1)["CLASS_7"] == "c"
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_transparent_pixels_of_an_orthomosaic_are_nodata(tmp_path):
    alpha = np.uint8(255 * (LABELS < 2))
    raster = open_volume(write_scene(tmp_path / "a.tif", np.stack([*BANDS, alpha]), alpha="yes")).read_image(0)
    assert raster.pixels.shape[2] == 3
    np.testing.assert_array_equal(raster.is_valid, alpha > 0)


@pytest.mark.parametrize(("name", "driver"), [("a.img", "HFA"), ("a.dat", "ENVI"), ("a.png", "PNG")])
def test_other_formats_give_a_geotiff(tmp_path, name, driver):
    volume = open_volume(write_scene(tmp_path / name, BANDS, driver=driver))
    with rasterio.open(write_thresholded(volume, tmp_path)["labels"]) as dataset:
        assert (dataset.driver, dataset.transform, dataset.crs.to_epsg()) == ("GTiff", TRANSFORM, 32633)


def test_world_file_and_control_points_are_kept(tmp_path):
    path = save_image(tmp_path / "a.tif", BANDS[0])
    path.with_suffix(".tfw").write_text("10\n0\n0\n-10\n500005\n5299995\n")
    assert open_volume(write_thresholded(open_volume(path), tmp_path)["labels"]).affine == TRANSFORM
    points = [GroundControlPoint(row, column, *(TRANSFORM @ (column, row))) for row, column in [(0, 0), (9, 0), (0, 9)]]
    volume = open_volume(write_scene(tmp_path / "b.tif", BANDS, transform=None, gcps=points))
    with rasterio.open(write_thresholded(volume, tmp_path)["labels"]) as dataset:
        assert ([point.x for point in dataset.gcps[0]], dataset.gcps[1]) == ([point.x for point in points], CRS)


def test_geotiff_without_the_extra_gives_the_install_command(scene, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    monkeypatch.delitem(sys.modules, "segcrf.io.formats.scene", raising=False)
    with pytest.raises(SegcrfError, match=r"uv pip install '\.\[geo\]'"):
        open_volume(scene)


def test_large_scene_is_trained_on_windows_around_its_labels(tmp_path, monkeypatch):
    for name, value in {"_MAX_WHOLE_SCENE_PIXELS": 0, "_MAX_WINDOW_SIDE": 32, "_CONTEXT_MARGIN": 2}.items():
        monkeypatch.setattr(slicing, name, value)
    bands = np.tile(BANDS, (1, 4, 4))
    polygons = write_geojson(tmp_path / "a.geojson", [(4, 4, 10, 10), (90, 70, 100, 80)], code=[1, 2])
    dataset = open_labeled(write_scene(tmp_path / "a.tif", bands), polygons)
    assert dataset.index.splits == dict.fromkeys(["a/y2-x2", "a/y68-x88", "a/y68-x96"], "train")
    assert np.sum([item.labels.counts for item in dataset.items], axis=0).tolist() == [36, 100]
    for item in dataset.items:
        np.testing.assert_array_equal(item.pair.image.read().pixels, bands.transpose(1, 2, 0)[item.pair.plane.window])


def test_many_bands_are_reduced_to_principal_components(tmp_path):
    rng = np.random.default_rng(0)
    bands = rng.normal(rng.uniform(500, 5000, (224, 3))[:, LABELS], 30).astype(np.int16)
    layers = [("test", {"data.labels": str(save_image(tmp_path / "mask.png", LABELS + 1))})]
    run = initialize_run(write_scene(tmp_path / "a.tif", bands), tmp_path / "run", layers=layers, jobs=1)
    assert (run.preprocessor.input_band_counts, run.config.image.bands) == ([224], [8])
    assert not run.config.network.location
    components = run.dataset.items[0].pair.image.read().pixels
    assert (components[..., 0].min(), components[..., 0].max()) == pytest.approx((0, 1), abs=0.02)
    assert max(components[label == LABELS].std(axis=0).max() for label in range(3)) < 0.02
    with pytest.raises(SegcrfError, match="513 bands or pages; the limit is 512"):
        open_volume(write_scene(tmp_path / "b.tif", np.zeros((513, 2, 2), np.uint8)))


def test_real_landsat_polygons_match_their_raster(real_data):
    scene = real_data / "landsat/LE70220491999322EDC01_stack.gtif"
    with pytest.raises(SegcrfError, match="--field class"):
        open_labeled(scene, scene.with_name("training_data.shp"))
    polygons = open_labeled(scene, scene.with_name("training_data.shp"), field="id")
    raster = open_labeled(scene, scene.with_name("training_data.gtif"))
    np.testing.assert_array_equal(polygons.items[0].read_labels(), raster.items[0].read_labels())

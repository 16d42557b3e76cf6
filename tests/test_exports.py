"""`predict --export`: each format holds exactly the predicted labels, and never replaces a user's corrections."""

import json
from pathlib import Path

import cv2
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.features
import shapely
from PIL import ExifTags, Image, ImageDraw
from pycocotools.coco import COCO
from scipy import ndimage
from support import open_dataset, read_files, read_pixels, save_image

import segcrf
from segcrf.io.geometry import Geometry
from segcrf.runtime.limits import UNLABELED
from segcrf.workflows.batch import BatchItem
from segcrf.workflows.measuring.batch_outputs import BatchOutputRequest, BatchOutputs
from segcrf.workflows.measuring.recording import ImageRecording

STORED = Path(__file__).parent / "stored/format-1"
MODEL = STORED / "default/model.h5"
PHOTO_FORMATS = ["coco", "labelme", "yolo"]
ANNOTATION_PATHS = {
    "coco": "annotations/instances_default.json",
    "labelme": "a.json",
    "yolo": "labels/a.txt",
    "geojson": "a.geojson",
}
CLASS_NAMES = ["class 0", "class 1", "class 2"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The working directory, with two images in `in`."""
    monkeypatch.chdir(tmp_path)
    pixels = read_pixels(STORED / "scenes/test/images/scene00.png")
    save_image(Path("in/a.png"), pixels[:40, :48])
    save_image(Path("in/images/b.1.jpg"), pixels[-40:, -48:])


def generate_labels(plane_count=4, shape=(37, 45)):
    """Return uint8 (Z, H, W) of three classes, from noise to blobs: nested holes, thin lines and diagonal contacts."""
    rng = np.random.default_rng(0)
    planes = []
    for index in range(plane_count):
        scores = ndimage.gaussian_filter(rng.normal(size=(*shape, 3)), (index * 0.4, index * 0.4, 0))
        scores[..., index % 3] += 1.5 * scores.std()
        planes.append(scores.argmax(axis=-1))
    return np.uint8(planes)


def export_labels(export_format, labels, axes, names=CLASS_NAMES, pixels=None, **position):
    """Export `labels`, which are `UNLABELED` at nodata, as the image "a", in two windows."""
    legend = segcrf.load(MODEL).legend.model_copy(update={"names": names, "values": [10, 20, 30]})
    item = BatchItem(Path("scene.tif"), "a", {})
    outputs = BatchOutputs(BatchOutputRequest(export_format=export_format), Path("out"), [item], None, legend, "")
    if pixels is None:
        pixels = np.random.default_rng(0).integers(256, size=(*labels.shape, 1), dtype=np.uint8)
    probabilities = np.eye(256, 3, dtype=np.float32)[labels]
    with outputs.open_recording() as settings:
        recording = ImageRecording(settings, "a", item.input_path, labels.shape, Geometry(axes, **position))
        for columns in (slice(20, labels.shape[-1]), slice(0, 20)):
            window = (*(slice(0, length) for length in labels.shape[:-1]), columns)
            recording.add_window(window, probabilities[window], pixels[window], labels[window] != UNLABELED)
        outputs.write_files([recording.finish_image()])
    return Path("out", export_format)


def read_exported_labels(directory):
    """Return the class names and each image's labels by name, as `init` reads them."""
    dataset = open_dataset(directory)
    return dataset.legend.names, {item.name: item.read_labels() for item in dataset.items}


@pytest.mark.parametrize("export_format", PHOTO_FORMATS)
def test_init_reads_back_every_pixel_of_each_slice(export_format):
    labels = generate_labels(7)
    labels[-1] = 0
    export_labels(export_format, labels, "ZYX")
    names, actual = read_exported_labels("out")
    assert names == ["background", "class 1", "class 2"]
    np.testing.assert_array_equal([actual[name] for name in sorted(actual)], labels)


@pytest.mark.parametrize("export_format", PHOTO_FORMATS)
def test_init_reads_back_the_classes_of_predict(cli, export_format):
    cli.run_successfully("predict", MODEL, "in", "--out", "out", "--export", export_format)
    names, actual = read_exported_labels("out")
    classes = np.array(segcrf.load(MODEL).classes)
    assert len(actual) == 2
    for name, path in zip(sorted(actual), ("out/a.png", "out/images/b.1.png"), strict=True):
        np.testing.assert_array_equal(np.array(names)[actual[name]], classes[read_pixels(path)])


@pytest.mark.parametrize("names", [["1 car", "2 bus", "3 van"], ['a "b" c', "#tag", "- a: 1"]])
def test_labelme_class_list_is_read_back_verbatim(names):
    class_names, _ = read_exported_labels(export_labels("labelme", generate_labels(1)[0], "YX", names))
    assert set(names) <= set(class_names)


@pytest.mark.parametrize("export_format", ["coco", "labelme"])
def test_nodata_is_read_back_as_unlabeled(export_format):
    labels = generate_labels(2)
    labels[:, 5:20, 10:30] = UNLABELED
    _, actual = read_exported_labels(export_labels(export_format, labels, "TYX"))
    np.testing.assert_array_equal([actual[name] for name in sorted(actual)], labels)


@pytest.mark.parametrize(("dtype", "band_count"), [(np.uint16, 1), (np.uint16, 3), (np.float32, 1), (np.uint8, 5)])
def test_exported_images_keep_their_values(dtype, band_count):
    labels = generate_labels(2)
    pixels = np.random.default_rng(0).uniform(0, 200, (*labels.shape, band_count)).astype(dtype)
    dataset = open_dataset(export_labels("labelme", labels, "ZYX", pixels=pixels))
    items = sorted(dataset.items, key=lambda item: item.name)
    np.testing.assert_array_equal([item.pair.image.read().pixels for item in items], pixels, strict=True)


@pytest.mark.parametrize(("dtype", "expected_name"), [(np.uint8, "a.png"), (np.uint16, "a.tif")])
def test_labelme_image_is_png_only_if_8_bit(dtype, expected_name):
    labels = generate_labels(1)[0]
    directory = export_labels("labelme", labels, "YX", pixels=labels[..., None].astype(dtype))
    assert json.loads((directory / "a.json").read_text())["imagePath"] == expected_name
    np.testing.assert_array_equal(np.asarray(Image.open(directory / expected_name)), labels.astype(dtype), strict=True)


@pytest.mark.parametrize("export_format", ["coco", "yolo"])
@pytest.mark.parametrize("band_count", [1, 3])
def test_16_bit_image_is_png_with_its_values(export_format, band_count):
    labels = generate_labels(1)[0]
    pixels = np.random.default_rng(0).integers(2**16, size=(*labels.shape, band_count), dtype=np.uint16)
    directory = export_labels(export_format, labels, "YX", pixels=pixels)
    actual = np.atleast_3d(cv2.imread(directory / "images/a.png", cv2.IMREAD_UNCHANGED))[..., ::-1]
    np.testing.assert_array_equal(actual, pixels, strict=True)


@pytest.mark.parametrize("export_format", ["coco", "yolo"])
@pytest.mark.parametrize(
    ("dtype", "values", "band_count", "expected_mode"),
    [
        (np.float32, (0.25, 0.35, 0.75), 1, "L"),
        (np.int16, (-30000, -18000, 30000), 2, "L"),
        (np.uint8, (10, 20, 60), 5, "RGB"),
    ],
)
def test_image_that_png_cannot_hold_is_8_bit_preview(export_format, dtype, values, band_count, expected_mode):
    labels = generate_labels(1)[0]
    pixels = np.array(values, dtype)[labels][..., None].repeat(band_count, axis=2)
    with Image.open(export_labels(export_format, labels, "YX", pixels=pixels) / "images/a.png") as image:
        assert image.mode == expected_mode
        np.testing.assert_array_equal(image.convert("L"), np.array([0, 51, 255])[labels])


def test_preview_of_constant_image_keeps_its_outlier():
    labels = np.zeros((30, 30), np.uint8)
    labels[4, 5] = 1
    pixels = np.float32(np.dstack([labels, labels * 0, labels * 0]))
    directory = export_labels("yolo", labels, "YX", pixels=pixels)
    np.testing.assert_array_equal(read_pixels(directory / "images/a.png"), pixels * 255)


def test_only_upright_gray_or_rgb_jpeg_is_copied(cli):
    image = Image.fromarray(read_pixels("in/a.png"))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Path("jpeg").mkdir()
    image.save("jpeg/upright.jpg")
    image.save("jpeg/rotated.jpg", exif=exif)
    image.save("jpeg/misnamed.jpg", "PNG")
    image.convert("CMYK").save("jpeg/cmyk.jpg")
    cli.run_successfully("predict", MODEL, "jpeg", "--out", "out", "--export", "coco")
    directory = Path("out/coco/images")
    assert {path.name for path in directory.glob("[!.]*")} == {"upright.jpg", "rotated.png", "misnamed.png", "cmyk.png"}
    assert (directory / "upright.jpg").read_bytes() == Path("jpeg/upright.jpg").read_bytes()
    expected = np.rot90(np.asarray(Image.open("jpeg/rotated.jpg")), -1)
    np.testing.assert_array_equal(Image.open(directory / "rotated.png"), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_coco_api_decodes_the_same_objects():
    labels = generate_labels()
    labels[0, :, 3:6] = 1  # runs that continue across columns
    coco = COCO(export_labels("coco", labels, "ZYX") / ANNOTATION_PATHS["coco"])
    actual = np.zeros_like(labels)
    for annotation in coco.anns.values():
        mask = coco.annToMask(annotation)
        assert (annotation["area"], annotation["bbox"]) == (mask.sum(), list(cv2.boundingRect(mask.copy())))
        actual[annotation["image_id"] - 1] += mask * np.uint8(annotation["category_id"] - 1)
    np.testing.assert_array_equal(actual, labels)


def test_labelme_polygons_are_exact_when_drawn_with_their_outlines():
    for labels in generate_labels():
        document = json.loads((export_labels("labelme", labels, "YX") / "a.json").read_text())
        canvas = Image.new("L", labels.shape[::-1])
        for shape in document["shapes"]:
            assert len(shape["points"]) >= 3
            mask = Image.new("L", canvas.size)
            ImageDraw.Draw(mask).polygon(list(map(tuple, shape["points"])), fill=255, outline=255)
            canvas.paste(["_background_", "class 1", "class 2"].index(shape["label"]), mask=mask)
        np.testing.assert_array_equal(canvas, labels)


def test_yolo_polygons_are_exact_when_truncated_and_filled():
    for labels in generate_labels():
        actual = np.zeros_like(labels)
        for line in (export_labels("yolo", labels, "YX") / "labels/a.txt").read_text().splitlines():
            index, *coordinates = map(float, line.split())
            vertices = np.reshape(coordinates, (-1, 2)) * labels.shape[::-1]
            actual += cv2.fillPoly(np.zeros_like(labels), [vertices.astype(np.int32)], int(index) + 1)
        np.testing.assert_array_equal(actual, labels)


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326", "+proj=laea +lat_0=41 +lon_0=7 +ellps=GRS80"])
def test_geojson_has_valid_polygons_in_map_coordinates(crs):
    labels = generate_labels()[1]
    labels[:4] = UNLABELED
    transform = rasterio.Affine(0.03, 0.001, 15, 0.002, -0.03, 48)
    with rasterio.open("scene.tif", "w", "GTiff", *labels.shape[::-1], 1, crs, transform, "uint8", 255) as scene:
        scene.write(labels, 1)
    directory = export_labels("geojson", labels, "YX", transform=transform[:6], crs=crs)
    metadata, _, geometries, (names, values) = pyogrio.raw.read(directory / "a.geojson")
    assert rasterio.CRS.from_user_input(metadata["crs"]) == rasterio.CRS.from_user_input(crs)
    assert set(zip(names, values, strict=True)) == {("class 0", 10), ("class 1", 20), ("class 2", 30)}
    polygons = shapely.from_wkb(geometries)
    assert shapely.is_valid(polygons).all()
    assert shapely.area(polygons).sum() == pytest.approx(np.sum(labels != UNLABELED) * abs(transform.determinant))
    shapes = zip(polygons, values // 10 - 1, strict=True)
    np.testing.assert_array_equal(rasterio.features.rasterize(shapes, labels.shape, 255, transform=transform), labels)
    with rasterio.open(directory / "a.tif") as copy:
        assert (copy.transform, copy.nodata) == (transform, 255)


@pytest.mark.parametrize(
    ("export_format", "name"), [*ANNOTATION_PATHS.items(), ("yolo", "data.yaml"), ("labelme", "a.png")]
)
def test_edited_export_is_not_overwritten(cli, export_format, name):
    command = "predict", MODEL, "in", "--out", "out", "--export", export_format
    for _ in range(2):
        cli.run_successfully(*command)
    path = Path("out", export_format, name)
    path.write_bytes(path.read_bytes() + b"\n")
    expected = read_files(Path("out"))
    assert f"{name} exists" in cli.get_error_message(*command)
    assert read_files(Path("out")) == expected


def test_edited_slice_and_foreign_file_are_not_overwritten():
    directory = export_labels("labelme", generate_labels(2), "ZYX")
    for path in (directory / "a__z0001.json", directory / "a.json"):
        path.write_text("{}")
        with pytest.raises(segcrf.SegcrfError, match=f"{path.name} exists"):
            export_labels("labelme", generate_labels(2), "ZYX")
        path.unlink()


def test_repeated_calls_add_up_to_one_export(cli):
    cli.run_successfully("predict", MODEL, "in/a.png", "in/images/b.1.jpg", "--out", "expected", "--export", "coco")
    for path in ("in/images/b.1.jpg", "in/a.png", "in/a.png"):
        cli.run_successfully("predict", MODEL, path, "--out", "out", "--export", "coco")
    assert read_files(Path("out")) == read_files(Path("expected"))


def test_coco_shards_form_one_data_set(cli):
    command = "predict", MODEL, "in", "--out", "out", "--export", "coco"
    for shard in ("0/2", "1/2"):
        cli.run_successfully(*command, "--shard", shard)
    assert len(read_exported_labels("out")[1]) == 2
    assert "another --shard" in cli.get_error_message(*command)


def test_exported_images_are_not_inputs(cli):
    for _ in range(2):
        assert "2 image(s)" in cli.run_successfully("predict", MODEL, "in", "--out", "in/out", "--export", "yolo")


def test_unknown_format_and_colliding_names_are_refused(cli):
    command = "predict", MODEL, "in", "--out", "out", "--export"
    assert "coco, labelme, yolo, geojson" in cli.get_error_message(*command, "voc")
    save_image(Path("in/images__b.1.png"), read_pixels("in/a.png"))
    assert "would both be exported" in cli.get_error_message(*command, "yolo")
    assert not Path("out").exists()


def test_geojson_without_georeference_covers_its_image_north_up(cli):
    cli.run_successfully("predict", MODEL, "in/images/b.1.jpg", "--out", "out", "--export", "geojson")
    _, _, geometries, (names, _) = pyogrio.raw.read("out/geojson/b.1.geojson")
    polygons = shapely.from_wkb(geometries)
    with rasterio.open("out/geojson/b.1.tif") as copy:
        assert tuple(copy.bounds) == tuple(shapely.total_bounds(polygons)) == (0, -40, 48, 0)
        np.testing.assert_array_equal(np.moveaxis(copy.read(), 0, 2), read_pixels("in/images/b.1.jpg"))
        shapes = zip(polygons, map(segcrf.load(MODEL).classes.index, names), strict=True)
        actual = rasterio.features.rasterize(shapes, copy.shape, 255, transform=copy.transform)
    np.testing.assert_array_equal(actual, read_pixels("out/b.1.png"))


def test_init_reads_back_geojson_in_pixel_coordinates():
    labels = generate_labels()[1]
    directory = export_labels("geojson", labels, "YX")
    (item,) = open_dataset(directory / "a.tif", labels=str(directory / "a.geojson")).items
    assert (item.legend.names, item.legend.values) == (CLASS_NAMES, [10, 20, 30])
    np.testing.assert_array_equal(item.read_labels(), labels)

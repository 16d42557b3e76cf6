"""Layouts whose masks are drawn from the shapes of an annotation tool."""

import json

import numpy as np
import pytest
from layout_support import (
    BOXES,
    CLASS_NAMES,
    IMAGES,
    STEMS,
    assert_dataset,
    count_run_lengths,
    create_mask,
    encode_png,
    format_path,
    get_vertices,
    write_images,
    write_text,
)
from pycocotools import mask as coco_mask
from support import open_dataset, read_labels_by_stem, save_image

from segcrf import SegcrfError
from segcrf.datasets.summary import format_dataset_summary


def test_labelme_labels_are_unicode_normalized(tmp_path):
    write_images(tmp_path, "{}.png")
    for stem, label in zip(STEMS, ["l\u00f6ss", "lo\u0308ss", " l\u00f6ss", "l\u00f6ss "], strict=True):
        shapes = [{"label": label, "points": [[5, 5], [30, 30]], "shape_type": "rectangle"}]
        (tmp_path / f"{stem}.json").write_text(json.dumps({"shapes": shapes, "imageHeight": 40, "imageWidth": 50}))
    assert list(open_dataset(tmp_path).legend.names) == ["background", "l\u00f6ss"]


@pytest.mark.parametrize("kind", ["polygon", "rectangle", "mask"])
@pytest.mark.parametrize("embedded", [False, True])
def test_labelme_draws_each_shape_type(tmp_path, kind, embedded):
    (tmp_path / "json").mkdir()
    if not embedded:
        write_images(tmp_path, "photos/{}.png")
    for stem in STEMS:
        shapes = []
        for name, (left, top, right, bottom) in BOXES[stem].items():
            corners = [[right - 1, bottom - 1], [left, bottom - 1], [left, top], [right - 1, top]]
            patch = encode_png(np.ones((bottom - top, right - left), np.uint8)) if kind == "mask" else None
            points = corners if kind == "polygon" else corners[::2]
            shapes.append({"label": name, "points": points, "shape_type": kind, "mask": patch})
        document = {"shapes": shapes, "imagePath": f"..\\photos\\{stem}.png", "imageHeight": 40, "imageWidth": 50}
        (tmp_path / f"json/{stem}.json").write_text(
            json.dumps(document | {"imageData": encode_png(IMAGES[stem]) if embedded else None})
        )
    assert "outside the shapes are background" in format_dataset_summary(assert_dataset(tmp_path, CLASS_NAMES))
    assert read_labels_by_stem(open_dataset(tmp_path, unlabelled=[0]))["a"][0, 0] == 255


def write_labelme(root, stem, extra_shapes=(), **keys):
    shapes = [
        {"label": name, "points": [[left, top], [right - 1, bottom - 1]], "shape_type": "rectangle"}
        for name, (left, top, right, bottom) in BOXES[stem].items()
    ]
    write_text(root / f"{stem}.json", {"shapes": [*shapes, *extra_shapes], **keys})


def test_labelme_image_path_takes_precedence_and_size_is_optional(tmp_path):
    write_images(tmp_path, "photo-{}.bmp")
    for stem in STEMS:
        save_image(tmp_path / f"{stem}.png", 255 - IMAGES[stem])
        write_labelme(tmp_path, stem, imagePath=f"photo-{stem}.bmp")
    assert_dataset(tmp_path, CLASS_NAMES)


def test_renumbered_labelme_files_pair_by_stem(tmp_path):
    write_images(tmp_path, "{}.png")
    for stem, earlier_stem in zip(STEMS, "bcde", strict=True):
        write_labelme(tmp_path, stem, imagePath=f"{earlier_stem}.png")
    assert "same stem" in format_dataset_summary(assert_dataset(tmp_path, CLASS_NAMES))


@pytest.mark.parametrize(
    "class_list", ["__ignore__\n_background_\ncat\ndog\n", "cat\ndog\n", "cat\nbackground\ndog", None]
)
def test_labelme_reserved_labels_are_background_and_unlabeled(tmp_path, class_list):
    write_images(tmp_path, "{}.png")
    for stem in STEMS:
        write_labelme(
            tmp_path, stem, [{"label": "__ignore__", "points": [[0, 38], [49, 39]], "shape_type": "rectangle"}]
        )
    if class_list:
        write_text(tmp_path / "labels.txt", class_list)
    is_ignored = np.arange(40)[:, None] >= 38
    dataset = assert_dataset(tmp_path, CLASS_NAMES, get_mask=lambda stem: np.where(is_ignored, 255, create_mask(stem)))
    assert dataset.legend.values == [0, 1, 2]


def create_coco_document(stems=STEMS, form="polygon"):
    annotations = []
    for stem in stems:
        for name, box in BOXES[stem].items():
            bitmap = create_mask(stem) == CLASS_NAMES.index(name)
            segmentation = {
                "polygon": [get_vertices(box).ravel().tolist()],
                "runs": {"size": [40, 50], "counts": count_run_lengths(bitmap.ravel("F"))},
                "compressed": {
                    "size": [40, 50],
                    "counts": coco_mask.encode(np.asfortranarray(bitmap))["counts"].decode(),
                },
            }[form]
            annotation = {"image_id": ord(stem), "category_id": 10 * CLASS_NAMES.index(name)}
            annotations.append(annotation | {"segmentation": segmentation, "iscrowd": int(form == "runs")})
    images = [{"id": ord(stem), "file_name": f"{stem}.png", "height": 40, "width": 50} for stem in stems]
    categories = [{"id": 0, "name": "pets"}, {"id": 20, "name": "dog"}, {"id": 10, "name": "cat"}]
    return {"images": images, "annotations": annotations, "categories": categories}


@pytest.mark.parametrize("form", ["polygon", "runs", "compressed"])
@pytest.mark.parametrize("template", ["annotations/instances_{}2017.json", "{}2017/_annotations.coco.json"])
def test_coco_decodes_each_segmentation_form(tmp_path, form, template):
    write_images(tmp_path, "{split}2017/{}.png")
    for split, stems in {"train": "abc", "test": "d"}.items():
        write_text(tmp_path / template.format(split), create_coco_document(stems, form))
    assert "outside the shapes are background" in format_dataset_summary(assert_dataset(tmp_path, CLASS_NAMES, "d"))


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "only a box"),
        ({"size": [40, 50], "counts": [100, 80]}, "RLE add up to 180"),
        ({"size": [40, 50], "counts": "T3`2"}, "RLE add up to 180"),
        ({"size": [40, 50], "counts": "T3`"}, "not a valid compressed string"),
        ({"size": [50, 40], "counts": [2000]}, "RLE has the size"),
        ({"size": 5}, "not valid COCO"),
    ],
)
def test_invalid_coco_segmentation_raises(tmp_path, segmentation, message):
    write_images(tmp_path, "{}.png")
    document = create_coco_document()
    document["annotations"][3]["segmentation"] = segmentation
    write_text(tmp_path / "coco.json", document)
    with pytest.raises(SegcrfError, match=message):
        open_dataset(tmp_path)


def test_truncated_coco_file_raises(tmp_path):
    write_text(tmp_path / "coco.json", json.dumps(create_coco_document())[:-9])
    with pytest.raises(SegcrfError, match="not valid COCO"):
        open_dataset(tmp_path)


def test_coco_crowd_without_outline_is_unlabeled(tmp_path):
    write_images(tmp_path, "{}.png")
    document = create_coco_document()
    document["annotations"].append({"image_id": ord("a"), "category_id": 10, "iscrowd": 1, "bbox": [0, 0, 50, 40]})
    write_text(tmp_path / "coco.json", document)
    expected = np.uint8([255, 1, 2])[create_mask("a")]
    np.testing.assert_array_equal(read_labels_by_stem(open_dataset(tmp_path))["a"], expected)


def test_unannotated_coco_image_is_background_only_on_request(tmp_path):
    write_images(tmp_path, "{}.png")
    write_text(tmp_path / "coco.json", create_coco_document("abc") | {"images": create_coco_document()["images"]})
    assert read_labels_by_stem(open_dataset(tmp_path)).keys() == {"a", "b", "c"}
    assert "no annotation: d." in format_dataset_summary(open_dataset(tmp_path))
    assert not read_labels_by_stem(open_dataset(tmp_path, unlabelled=[]))["d"].any()


def test_coco_reads_instances_beside_stuff_and_panoptic_files(tmp_path):
    write_images(tmp_path, "images/{}.png", "annotations/panoptic/{}.png")
    document = create_coco_document()
    stuff_categories = [{"id": 10, "name": "grass"}, {"id": 20, "name": "sky"}]
    write_text(tmp_path / "annotations/instances.json", document)
    write_text(tmp_path / "annotations/stuff.json", document | {"categories": stuff_categories})
    write_text(tmp_path / "annotations/panoptic.json", document | {"annotations": [{"segments_info": []}]})
    assert "stuff.json" in format_dataset_summary(assert_dataset(tmp_path, CLASS_NAMES))
    assert_dataset(tmp_path, ["background", "grass", "sky"], masks="annotations/stuff*.json")


def test_coco_files_may_repeat_an_image_but_not_contradict_each_other(tmp_path):
    write_images(tmp_path, "{}.png")
    write_text(tmp_path / "all.json", create_coco_document())
    write_text(tmp_path / "test.json", create_coco_document("d"))
    assert_dataset(tmp_path, CLASS_NAMES, "d")
    write_text(
        tmp_path / "test.json",
        create_coco_document("d") | {"annotations": create_coco_document("d")["annotations"][:1]},
    )
    with pytest.raises(SegcrfError, match=r"--set data.masks=all.json"):
        open_dataset(tmp_path)


def write_yolo(root, image_template, label_template, format_line=" ".join):
    write_images(root, image_template)
    for stem in STEMS:
        rows = [[index, *(get_vertices(box) / [50, 40]).ravel()] for index, box in enumerate(BOXES[stem].values())]
        write_text(root / format_path(label_template, stem), "\r\n".join(format_line(map(str, row)) for row in rows))


@pytest.mark.parametrize(
    ("image", "label", "description"),
    [
        (
            "{split}/images/{}.png",
            "{split}/labels/{}.txt",
            "train: ../train/images\nval: ../valid/images\nnames: [cat, dog]",
        ),
        (
            "images/{}/0.png",
            "labels/{}/0.txt",
            "path: C:\\sets\ntrain: images\ntest: [images\\d]\nnames:\n  1: dog\n  0: cat",
        ),
        ("{}.png", "{}.txt", "test: /content/held-out.txt\nnc: 2\nnames:\n- cat\n- dog"),
    ],
)
def test_yolo_reads_polygons_names_and_splits(tmp_path, image, label, description):
    write_yolo(tmp_path, image, label)
    write_text(tmp_path / "held-out.txt", "./d.png")
    write_text(tmp_path / "data.yaml", description)
    assert_dataset(tmp_path, CLASS_NAMES, "d")


@pytest.mark.parametrize("format_line", ["\t".join, ",".join, lambda fields: ";".join(fields).replace(".", ",") + ";;"])
def test_yolo_labels_may_have_spreadsheet_separators(tmp_path, format_line):
    write_yolo(tmp_path, "images/{}.png", "labels/{}.txt", format_line)
    write_text(tmp_path / "labels/classes.txt", "no\n007")
    assert_dataset(tmp_path, ["background", "no", "007"])


def test_empty_yolo_file_is_background_and_missing_one_is_unannotated(tmp_path):
    write_yolo(tmp_path, "images/{}.png", "labels/{}.txt")
    write_text(tmp_path / "labels/a.txt", "")
    (tmp_path / "labels/b.txt").unlink()
    labels = read_labels_by_stem(open_dataset(tmp_path))
    assert labels.keys() == {"a", "c", "d"}
    assert not labels["a"].any()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/a.txt", "0 0.5 0.5 0.2 0.2", "only a box"),
        ("labels/a.txt", "2 0 0 1 0 1 1", "no class with the index 2"),
        ("labels/a.txt", "0 5 5 20 5 20 30", "fractions"),
        ("labels/a.txt", "0 0 0 1 0 1 1 0.9", "three vertices"),
        ("data.yaml", "nc: 3\nnames: [cat, dog]", "nc: 3, but 2 names"),
        ("data.yaml", "train: photos\nnames: [cat, dog]", "train: photos"),
        ("data.yaml", "names: [cat, dog", "not valid YAML"),
        ("data.yaml", f"names: {list(range(255))}", "256 classes"),
    ],
)
def test_invalid_yolo_file_raises(tmp_path, name, text, message):
    write_yolo(tmp_path, "images/{}.png", "labels/{}.txt")
    write_text(tmp_path / "data.yaml", "names: [cat, dog]")
    write_text(tmp_path / name, text)
    with pytest.raises(SegcrfError, match=message) as error:
        open_dataset(tmp_path)
    assert name in str(error.value)


def write_cvat(root, format_shapes):
    write_images(root, "images/{split}/{}.png")
    template = '<image name="{}.png" subset="{split}" width="50" height="40">'
    images = [f"{format_path(template, stem)}{format_shapes(stem)}</image>" for stem in STEMS]
    write_text(root / "annotations.xml", f"<annotations><version>1.1</version>{''.join(images)}</annotations>")


def test_cvat_draws_polygons_masks_and_boxes_by_z_order(tmp_path):
    def format_shapes(stem):
        points = ";".join(f"{x},{y}" for x, y in get_vertices(BOXES[stem]["cat"]))
        rle = str(count_run_lengths((create_mask(stem) == 2)[5:, 26:].ravel()))[1:-1]
        return (
            f'<polygon label="cat" points="{points}" z_order="1"/><polyline label="cat" points="0,0;9,9"/>'
            f'<mask label="dog" rle="{rle}" left="26" top="5" width="24" height="35"/>'
            '<box label="dog" xtl="10" ytl="10" xbr="15" ybr="15" z_order="0"/>'
        )

    write_cvat(tmp_path, format_shapes)
    assert "4 <polyline> shapes are not used" in format_dataset_summary(assert_dataset(tmp_path, CLASS_NAMES, "d"))


def assert_rotated_ellipse(labels):
    """Assert an ellipse around (25, 20) with the radii 18 and 6, rotated clockwise by 45 degrees."""
    assert (labels[30, 35], labels[10, 35]) == (1, 0)
    assert labels.sum() == pytest.approx(np.pi * 18 * 6, rel=0.03)


def test_cvat_rotates_an_ellipse_about_its_center(tmp_path):
    write_cvat(tmp_path, lambda _: '<ellipse label="cat" cx="25" cy="20" rx="18" ry="6" rotation="45"/>')
    assert_rotated_ellipse(read_labels_by_stem(open_dataset(tmp_path))["a"])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ('<box label="cat" xtl="1" ytl="1" xbr="9" ybr="9"/>', "Boxes and lines alone"),
        ('<mask label="cat" rle="1, 2" left="0" top="0" width="2" height="2"/>', "RLE add up to 3"),
        ('<polygon label="cat"/>', "no attribute points"),
        ("</image><track/><image>", "CVAT for images"),
        ("<polygon", "Cannot read"),
    ],
)
def test_invalid_cvat_file_raises(tmp_path, shape, message):
    write_cvat(tmp_path, lambda _: shape)
    with pytest.raises(SegcrfError, match=message):
        open_dataset(tmp_path)


def encode_brush(rgba):
    """Encode each row as one repeated run if it is constant, and as one literal run otherwise."""
    bits = f"{rgba.size:032b}{7:05b}" + f"{15:04b}" * 4
    for row in np.array_split(rgba.ravel(), 37):  # so that runs start within pixels
        is_constant = row.min() == row.max()
        bits += f"{is_constant:d}00{len(row) - 1:016b}" + "".join(
            f"{value:08b}" for value in (row[:1] if is_constant else row)
        )
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def write_label_studio(root, url_template, list_annotations):
    write_images(root, "my photos/{} 1.png")
    tasks = [{"data": {"photo": url_template.format(stem)}, "annotations": list_annotations(stem)} for stem in STEMS]
    write_text(root / "project-1.json", tasks)


def create_annotation(*values, **keys):
    return {"result": [{"original_width": 50, "original_height": 40, "value": value} for value in values], **keys}


@pytest.mark.parametrize(
    ("url_template", "kind"),
    [
        ("/data/upload/1/0a1b2c3d-{}_1.png", "brushlabels"),
        ("/data/local-files/?d=my%20photos%5C{}%201.png", "bitmasklabels"),
        ("s3://bucket/{}%201.png?version=2", "rectanglelabels"),
    ],
)
def test_label_studio_locates_images_and_draws_regions(tmp_path, url_template, kind):
    def list_annotations(stem):
        left, top, right, bottom = np.array(BOXES[stem]["dog"]) * [2, 2.5, 2, 2.5]
        rgba = np.uint8([250, 0, 9, 150]) * (create_mask(stem) == 2)[..., None]
        # The rectangle is rotated clockwise about its first corner.
        rectangle = {
            "x": right,
            "y": top,
            "width": (bottom - top) * 0.8,
            "height": (right - left) / 0.8,
            "rotation": 90,
        }
        geometry = {
            "brushlabels": {"rle": encode_brush(rgba)},
            "bitmasklabels": {"imageDataURL": "data:image/png;base64," + encode_png(rgba)},
            "rectanglelabels": rectangle,
        }[kind]
        polygon = {"points": (get_vertices(BOXES[stem]["cat"]) * [2, 2.5]).tolist(), "polygonlabels": ["cat"]}
        return [
            create_annotation(polygon, geometry | {kind: ["dog"]}, {"choices": ["day"]}),
            create_annotation(was_cancelled=True),
        ]

    write_label_studio(tmp_path, url_template, list_annotations)
    assert_dataset(tmp_path, CLASS_NAMES)


def test_label_studio_prefers_ground_truth_and_leaves_out_unannotated_tasks(tmp_path):
    ellipse = {"x": 50, "y": 50, "radiusX": 36, "radiusY": 15, "rotation": 45, "labels": ["cat"]}
    annotations = [create_annotation(ellipse, ground_truth=True), create_annotation()]
    write_label_studio(tmp_path, "{} 1.png", lambda stem: {"c": [create_annotation()], "d": []}.get(stem, annotations))
    labels = read_labels_by_stem(open_dataset(tmp_path))
    assert labels.keys() == {"a 1", "b 1", "c 1"}
    assert_rotated_ellipse(labels["a 1"])
    assert not labels["c 1"].any()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"rle": encode_brush(np.zeros((40, 50, 4), np.uint8))[:-9], "labels": ["cat"]}, "truncated"),
        ({"points": [[0, 0], [9, 0], [9, 9]], "labels": ["cat", "dog"]}, "has 2 labels"),
        ({"width": 9, "height": 9, "labels": ["cat"]}, "Boxes alone"),
    ],
)
def test_invalid_label_studio_region_raises(tmp_path, value, message):
    write_label_studio(tmp_path, "{} 1.png", lambda _: [create_annotation(value)])
    with pytest.raises(SegcrfError, match=message):
        open_dataset(tmp_path)

"""Layouts of mask files. Each must give the same images and labels."""

import shlex

import numpy as np
import pytest
from layout_support import CLASS_NAMES, IMAGES, STEMS, assert_dataset, create_mask, write_images, write_text
from PIL import Image, PngImagePlugin
from support import SCRIPTS_DIRECTORY, open_dataset, read_labels_by_stem, save_image

from segcrf import SegcrfError
from segcrf.datasets.summary import format_dataset_summary
from segcrf.io.colors import get_voc_color
from segcrf.io.png import write_labels


def add_voc_palette(values):
    image = Image.fromarray(values)
    image.putpalette(b"".join(get_voc_color(index).to_bytes(3) for index in range(256)))
    return image


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Images/{}.PNG", "LABELS/{}_Label.Png"),
        ("img/{}.bmp", "annotations/{}.bmp.png"),
        ("cell_images/{}.png", "cell_masks/{}-mask.png"),
        ("images/image_{}.png", "gt/mask_{}.png"),
        ("{}.png", "masks/{}.png"),
        ("{}_sat.png", "{}_mask.png"),
        ("images/{} #1 [é].png", "masks/{} #1 [e\u0301].png"),
        ("Tile {}/images/part.png", "Tile {}/masks/part.png"),
        ("images/{}/1.png", "masks/{}/1.png"),
        ("{}/image.png", "{}/mask.png"),
        ("{split}/images/{}.png", "{split}/masks/{}.png"),
        ("images/{split}/{}.png", "annotations/{split}/{}.png"),
        ("{split}/{}.png", "{split}annot/{}.png"),
        ("data/{split}/{}.png", "data/{split}_annot/{}_L.png"),
        ("{split}_images/{}.png", "{split}_masks/{}.png"),
        ("JPEGImages/{}.png", "Annotations/{}.png"),
        ("raw/{}07.png", "labels/labels{}0007.png"),
    ],
)
def test_directories_and_affixes_pair_images_with_masks(tmp_path, image, labels):
    root = tmp_path / "data [v2]"
    write_images(root, image, labels)
    for name in ("Thumbs.db", "._a.png", ".DS_Store", "__MACOSX/images/a.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"not an image")
    assert not assert_dataset(root, test_stem="d" if "split" in image else None).unpaired


def test_summary_lists_unpaired_files(tmp_path):
    write_images(tmp_path, "images/{}.png", "masks/{}.png")
    unpaired_paths = (
        save_image(tmp_path / "images/e.png", IMAGES["a"]),
        save_image(tmp_path / "masks/f.png", create_mask("a")),
    )
    assert all(str(path) in format_dataset_summary(assert_dataset(tmp_path)) for path in unpaired_paths)


@pytest.mark.parametrize(("extra", "message"), [("masks/a.bmp", "two masks"), ("images/a.bmp", "both match")])
def test_ambiguous_pair_raises(tmp_path, extra, message):
    write_images(tmp_path, "images/{}.png", "masks/{}.png")
    save_image(tmp_path / extra, create_mask("a"))
    with pytest.raises(SegcrfError, match=message):
        open_dataset(tmp_path)


def test_toml_description_gives_patterns_classes_and_splits(tmp_path):
    write_images(
        tmp_path / "set", "x/{}/shot [1].png", "y/z{}z.png", lambda stem: np.uint8([9, 40, 7])[create_mask(stem)]
    )
    with pytest.raises(SegcrfError, match="TOML"):
        open_dataset(tmp_path / "set")
    (tmp_path / "set/held.txt").write_text("d.png\r\n\r\n", encoding="utf-8-sig")
    (tmp_path / "data.toml").write_text(
        'root = "set"\nimages = "x/*/shot [1].*"\nmasks = "y/z*z.png"\nsplits.test = "held.txt"\n'
        "[classes]\nbackground = 9\ncat = 40\ndog = [7, 8]"
    )
    assert_dataset(tmp_path / "data.toml", CLASS_NAMES, test_stem="d")
    assert_dataset(tmp_path / "data.toml", CLASS_NAMES, test_stem="b", splits={"test": ["B*"]})


def test_voc_export_of_cvat_uses_labelmap(tmp_path):
    colors = np.uint8([(0, 0, 0), (250, 50, 83), (51, 221, 255)])
    write_images(tmp_path, "JPEGImages/{}.png", "SegmentationClass/{}.png", lambda stem: colors[create_mask(stem)])
    write_images(tmp_path, "SegmentationObject/{}.png")
    (tmp_path / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\ndog:51,221,255::\n"
    )
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (tmp_path / "ImageSets/Segmentation/default.txt").write_text("\n".join(STEMS))
    assert_dataset(tmp_path, CLASS_NAMES)


def test_voc_devkit_has_its_classes_and_split_lists(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2010"
    write_images(
        root, "JPEGImages/2008_{}.png", "SegmentationClass/2008_{}.png", lambda stem: add_voc_palette(create_mask(stem))
    )
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for name, stems in {"train": "ab", "val": "c", "trainval": "abc", "test": "d"}.items():
        (root / f"ImageSets/Segmentation/{name}.txt").write_text("".join(f"2008_{stem}\n" for stem in stems))
    dataset = assert_dataset(tmp_path, test_stem="d")
    assert (len(dataset.legend.names), [item.name for item in dataset.get_split_items("val")]) == (21, ["2008_c"])


def test_stanford_reads_region_matrices(tmp_path):
    write_images(tmp_path, "images/{}.png")
    (tmp_path / "labels").mkdir()
    for stem in STEMS:
        np.savetxt(tmp_path / f"labels/{stem}.regions.txt", create_mask(stem), "%d")
        np.savetxt(tmp_path / f"labels/{stem}.layers.txt", create_mask(stem) * 9, "%d")
    assert assert_dataset(tmp_path).legend.names[:3] == ["sky", "tree", "road"]


def test_roboflow_reads_masks_beside_images(tmp_path):
    write_images(tmp_path, "{split}/{}_jpg.rf.0f3c.png", "{split}/{}_jpg.rf.0f3c_mask.png")
    for split in ("train", "test"):
        (tmp_path / split / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, cat\n2, dog")
    assert_dataset(tmp_path, CLASS_NAMES, test_stem="d")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeffbackground \r\n\r\ncat\r\ndog"),
        ("Classes.TXT", "# names\n0 background\n1: cat\n2,dog\n"),
        ("_classes.csv", 'My classes\n\nClass;Pixel Value\n"background";0\ncat;1,0\ndog;2\n;\n'),
    ],
)
def test_class_file_variants_give_same_classes(tmp_path, name, text):
    write_images(tmp_path, "images/{}.png", "masks/{}.png")
    (tmp_path / name).write_bytes(text.encode())
    assert_dataset(tmp_path, CLASS_NAMES)
    (tmp_path / name).write_bytes(text.encode("utf-16"))
    with pytest.raises(SegcrfError, match="Save it as UTF-8"):
        open_dataset(tmp_path)


def test_split_list_accepts_paths_and_rejects_empty_file(tmp_path):
    for site in "xy":
        for stem in STEMS:
            save_image(tmp_path / f"{site}/images/{stem}.png", IMAGES[stem] ^ ord(site))
            save_image(tmp_path / f"{site}/masks/{stem}.png", create_mask(stem))
    (tmp_path / "test.txt").write_text("y\\images\\b.png\n")
    assert [item.name for item in open_dataset(tmp_path).get_split_items("test")] == ["y/b"]
    (tmp_path / "test.txt").write_text("")
    with pytest.raises(SegcrfError, match="lists no image"):
        open_dataset(tmp_path)


def test_init_json_has_layout_classes_and_splits(cli, tmp_path):
    write_images(tmp_path / "data", "{split}/images/{}.png", "{split}/masks/{}.png", lambda _: create_mask("a"))
    write_text(tmp_path / "data/classes.txt", "background\ncat\nvoid\n")
    assert cli.get_json("init", tmp_path / "data", tmp_path / "run", "--set=data.val_share=0.0") == {
        "layout": "directories of images and masks",
        "classes": [{"name": "background", "fraction": 839 / 2000}, {"name": "cat", "fraction": 572 / 2000}],
        "unlabelled": pytest.approx(589 / 2000),
        "splits": {"train/a": "train", "train/b": "train", "train/c": "train", "test/d": "test"},
    }


@pytest.mark.parametrize(
    ("image", "field_of_view", "labels"),
    [
        ("images/{}_eye.png", "mask/{}_eye_mask.png", "manual/{}_manual.png"),
        ("images/{}.png", "masks/{}.png", "vessels/{}.png"),
        ("images/{}.png", "masks/{}.png", "labels/{}_label.png"),
        ("{split}/images/{}_{split}.png", "{split}/mask/{}_{split}_mask.png", "{split}/1st_manual/{}_manual1.png"),
    ],
)
def test_second_set_of_masks_raises_with_options_that_select_each(tmp_path, image, field_of_view, labels):
    disc = np.uint8(np.hypot(*(np.indices((40, 50)) - 20)) < 19)
    write_images(tmp_path, image, labels)
    write_images(tmp_path, image, field_of_view, lambda _: disc)
    with pytest.raises(SegcrfError, match="Choose the ground truth") as error:
        open_dataset(tmp_path)
    for line, get_mask in zip(str(error.value).splitlines()[1:], (create_mask, lambda _: disc), strict=True):
        settings = dict(word.removeprefix("data.").split("=") for word in shlex.split(line)[1::2])
        assert_dataset(tmp_path, get_mask=get_mask, **settings)


def test_other_photographs_of_each_scene_are_not_masks(tmp_path):
    write_images(tmp_path, "images/{}.png", "masks/{}.png")
    write_images(tmp_path, "infrared/{}.png")
    assert len(assert_dataset(tmp_path).unpaired) == 4


def test_prediction_is_not_ground_truth_until_it_is_corrected(tmp_path):
    write_images(tmp_path, "images/{}.png", "masks/{}.png")
    save_image(tmp_path / "images/new.png", 255 - IMAGES["a"])
    for stem in ("a", "new"):
        write_labels(tmp_path / f"labels/{stem}.png", create_mask("b"), None)
    assert "predictions are not ground truth" in format_dataset_summary(assert_dataset(tmp_path))
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_text("Software", "segcrf")  # which editors keep
    save_image(tmp_path / "labels/new.png", create_mask("c"), pnginfo=text_chunks)
    np.testing.assert_array_equal(read_labels_by_stem(open_dataset(tmp_path))["new"], create_mask("c"))


@pytest.mark.parametrize(("outline_value", "expected_name"), [(255, "aeroplane"), (0, "class 1")])
def test_voc_2007_is_told_from_other_numbered_files_by_its_void_outlines(tmp_path, outline_value, expected_name):
    for number, stem in enumerate(STEMS):
        values = create_mask(stem)
        values[3, 2:24] = outline_value
        save_image(tmp_path / f"JPEGImages/{number:06}.png", IMAGES[stem])
        save_image(tmp_path / f"SegmentationClass/{number:06}.png", add_voc_palette(values))
    assert open_dataset(tmp_path).legend.names[1] == expected_name


def write_class_masks(root, template, get_bitmap):
    write_images(root, "images/{}.png")
    for stem in STEMS:
        for name in ("cat", "dog"):
            save_image(root / template.format(stem=stem, name=name), get_bitmap(stem, name))


@pytest.mark.parametrize(
    "template",
    [
        "masks/{name}/{stem}.png",
        "masks/{name}/{stem}_mask.png",
        "masks/{name}/{stem}_XY.tif",
        "masks/{stem}/{name}.png",
        "masks/{stem}_{name}.png",
        "masks/{name}-{stem}.png",
        "{name}_masks/{stem}.png",
        "masks_{name}/{stem}.png",
        "images/{stem}_{name}_mask.png",
    ],
)
def test_binary_masks_of_each_class_are_combined(tmp_path, template):
    write_class_masks(tmp_path, template, lambda stem, name: create_mask(stem) == CLASS_NAMES.index(name))
    assert not assert_dataset(tmp_path, CLASS_NAMES).unpaired


def test_nested_class_mask_covers_the_larger_one(tmp_path):
    def get_bitmap(stem, name):
        return create_mask(stem) == 1 if name == "cat" else create_mask(stem) > 0

    write_class_masks(tmp_path, "masks/{name}/{stem}.png", get_bitmap)
    assert_dataset(tmp_path, CLASS_NAMES)


@pytest.mark.parametrize(
    ("get_bitmap", "message"),
    [
        (lambda stem, name: create_mask(stem), "several nonzero values"),
        (lambda stem, name: np.roll(create_mask(stem) == 1, ord(name[0]) % 2, 0), "nearly the same pixels"),
    ],
)
def test_versions_of_one_mask_are_not_classes(tmp_path, get_bitmap, message):
    write_class_masks(tmp_path, "masks/{name}/{stem}.png", get_bitmap)
    with pytest.raises(SegcrfError, match=message):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("get_mask", "list_directory", "entry"),
    [
        (lambda stem: add_voc_palette(create_mask(stem)), "2017", "{0}"),
        (
            lambda stem: np.uint8(create_mask(stem) > 0) * 255,
            "480p",
            "/JPEGImages/480p/{0}/0.png /Annotations/480p/{0}/0.png ",
        ),
    ],
)
def test_davis_merges_objects_and_reads_its_lists(tmp_path, get_mask, list_directory, entry):
    for resolution in ("480p", "1080p"):
        write_images(tmp_path, f"JPEGImages/{resolution}/{{}}/0.png", f"Annotations/{resolution}/{{}}/0.png", get_mask)
    for split, stems in {"train": "abc", "val": "d"}.items():
        write_text(tmp_path / f"ImageSets/{list_directory}/{split}.txt", "\n".join(map(entry.format, stems)))
    dataset = assert_dataset(tmp_path, ["background", "object"], get_mask=lambda stem: create_mask(stem) > 0)
    assert [item.name for item in dataset.get_split_items("val")] == ["d/0"]


def test_davis_frames_of_one_sequence_share_a_split(tmp_path):
    for index in range(20):
        save_image(tmp_path / f"JPEGImages/480p/clip{index % 5}/{index}.png", IMAGES["a"] ^ index)
        save_image(tmp_path / f"Annotations/480p/clip{index % 5}/{index}.png", create_mask("a"))
    splits = {name.split("/")[0] + split for name, split in open_dataset(tmp_path).index.splits.items()}
    assert sorted(name[5:] for name in splits) == ["test", "train", "train", "train", "val"]


@pytest.mark.parametrize(("kind", "values"), [("labelIds", [7, 26, 4]), ("labelTrainIds", [0, 13, 255])])
def test_cityscapes_has_its_19_classes_and_ignores_other_ids(tmp_path, kind, values):
    image = "leftImg8bit/{split}/ulm/ulm_{}_19_leftImg8bit.png"
    mask = "gtFine/{split}/ulm/ulm_{}_19_gtFine_"
    write_images(tmp_path, image, f"{mask}{kind}.png", lambda stem: np.uint8(values)[create_mask(stem)])
    write_images(tmp_path, image, f"{mask}instanceIds.png")
    dataset = assert_dataset(tmp_path, test_stem="d", get_mask=lambda stem: np.uint8([0, 13, 255])[create_mask(stem)])
    assert (len(dataset.legend.names), dataset.legend.names[13]) == (19, "car")


@pytest.mark.parametrize(
    ("name", "pair_count", "class_count"), [("stanford", 715, 8), ("voc100", 100, 21), ("potholes", 105, 2)]
)
def test_real_layouts_need_no_description(real_data, name, pair_count, class_count):
    dataset = open_dataset(real_data / name)
    assert (len(dataset.items), len(dataset.legend.names)) == (pair_count, class_count)
    assert all(dataset.get_split_items(split) for split in ("train", "val", "test"))


def test_real_dubai_needs_and_accepts_description(real_data):
    with pytest.raises(SegcrfError, match=r'(?s)classes.json.*\[classes\].*"#6EC1E4"'):
        open_dataset(real_data / "dubai")
    description = SCRIPTS_DIRECTORY.parent / "configs/dubai.toml"
    dataset = open_dataset(description, root=str(real_data / "dubai"))
    assert len([line for line in description.read_text().splitlines() if not line.startswith("#")]) <= 15
    assert (len(dataset.items), len(dataset.legend.names), len(dataset.get_split_items("test"))) == (72, 5, 24)

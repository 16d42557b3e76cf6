"""The meaning of a set's mask values, the options that decide ambiguous sets, class files and `score`."""

import json
import re
import shlex

import cv2
import numpy as np
import pytest
import tifffile
from support import open_dataset, save_image

from segcrf import SegcrfError
from segcrf.config import DataConfig, DatasetConfig
from segcrf.datasets.building import build_dataset
from segcrf.datasets.class_files import read_classes
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.dataset import Index
from segcrf.datasets.discovery import apply_class_settings, discover_dataset, resolve_data_config
from segcrf.datasets.label_decoding import decode_labels
from segcrf.datasets.legend_inference import infer_legend
from segcrf.datasets.statistics import compute_mask_statistics
from segcrf.io.legend import Legend
from segcrf.io.masks import MaskValue, RawMask, as_mask
from segcrf.io.png import write_labels
from segcrf.runtime.config_overrides import parse_overrides

LABELS = np.zeros((60, 80), np.uint8)
LABELS[8:40, 8:32] = 1
LABELS[20:52, 44:72] = 2
BINARY = np.uint8(LABELS == 1)
NAMES = ["background", "rust", "paint"]


def generate_image(seed):
    return np.random.default_rng(seed).integers(40, 200, (*LABELS.shape, 3), dtype=np.uint8)


def infer_classes(masks, **settings):
    """Return the legend of `masks`, and the labels of the last one."""
    masks = [mask if isinstance(mask, RawMask) else as_mask(mask) for mask in masks]
    statistics = {f"{index}.png": compute_mask_statistics(mask) for index, mask in enumerate(masks)}
    legend, _ = infer_legend(statistics, apply_class_settings(ClassDeclaration(), DatasetConfig(**settings)), None)
    return legend, decode_labels(legend, masks[-1])


def parse_options(text):
    """Return the `data` settings of the --set options in part of an error message."""
    return parse_overrides(shlex.split(option)[0] for option in re.findall(r"--set ('[^']*')", text))["data"]


def write_nodata_tiff(path, array, nodata):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, array, extratags=[(42113, "s", 0, str(nodata), True)])


@pytest.mark.parametrize("levels", [([0, 127, 255], [0, 128, 255]), ([0, 100, 254], [0, 100, 255])])
def test_rounded_gray_levels_are_merged_by_the_printed_option(levels):
    masks = [np.uint8(own_levels)[LABELS] for own_levels in levels]
    with pytest.raises(SegcrfError, match="rounded") as error:
        infer_classes(masks)
    np.testing.assert_array_equal(infer_classes(masks, **parse_options(str(error.value)))[1], LABELS)


def test_adjacent_codes_in_one_mask_are_separate_classes():
    np.testing.assert_array_equal(infer_classes([np.uint8([0, 41, 42])[LABELS]])[1], LABELS)


@pytest.mark.parametrize("interpolation", [cv2.INTER_LINEAR, cv2.INTER_CUBIC])
@pytest.mark.parametrize("values", [[0, 4, 9], [0, 10, 20]])
def test_interpolated_masks_raise_an_error(values, interpolation):
    mask = cv2.resize(np.uint8(values)[LABELS[::4, ::4]], (80, 60), interpolation=interpolation)
    with pytest.raises(SegcrfError, match="interpolation"):
        infer_classes([mask])


def test_interpolated_values_are_unlabeled_by_the_printed_option():
    mask = cv2.resize(np.uint8([0, 4, 9])[LABELS[::4, ::4]], (80, 60))
    with pytest.raises(SegcrfError) as error:
        infer_classes([mask])
    legend, _ = infer_classes([mask], **parse_options(str(error.value).partition("If each")[0]))
    assert legend.values == [0, 4, 9]


def test_named_outline_class_is_not_interpolation():
    mask = cv2.dilate(BINARY, np.ones((3, 3), np.uint8)) + BINARY
    np.testing.assert_array_equal(infer_classes([mask], classes=["outside", "outline", "inside"])[1], mask)


def test_thin_classes_on_a_named_background_are_not_scribbles():
    mask = np.zeros_like(LABELS)
    mask[10::24] = 1
    mask[:, 20::40] = 2
    np.testing.assert_array_equal(infer_classes([mask], classes=["road", "crack", "joint"])[1], mask)


def test_names_that_may_start_at_zero_or_one_are_decided_by_the_printed_options():
    with pytest.raises(SegcrfError, match="from 0 or from 1") as error:
        infer_classes([LABELS], classes=["rust", "paint", "floor"], unlabelled=[0])
    legend, labels = infer_classes([LABELS], **parse_options(str(error.value).splitlines()[-1]))
    assert legend.names == ["rust", "paint", "floor"]
    np.testing.assert_array_equal(labels, np.uint8([255, 0, 1])[LABELS])


@pytest.mark.parametrize(
    ("names", "values"), [(["a", "b", "c", "d"], [1, 2, 3, 4]), (["bg", *"abcd"], [0, 1, 2, 3, 4])]
)
def test_first_index_is_inferred_where_it_is_certain(names, values):
    assert infer_classes([np.uint8([1, 2, 4])[LABELS]], classes=names)[0].values == values


def test_one_hot_masks_with_a_background_channel_have_no_empty_class():
    np.testing.assert_array_equal(infer_classes([np.eye(3)[LABELS]])[1], LABELS)


def test_indices_in_one_color_channel_are_not_merged():
    np.testing.assert_array_equal(infer_classes([LABELS[..., None] * np.uint8([1, 0, 0])], classes=NAMES)[1], LABELS)


@pytest.mark.parametrize("band_count", [1, 3])
def test_labels_painted_on_a_photograph_raise_an_error(band_count):
    mask = np.broadcast_to(generate_image(0)[..., :band_count], (60, 80, 3)).copy()
    mask[LABELS == 1] = 255, 0, 0
    with pytest.raises(SegcrfError, match=r"0\.png .*painted on top"):
        infer_classes([mask])


def test_too_many_mask_values_raise_an_error_with_the_file_name():
    blocks = np.arange(0, 600, 2).reshape(15, 20).repeat(5, axis=0).repeat(5, axis=1)
    with pytest.raises(SegcrfError, match=r"more than 255 classes.*0\.png"):
        infer_classes([blocks])


def test_named_shapes_without_a_declared_background_have_distinct_values():
    legend, labels = infer_classes([RawMask(LABELS, [MaskValue(name=name) for name in NAMES])], classes=NAMES[1:])
    assert (legend.names, legend.values) == (NAMES, [0, 1, 2])
    np.testing.assert_array_equal(labels, LABELS)


def test_each_mask_is_read_by_its_own_class_list(tmp_path):
    for index, order in enumerate(([0, 1, 2], [0, 2, 1])):
        save_image(tmp_path / f"{index}_json/img.png", generate_image(index))
        save_image(tmp_path / f"{index}_json/label.png", np.uint8(order)[LABELS])
        names = [["_background_", "rust", "paint"][label] for label in order]
        (tmp_path / f"{index}_json/label_names.txt").write_text("\n".join(names))
    dataset = open_dataset(tmp_path)
    assert dataset.legend.names == NAMES
    np.testing.assert_array_equal([item.read_labels() for item in dataset.items], [LABELS] * 2)


def test_nodata_in_an_image_or_a_mask_is_unlabeled(tmp_path):
    for index in range(2):
        image = generate_image(index)
        image[:4] = 0
        write_nodata_tiff(tmp_path / f"images/{index}.tif", image, 0)
        write_nodata_tiff(tmp_path / f"masks/{index}.tif", np.uint8([0, 1, 99])[LABELS], 99)
    expected = np.uint8([0, 1, 255])[LABELS]
    expected[:4] = 255
    np.testing.assert_array_equal(open_dataset(tmp_path).items[0].read_labels(), expected)


def test_declared_class_overrides_the_nodata_tag(tmp_path):
    for index in range(2):
        save_image(tmp_path / f"images/{index}.png", generate_image(index))
        write_nodata_tiff(tmp_path / f"masks/{index}.tif", BINARY, 0)
    with pytest.raises(SegcrfError, match="nodata") as error:
        open_dataset(tmp_path)
    np.testing.assert_array_equal(
        open_dataset(tmp_path, **parse_options(str(error.value))).items[0].read_labels(), BINARY
    )


def test_statistics_of_an_older_reader_are_computed_again(tmp_path, capsys):
    for index in range(2):
        save_image(tmp_path / f"images/{index}.png", generate_image(index))
        save_image(tmp_path / f"masks/{index}.png", LABELS)
    expected = open_dataset(tmp_path).index
    stored = json.loads(expected.model_dump_json())
    for record in (*stored["images"].values(), *stored["masks"].values(), *stored["labels"].values()):
        record[0] = record[0].partition("/")[2]
    stored["labels"]["1"][1] |= {"digest": "inverted", "counts": [1, 2, 3]}
    data = resolve_data_config(DataConfig(path=str(tmp_path)))
    dataset = build_dataset(discover_dataset(data), data, 0, Index.model_validate_json(json.dumps(stored)), 1)
    assert dataset.index == expected
    assert "labels of 1 differ" in capsys.readouterr().err


@pytest.mark.parametrize("record", [Index(), infer_classes([LABELS])[0]])
def test_missing_stored_key_raises_an_error(record):
    stored = json.loads(record.model_dump_json())
    assert not isinstance(record, Legend) or {"by_value", "by_colour", "by_name", "others"} <= stored.keys()
    for key in stored:
        with pytest.raises(ValueError, match=key):
            type(record).model_validate_json(json.dumps({other: stored[other] for other in stored if other != key}))


@pytest.mark.parametrize(
    "text",
    [
        "id name\n0 background\n2 wet paint\n1 rust",
        "My classes\n\nID\tClass Name\r\n0\tbackground\r\n2\twet paint\r\n1\trust\r\n\t\r\n",
        "0. background\n2. wet paint\n1. rust",
        "0) background\n2) wet paint\n1) rust  # orange",
        "0 - background\n2 - wet paint\n1 - rust",
        '"0","background",\n"2","wet paint",\n"1","rust",',
        "background: 0\nwet paint: 2\nrust: 1",
        "background 0\nwet paint 2\nrust 1",
        'sep=;\nname;id;notes\nbackground;0;\n"wet paint";2,0;"a;b"\nrust;1;',
    ],
)
def test_class_files_with_values(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode("utf-8-sig"))
    expected = {"background": [MaskValue(0)], "wet paint": [MaskValue(2)], "rust": [MaskValue(1)]}
    assert read_classes(tmp_path / "classes.txt").classes == expected


@pytest.mark.parametrize(
    "text",
    [
        "name\nroad\ngrade 1\ngrade 2",
        "Classes:\n- road\n- grade 1\n- grade 2",
        '#comment\n"road",,\n"grade 1",,\n"grade 2",,\n,,',
        "road, grade 1, grade 2",
    ],
)
def test_class_files_without_values(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    assert read_classes(tmp_path / "classes.txt").classes == {"road": [], "grade 1": [], "grade 2": []}


def test_class_named_like_a_title_is_kept_below_the_first_line(tmp_path):
    (tmp_path / "classes.txt").write_text("bottle\nlabel\nother classes")
    assert list(read_classes(tmp_path / "classes.txt").classes) == ["bottle", "label", "other classes"]


@pytest.mark.parametrize("text", ["0 0 0\tsky\n255 0 0\tcar", "sky #000000\ncar #FF0000", "sky,0,0,0\ncar,255,0,0"])
def test_class_files_with_colors(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    expected = {"sky": [MaskValue(None, 0)], "car": [MaskValue(None, 0xFF0000)]}
    assert read_classes(tmp_path / "classes.txt").classes == expected


@pytest.mark.parametrize(
    ("text", "problem"),
    [("background\n1 rust\n2 paint", "line 1, 'background'"), ("\n".join(f"c{n}" for n in range(256)), "256 classes")],
)
def test_invalid_class_files_raise_an_error_with_the_file_name(tmp_path, text, problem):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(SegcrfError, match=rf"classes\.txt.*{problem}"):
        read_classes(tmp_path / "classes.txt")


def write_score_inputs(root, predicted, truth):
    save_image(root / "predictions/a.png", predicted)
    save_image(root / "masks/a.png", truth)
    return "score", root / "predictions", root / "masks"


@pytest.mark.parametrize(
    ("predicted", "truth"),
    [(BINARY + 1, BINARY * 255), (LABELS + 1, LABELS), (LABELS, np.uint8([0, 127, 255])[LABELS])],
)
def test_score_rejects_differently_numbered_predictions(cli, tmp_path, predicted, truth):
    assert "data.classes" in cli.get_error_message(*write_score_inputs(tmp_path, predicted, truth))


def test_score_matches_binary_predictions_to_white_masks(cli, tmp_path):
    assert cli.get_json(*write_score_inputs(tmp_path, BINARY, BINARY * 255))["mean_iou"] == 1


def test_score_rejects_white_masks_that_the_model_would_ignore(cli, tmp_path):
    command = write_score_inputs(tmp_path, BINARY, BINARY * 255)
    (tmp_path / "predictions/a.png").unlink()
    write_labels(tmp_path / "predictions/a.png", BINARY, infer_classes([BINARY], classes=["road", "crack"])[0])
    assert "If 255 is unlabeled" in cli.get_error_message(*command)
    assert cli.get_json(*command, "--set", "classes={road=0, crack=255}")["mean_iou"] == 1


def test_score_counts_ignored_predictions_as_errors(cli, tmp_path):
    predicted = LABELS.copy()
    predicted[:6] = 255
    metrics = cli.get_json(*write_score_inputs(tmp_path, predicted, LABELS))
    assert metrics["global_accuracy"] == pytest.approx(0.9)
    assert metrics["unpredicted_pixels"] == 480
    assert [entry["precision"] for entry in metrics["classes"]] == [1, 1, 1]

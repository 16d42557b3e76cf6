"""`--labels` with one photograph."""

import numpy as np
import pytest
from support import open_dataset, save_image

IMAGE = np.random.default_rng(0).integers(0, 255, (120, 160, 3), np.uint8)


def open_single_image(tmp_path, mask, **settings):
    image_path = save_image(tmp_path / "photo.png", IMAGE)
    return open_dataset(image_path, labels=str(save_image(tmp_path / "mask.png", mask)), **settings)


def draw_bars(values, height):
    """Return a mask with a horizontal bar of `height` rows for each of two `values`, on 0."""
    values = np.array(values, np.uint8)
    mask = np.zeros((120, 160, *values.shape[1:]), np.uint8)
    mask[5 : 5 + height, 40:120] = values[0]
    mask[60 : 60 + height, 40:120] = values[1]
    return mask


@pytest.mark.parametrize(
    "values",
    [[1, 2], [128, 255], [[0, 0, 255], [255, 0, 0]], [[0, 0, 255, 255], [255, 0, 0, 255]]],
    ids=["indices", "gray levels", "colors", "transparent layer"],
)
def test_canvas_between_strokes_is_unlabeled(tmp_path, values):
    dataset = open_single_image(tmp_path, draw_bars(values, 4))
    assert dataset.index.splits == {"photo": "train"}
    expected = draw_bars([1, 2], 4) - np.uint8(1)
    np.testing.assert_array_equal(dataset.items[0].read_labels(), expected)


@pytest.mark.parametrize("classes", [["a", "b"], {"a": 1, "b": 2}])
def test_zero_is_unlabeled_if_no_declared_class_has_it(tmp_path, classes):
    legend = open_single_image(tmp_path, draw_bars([1, 2], 50), classes=classes).legend
    assert (legend.names, legend.values, legend.label_by_value[0]) == (["a", "b"], [1, 2], 255)


@pytest.mark.parametrize(("values", "height", "expected"), [([1, 2], 50, [0, 1, 2]), ([255, 255], 4, [0, 255])])
def test_zero_is_a_class_in_dense_and_binary_masks(tmp_path, values, height, expected):
    assert open_single_image(tmp_path, draw_bars(values, height)).legend.values == expected


def test_sparse_thick_regions_need_an_option(tmp_path):
    with pytest.raises(ValueError, match=r"data.unlabelled=\[0\]"):
        open_single_image(tmp_path, draw_bars([1, 2], 20))
    assert open_single_image(tmp_path, draw_bars([1, 2], 20), unlabelled=[]).legend.values == [0, 1, 2]


def test_image_without_labels_names_the_option(tmp_path, cli):
    assert "--labels FILE" in cli.get_error_message("init", save_image(tmp_path / "a.png", IMAGE), tmp_path / "run")

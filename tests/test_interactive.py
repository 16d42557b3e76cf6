"""`InteractiveSegmenter` and `Result.mask`."""

import numpy as np
import pytest
from test_few_labels import generate_cells

import segcrf
from segcrf.recognition import network_inputs
from segcrf.stages import superpixels, train_network


def fail_if_called(*arguments):
    pytest.fail("this step is cached")


def test_another_stroke_reuses_the_features_and_the_chosen_inputs(monkeypatch, tmp_path, capsys):
    image, truth, strokes = generate_cells()
    other_image = generate_cells(seed=1)[0]
    segmenter = segcrf.InteractiveSegmenter([image, other_image], jobs=1)
    segmenter.fit([strokes, np.zeros_like(strokes)]).predict(1)
    first_model = segmenter.model

    strokes[150:153, 50:70] = 3  # in place, as a brush does
    with monkeypatch.context() as patch:
        patch.setattr(superpixels, "compute_superpixels", fail_if_called)
        patch.setattr(network_inputs, "compute_filter_inputs", fail_if_called)
        patch.setattr(train_network, "select_channels", fail_if_called)
        segmenter.fit([strokes, np.zeros_like(strokes)])
        results = [segmenter.predict(index) for index in (0, -1)]
    assert not np.array_equal(segmenter.model.recognizer.first.weights, first_model.recognizer.first.weights)
    assert all(np.mean(result.mask == truth) > 0.97 for result in results)
    assert capsys.readouterr().err.replace("Compiling for this CPU. Later commands reuse the result.\n", "") == ""

    segmenter.model.save(tmp_path / "model.h5")
    for result, pixels in zip(results, (image, other_image), strict=True):
        np.testing.assert_array_equal(segcrf.load(tmp_path / "model.h5").predict(pixels).mask, result.mask)
        np.testing.assert_array_equal(segmenter.predict(pixels).mask, result.mask)


def test_a_new_class_and_a_failed_fit_are_handled():
    image, _, strokes = generate_cells()
    image[140:, :20] = 255
    segmenter = segcrf.InteractiveSegmenter([image], jobs=1)
    with pytest.raises(segcrf.SegcrfError, match=r"Call fit\(masks\) first"):
        segmenter.predict(0)
    segmenter.fit([strokes])
    with pytest.raises(segcrf.SegcrfError, match="same size"):
        segmenter.fit([strokes[:100]])
    assert set(np.unique(segmenter.predict(0).mask)) == {3, 7}

    strokes = strokes.astype(np.int32)
    strokes[145:155, 5:15] = 200
    assert segmenter.fit([strokes]).predict(0).mask[150, 10] == 200
    with pytest.raises(segcrf.SegcrfError, match="There is no image 1"):
        segmenter.predict(1)


def test_one_array_is_not_taken_for_a_list_of_images():
    with pytest.raises(segcrf.SegcrfError, match=r"pass \[image\]"):
        segcrf.InteractiveSegmenter(np.zeros((50, 50, 3), np.uint8))


def test_the_mask_holds_values_of_any_size():
    probabilities = np.float32([[[1, 0], [0, 1]]])
    np.testing.assert_array_equal(segcrf.Result(probabilities, [5, 70_000]).mask, [[5, 70_000]])
    np.testing.assert_array_equal(segcrf.Result(probabilities).mask, [[0, 1]])


def generate_square_and_band():
    """Return an image (120, 120) of a bright square and a dark band, and strokes on all but the band."""
    image = np.full((120, 120), 90.0)
    image[25:75, 30:90] = 160
    image[95:] = 30
    strokes = np.zeros(image.shape, np.uint8)
    strokes[5:13, 10:40] = strokes[8:16, 70:100] = 1
    strokes[32:40, 40:70] = strokes[58:66, 50:80] = 2
    return image + np.random.default_rng(0).normal(0, 15, image.shape), strokes


@pytest.mark.parametrize("band_value", [2, 3])
def test_one_corrective_stroke_takes_effect(band_value):
    image, strokes = generate_square_and_band()
    segmenter = segcrf.InteractiveSegmenter([image], classes={"a": 1, "b": 2, "c": 3}, jobs=1).fit([strokes])
    strokes[104:112, 40:70] = band_value
    mask = segmenter.fit([strokes]).predict(0).mask
    assert mask[[10, 50, 108], [55, 60, 90]].tolist() == [1, 2, band_value]


def test_strokes_one_pixel_wide_are_classes():
    image, _ = generate_square_and_band()
    strokes = np.zeros((120, 120), np.uint8)
    for row, value in ((10, 1), (50, 4), (108, 9)):
        strokes[row, 50:62] = value
    mask = segcrf.InteractiveSegmenter([image], jobs=1).fit([strokes]).predict(0).mask
    assert mask[[10, 50, 108], 55].tolist() == [1, 4, 9]


def test_a_small_object_appears_once_it_is_painted():
    image = np.random.default_rng(0).normal(80, 5, (128, 128))
    image[40:100, 40:100] += 100
    image[10:18, 10:18] += 100
    strokes = np.zeros(image.shape, np.uint8)
    strokes[110:113, 10:120] = strokes[25:28, 30:120] = 1
    strokes[50:53, 45:95] = strokes[80:83, 45:95] = 2
    segmenter = segcrf.InteractiveSegmenter([image], jobs=1)
    assert segmenter.fit([strokes]).model.weights["min_object_size"] > 64
    strokes[13:16, 13:16] = 2
    assert segmenter.fit([strokes]).predict(0).mask[14, 14] == 2
    assert segmenter.model.weights["min_object_size"] == 9

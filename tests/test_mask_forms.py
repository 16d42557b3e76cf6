"""Every encoding of a mask must give the same labels as a plain index mask."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from support import open_dataset, read_labels_by_stem, save_image

from segcrf import SegcrfError
from segcrf.io.colors import get_voc_color
from segcrf.workflows.synthetic_scenes import generate_scene

SCENES = [generate_scene(np.random.default_rng(seed), (96, 128)) for seed in range(4)]
TRUTH = [labels % 4 for _, labels in SCENES]
COLORS = np.uint8([(0, 0, 0), (255, 0, 0), (0, 255, 0), (128, 128, 0)])
"""The last color equals the blend of the two before it."""
CLASS_COLORS = {"a": "#000000", "b": "#FF0000", "c": "0,255,0", "d": "#808000"}


def write_dataset(root, masks, suffix=".png", **options):
    for index, mask in enumerate(masks):
        save_image(root / f"images/{index}.png", SCENES[index % 4][0] ^ np.uint8(index // 4))
        save_image(root / f"masks/{index}{suffix}", mask, **options)
    return root


def read_labels(root, **settings):
    actual = read_labels_by_stem(open_dataset(root, **settings))
    return np.array([actual[str(index)] for index in range(len(actual))])


def encode_palette(labels, colors=COLORS):
    image = Image.fromarray(np.uint8(labels))
    image.putpalette(np.uint8(colors).tobytes())
    return image


def encode_rgba(labels):
    return np.dstack([COLORS[labels], np.full(labels.shape, 255, np.uint8)])


def encode_transparent(labels):
    return np.dstack([np.where(labels[..., None], COLORS[labels], np.uint8(255)), np.uint8(labels > 0) * 180])


def apply_anti_aliasing(pixels):
    return np.rint(gaussian_filter(pixels.astype(float), 0.5, axes=(0, 1))).astype(np.uint8)


INDEX_FORMS = {
    "index": lambda labels: labels,
    "16-bit": lambda labels: labels.astype(np.uint16),
    "gray as RGB": lambda labels: np.dstack([labels] * 3),
    "palette": encode_palette,
    "optimized gray palette": lambda labels: encode_palette(3 - labels, [[3] * 3, [2] * 3, [1] * 3, [0] * 3]),
}
COLOR_FORMS = {
    "RGB": lambda labels: COLORS[labels],
    "RGBA": encode_rgba,
    "transparent background": encode_transparent,
    "shuffled palette": lambda labels: encode_palette(3 - labels, COLORS[::-1]),
    "colors off by one": lambda labels: COLORS[labels] ^ np.uint8([0, 0, 1]) * (labels[..., None] > 0),
}


@pytest.mark.parametrize("form", INDEX_FORMS)
def test_index_masks_keep_their_values(tmp_path, form):
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path, map(INDEX_FORMS[form], TRUTH))), TRUTH)


@pytest.mark.parametrize("form", INDEX_FORMS | COLOR_FORMS)
def test_every_form_mixes_with_rgb_masks_of_declared_colors(tmp_path, form):
    masks = [COLORS[TRUTH[0]], *map((INDEX_FORMS | COLOR_FORMS)[form], TRUTH[1:])]
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path, masks), classes=CLASS_COLORS), TRUTH)


def test_palette_links_indices_to_colors_in_a_mixed_set(tmp_path):
    all_classes = np.resize(np.arange(4, dtype=np.uint8).repeat(128 * 24), (96, 128))
    truth = [all_classes, *TRUTH[1:]]
    forms = encode_palette, INDEX_FORMS["16-bit"], COLOR_FORMS["RGB"], encode_rgba
    write_dataset(tmp_path, [form(labels) for form, labels in zip(forms, truth, strict=True)])
    np.testing.assert_array_equal(read_labels(tmp_path), truth)


@pytest.mark.parametrize("suffix", [".tif", ".bmp", ".gif", ".PNG"])
def test_palette_masks_are_read_from_every_format(tmp_path, suffix):
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path, map(encode_palette, TRUTH), suffix)), TRUTH)


def test_text_and_npy_matrices_are_masks(tmp_path):
    write_dataset(tmp_path, TRUTH)
    for index, save_matrix in enumerate((lambda path, m: np.savetxt(f"{path}.txt", m), np.save)):
        (tmp_path / f"masks/{index}.png").unlink()
        save_matrix(tmp_path / f"masks/{index}", TRUTH[index].astype(np.int64))
    np.testing.assert_array_equal(read_labels(tmp_path), TRUTH)


BINARY = [labels > 1 for labels in TRUTH]
BINARY_FORMS = {
    "1-bit": lambda is_foreground: is_foreground,
    "0/1": np.uint8,
    "0/255": lambda is_foreground: np.uint8(is_foreground) * 255,
    "0/65535": lambda is_foreground: np.uint16(is_foreground) * 65535,
    "black and white RGB": lambda is_foreground: np.dstack([np.uint8(is_foreground) * 255] * 3),
    "anti-aliased": lambda is_foreground: apply_anti_aliasing(is_foreground * 255),
}


@pytest.mark.parametrize("form", BINARY_FORMS)
@pytest.mark.parametrize("first", ["0/255", "same"])
def test_white_is_the_foreground_of_binary_masks(tmp_path, form, first):
    masks = [BINARY_FORMS.get(first, BINARY_FORMS[form])(BINARY[0]), *map(BINARY_FORMS[form], BINARY[1:])]
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path, masks)), BINARY)


def test_255_is_unlabeled_among_indices_and_a_class_among_gray_levels(tmp_path):
    with_unlabeled = [np.uint8([0, 1, 1, 255])[labels] for labels in TRUTH]
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path / "void", with_unlabeled)), with_unlabeled)
    np.testing.assert_array_equal(
        read_labels(write_dataset(tmp_path / "levels", [labels * 85 for labels in TRUTH])), TRUTH
    )


@pytest.mark.parametrize("quality", [75, 95])
def test_jpeg_artifacts_take_the_nearest_class(tmp_path, quality):
    write_dataset(
        tmp_path / "gray", [np.uint8(is_foreground) * 255 for is_foreground in BINARY], ".jpg", quality=quality
    )
    np.testing.assert_array_equal(read_labels(tmp_path / "gray"), BINARY)
    write_dataset(tmp_path / "color", [COLORS[labels] for labels in TRUTH], ".jpg", quality=quality)
    assert len(open_dataset(tmp_path / "color").legend.names) == 4
    assert (
        np.mean(read_labels(tmp_path / "color", classes=CLASS_COLORS) == TRUTH) > 0.99
    )  # JPEG halves the colors' resolution


def test_anti_aliased_colors_do_not_become_a_third_class(tmp_path):
    write_dataset(tmp_path, [apply_anti_aliasing(COLORS[labels]) for labels in TRUTH])
    assert len(open_dataset(tmp_path).legend.names) == 4
    assert np.mean(read_labels(tmp_path, classes=CLASS_COLORS) == TRUTH) > 0.9995


@pytest.mark.parametrize("postprocess", [lambda mask: mask, apply_anti_aliasing])
def test_lines_one_pixel_wide_stay_a_class(tmp_path, postprocess):
    cracks = [np.eye(96, 128, k, dtype=bool) | (np.arange(96)[:, None] == 9 * k) for k in range(1, 5)]
    actual = read_labels(
        write_dataset(tmp_path, [postprocess(np.uint8(is_foreground) * 255) for is_foreground in cracks])
    )
    assert actual.max() == 1
    assert np.mean(actual == cracks) > 0.999


@pytest.mark.parametrize("settings", [{}, {"classes": CLASS_COLORS}])
def test_stray_pixels_take_the_neighboring_class(tmp_path, settings):
    clean = read_labels(write_dataset(tmp_path, [COLORS[labels] for labels in TRUTH]), **settings)
    with_stray_pixels = COLORS[TRUTH[0]]
    with_stray_pixels[0, 0], with_stray_pixels[95, 64] = (7, 99, 201), (250, 250, 250)
    save_image(tmp_path / "masks/0.png", with_stray_pixels)
    np.testing.assert_array_equal(read_labels(tmp_path, **settings), clean)
    assert "Stray pixels" in open_dataset(tmp_path, **settings).notes[0]


def test_class_names_match_only_voc_colors(tmp_path):
    voc = np.uint8([list(get_voc_color(index).to_bytes(3)) for index in range(4)])
    np.testing.assert_array_equal(
        read_labels(write_dataset(tmp_path, [voc[m] for m in TRUTH]), classes=list("abcd")), TRUTH
    )
    with pytest.raises(SegcrfError, match=r'(?s)which color is which class.*\[classes\].*"#FF0000"'):
        open_dataset(write_dataset(tmp_path, [COLORS[m] for m in TRUTH]), classes=list("abcd"))


def test_undeclared_index_raises_an_error(tmp_path):
    with pytest.raises(SegcrfError, match=r"holds 3, which is none of the 3 classes.*data.unlabelled"):
        open_dataset(write_dataset(tmp_path, TRUTH), classes=list("abc"))


STROKES = np.arange(96)[:, None] % 24 < 2


@pytest.mark.parametrize(
    ("form", "zero"), [(INDEX_FORMS["index"], 0), (COLOR_FORMS["RGB"], "#000000"), (encode_transparent, "#000000")]
)
def test_scribbles_on_zero_require_the_unlabelled_setting(tmp_path, form, zero):
    scribbles = [np.uint8(STROKES * (labels % 3 + 1)) for labels in TRUTH]
    write_dataset(tmp_path, map(form, scribbles))
    with pytest.raises(SegcrfError, match=r"scribbles.*data.unlabelled"):
        open_dataset(tmp_path)
    for unlabeled, class_count, zero_label in (([zero], 3, 255), ([], 4, 0)):
        assert len(open_dataset(tmp_path, unlabelled=unlabeled).legend.names) == class_count
        np.testing.assert_array_equal(read_labels(tmp_path, unlabelled=unlabeled) == zero_label, np.equal(scribbles, 0))


def test_scribbles_on_255_require_no_setting(tmp_path):
    scribbles = [np.where(STROKES, labels, np.uint8(255)) for labels in TRUTH]
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path, scribbles)), scribbles)


@pytest.mark.parametrize("counts", [(5, 9, 7), (300, 280)])
def test_instance_ids_require_the_instances_setting(tmp_path, counts):
    cells = (np.arange(24 * 32).reshape(24, 32) + 1).repeat(4, axis=0).repeat(4, axis=1)
    masks = [np.where(cells <= count, cells, 0).astype(np.uint16) for count in counts]
    with pytest.raises(SegcrfError, match=r"data.instances=true"):
        open_dataset(write_dataset(tmp_path, masks))
    np.testing.assert_array_equal(read_labels(tmp_path, instances=True), np.greater(masks, 0))


def test_class_named_void_is_unlabeled(tmp_path):
    actual = read_labels(write_dataset(tmp_path, TRUTH), classes=["Void", "a", "b", "c"])
    np.testing.assert_array_equal(actual, np.uint8([255, 0, 1, 2])[np.array(TRUTH)])

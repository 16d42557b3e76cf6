"""The reader returns stored values, every band and bit, and nodata, in every format."""

import h5py
import imagecodecs
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import Image

from segcrf import SegcrfError
from segcrf.datasets.statistics import compute_image_statistics
from segcrf.io.formats.tiff import read_tiff_array
from segcrf.io.images import as_image, read_image
from segcrf.io.intensity import infer_nominal_range, is_far_outside_range
from segcrf.io.masks import as_mask, read_mask

LABELS = np.zeros((30, 40), np.uint8)
LABELS[4:20, 3:15] = 1
LABELS[10:26, 22:36] = 2
BINARY = np.uint8(LABELS == 1)
BANDS = np.random.default_rng(0).integers(100, 4000, (30, 40, 3), dtype=np.uint16)
GRAY_RAMP = np.arange(256).repeat(3).reshape(256, 3)


def get_values(mask):
    """Return each pixel's integer, or -9 for nodata."""
    return np.array([-9 if value.is_nodata else value.value for value in mask.values])[mask.indices]


def write_tiff(directory, array, nodata=None, **options):
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata), True)]
    tifffile.imwrite(directory / "a.tif", array, extratags=tags, **options)
    return directory / "a.tif"


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (BINARY == 1, {}),
        (BINARY == 1, {"photometric": "minisblack"}),
        (BINARY * 255, {"photometric": "miniswhite"}),
        (LABELS.astype(np.uint16) * 300, {"photometric": "miniswhite"}),
        (BINARY * 255, {"colormap": np.uint16(257 * GRAY_RAMP[::-1].T)}),
        (LABELS, {"colormap": np.uint16(257 * np.random.default_rng(0).integers(256, size=(3, 256)))}),
    ],
)
def test_tiff_masks_keep_their_stored_values(tmp_path, stored, options):
    np.testing.assert_array_equal(get_values(read_mask(write_tiff(tmp_path, stored, **options))), stored)


@pytest.mark.parametrize(
    ("stored", "levels"),
    [(LABELS, range(255, -1, -1)), (BINARY, [255, 0]), (LABELS, [0, 200, 100]), (LABELS, [0, 9, 9])],
)
def test_gray_lookup_tables_do_not_change_the_values(tmp_path, stored, levels):
    image = Image.fromarray(stored)
    image.putpalette(np.uint8(levels).repeat(3).tobytes())
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(get_values(read_mask(tmp_path / "a.png")), stored)


def test_miniswhite_images_are_read_as_displayed(tmp_path):
    pixels = read_image(write_tiff(tmp_path, LABELS, photometric="miniswhite")).pixels
    np.testing.assert_array_equal(pixels[..., 0], 255 - LABELS)


def test_netpbm_masks_are_not_rescaled(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5\n# labels 1\n40 30\n2\n" + LABELS.tobytes())
    np.testing.assert_array_equal(get_values(read_mask(tmp_path / "a.pgm")), LABELS)
    assert read_image(tmp_path / "a.pgm").pixels.max() == 255


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.png", imagecodecs.png_encode),
        ("a.jp2", lambda array: imagecodecs.jpeg2k_encode(array, reversible=True)),
        ("a.ppm", lambda array: b"P6 40 30 65535\n" + array.astype(">u2").tobytes()),
    ],
)
def test_16_bit_color_files_keep_every_bit(tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode(BANDS))
    np.testing.assert_array_equal(read_image(tmp_path / name).pixels, BANDS)
    labels = np.uint16([0, 1, 300])[LABELS]
    (tmp_path / name).write_bytes(encode(np.dstack([labels] * 3)))
    np.testing.assert_array_equal(get_values(read_mask(tmp_path / name)), labels)


def test_imagej_channels_are_bands_despite_a_colormap(tmp_path):
    channels = np.uint8(BANDS[..., :2] // 16)
    options = {"imagej": True, "metadata": {"axes": "CYX"}, "colormap": np.uint16(257 * GRAY_RAMP.T)}
    np.testing.assert_array_equal(
        read_image(write_tiff(tmp_path, channels.transpose(2, 0, 1), **options)).pixels, channels
    )


def test_tiff_pages_are_bands_and_a_preview_is_not(tmp_path):
    for page in (*BANDS.transpose(2, 0, 1), BANDS[::2, ::2, 0]):
        path = write_tiff(tmp_path, page, append=True)
    np.testing.assert_array_equal(read_image(path).pixels, BANDS)


def test_binary_second_channel_is_not_alpha(tmp_path):
    path = write_tiff(tmp_path, np.dstack([LABELS, BINARY * 255]), photometric="minisblack", planarconfig="contig")
    assert compute_image_statistics(read_image(path)).bands == 2


def test_images_masks_and_scores_share_the_orientation(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.rot90(LABELS), extratags=[(274, "H", 1, 6, True)])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels[..., 0], LABELS)
    np.testing.assert_array_equal(get_values(read_mask(tmp_path / "a.tif")), LABELS)
    np.testing.assert_array_equal(read_tiff_array(tmp_path / "a.tif"), LABELS)


@pytest.mark.parametrize("channel_count", [2, 3, 4, 21])
@pytest.mark.parametrize("on_value", [1, 255])
def test_one_hot_channels_are_numbered_from_one(tmp_path, channel_count, on_value):
    channels = np.uint8(LABELS[..., None] == np.arange(1, channel_count + 1)) * np.uint8(on_value)
    path = write_tiff(tmp_path, channels, photometric="minisblack", planarconfig="contig")
    np.testing.assert_array_equal(get_values(read_mask(path)), LABELS)
    np.testing.assert_array_equal(get_values(as_mask(channels.transpose(2, 0, 1) > 0)), LABELS)


def test_overlapping_channels_raise_an_error():
    with pytest.raises(SegcrfError, match="overlap"):
        as_mask(np.dstack([LABELS > 0, LABELS == 2]))


def test_too_many_channels_raise_an_error_with_the_file_name(tmp_path):
    np.save(tmp_path / "wide.npy", np.zeros((2, 2, 60_000), bool))
    with pytest.raises(SegcrfError, match=r"wide\.npy has 60000 bands"):
        read_mask(tmp_path / "wide.npy")


@pytest.mark.parametrize(
    ("dtype", "nodata"), [(np.uint8, 99), (np.int16, -9999), (np.float32, np.nan), (np.float32, -3.4e38)]
)
def test_nodata_in_a_mask_is_a_separate_value(tmp_path, dtype, nodata):
    stored = LABELS.astype(dtype)
    stored[27:] = nodata
    values = get_values(read_mask(write_tiff(tmp_path, stored, nodata)))
    np.testing.assert_array_equal(values[:27], LABELS[:27])
    assert (values[27:] == -9).all()


@pytest.mark.parametrize(("dtype", "nodata"), [(np.uint16, 0), (np.int16, -9999), (np.float32, np.nan)])
def test_nodata_in_an_image_is_excluded_from_its_range(tmp_path, dtype, nodata):
    stored = BANDS.astype(dtype)
    stored[20:] = nodata
    raster = read_image(write_tiff(tmp_path, stored, nodata, photometric="rgb"))
    np.testing.assert_array_equal(raster.is_valid.all(axis=1), np.arange(30) < 20)
    np.testing.assert_array_equal(raster.pixels[:20], BANDS[:20])
    assert raster.pixels.min() >= 100
    assert compute_image_statistics(raster).low == compute_image_statistics(as_image(BANDS[:20])).low


def test_internal_validity_mask_is_nodata(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(BANDS, photometric="rgb", metadata=None)
        file.write(LABELS == 0, photometric="mask", subfiletype=4, metadata=None)
    raster = read_image(tmp_path / "a.tif")
    assert raster.pixels.shape == BANDS.shape
    np.testing.assert_array_equal(raster.is_valid, LABELS == 0)


@pytest.mark.parametrize(
    "variables",
    [
        {"a": LABELS.astype(float), "count": 3},
        {"groundTruth": {"Segmentation": LABELS, "Boundaries": BINARY}},
        {"groundTruth": np.array([{"Segmentation": LABELS, "Boundaries": BINARY}], object)},
    ],
)
def test_matlab_masks_are_found_in_structs_and_cells(tmp_path, variables):
    scipy.io.savemat(tmp_path / "a.mat", variables)
    np.testing.assert_array_equal(get_values(read_mask(tmp_path / "a.mat")), LABELS)


def test_matlab_hdf5_masks_are_transposed(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["mask"] = LABELS.T
    with (tmp_path / "a.mat").open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    np.testing.assert_array_equal(get_values(read_mask(tmp_path / "a.mat")), LABELS)


def test_matlab_file_with_two_masks_raises_an_error(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"first": LABELS, "second": BINARY})
    with pytest.raises(SegcrfError, match="first, second"):
        read_mask(tmp_path / "a.mat")


@pytest.mark.parametrize("text", ["0 1\n2 0", "\ufeff0,1\r\n2,0\r\n", "0,0;1,0\n2,0;0,0", "0\t1\n2\t0"])
def test_text_matrices_accept_spreadsheet_delimiters(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert get_values(read_mask(tmp_path / "a.txt")).tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize(
    ("image", "outlier", "expected"),
    [
        (BANDS, 4096, 4095),
        (BANDS // 16, 60000, 255),
        (BANDS / 4000, 1e6, 1),
        (BANDS / 4000, -5, 1),
        (BANDS[:9, :9], 9999, 4095),
    ],
)
def test_one_outlier_does_not_change_the_nominal_range(image, outlier, expected):
    image = image.copy()
    image[0, 0] = outlier
    assert infer_nominal_range(image) == (0, expected)


@pytest.mark.parametrize(
    ("own_range", "training_range", "expected"),
    [
        ((30, 240), (0.1, 0.9), True),
        ((0.1, 0.9), (30, 240), True),
        ((0.1, 0.9), (0, 255), True),
        ((30, 240), (0, 65535), True),
        ((8000, 60000), (500, 4000), True),
        ((-2, 2), (30, 240), True),
        ((90, 110), (80, 30000), False),
        ((0.2, 1.3), (0.1, 0.9), False),
        ((-1000, 1000), (-100, 300), False),
        ((0, 0), (2000, 2500), False),
    ],
)
def test_only_another_scale_is_far_outside_the_training_range(own_range, training_range, expected):
    assert is_far_outside_range(np.linspace(*own_range, 2000), *training_range) == expected

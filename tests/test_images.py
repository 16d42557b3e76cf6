"""Image decoding, and training with different band counts, bit depths and sizes."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter
from support import QUICK_SETTINGS, open_dataset, save_image

import segcrf
from segcrf.io.images import read_image
from segcrf.workflows.synthetic_scenes import generate_scene

RGB, LABELS = generate_scene(np.random.default_rng(0), (60, 84))
UINT16_BANDS = np.random.default_rng(0).integers(4096, size=(60, 84, 5), dtype=np.uint16)


def test_color_modes_give_the_same_pixels(tmp_path):
    for name, mode in (("a.png", "RGBA"), ("a.tif", "CMYK"), ("a.BMP", "RGB"), ("b.tif", "RGB")):
        np.testing.assert_array_equal(
            read_image(save_image(tmp_path / name, Image.fromarray(RGB).convert(mode))).pixels, RGB
        )
    for mode in ("L", "LA", "P"):
        gray = read_image(save_image(tmp_path / "gray.png", Image.fromarray(RGB[..., 0]).convert(mode))).pixels
        np.testing.assert_array_equal(gray[..., 0], RGB[..., 0])


def test_sixteen_bit_files_keep_every_bit(tmp_path):
    np.testing.assert_array_equal(
        read_image(save_image(tmp_path / "gray.png", UINT16_BANDS[..., 0])).pixels, UINT16_BANDS[..., :1]
    )
    (tmp_path / "rgb.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(UINT16_BANDS[..., :3])))
    np.testing.assert_array_equal(read_image(tmp_path / "rgb.png").pixels, UINT16_BANDS[..., :3])


@pytest.mark.parametrize(
    ("bands_first", "options"),
    [
        (False, {"planarconfig": "contig", "compression": "lzw"}),
        (True, {"planarconfig": "separate", "byteorder": ">"}),
        (True, {"imagej": True}),
        (True, {}),
        (False, {}),
    ],
)
def test_multi_band_tiffs_keep_every_band(tmp_path, bands_first, options):
    tifffile.imwrite(
        tmp_path / "a.tif",
        UINT16_BANDS.transpose(2, 0, 1) if bands_first else UINT16_BANDS,
        photometric="minisblack",
        **options,
    )
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels, UINT16_BANDS)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
@pytest.mark.parametrize(
    ("orientation", "to_stored"),
    {
        2: np.fliplr,
        3: lambda a: np.rot90(a, 2),
        5: lambda a: a.swapaxes(0, 1),
        6: np.rot90,
        7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
        8: lambda a: np.rot90(a, 3),
    }.items(),
)
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, to_stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if suffix == ".jpg" else {}
    path = save_image(tmp_path / f"a{suffix}", np.ascontiguousarray(to_stored(RGB)), exif=exif, **options)
    np.testing.assert_allclose(read_image(path).pixels, RGB, atol=5 if options else 0)


def test_pixel_limit_is_checked_from_the_header(tmp_path):
    path = save_image(tmp_path / "huge.png", RGB)
    content = bytearray(path.read_bytes())
    for side in (16_000, 100_000):
        content[16:24] = struct.pack(">II", side, side)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        path.write_bytes(content)
        with pytest.raises(segcrf.SegcrfError, match="250 megapixels"):
            read_image(path)


def test_different_band_counts_raise_an_error(tmp_path):
    for index, image in enumerate((UINT16_BANDS, UINT16_BANDS[..., :2])):
        save_image(tmp_path / f"masks/{index}.png", LABELS)
        tifffile.imwrite(tmp_path / f"{index}.tif", image, photometric="minisblack", planarconfig="contig")
    with pytest.raises(segcrf.SegcrfError, match=r"has 2 band.*has 5"):
        segcrf.train([item.pair.image.read().pixels for item in open_dataset(tmp_path).items], [LABELS] * 2)


def generate_blobs(seed, shape=(120, 120)):
    return gaussian_filter(np.random.default_rng(seed).normal(size=shape), shape[0] / 10) > 0


def compute_accuracy(model, image, truth):
    return np.mean(model.predict(image).labels == truth)


@pytest.mark.parametrize(("bands", "band"), [(5, 4), (4, 3)])
def test_model_learns_a_class_from_the_last_band(bands, band):
    def generate_image(seed):
        pixels = np.random.default_rng(seed).normal(2000, 120, (120, 120, bands))
        return (pixels + 500 * generate_blobs(seed)[..., None] * (np.arange(bands) == band)).astype(np.uint16)

    model = segcrf.train(map(generate_image, range(4)), map(generate_blobs, range(4)), settings=QUICK_SETTINGS)
    assert compute_accuracy(model, generate_image(9), generate_blobs(9)) > 0.95
    with pytest.raises(segcrf.SegcrfError, match=f"has 3 band.*expects {bands}"):
        model.predict(generate_image(9)[..., :3])


def test_model_learns_a_class_from_brightness_in_12_bit_data():
    def generate_image(seed, is_bright):
        return (np.random.default_rng(seed).normal(1000, 40, (120, 120)) + 150 * is_bright).astype(np.uint16)

    model = segcrf.train(
        [generate_image(seed, generate_blobs(seed)) for seed in range(4)],
        map(generate_blobs, range(4)),
        settings=QUICK_SETTINGS,
    )
    assert compute_accuracy(model, generate_image(9, generate_blobs(9)), generate_blobs(9)) > 0.95
    for label in (0, 1):  # scaling each image by itself would make these two equal
        assert compute_accuracy(model, generate_image(8, label), label) > 0.99
    with pytest.raises(segcrf.SegcrfError, match="is 8-bit, but the model expects 16-bit"):
        model.predict(RGB[..., 0])
    with pytest.raises(segcrf.SegcrfError, match="intensity range is"):
        model.predict(16 * generate_image(9, generate_blobs(9)))


@pytest.mark.parametrize(("side", "zoom"), [(40, 4), (1100, 0.25)])
def test_zoom_is_inferred_from_the_image_size(side, zoom):
    def generate_pair(seed):
        truth = np.array(Image.fromarray(generate_blobs(seed)).resize((side + seed, side)))
        return np.uint8(np.random.default_rng(seed).normal(100, 9, (*truth.shape, 3)) + 50 * truth[..., None]), truth

    model = segcrf.train(*zip(*map(generate_pair, range(3)), strict=True), settings=QUICK_SETTINGS)
    assert model.config.image.zoom == zoom
    assert compute_accuracy(model, *generate_pair(7)) > 0.95


def test_gray_rgb_rgba_and_sixteen_bit_images_of_any_size_train_together():
    images, masks = zip(
        *(generate_scene(np.random.default_rng(n), (120 + 7 * n, 150 - 9 * n)) for n in range(5)), strict=True
    )
    opaque = np.dstack([images[1], np.full(masks[1].shape, 255, np.uint8)])
    model = segcrf.train(
        [images[0][..., 1], opaque, images[2] * np.uint16(257), *images[3:]], masks, settings=QUICK_SETTINGS
    )
    expected = model.predict(images[1]).labels
    np.testing.assert_array_equal(model.predict(opaque).labels, expected)
    assert compute_accuracy(model, images[1] * np.uint16(257), expected) > 0.999

"""NIfTI volumes: their orientation, their intensity scales, and their outputs."""

import gzip
import sys

import nibabel
import numpy as np
import pytest
from nibabel import orientations
from support import open_dataset
from volume_support import (
    TRAINING_OPTIONS,
    create_image,
    create_labels,
    encode_values,
    open_labeled,
    read_item_labels,
    write_thresholded,
)

from segcrf import SegcrfError
from segcrf.io.signatures import has_valid_signature, read_model_digest
from segcrf.io.volumes import open_volume
from segcrf.stages.setup import initialize_run

LABELS = create_labels()
IMAGE = create_image(LABELS)
AFFINE = np.array([[0.5, 0.01, 0, -40], [0, -0.5, 0.3, 30], [0, 0, 3, 12], [0, 0, 0, 1]])
"""Its axes point right, back and up, so the transposed arrays above are the planes that segcrf reads."""


def write_nifti(path, planes, axis_codes="RPS", affine=AFFINE, **options):
    """Write `planes` (..., Z, H, W), stored with axes that point to `axis_codes`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(planes.T, affine, **options)
    reorientation = orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RPS", axis_codes)))
    nibabel.save(image.as_reoriented(reorientation), path)
    return path


@pytest.mark.parametrize(("image_codes", "label_codes"), [("RPS", "LAS"), ("IRA", "RPS"), ("ASL", "SLP")])
def test_any_orientation_gives_the_same_planes_and_is_restored(tmp_path, image_codes, label_codes):
    image_path = write_nifti(tmp_path / "a.nii.gz", IMAGE, image_codes)
    dataset = open_labeled(image_path, write_nifti(tmp_path / "labels.nii", LABELS + 1, label_codes))
    np.testing.assert_array_equal(read_item_labels(dataset), LABELS)
    np.testing.assert_array_equal([item.pair.image.read().pixels[..., 0] for item in dataset.items], IMAGE)
    volume = dataset.items[0].pair.plane.volume
    assert volume.geometry.spacing == pytest.approx((3.015, 0.5, 0.5), abs=1e-3)

    paths = write_thresholded(volume, tmp_path, ["labels", "overlay"])
    output = nibabel.load(paths["labels"])
    expected = nibabel.load(write_nifti(tmp_path / "expected.nii", encode_values(LABELS), image_codes))
    np.testing.assert_array_equal(output.affine, expected.affine)
    np.testing.assert_array_equal(output.dataobj, expected.dataobj)
    assert nibabel.load(paths["overlay"]).shape == expected.shape
    assert len(gzip.decompress(paths["labels"].read_bytes())) == 352 + LABELS.size
    assert has_valid_signature(paths["labels"])
    assert read_model_digest(paths["labels"]) == "digest"


def test_planes_lie_across_the_widest_spacing(tmp_path):
    volume = open_volume(write_nifti(tmp_path / "a.nii", IMAGE, affine=np.diag([4, -1, 1, 1])))
    assert (volume.shape, volume.geometry.spacing) == ((40, 6, 30), (4, 1, 1))


def test_scale_factor_leaves_integer_labels(tmp_path):
    labels_path = write_nifti(tmp_path / "labels.nii.gz", LABELS + 1.0, dtype=np.uint8)
    assert nibabel.load(labels_path).dataobj.slope != 1
    np.testing.assert_array_equal(
        read_item_labels(open_labeled(write_nifti(tmp_path / "a.nii", IMAGE), labels_path)), LABELS
    )


@pytest.mark.parametrize(
    ("labels", "shift", "message"), [(LABELS, 1, "differ by up to 2 voxels"), (LABELS[:5], 0, r"\(40, 30, 5\)")]
)
def test_different_grids_raise_an_error(tmp_path, labels, shift, message):
    affine = AFFINE.copy()
    affine[0, 3] += shift
    with pytest.raises(SegcrfError, match=message):
        open_labeled(write_nifti(tmp_path / "a.nii", IMAGE), write_nifti(tmp_path / "b.nii", labels, affine=affine))


def test_fourth_axis_is_bands_unless_the_labels_have_it(tmp_path):
    image_path = write_nifti(tmp_path / "a.nii", np.stack([IMAGE, IMAGE[::-1]]))
    dataset = open_labeled(image_path, write_nifti(tmp_path / "b.nii", LABELS + 1))
    np.testing.assert_array_equal(dataset.items[1].pair.image.read().pixels, np.dstack([IMAGE[1], IMAGE[4]]))
    labels = np.stack([LABELS, LABELS[::-1]])
    dataset = open_labeled(image_path, write_nifti(tmp_path / "c.nii", labels + 1))
    np.testing.assert_array_equal(read_item_labels(dataset), labels.reshape(12, 30, 40))
    output = nibabel.load(write_thresholded(dataset.items[0].pair.plane.volume, tmp_path)["labels"])
    np.testing.assert_array_equal(output.dataobj, encode_values(labels).T)


def test_voxels_between_painted_cross_sections_are_unlabeled(tmp_path):
    painted = np.zeros_like(LABELS)
    painted[:, [8, 22]] = LABELS[:, [8, 22]] > 0
    dataset = open_labeled(write_nifti(tmp_path / "a.nii", IMAGE), write_nifti(tmp_path / "b.nii", painted))
    expected = np.full_like(LABELS, 255)
    expected[:, [8, 22]] = painted[:, [8, 22]]
    np.testing.assert_array_equal(read_item_labels(dataset), expected)


def write_volumes(root, scales, offset=0):
    for index, scale in enumerate(scales):
        write_nifti(root / f"imagesTr/v{index}_0000.nii.gz", np.float32(create_image(LABELS, index)) * scale + offset)
        write_nifti(root / f"labelsTr/v{index}.nii.gz", LABELS)
    return root


@pytest.mark.parametrize(
    ("scales", "offset", "expected"),
    [([1, 1.1, 1, 1.2], 0, "volume"), ([1, 30, 900, 5], 0, "volume"), ([1, 3, 9, 5], -1500, None), ([1], 0, "volume")],
    ids=["one scale", "MRI", "CT", "one scan"],
)
def test_volumes_are_normalized_unless_they_are_ct(tmp_path, scales, offset, expected):
    run = initialize_run(write_volumes(tmp_path / "data", scales, offset), tmp_path / "run", jobs=1)
    assert run.config.image.normalization == expected
    if expected:
        for item in run.dataset.items:
            pixels = item.pair.image.read().pixels
            assert -1.5 < item.image.low[0] < item.image.high[0] < 1.7
            assert (pixels.min(), pixels.max()) == pytest.approx((*item.image.low, *item.image.high), abs=0.05)
            np.testing.assert_array_equal(item.pair.plane.read_image().pixels, pixels)


def test_normalized_model_predicts_a_new_scale_and_orientation(tmp_path, cli):
    options = ["--set=data.test_share=0", "--set=image.zoom=1", "--jobs=1", *TRAINING_OPTIONS]
    cli.run_successfully("run", write_volumes(tmp_path / "data", [1, 40]), tmp_path / "run", *options)
    write_nifti(tmp_path / "new/a.nii", np.int16(IMAGE) * 7, "ASL")
    cli.run_successfully("predict", tmp_path / "run", tmp_path / "new", "--out", tmp_path / "out", "--areas")
    expected = nibabel.load(write_nifti(tmp_path / "expected.nii", LABELS, "ASL")).get_fdata()
    assert np.mean(nibabel.load(tmp_path / "out/a.nii.gz").get_fdata() == expected) > 0.95
    assert "mm^3" in (tmp_path / "out/areas.csv").read_text()


def test_split_lists_may_name_volume_files(tmp_path):
    (write_volumes(tmp_path, [1, 1, 1]) / "test.txt").write_text("v1_0000.nii.gz\n")
    assert {item.file_name for item in open_dataset(tmp_path).get_split_items("test")} == {"v1_0000"}


def test_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    path = write_nifti(tmp_path / "a.nii", IMAGE)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    monkeypatch.delitem(sys.modules, "segcrf.io.formats.nifti", raising=False)
    with pytest.raises(SegcrfError, match=r"uv pip install '\.\[nifti\]'"):
        open_volume(path)


def test_real_hippocampus_is_read_as_it_lies(real_data, tmp_path):
    run = initialize_run(real_data / "hippocampus", tmp_path / "run", jobs=1)
    assert (len(run.dataset.groups), run.dataset.legend.values) == (30, [0, 1, 2])
    assert run.config.image.normalization == "volume"

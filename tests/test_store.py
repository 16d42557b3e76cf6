"""The artifact format: checksums, explicit keys, and files that other tools have rewritten."""

import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

import segcrf
from segcrf.store.artifact import Artifact, ArtifactState, get_artifact_state, write_artifact
from segcrf.store.errors import DamagedArtifactError

FORMAT_1_MODEL = Path(__file__).parent / "stored/format-1/default/model.h5"
FINGERPRINT = "0123456789abcdef" * 2
TREE = {
    "labels": np.arange(5000, dtype=np.int32).reshape(50, 100) % 7,
    "group": {"values": np.float32([1.5, -2]), "empty": np.zeros((0, 3)), "name": "día", "weight": 0.698},
}


@pytest.fixture
def model_path(default_run, tmp_path):
    return shutil.copy(default_run / "model.h5", tmp_path / "model.h5")


def test_no_flipped_bit_or_truncation_changes_what_is_read(tmp_path):
    path = tmp_path / "artifact.h5"
    write_artifact(path, "test", FINGERPRINT, TREE)
    content = path.read_bytes()
    np.testing.assert_equal(Artifact(path, "test").read_value(dict), TREE)
    undetected_count = 0
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1 << offset % 8]) + content[offset + 1 :])
        if get_artifact_state(path, "test", FINGERPRINT) is not ArtifactState.DAMAGED:
            undetected_count += 1
            np.testing.assert_equal(Artifact(path, "test").read_value(dict), TREE)
    assert undetected_count < 0.05 * len(content)
    for length in range(0, len(content), 97):
        path.write_bytes(content[:length])
        assert get_artifact_state(path, "test", FINGERPRINT, always_verify=False) is ArtifactState.DAMAGED


def test_the_fast_check_accepts_every_per_image_artifact_without_hdf5(any_run, tmp_path, monkeypatch):
    paths = [next((any_run / kind).rglob("*.h5")) for kind in ("descriptors", "words", "superpixels", "inference")]
    paths.append(next(FORMAT_1_MODEL.parent.glob("words/*/*.h5")))
    for index, path in enumerate(paths):
        with h5py.File(path) as file:
            fingerprint = np.asarray(file.attrs["fingerprint"]).astype(str).item()
        copy = shutil.copy2(path, tmp_path / f"{index}.h5")
        with monkeypatch.context() as patch:
            patch.delattr(h5py, "File")
            assert get_artifact_state(copy, "any", fingerprint, always_verify=False) is ArtifactState.DONE


def test_a_key_that_the_parser_misses_is_damage(tmp_path):
    write_artifact(tmp_path / "artifact.h5", "test", FINGERPRINT, TREE)
    with pytest.raises(DamagedArtifactError, match="missing key 'theta1'"):
        Artifact(tmp_path / "artifact.h5", "test").read_value(lambda tree: tree["theta1"])


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_damaged_model_file_is_refused_by_name(model_path, default_run, is_format_1):
    content = (FORMAT_1_MODEL if is_format_1 else model_path).read_bytes()
    middle = len(content) // 2
    for damaged, problem in (
        (b"hello", "not a segcrf file"),
        (content[:-9], "truncated"),
        (content[:middle] + b"123456789" + content[middle + 9 :], "is damaged"),
        ((default_run / "codebook.h5").read_bytes(), "codebook"),
    ):
        model_path.write_bytes(damaged)
        with pytest.raises(segcrf.SegcrfError, match=f"model.h5 .*{problem}"):
            segcrf.load(model_path)


def replace_dataset(file, key, transform):
    values = transform(file[key][...])
    del file[key]
    file[key] = values


def link_to_another_file(file):
    del file["log_prior"]
    file["log_prior"] = h5py.ExternalLink(str(FORMAT_1_MODEL), "log_prior")


def declare_a_huge_dataset(file):
    del file["log_prior"]
    file.create_dataset("log_prior", (10**6, 10**6), "f4", chunks=(1, 1))


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda file: file.attrs.modify("format_version", 9), "newer segcrf"),
        (lambda file: file["weights"].attrs.pop("theta1"), "missing or unknown weights: theta1"),
        (lambda file: file["weights"].attrs.create("theta3", 1.0), "missing or unknown weights: theta3"),
        (lambda file: file["weights"].attrs.modify("coherency", 1e30), "coherency must be from 0 to 20"),
        (lambda file: file.attrs.create("terms", "smoothness,shape"), "no CRF term shape"),
        (lambda file: replace_dataset(file, "codebooks/lbp/directions", lambda values: values[1:]), "mismatched"),
        (lambda file: replace_dataset(file, "network/first/weights", lambda values: values[:, 1:]), "mismatched"),
        (link_to_another_file, "is a link"),
        (declare_a_huge_dataset, "declares more values"),
    ],
)
def test_an_inconsistent_model_is_refused_by_name(model_path, edit, problem):
    with h5py.File(model_path, "r+") as file:
        edit(file)
    with pytest.raises(segcrf.SegcrfError, match=f"model.h5 .*{problem}"):
        segcrf.load(model_path)


def test_stumps_that_index_beyond_the_word_maps_are_refused(paper_run, tmp_path):
    with h5py.File(shutil.copy(paper_run / "model.h5", tmp_path), "r+") as file:
        file["textonboost/pixels/filters"][:, 0] += 500
    with pytest.raises(segcrf.SegcrfError, match="filters"):
        segcrf.load(tmp_path)


@pytest.mark.skipif(not shutil.which("h5repack"), reason="h5repack is not installed")
def test_a_model_opens_after_h5repack(model_path, tmp_path):
    subprocess.run(["h5repack", "-f", "GZIP=6", model_path, tmp_path / "repacked.h5"], check=True)
    np.testing.assert_equal(segcrf.load(tmp_path / "repacked.h5").to_tree(), segcrf.load(model_path).to_tree())

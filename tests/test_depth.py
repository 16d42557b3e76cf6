"""The network's inputs and the CRF's term along the third axis."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile

import segcrf
from segcrf.features.depth import DISTANCES, compute_neighbor_weights, compute_offset_intensities


@pytest.mark.parametrize(("slice_distance", "expected_offsets"), [(4, [1, 2, 4, 8]), (10, [1, 1, 2, 3])])
def test_slices_are_read_at_their_real_distance(slice_distance, expected_offsets):
    intensities = compute_offset_intensities(
        lambda offset: np.full((5, 6, 1), 100 + offset, np.float32), slice_distance
    )
    assert intensities.values.shape == (5, 6, 6 * len(DISTANCES))
    along_z, within_slice = np.split(intensities.values[2, 3].astype(int) - 100, [2 * len(DISTANCES)])
    assert along_z.tolist() == [sign * offset for offset in expected_offsets for sign in (-1, 1)]
    assert not within_slice.any()


def write_rods_and_discs(directory, axes):
    """Write a stack whose objects look alike in its middle slice. Class 2 continues in the others, and class 3 ends."""
    rng = np.random.default_rng(0)
    classes = rng.permutation(np.arange(36) % 2 + 2).reshape(6, 6)
    truth = np.maximum(np.kron(classes, np.pad(np.ones((12, 12), int), 6)), 1).astype(np.uint8)
    stack = np.stack([np.where(truth > 1 if index == 2 else truth == 2, 170, 70) for index in range(5)])
    strokes = np.zeros(stack.shape, np.uint8)
    strokes[2, 11:96:24] = truth[11:96:24]
    strokes[2, 12:96:24] = truth[12:96:24]
    for name, array in (("stack", stack + rng.normal(0, 8, stack.shape)), ("strokes", strokes)):
        tifffile.imwrite(directory / f"{name}.tif", array.astype(np.uint8), imagej=True, metadata={"axes": axes})
    return truth


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_other_slices_are_used_but_other_time_points_are_not(cli, tmp_path, axes):
    truth = write_rods_and_discs(tmp_path, axes)
    cli.run_successfully(
        "run", tmp_path / "stack.tif", tmp_path / "run", "--labels", tmp_path / "strokes.tif", "--jobs=1"
    )
    cli.run_successfully("predict", tmp_path / "run", tmp_path / "stack.tif", "--out", tmp_path / "out", "--jobs=1")
    is_correct = tifffile.imread(tmp_path / "out/stack.tif")[2] == truth
    assert (is_correct[108::24, 12::24].mean() == 1) == (axes == "ZYX")  # the centers of the objects without strokes

    model = segcrf.load(tmp_path / "run")
    assert bool(model.config.network.depth) == (axes == "ZYX")
    assert model.predict(tifffile.imread(tmp_path / "stack.tif")[0]).mask[1, 1] == 1  # a slice alone is accepted


@pytest.mark.parametrize(("slice_distance", "expected"), [(1, [1, 2, 3, 4]), (3, [1]), (0.5, [2, 4, 6, 8]), (5, [])])
def test_the_kernel_along_z_covers_the_same_distance_at_any_spacing(slice_distance, expected):
    weights = compute_neighbor_weights(slice_distance)
    assert sorted(weights) == sorted([*expected, *(-offset for offset in expected)])
    assert sum(weights.values()) == pytest.approx(1 if expected else 0)


def test_the_depth_term_repairs_a_slice_from_its_neighbors(cli, tmp_path):
    truth = np.ones((7, 48, 48), np.uint8)
    truth[:, :, 24:] = 2
    stack = (truth * 80 + np.random.default_rng(0).normal(0, 5, truth.shape)).astype(np.uint8)
    for name, array in (("stack", stack), ("labels", truth), ("damaged", stack.copy())):
        if name == "damaged":
            array[3] = array[3, :, ::-1]
        tifffile.imwrite(tmp_path / f"{name}.tif", array, imagej=True, metadata={"axes": "ZYX"})
    options = "--labels", tmp_path / "labels.tif", "--jobs=1", "--set=fit.trials=2"
    cli.run_successfully("run", tmp_path / "stack.tif", tmp_path / "run", *options)
    model = segcrf.load(tmp_path / "run")
    assert model.weights["depth"] > 0

    def compute_accuracy(strength, jobs):
        path = tmp_path / f"{strength}-{jobs}"
        weights = {**model.weights, "unary": 1, "theta1": 0, "theta2": 0, "depth": strength}
        replace(model, weights=weights).save(path.with_suffix(".h5"))
        cli.run_successfully(
            "predict", path.with_suffix(".h5"), tmp_path / "damaged.tif", "--out", path, f"--jobs={jobs}"
        )
        return np.mean(tifffile.imread(path / "damaged.tif")[3] == truth[3])

    assert compute_accuracy(0, 1) < 0.6
    assert compute_accuracy(20, 1) == compute_accuracy(20, 2) > 0.95

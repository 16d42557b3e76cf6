"""`refine` works on a large image window by window."""

import math

import numpy as np
import pytest
from scipy.special import softmax
from support import generate_noisy_scene

import segcrf
from segcrf.imaging.tiling import split_into_windows
from segcrf.io.scores import ScoreOptions, create_score_map
from segcrf.io.scratch import read_mapped_array
from segcrf.model import result
from segcrf.workflows.refinement import inference

IMAGE, _, LOGITS = (np.tile(array, (3, 3, 1)[: array.ndim]) for array in generate_noisy_scene(0))


@pytest.mark.parametrize("seed", range(20))
def test_cores_partition_the_volume_and_windows_respect_the_limit(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 90, rng.integers(2, 4)).tolist())
    margins = rng.integers(1, 5, len(shape)).tolist()
    max_pixel_count = int(rng.integers(100, 9000))
    counts = np.zeros(shape, int)
    for padded, core in split_into_windows(shape, max_pixel_count, margins):
        counts[core] += 1
        assert counts[padded].size <= max(max_pixel_count, math.prod(4 * margin for margin in margins))
        for outer, inner, margin, length in zip(padded, core, margins, shape, strict=True):
            assert (outer.start, outer.stop) == (max(inner.start - margin, 0), min(inner.stop + margin, length))
    assert (counts == 1).all()


@pytest.mark.parametrize("kind", ["logits", "probabilities", "cams", "labels"])
@pytest.mark.parametrize("stored_shape", [(40, 60), (7, 11), (95, 130)])
def test_a_window_of_scores_equals_that_part_of_the_whole(kind, stored_shape):
    logits = np.random.default_rng(0).normal(size=(*stored_shape, 4))
    scores = {"probabilities": softmax(logits, axis=-1), "labels": logits.argmax(axis=-1)}.get(kind, logits)
    score_map = create_score_map(scores, kind, (40, 60), ScoreOptions(class_axis=-1))
    whole = score_map.read_probabilities()
    for window, _ in split_into_windows((40, 60), 200, (1, 1)):
        assert np.allclose(score_map.read_probabilities(window), whole[window], atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"theta2": 1.0, "superpixel_size": 8.0}])
def test_windows_give_the_whole_images_labels_for_any_jobs(monkeypatch, settings):
    expected = segcrf.refine(IMAGE, logits=LOGITS, **settings)
    monkeypatch.setattr(inference, "_MAX_WINDOW_VALUE_COUNT", 300_000)
    serial, parallel = (segcrf.refine(IMAGE, logits=LOGITS, jobs=jobs, **settings) for jobs in (1, 2))
    assert not np.array_equal(serial.probabilities, expected.probabilities)
    assert np.mean(serial.labels == expected.labels) > 0.98
    assert np.array_equal(serial.probabilities, parallel.probabilities)


def test_a_large_result_does_not_depend_on_later_changes_to_the_scores(monkeypatch):
    logits = LOGITS[::4, ::4].copy()
    expected = segcrf.refine(IMAGE, logits=logits)
    monkeypatch.setattr(result, "_MAX_STORED_BYTES", 0)
    large = segcrf.refine(IMAGE, logits=logits)
    logits[:] = 0
    assert "probabilities" not in vars(large)
    assert np.array_equal(large.labels, expected.labels)
    assert np.array_equal(large.probabilities, expected.probabilities)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_reading_a_memory_map_keeps_the_callers_changes(tmp_path, mode):
    np.save(tmp_path / "scores.npy", np.zeros((300, 2000), np.float32))
    scores = np.load(tmp_path / "scores.npy", mmap_mode=mode)
    scores += 1
    assert (read_mapped_array(scores[:, :100]) == 1).all()
    assert (scores == 1).all()

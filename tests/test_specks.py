"""Components that are smaller than a model's smallest object join their surroundings."""

import numpy as np
import pytest
from scipy import ndimage

from segcrf.crf.fitting import ValidationSample
from segcrf.crf.inputs import CrfInputs, Superpixels
from segcrf.crf.smoothing import choose_smoothing
from segcrf.crf.specks import find_specks, measure_component_sizes, remove_specks
from segcrf.crf.weights import get_initial_weights


@pytest.mark.parametrize("seed", range(5))
def test_only_specks_change_and_each_takes_a_nearby_pixels_marginals(seed):
    marginals = ndimage.gaussian_filter(np.random.default_rng(seed).random((40, 50, 3), np.float32), (1, 1, 0))
    labels = marginals.argmax(axis=-1)
    sizes = np.zeros(labels.shape, int)
    for label in range(3):
        components, _ = ndimage.label(labels == label, np.ones((3, 3)))
        sizes += np.bincount(components.ravel())[components] * (labels == label)
    assert np.array_equal(measure_component_sizes(labels), sizes)

    cleaned = marginals.copy()
    remove_specks(cleaned, np.eye(3, dtype=np.float32)[labels] * (sizes >= 12)[..., None], 12)
    assert np.array_equal((cleaned != marginals).any(axis=-1), sizes < 12)
    distances = ndimage.distance_transform_edt(sizes < 12)
    for pixel in np.argwhere(sizes < 12):
        (source,) = np.argwhere((marginals == cleaned[*pixel]).all(axis=-1))
        assert sizes[*source] >= 12
        assert np.linalg.norm(source - pixel) < distances[*pixel] + 1


@pytest.mark.parametrize(
    ("has_large_object", "is_marked", "expected_size"), [(True, False, 256), (False, False, 16), (True, True, 16)]
)
def test_specks_need_larger_objects_of_their_class_and_no_stroke(has_large_object, is_marked, expected_size):
    labels = np.zeros((128, 128), int)
    labels[4:8, 4:8] = labels[4:8, 30:34] = 1
    labels[40:100, 40:100] = has_large_object
    superpixels = Superpixels(
        np.zeros((1, 128, 128), np.uint32), np.zeros((1, 2), np.float32), np.ones((1, 128, 128), np.float32)
    )
    scores = 40 * np.eye(2, dtype=np.float32)[labels]
    inputs = CrfInputs(np.zeros((128, 128, 1), np.float32), scores, superpixels, np.zeros(2, np.float32))
    strokes = np.full(labels.shape, 255, np.uint8)
    strokes[20, 10:50] = 0
    strokes[5, 5] = 1 if is_marked else 255
    assert (
        choose_smoothing([ValidationSample(inputs, strokes)], get_initial_weights(unary=1), 5)["min_object_size"]
        == expected_size
    )


@pytest.mark.parametrize(("probability", "is_speck"), [(0.6, True), (0.75, False)])
def test_a_small_object_stays_if_it_is_as_probable_as_the_large_ones(probability, is_speck):
    foreground = np.zeros((32, 32), np.float32)
    foreground[10:30, 10:30] = 0.7
    foreground[2:4, 2:4] = probability
    labels = np.kron(foreground > 0.5, np.ones((2, 2), int))
    specks = find_specks(labels, np.stack([1 - foreground, foreground], axis=-1), 100)
    assert specks[4:8, 4:8].sum() == specks.sum() == 16 * is_speck

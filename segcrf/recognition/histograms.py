"""Visual-word histograms of superpixels.

Each point of the word grid covers a block of `WORD_STRIDE` × `WORD_STRIDE` pixels, and each of those pixels counts
the point's words once. In shapes, S is the number of superpixels, F of word maps, and V of words in a vocabulary.
"""

import numpy as np

from segcrf.imaging.grid import WORD_STRIDE
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.simd import VECTOR_WIDTH, round_up_to_multiple, view_vectors
from segcrf.recognition.stumps import encode_fractions

_BLOCK_AREA = WORD_STRIDE**2


def count_region_words(words: np.ndarray, vocabulary_size: int, regions: np.ndarray, region_count: int) -> np.ndarray:
    """Return how many pixels of each superpixel have each word, float32 (S, F, V).

    `words` is uint8 (F, h, w). `regions` is int32 (2h, 2w), with indices below `region_count`. Pixels whose index is
    -1 are not counted.
    """
    counts = np.zeros((region_count, len(words), vocabulary_size), np.float32)
    _accumulate_region_counts(words, regions, counts)
    return counts


def encode_histograms(counts: np.ndarray) -> np.ndarray:
    """Normalize `counts`, float32 (S, F, V), and encode them as responses for decision stumps, uint8 (F * V, S)."""
    region_count = len(counts)
    areas = counts[:, 0].sum(axis=1)
    fractions = np.zeros((counts[0].size, round_up_to_multiple(region_count, VECTOR_WIDTH)), np.float32)
    np.divide(counts.reshape(region_count, -1).T, areas, out=fractions[:, :region_count])
    responses = np.empty(fractions.shape, np.uint8)
    _encode_fraction_array(fractions, responses)
    return responses[:, :region_count]


@compile_kernel
def _accumulate_region_counts(words: np.ndarray, regions: np.ndarray, counts: np.ndarray) -> None:
    """Add each pixel's words to its row of `counts`. The arrays are those of `count_region_words`."""
    for y in range(words.shape[1]):
        for x in range(words.shape[2]):
            top = WORD_STRIDE * y
            left = WORD_STRIDE * x
            # Most blocks lie in a single superpixel, and need one update instead of one for each pixel.
            is_uniform = True
            for pixel in range(1, _BLOCK_AREA):
                is_uniform &= regions[top + pixel // WORD_STRIDE, left + pixel % WORD_STRIDE] == regions[top, left]
            for pixel in range(1 if is_uniform else _BLOCK_AREA):
                region = regions[top + pixel // WORD_STRIDE, left + pixel % WORD_STRIDE]
                area = _BLOCK_AREA if is_uniform else 1
                if region >= 0:
                    for map_index in range(len(words)):
                        counts[np.uint32(region), map_index, words[map_index, y, x]] += np.float32(area)


@compile_kernel
def _encode_fraction_array(fractions: np.ndarray, responses: np.ndarray) -> None:
    """Encode float32 `fractions` into uint8 `responses` of the same size, which is a multiple of `VECTOR_WIDTH`."""
    fraction_vectors = view_vectors(fractions, VECTOR_WIDTH)
    response_vectors = view_vectors(responses, VECTOR_WIDTH)
    for i in range(fractions.size // VECTOR_WIDTH):
        response_vectors[i] = encode_fractions(fraction_vectors[i])

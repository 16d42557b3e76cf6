"""The superpixel coherency model (§3.1, Eq. 4 and 5): how well a pixel matches its superpixel's dominant label.

Each pixel i has one visual word v_i^f, out of a vocabulary of V, for each of F features. Words are stored on a grid
with a stride of `WORD_STRIDE` pixels: an image (H, W) has words (F, h, w), and the pixels of one grid cell share
theirs. `regions` gives each pixel's superpixel c at one level, and N_c is the number of pixels in c.

Training sums `count_cooccurrences` over all images and levels, and passes the sum to `compute_dissimilarity`.
Prediction passes the resulting matrices to `compute_coherency`.
"""

import numpy as np

from segcrf.imaging.grid import WORD_STRIDE
from segcrf.kernels.jit import compile_kernel
from segcrf.recognition.histograms import count_region_words
from segcrf.runtime.limits import UNLABELED

MAX_COHERENCY_EXPONENT = 20

PRIOR_COUNT_FRACTION = 0.3
"""Each word pair starts with this fraction of the mean count, at the overall false rate, so a rare pair is neutral."""

_MIN_FALSE_RATE = 1e-4


def count_cooccurrences(words: np.ndarray, vocabulary_size: int, regions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Sum Eq. 4 over the superpixels of one level of one image::

        M^f[w, w'] = Σ_c Σ_{i ∈ dominant(c)} Σ_{j ∈ minority(c)} δ(w = v_j^f) δ(w' = v_i^f) / N_c²

    dominant(c) is the set of pixels with the most frequent ground-truth label in c, and minority(c) is the set with
    any other label. `UNLABELED` pixels are in neither. The inner double sum is the outer product of the two sets' word
    histograms.

    `words` is integer (F, h, w), `regions` int32 (H, W) and `labels` uint8 (H, W). Returns float64 (2, F, V, V): these
    false co-occurrences, indexed by feature f, word w and dominant word w'; and the true ones, where j is dominant too.
    """
    region_count = int(regions.max()) + 1
    is_labeled = labels != UNLABELED
    is_dominant = labels == find_dominant_labels(regions, region_count, labels, is_labeled)[regions]
    is_minority = is_labeled & ~is_dominant

    region_sizes = np.bincount(regions.ravel()).clip(min=1).astype(np.float32)

    def compute_histograms(mask: np.ndarray) -> np.ndarray:
        """Return the word counts of the pixels in `mask` (H, W) divided by N_c, float32 (F, S, V)."""
        masked_regions = np.where(mask, regions, np.int32(-1))  # index -1 excludes a pixel
        counts = count_region_words(words, vocabulary_size, masked_regions, region_count)
        return (counts / region_sizes[:, None, None]).transpose(1, 0, 2)

    dominant = compute_histograms(is_dominant)
    return np.array([compute_histograms(is_minority).mT @ dominant, dominant.mT @ dominant], float)


def find_dominant_labels(
    regions: np.ndarray, region_count: int, labels: np.ndarray, is_labeled: np.ndarray
) -> np.ndarray:
    """Return each superpixel's most frequent label, int64 (region_count,). The array arguments are (H, W)."""
    label_count = int(labels[is_labeled].max(initial=0)) + 1
    flat_indices = regions[is_labeled] * np.int64(label_count) + labels[is_labeled]
    histograms = np.bincount(flat_indices, minlength=region_count * label_count)
    return histograms.reshape(region_count, label_count).argmax(axis=1)


def compute_dissimilarity(cooccurrences: np.ndarray) -> np.ndarray:
    """Turn the summed `cooccurrences` (2, F, V, V) into the matrices M, float32 (F, V, V).

    The paper describes M as the likelihood that word w co-occurs falsely, given that it occurs with w'. That rate is
    false / (false + true). ``M^f[w', w]`` is its negative logarithm, so a sum of entries is the logarithm of Eq. 5's
    product, and a high value means that w belongs with w'.
    """
    false_counts = cooccurrences[0]
    total_counts = cooccurrences.sum(axis=0)
    overall_rate = false_counts.sum() / max(total_counts.sum(), 1e-30)
    prior_count = PRIOR_COUNT_FRACTION * total_counts.mean() + 1e-30
    false_rates = (false_counts + prior_count * overall_rate) / (total_counts + prior_count)
    return np.ascontiguousarray(-np.log(np.maximum(false_rates, _MIN_FALSE_RATE)).mT, np.float32)


def compute_coherency(words: np.ndarray, regions: np.ndarray, dissimilarity: np.ndarray) -> np.ndarray:
    """Compute N_c · M_coh(c, i) for every pixel i. Its mean over a superpixel c is 1.

    The paper prints Eq. 5 as::

        response(i) = Π_{j ∈ c, j ≠ i} (1 / F) Σ_f M^f[v_j^f, v_i^f]
        M_coh(c, i) = response(i) / Σ_{j ∈ c} response(j)

    That product underflows, and after normalization puts nearly all weight on one pixel, so it is replaced with the
    mean over j. The constant factors cancel, which leaves a sum that needs only the superpixel's word counts::

        response(i) = Σ_{j ∈ c, j ≠ i} Σ_f M^f[v_j^f, v_i^f]

    `words` is integer (F, h, w), `regions` int32 (H, W), and `dissimilarity` is M, float32 (F, V, V). Returns float32
    (H, W). A high value marks a pixel that is likely to have its superpixel's dominant label.
    """
    region_count = int(regions.max()) + 1
    word_counts = count_region_words(words, dissimilarity.shape[1], regions, region_count)
    word_responses = word_counts.transpose(1, 0, 2) @ dissimilarity
    diagonals = np.einsum("fvv->fv", dissimilarity).copy()

    responses = np.empty(regions.shape, np.float32)
    response_sums = np.zeros(region_count)
    _compute_responses(words, regions, word_responses, diagonals, responses, response_sums)

    region_sizes = word_counts[:, 0].sum(axis=1)
    return responses * (region_sizes / response_sums).astype(np.float32).take(regions)


@compile_kernel
def _compute_responses(
    words: np.ndarray,
    regions: np.ndarray,
    word_responses: np.ndarray,
    diagonals: np.ndarray,
    responses: np.ndarray,
    response_sums: np.ndarray,
) -> None:
    """Fill `responses`, float32 (H, W), with response(i), and add each to its entry of `response_sums`, float64 (S,).

    For S superpixels, `word_responses` is float32 (F, S, V) and holds Σ_{j ∈ c} M^f[v_j^f, v] at [f, c, v].
    Subtracting `diagonals`, float32 (F, V), removes the term j = i.
    """
    for y in range(regions.shape[0]):
        for x in range(regions.shape[1]):
            region = np.uint32(regions[y, x])
            response = np.float32(0)
            cell_origin = (y - y % WORD_STRIDE, x - x % WORD_STRIDE)
            if cell_origin != (y, x) and regions[cell_origin] == region:
                response = responses[cell_origin]  # that pixel has the same words and the same superpixel
            else:
                for feature in range(len(words)):
                    word = words[feature, y // WORD_STRIDE, x // WORD_STRIDE]
                    response += word_responses[feature, region, word] - diagonals[feature, word]
            responses[y, x] = max(response, np.float32(1e-12))  # the sum is empty in a superpixel of one pixel
            response_sums[region] += responses[y, x]

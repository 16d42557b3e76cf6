"""Average pooling over superpixels."""

import numpy as np

from segcrf.kernels.jit import compile_kernel


def compute_region_means(values: np.ndarray, regions: np.ndarray, region_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Average `values` (..., D) over the integer region indices `regions` (...), which are below `region_count`.

    Returns the means, float32 (`region_count`, D), and the pixel counts, float64 (`region_count`,). The mean of an
    empty region is 0.
    """
    sums = np.zeros((region_count, values.shape[-1]))
    areas = np.zeros(region_count)
    flat_values = np.ascontiguousarray(values, np.float32).reshape(regions.size, -1)
    _accumulate_region_sums(flat_values, regions.ravel(), sums, areas)
    return (sums / np.maximum(areas, 1)[:, None]).astype(np.float32), areas


@compile_kernel
def _accumulate_region_sums(values: np.ndarray, regions: np.ndarray, sums: np.ndarray, areas: np.ndarray) -> None:
    """Add float32 `values` (N, D) to float64 `sums` (S, D) by `regions` (N,), and count the pixels in `areas` (S,)."""
    for pixel in range(len(regions)):
        region_sums = sums[regions[pixel]]
        pixel_values = values[pixel]
        areas[regions[pixel]] += 1
        for channel in range(len(pixel_values)):
            region_sums[channel] += pixel_values[channel]

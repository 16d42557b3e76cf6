"""The intensity rule of training, `predict` and `refine`: a band's range is that of its valid pixels, less outliers."""

import math

import numpy as np

from segcrf.config import BitDepth

_SAMPLE_SIDE = 256
_MIN_SAMPLE_SIDE = 32
_SAMPLES_PER_OUTLIER = 1000


def get_bit_depth(image: np.ndarray) -> BitDepth:
    """Classify the dtype of `image` (any shape). Every integer type but uint8 counts as 16-bit."""
    if image.dtype.kind == "f":
        return "float"
    return "8-bit" if image.dtype == np.uint8 else "16-bit"


def sample_pixels(image: np.ndarray, is_valid: np.ndarray | None = None) -> np.ndarray:
    """Return (B, N) evenly spaced pixels of `image` (H, W, B), in its dtype, where bool `is_valid` (H, W) holds."""
    if is_valid is not None:
        valid_indices = np.flatnonzero(is_valid)
        step = math.ceil(len(valid_indices) / _SAMPLE_SIDE**2) or 1
        return image[np.unravel_index(valid_indices[::step], is_valid.shape)].T
    step = math.ceil(max(image.shape[:2]) / _SAMPLE_SIDE)
    row_step, column_step = (min(step, math.ceil(length / _MIN_SAMPLE_SIDE)) for length in image.shape[:2])
    return image[::row_step, ::column_step].reshape(-1, image.shape[2]).T


def compute_band_ranges(samples: np.ndarray) -> np.ndarray:
    """Return each band's [low, high], (B, 2), in the dtype of `samples` (B, N).

    The lowest and the highest thousandth of the samples, and at least one of each, are outliers.
    """
    band_count, sample_count = samples.shape
    if sample_count == 0:
        return np.zeros((band_count, 2), samples.dtype)
    outlier_count = max(sample_count // _SAMPLES_PER_OUTLIER, 1) if sample_count > 3 else 0
    return np.sort(samples, kind="stable")[:, [outlier_count, -1 - outlier_count]]


def infer_nominal_range(image: np.ndarray) -> tuple[float, float]:
    """Return the first conventional range that holds `image` (H, W, B) of any dtype, or else its own range."""
    if image.dtype == np.uint8:
        return 0, 255
    samples = sample_pixels(image)
    band_ranges = compute_band_ranges(samples)
    low = float(band_ranges.min())
    high = float(band_ranges.max())
    if image.dtype.kind == "f" and high < 2 and low >= -0.2 * high:  # resizing overshoots a little
        return 0, 1
    if low < 0 or high > 65535:
        return low, high if high > low else low + 1
    if high <= 255:
        return 0, 255
    # A dark 8-bit image that was converted to 16 bits holds multiples of 257.
    is_converted = 2 * np.count_nonzero(samples % np.uint16(257)) < np.count_nonzero(samples)
    return 0, 4095 if high <= 4095 and not is_converted else 65535


def is_far_outside_range(values: np.ndarray, low: float, high: float) -> bool:
    """Return whether a band's float64 sample `values` (N,) are on another scale than the range `low` to `high`."""
    values = values[values > values.min()]  # the minimum is often padding, which is 0 on every scale
    if len(values) == 0:
        return False
    margin = (high - low) / 2
    inside_fraction = np.mean((low <= values) & (values <= high))
    far_fraction = np.mean((values < low - margin) | (values > high + margin))
    if inside_fraction < 0.1 and far_fraction > 0.5:
        return True
    # A smaller scale stays close to the range, but all of it is scaled to black.
    own_low, own_high = compute_band_ranges(values[None])[0]
    if 0 < 2 * own_high < low:
        return True
    for nominal_high in (1, 255):
        spans_nominal_range = 0 <= own_low <= own_high - nominal_high / 3 and own_high <= nominal_high
        if spans_nominal_range and high > 32 * nominal_high:
            return True
    return False

"""Experiments that establish where a network's output holds each patch, since no file states it."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from segcrf.features.backbones.errors import BackboneError

_PROBE_COUNT = 6


def draw_probe_input(shape: tuple[int, int]) -> np.ndarray:
    """Return reproducible noise as a network's input: float32 (1, 3, *shape)."""
    return np.random.default_rng(0).normal(0, 0.5, (1, 3, *shape)).astype(np.float32)


def find_patch_offset(run: Callable[[np.ndarray], np.ndarray], shape: tuple[int, int], patch_size: int) -> int:
    """Return the index of the first patch's token, by changing single patches and finding the token that follows.

    `run` maps an input (1, 3, *shape) to tokens (1, N, D). Raises `BackboneError` unless the patches' tokens are
    consecutive and in row-major order.
    """
    column_count = shape[1] // patch_size
    patch_count = shape[0] // patch_size * column_count
    pixel_values = draw_probe_input(shape)
    tokens = run(pixel_values)
    if not 2 <= patch_count <= tokens.shape[1]:
        raise BackboneError(
            f"its patch tokens cannot be identified: it returns {tokens.shape[1]} tokens for {patch_count} patches "
            f"of {patch_size} pixels."
        )
    offsets: Counter[int] = Counter()
    for patch_index in np.random.default_rng(0).choice(patch_count, min(patch_count, _PROBE_COUNT), replace=False):
        top, left = np.multiply(divmod(patch_index, column_count), patch_size)
        changed = pixel_values.copy()
        changed[0, :, top : top + patch_size, left : left + patch_size] = np.reshape([2, -2, 2], (3, 1, 1))
        distances = np.linalg.norm(run(changed) - tokens, axis=2)[0]
        offsets[int(distances.argmax() - patch_index)] += 1
    # In a deep layer, attention sometimes moves the largest change to another token.
    offset, vote_count = offsets.most_common(1)[0]
    if 3 * vote_count < 2 * offsets.total() or not 0 <= offset <= tokens.shape[1] - patch_count:
        raise BackboneError(
            f"its patch tokens cannot be identified: they do not follow patches of {patch_size} pixels in row-major "
            "order."
        )
    return offset


def is_feature_map(output: np.ndarray, shape: tuple[int, int]) -> bool:
    """Return whether `output` is (1, D, h, w), where h and w are an input's `shape` divided by one stride."""
    if output.ndim != 4 or min(output.shape[2:]) < 2:
        return False
    height, width = output.shape[2:]
    # Padding adds or removes up to one cell along each axis.
    return height <= shape[0] and abs(height * shape[1] / shape[0] - width) <= 1 + shape[1] / shape[0]

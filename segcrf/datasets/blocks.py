"""Cross-validation folds inside an image. A *block* is a whole stroke or polygon, or a square of a larger region.

Neighboring pixels of one stroke are nearly copies of each other, so a fold of random pixels would measure nothing.
"""

from typing import NamedTuple

import cv2
import numpy as np

from segcrf.runtime.limits import UNLABELED

NO_FOLD = UNLABELED - 1
"""The fold of a class's only block, which is never held out."""

_MAX_SQUARE_SIDE = 128


class _Blocks(NamedTuple):
    """The flat indices of P labeled `pixels`, each one's block in `indices`, and its `squares` (P, 2).

    Blocks are sorted by their `classes`, int64 (blocks,). All pixels of a block have the square of its center.
    """

    pixels: np.ndarray
    indices: np.ndarray
    squares: np.ndarray
    classes: np.ndarray


def assign_folds(
    labels: np.ndarray, fold_count: int, first_folds: np.ndarray, is_in_other_images: np.ndarray
) -> np.ndarray:
    """Return each pixel's fold, uint8 (H, W), which is `UNLABELED` wherever the uint8 `labels` (H, W) are.

    The blocks of class c take the folds in turn, from ``first_folds[c]``, so every fold leaves some of each class to
    train on. `first_folds` is integer (L,), and `is_in_other_images` is bool (L,).
    """
    blocks = _find_blocks(labels)
    ranks = np.arange(len(blocks.classes)) - np.searchsorted(blocks.classes, blocks.classes)
    block_folds = (first_folds[blocks.classes] + ranks) % fold_count
    is_only_block = (np.bincount(blocks.classes)[blocks.classes] == 1) & ~is_in_other_images[blocks.classes]
    block_folds[is_only_block] = NO_FOLD
    folds = np.full(labels.shape, UNLABELED, np.uint8)
    folds.flat[blocks.pixels] = block_folds[blocks.indices]
    return folds


def assign_folds_by_position(labels: np.ndarray, fold_count: int) -> np.ndarray:
    """Like `assign_folds`, for the planes of a stack: the same spot of the next plane is nearly a copy, too."""
    blocks = _find_blocks(labels)
    folds = np.full(labels.shape, UNLABELED, np.uint8)
    folds.flat[blocks.pixels] = blocks.squares.sum(axis=1) % fold_count
    return folds


def _find_blocks(labels: np.ndarray) -> _Blocks:
    """Divide uint8 `labels` (H, W) into blocks. A region that covers over a quarter of a square is cut into squares."""
    is_labeled = np.ascontiguousarray(labels != UNLABELED)
    pixels = np.flatnonzero(is_labeled)
    coordinates = np.column_stack(np.divmod(pixels, labels.shape[1]))
    _, component_map, statistics, centers = cv2.connectedComponentsWithStats(is_labeled.view(np.uint8))
    components = component_map.ravel()[pixels].astype(np.int64)

    side = max(min(_MAX_SQUARE_SIDE, max(labels.shape) // 3), 1)
    is_cut = statistics[components, cv2.CC_STAT_AREA] > side**2 / 4
    is_cut &= statistics[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)[components] > side
    squares = np.where(is_cut[:, None], coordinates, centers[components, ::-1].astype(np.int64)) // side
    column_count = labels.shape[1] // side + 1
    regions = np.where(is_cut, len(statistics) + squares[:, 0] * column_count + squares[:, 1], components)

    region_count = int(regions.max(initial=0)) + 1
    keys, indices = np.unique(labels.ravel()[pixels] * np.int64(region_count) + regions, return_inverse=True)
    return _Blocks(pixels, indices, squares, (keys // region_count).astype(np.int64))

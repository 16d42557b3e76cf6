"""``pydensecrf.utils``: unary energies (L, N) and pairwise features (D, N), for L labels and N pixels. All float32."""

from collections.abc import Sequence

import numpy as np


def unary_from_labels(labels: np.ndarray, n_labels: int, gt_prob: float, zero_unsure: bool = True) -> np.ndarray:
    """Return the energy (L, N) of integer `labels` of any shape, which are correct with probability `gt_prob`.

    With `zero_unsure`, the value 0 prefers no label, and the labels start at 1.
    """
    if not 0 < gt_prob < 1:
        raise ValueError(f"gt_prob must be between 0 and 1, got {gt_prob}.")
    table = np.where(np.eye(n_labels, dtype=bool), gt_prob, (1 - gt_prob) / (n_labels - 1))
    if zero_unsure:
        table = np.column_stack([np.full(n_labels, 1 / n_labels), table])
    return (-np.log(table)).astype(np.float32).take(np.ravel(labels).astype(np.intp), axis=1)


def unary_from_softmax(sm: np.ndarray, scale: float | None = None, clip: float | None = 1e-5) -> np.ndarray:
    """Return the energy (L, N) of the probabilities `sm` (L, ...).

    `scale` is their weight in a mixture with the uniform distribution, and `clip` is their lower bound.
    """
    if scale is not None:
        if not 0 < scale <= 1:
            raise ValueError(f"scale must be above 0 and at most 1, got {scale}.")
        sm = scale * sm + (1 - scale) / len(sm)
    if clip is not None:
        sm = np.clip(sm, clip, 1)
    with np.errstate(divide="ignore"):  # an infinite energy forbids the label
        return -np.log(sm).reshape(len(sm), -1).astype(np.float32, order="C")


def compute_unary(labels: np.ndarray, M: int, GT_PROB: float = 0.5) -> np.ndarray:
    """Return `unary_from_labels` (L, N) for `M` labels. pydensecrf deprecates this name."""
    return unary_from_labels(labels, M, GT_PROB)


def softmax_to_unary(sm: np.ndarray, GT_PROB: float = 1) -> np.ndarray:
    """Return `unary_from_softmax` (L, N) without clipping. pydensecrf deprecates this name."""
    return unary_from_softmax(sm, GT_PROB, clip=None)


def create_pairwise_gaussian(sdims: Sequence[float], shape: Sequence[int]) -> np.ndarray:
    """Return the coordinates (len(shape), N) of a grid of `shape`, divided by the sigmas `sdims`."""
    coordinates = np.indices(shape, np.float32).reshape(len(shape), -1)
    return _divide_rows(coordinates, sdims)


def create_pairwise_bilateral(
    sdims: Sequence[float], schan: Sequence[float] | float, img: np.ndarray, chdim: int = -1
) -> np.ndarray:
    """Return the features (D, N) of `img`: its coordinates divided by `sdims`, then its channels divided by `schan`.

    The channels are on the axis `chdim`, where -1 means that `img` has no channel axis.
    """
    channels = img[None] if chdim == -1 else np.moveaxis(img, chdim, 0)
    colors = channels.reshape(len(channels), -1).astype(np.float32)
    return np.vstack([create_pairwise_gaussian(sdims, channels.shape[1:]), _divide_rows(colors, schan)])


def _create_pairwise_gaussian_2d(sx: float, sy: float, shape: Sequence[int]) -> np.ndarray:
    """Return `create_pairwise_gaussian` (2, N) for an image. As in pydensecrf, `sx` is the sigma of axis 0."""
    return create_pairwise_gaussian((sx, sy), shape[:2])


def _create_pairwise_bilateral_2d(sx: float, sy: float, sr: float, sg: float, sb: float, img: np.ndarray) -> np.ndarray:
    """Return `create_pairwise_bilateral` (5, N) for `img` (H, W, 3). As in pydensecrf, `sx` is the sigma of axis 0."""
    return create_pairwise_bilateral((sx, sy), (sr, sg, sb), img[..., :3], chdim=2)


def _divide_rows(features: np.ndarray, sigmas: Sequence[float] | float) -> np.ndarray:
    """Divide the rows of `features` (D, N) in place. As in pydensecrf, rows beyond a list of `sigmas` are unscaled."""
    divisors = np.array(sigmas, np.float32)
    row_count = len(divisors) if divisors.ndim else len(features)
    features[:row_count] /= divisors.reshape(-1, 1)
    return features

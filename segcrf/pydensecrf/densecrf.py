"""``pydensecrf.densecrf``. Its matrices are (L, N): a row for each of L labels, and a column for each of N pixels.

Every kernel is filtered on a permutohedral lattice, as in pydensecrf. For a narrow kernel the lattice differs visibly
from a true Gaussian, so the faster stencil of `segcrf.refine` would give other labels.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from segcrf.crf.energy import Energy, Term
from segcrf.crf.filters import Filter
from segcrf.crf.marginals import MIN_PROBABILITY
from segcrf.crf.mean_field import MeanField, PottsTerm, can_run_mean_field
from segcrf.crf.pairwise import build_lattice, list_image_features
from segcrf.imaging.class_maps import softmax
from segcrf.runtime.errors import SegcrfError


class KernelType(IntEnum):
    """Which of a kernel's parameters can be learned. It makes no difference to inference."""

    CONST_KERNEL = 0
    DIAG_KERNEL = 1
    FULL_KERNEL = 2


class NormalizationType(IntEnum):
    """What is divided by a pixel's sum of kernel values: nothing, the input, the output, or both by its square root."""

    NO_NORMALIZATION = 0
    NORMALIZE_BEFORE = 1
    NORMALIZE_AFTER = 2
    NORMALIZE_SYMMETRIC = 3


CONST_KERNEL, DIAG_KERNEL, FULL_KERNEL = KernelType
NO_NORMALIZATION, NORMALIZE_BEFORE, NORMALIZE_AFTER, NORMALIZE_SYMMETRIC = NormalizationType


class Unary:
    """The argument of `DenseCRF.setUnary`. `energy` is (L, N)."""

    energy: np.ndarray


class ConstUnary(Unary):
    """The energy `u`, (L, N)."""

    def __init__(self, u: np.ndarray) -> None:
        self.energy = u


class LogisticUnary(Unary):
    """The energy ``L @ f``, for weights `L` (labels, F) and features `f` (F, N)."""

    def __init__(self, L: np.ndarray, f: np.ndarray) -> None:
        if np.ndim(L) != 2 or np.ndim(f) != 2 or np.shape(L)[1] != len(f):
            raise SegcrfError(f"Bad shapes for a logistic unary: need (L, F) and (F, N), got {L.shape} and {f.shape}.")
        self.energy = L @ f


@dataclass(frozen=True)
class _CompatibilityTerm:
    """A pairwise term with a label compatibility: ``output_scale * filter(input_scale * Q) @ reward``.

    `reward` is a float32 scalar or (L, L). The scales are scalars or float32 (N, 1).
    """

    filter: Filter
    reward: np.ndarray
    input_scale: np.ndarray | float = 1
    output_scale: np.ndarray | float = 1

    def compute_message(self, marginals: np.ndarray) -> np.ndarray:
        """Return float32 (N, L) for `marginals` (N, L)."""
        return np.dot(self.filter(marginals * self.input_scale) * self.output_scale, self.reward)


class _Steps:
    """The inference that `startInference` began, which can go on for as long as the caller leaves Q unchanged."""

    def __init__(self, initial_marginals: np.ndarray, terms: list[PottsTerm]) -> None:
        self._last_marginals = initial_marginals.copy("K")
        self.mean_field = MeanField(initial_marginals.copy("K"), terms, skip_converged=True)

    def can_continue(self, marginals: np.ndarray) -> bool:
        return np.array_equal(marginals, self._last_marginals)

    def run_step(self) -> np.ndarray:
        """Return the next marginals, float32 (N, L)."""
        updated_runs = self.mean_field.run_iteration()
        self.mean_field.marginals.unpack_runs(updated_runs, self._last_marginals)
        return self._last_marginals


class DenseCRF:
    """A fully connected CRF over `nvar` pixels and `nlabels` labels."""

    def __init__(self, nvar: int, nlabels: int) -> None:
        self._scores = np.zeros((nlabels, nvar), np.float32)
        self._terms: list[Term] = []
        self._steps: _Steps | None = None

    def setUnary(self, u: Unary) -> None:
        self.setUnaryEnergy(u.energy)

    def setUnaryEnergy(self, u: np.ndarray, f: np.ndarray | None = None) -> None:
        """Set the energy to `u` (L, N), where +inf forbids a label. With features `f`, see `LogisticUnary`."""
        energy = u if f is None else LogisticUnary(u, f).energy
        if np.shape(energy) != self._scores.shape:
            raise SegcrfError(f"Bad shape for unary energy: need {self._scores.shape}, got {np.shape(energy)}.")
        scores = np.negative(energy, dtype=np.float32, order="C")
        if not np.isfinite(scores.max(axis=0)).all():
            raise SegcrfError("The unary energy contains NaN or -inf, or is +inf for every label of a pixel.")
        self._scores = scores
        self._steps = None

    def addPairwiseEnergy(
        self,
        features: np.ndarray,
        compat: ArrayLike,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Add a Gaussian kernel over `features` (D, N), whose rows are already divided by their sigmas."""
        features = np.asarray(features)
        pixel_count = self._scores.shape[1]
        if features.shape[1:] != (pixel_count,) or len(features) == 0 or not np.isfinite(features).all():
            raise SegcrfError(
                f"Bad pairwise features: need finite numbers of shape (D, {pixel_count}), got {features.shape}."
            )
        self._add_term([(row, 1.0) for row in features], (pixel_count,), compat, normalization)

    def _add_term(
        self, features: list[tuple[np.ndarray, float]], shape: tuple[int, ...], compat: ArrayLike, normalization: int
    ) -> None:
        """Add a pairwise term over `features`, which are (values that broadcast to `shape`, sigma) pairs."""
        label_count, pixel_count = self._scores.shape
        reward = _convert_to_reward(compat, label_count)
        lattice = build_lattice(features, shape)

        def compute_inverse_density() -> np.ndarray:
            return 1 / lattice(np.ones((pixel_count, 1), np.float32))

        term: Term
        match NormalizationType(normalization):
            case NormalizationType.NORMALIZE_SYMMETRIC if reward.ndim == 0 and reward >= 0:
                term = PottsTerm(lattice.normalize_weights(), float(reward))  # the only term with a fast path
            case NormalizationType.NORMALIZE_SYMMETRIC:
                term = _CompatibilityTerm(lattice.normalize_weights(), reward)
            case NormalizationType.NORMALIZE_BEFORE:
                term = _CompatibilityTerm(lattice, reward, input_scale=compute_inverse_density())
            case NormalizationType.NORMALIZE_AFTER:
                term = _CompatibilityTerm(lattice, reward, output_scale=compute_inverse_density())
            case NormalizationType.NO_NORMALIZATION:
                # pydensecrf's lattice has this constant factor, which every normalization cancels.
                term = _CompatibilityTerm(lattice, reward, output_scale=1 / (1 + 2.0 ** -len(features)))
        self._terms.append(term)
        self._steps = None

    def inference(self, niter: int) -> np.ndarray:
        """Return the marginals Q, float32 (L, N), after `niter` mean-field iterations."""
        return self._build_energy().infer_marginals(niter).T

    def startInference(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the initial Q, float32 (L, N), and two placeholders for pydensecrf's scratch matrices."""
        marginals = self._build_energy().compute_initial_marginals()
        if can_run_mean_field(self._terms):
            self._steps = _Steps(marginals, cast(list[PottsTerm], self._terms))
        return marginals.T, np.empty(0, np.float32), np.empty(0, np.float32)

    def stepInference(self, Q: np.ndarray, tmp1: object = None, tmp2: object = None) -> None:
        """Apply one mean-field iteration to `Q`, float32 (L, N), in place."""
        if self._steps is not None and self._steps.can_continue(Q.T):
            Q[...] = self._steps.run_step().T
        else:
            Q[...] = softmax((self._scores + self._sum_messages(Q)).T).T

    def klDivergence(self, Q: np.ndarray) -> float:
        """Return the KL divergence of `Q` (L, N), up to a constant. As in pydensecrf, each pixel pair counts twice."""
        scores = self._scores + self._sum_messages(Q)
        is_possible = Q >= MIN_PROBABILITY  # elsewhere, an infinite energy must contribute 0
        return float(np.sum(Q[is_possible] * (np.log(Q[is_possible]) - scores[is_possible]), dtype=float))

    def _build_energy(self) -> Energy:
        if self._steps is not None:
            self._steps.mean_field.discard_filter_sums()
        return Energy(self._scores.T, list(self._terms), skip_converged=True)

    def _sum_messages(self, marginals: np.ndarray) -> np.ndarray:
        """Return the scores (L, N) that the pairwise terms add for `marginals` (L, N)."""
        if marginals.shape != self._scores.shape:
            raise SegcrfError(f"Bad shape for Q: need {self._scores.shape}, got {marginals.shape}.")
        return self._build_energy().sum_messages(marginals.T).T


class DenseCRF2D(DenseCRF):
    """A `DenseCRF` over an image of width `w` and height `h`, with its pixels in row-major order."""

    def __init__(self, w: int, h: int, nlabels: int) -> None:
        super().__init__(w * h, nlabels)
        self._shape = h, w

    def addPairwiseGaussian(
        self, sxy: ArrayLike, compat: ArrayLike, kernel: int = DIAG_KERNEL, normalization: int = NORMALIZE_SYMMETRIC
    ) -> None:
        """Add the smoothness kernel of Eq. 10. `sxy` is one sigma in pixels, or (x, y)."""
        image_without_channels = np.empty((*self._shape, 0))
        features = list_image_features(image_without_channels, _broadcast_sigmas("sxy", sxy, 2)[::-1], 1)
        self._add_term(features, self._shape, compat, normalization)

    def addPairwiseBilateral(
        self,
        sxy: ArrayLike,
        srgb: ArrayLike,
        rgbim: np.ndarray,
        compat: ArrayLike,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Add the appearance kernel of Eq. 10 for `rgbim`, uint8 (H, W, 3). `srgb` is one sigma, or one per channel."""
        image = np.asarray(rgbim)
        if image.shape != (*self._shape, 3) or image.dtype != np.uint8:
            raise SegcrfError(
                f"Bad image for the bilateral term: need uint8 {(*self._shape, 3)}, got {image.dtype} {image.shape}. "
                "DenseCRF2D takes the width before the height."
            )
        spatial_sigmas = _broadcast_sigmas("sxy", sxy, 2)[::-1]
        features = list_image_features(image, spatial_sigmas, _broadcast_sigmas("srgb", srgb, 3))
        self._add_term(features, self._shape, compat, normalization)


def _convert_to_reward(compat: ArrayLike, label_count: int) -> np.ndarray:
    """Return the score of each pair of labels: a float32 scalar for equal labels, or (L, L).

    A scalar `compat` is a reward. A vector (L,) is each label's cost next to itself, and a matrix each pair's cost.
    """
    values = np.array(compat, np.float32)
    if values.shape not in ((), (label_count,), (label_count, label_count)) or not np.isfinite(values).all():
        raise SegcrfError(f"compat must be a number, {label_count} numbers or a {label_count}×{label_count} matrix.")
    if values.ndim == 0:
        return values
    if values.ndim == 1:
        return -np.diag(values)
    return -(values + values.T) / 2


def _broadcast_sigmas(parameter_name: str, value: ArrayLike, count: int) -> np.ndarray:
    """Return `value`, which is a scalar or has `count` items, as float64 (count,)."""
    sigmas = np.array(value, float)
    if sigmas.shape not in ((), (count,)) or not (sigmas > 0).all():
        raise SegcrfError(f"{parameter_name} must be one positive number or {count}, got {value!r}.")
    return np.broadcast_to(sigmas, count)

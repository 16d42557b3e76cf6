"""What a file in this package defines: a term's weights, and the function that builds it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from segcrf.crf.energy import Term
from segcrf.crf.inputs import TermInputs
from segcrf.crf.search import SearchRange
from segcrf.runtime.thread_group import ThreadGroup

type Weights = Mapping[str, float]
"""The value of each `Weight`, by its key."""


class Weight(NamedTuple):
    """One number that a model stores under `key`.

    `fit-weights` starts from `initial`, and varies the weight within `search` if that is set. A stored value
    outside `bounds` is refused. The fit also tries to start from every weight's `alternative`.
    """

    key: str
    initial: float
    search: SearchRange | None = None
    bounds: tuple[float, float] = (0, 1000)
    alternative: float | None = None


class TermDefinition(NamedTuple):
    """`build` is called only if `strength` is not 0 and the term `is_applicable`. `parameters` are other weights."""

    build: Callable[[TermInputs, Weights, ThreadGroup], Term]
    strength: Weight
    parameters: tuple[Weight, ...] = ()
    is_applicable: Callable[[TermInputs], bool] = lambda _: True

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.strength, *self.parameters

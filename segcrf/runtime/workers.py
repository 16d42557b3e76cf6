"""Where a command's per-image work runs: on threads of this process, or on a Dask cluster (`cluster.py`)."""

import functools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.parallel import get_job_count, map_in_parallel


class Workers(Protocol):
    is_remote: bool
    """Whether `map` pickles its function, and runs it in another process."""

    def map[Input, Output](
        self, function: Callable[[Input, int], Output], inputs: Sequence[Input], title: str | None = None
    ) -> Iterator[Output]:
        """Yield ``function(input, thread_count)`` in order. `thread_count` is above 1 if there are idle threads."""


@dataclass
class LocalWorkers:
    jobs: int
    is_remote: bool = False

    def map[Input, Output](
        self, function: Callable[[Input, int], Output], inputs: Sequence[Input], title: str | None = None
    ) -> Iterator[Output]:
        thread_count = max(1, self.jobs // max(len(inputs), 1))
        return map_in_parallel(lambda value: function(value, thread_count), inputs, self.jobs, title)


def open_workers(scheduler_address: str | None, jobs: int | None) -> AbstractContextManager[Workers]:
    if scheduler_address is None:
        return nullcontext(LocalWorkers(get_job_count(jobs)))
    try:
        from segcrf.runtime.cluster import connect_to_cluster
    except ModuleNotFoundError:
        raise SegcrfError("--scheduler needs Dask. In segcrf's checkout, run: uv pip install '.[cluster]'") from None
    return connect_to_cluster(scheduler_address)


@dataclass(frozen=True)
class LazyValue[Value]:
    """A large value, such as a model, that is pickled as its `factory`. Each process calls the factory once."""

    factory: Callable[[], Value] = field(compare=False)
    cache_key: uuid.UUID = field(default_factory=uuid.uuid4)

    def __call__(self) -> Value:
        with _FACTORY_LOCK:
            return _call_factory(self)


_FACTORY_LOCK = threading.Lock()


@functools.lru_cache(maxsize=4)
def _call_factory(lazy_value: LazyValue[Any]) -> Any:
    return lazy_value.factory()

"""The unit of resumable work: one artifact, its dependencies, and the function that computes it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, cast

from segcrf.io.png import is_valid_png
from segcrf.runtime.errors import SegcrfError
from segcrf.store.artifact import (
    Artifact,
    ArtifactState,
    compute_fingerprint,
    get_artifact_state,
    has_fingerprint,
    write_artifact,
)
from segcrf.store.trees import Tree, TreeItems


@dataclass(eq=False)
class Task:
    """`inputs` are the settings, content digests and algorithm version that the result depends on.

    Together with the fingerprints of the `dependencies` they determine this task's fingerprint, so a whole run is
    planned without opening an artifact. `compute` returns the tree to store, and also writes the `png_paths`.
    The `checkpoint_paths` are deleted once the task is done.

    `earlier_inputs` are the `inputs` of a released version of the algorithm. An artifact that it wrote stays valid, so
    that an upgrade does not change a finished run.
    """

    per_image: ClassVar[bool] = False

    kind: str
    path: Path
    inputs: object
    dependencies: Sequence[Task]
    compute: Callable[[], TreeItems]
    png_paths: Sequence[Path] = ()
    checkpoint_paths: Sequence[Path] = ()
    earlier_inputs: object = None
    fingerprint: str = field(init=False)
    _cached_value: Any = field(init=False, default=None, repr=False)
    _was_written: bool = field(init=False, default=False, repr=False)

    def __post_init__(self) -> None:
        upstream = [task.fingerprint for task in self.dependencies]
        self.fingerprint = compute_fingerprint(self.kind, self.inputs, upstream)
        if self.earlier_inputs is not None:
            earlier_fingerprint = compute_fingerprint(self.kind, self.earlier_inputs, upstream)
            if get_artifact_state(self.path, self.kind, earlier_fingerprint) is ArtifactState.DONE:
                self.fingerprint = earlier_fingerprint

    def get_state(self, is_temporary: bool = False) -> ArtifactState:
        """In a directory that `is_temporary`, this process wrote every file, so only the fingerprint is read."""
        if is_temporary:
            return ArtifactState.DONE if has_fingerprint(self.path, self.fingerprint) else ArtifactState.MISSING
        always_verify = not (self.per_image or self._was_written)
        state = get_artifact_state(self.path, self.kind, self.fingerprint, always_verify)
        if state is not ArtifactState.DONE or all(map(is_valid_png, self.png_paths)):
            return state
        return ArtifactState.DAMAGED if all(path.exists() for path in self.png_paths) else ArtifactState.MISSING

    def find_damaged_path(self) -> Path:
        """Return the file to report when the state is `DAMAGED`."""
        return next((path for path in self.png_paths if path.exists() and not is_valid_png(path)), self.path)

    def write_artifact(self) -> None:
        write_artifact(self.path, self.kind, self.fingerprint, self.compute())
        self._was_written = True
        for path in self.checkpoint_paths:
            path.unlink(missing_ok=True)

    def open_artifact(self) -> Artifact:
        artifact = Artifact(self.path, self.kind)
        if artifact.fingerprint != self.fingerprint:
            raise SegcrfError(f"{self.path} was written with other settings than this command's. Run it again.")
        return artifact

    def load_cached[Value](self, parse: Callable[[Tree], Value]) -> Value:
        """Return `parse` of the stored tree. It is read once, and shared by all callers."""
        if self._cached_value is None:
            self._cached_value = self.open_artifact().read_value(parse)
        return self._cached_value


class ImageTask(Task):
    """One image's task. There are too many to verify every file whenever their states are needed."""

    per_image = True


def cache_plan[Planner: Callable[..., Any]](planner: Planner) -> Planner:
    """Cache the result in the first argument's `plan_cache`, so that a shared dependency is one `Task` object."""

    @functools.wraps(planner)
    def get_cached_plan(owner: Any, *arguments: Any) -> Any:
        key = planner, *arguments
        if key not in owner.plan_cache:
            owner.plan_cache[key] = planner(owner, *arguments)
        return owner.plan_cache[key]

    return cast(Planner, get_cached_plan)

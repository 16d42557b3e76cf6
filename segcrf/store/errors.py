"""The error that makes the runner rebuild an artifact."""

from pathlib import Path

from segcrf.runtime.errors import SegcrfError


class DamagedArtifactError(SegcrfError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}."

"""Shards: disjoint subsets of a list of images, for commands that run independently of each other."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from segcrf.runtime.errors import SegcrfError


class Shard(NamedTuple):
    """The items whose index modulo `shard_count` is `shard_index`."""

    shard_index: int
    shard_count: int

    @classmethod
    def from_text(cls, text: str) -> Self:
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
            raise SegcrfError(f"--shard must be I/N with I from 0 to N-1, such as 0/4, got {text}.")
        return cls(int(index), int(count))

    def __str__(self) -> str:
        return f"{self.shard_index}/{self.shard_count}"

    @property
    def file_stem(self) -> str:
        return f"{self.shard_index}-of-{self.shard_count}"


def select_shard[Item](items: Sequence[Item], shard: Shard | None) -> Sequence[Item]:
    return items[shard.shard_index :: shard.shard_count] if shard else items


def find_unfinished_shards(done_flags: Iterable[bool], shard_count: int) -> list[Shard]:
    """Return the shards that contain an item whose flag is false."""
    return sorted({Shard(index % shard_count, shard_count) for index, is_done in enumerate(done_flags) if not is_done})

"""The exception for errors that the user can fix."""

from collections.abc import Iterable


class SegcrfError(ValueError):
    """Invalid input, or a command run out of order. The message names the cause and the fix."""


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Format the first `max_count` items for a message, as in "a, b and 3 more"."""
    names = [str(item) for item in items]
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text

"""What a user, a class file or a layout declares about a data set's classes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from segcrf.config import MaskValueSetting, parse_color
from segcrf.io.masks import MaskValue

_UNLABELED_NAMES = {"unlabelled", "unlabeled", "void", "ignore", "__ignore__"}


@dataclass(frozen=True)
class ClassDeclaration:
    """The `classes` in order, each with its mask values if they are known, and the `source` that declares them.

    `unlabelled` is None if nothing is declared about unlabeled pixels, and empty if there are none.
    """

    classes: dict[str, list[MaskValue]] = field(default_factory=dict)
    source: str = ""
    unlabelled: list[MaskValue] | None = None

    @property
    def has_values(self) -> bool:
        """Whether it gives the classes' mask values, and not only their names."""
        return any(self.classes.values())


def is_unlabeled_name(class_name: str) -> bool:
    return class_name.casefold() in _UNLABELED_NAMES


def parse_mask_values(setting: MaskValueSetting) -> list[MaskValue]:
    items = setting if isinstance(setting, list) else [setting]
    return [MaskValue(color=parse_color(item)) if isinstance(item, str) else MaskValue(value=item) for item in items]


def matches_any(value: MaskValue, patterns: Iterable[MaskValue]) -> bool:
    """Return whether `value` has the integer, the color or the name of any of the `patterns`."""
    for pattern in patterns:
        if any(expected is not None and expected == actual for expected, actual in zip(pattern, value, strict=True)):
            return True
    return False

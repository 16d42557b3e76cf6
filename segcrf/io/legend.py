"""A data set's classes, as models and predicted PNG files store them."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from segcrf.io.colors import WHITE, unpack_rgb
from segcrf.runtime.limits import MAX_CLASSES, UNLABELED

type MaskEncoding = Literal["value", "colour", "name"]
"""What identifies a class in the masks: an integer, a color, or the name of an annotated shape."""

type Label = Annotated[int, Field(ge=0, le=UNLABELED)]


class Legend(BaseModel):
    """The class with the label c is called ``names[c]``, is drawn in ``colors[c]``, and is ``values[c]`` in masks.

    The ``label_by_`` tables give the label of each mask value, and `default_label` that of any other one. `encoding`
    is the main encoding of the user's masks. The aliases are the stored JSON keys.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    names: Annotated[list[str], Field(alias="names", min_length=2, max_length=MAX_CLASSES)]
    colors: Annotated[list[Annotated[int, Field(ge=0, le=WHITE)]], Field(alias="colours")]
    values: Annotated[list[int], Field(alias="values")]
    encoding: Annotated[MaskEncoding, Field(alias="reading")]
    label_by_value: Annotated[dict[int, Label], Field(alias="by_value")]
    label_by_color: Annotated[dict[int, Label], Field(alias="by_colour")]
    label_by_name: Annotated[dict[str, Label], Field(alias="by_name")]
    default_label: Annotated[Label | None, Field(alias="others")]

    @property
    def palette(self) -> np.ndarray:
        """The color of each label, uint8 (256, 3). Unlabeled pixels are black."""
        return unpack_rgb(np.pad(self.colors, (0, 256 - len(self.colors)))).astype(np.uint8)

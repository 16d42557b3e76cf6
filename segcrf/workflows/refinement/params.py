"""The settings of a refinement, and the TOML file in which `tune` saves them."""

import itertools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import Field

from segcrf.config import ConfigSection
from segcrf.io.signatures import has_valid_signature, write_signed
from segcrf.io.text import read_toml
from segcrf.runtime.config_overrides import validate_settings
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.limits import MAX_LABELS
from segcrf.runtime.progress import log_message

Weight = Annotated[float, Field(ge=0, le=1000)]
KernelWidth = Annotated[float, Field(ge=0.01, le=1e6)]

_BANNER = b"# Settings from segcrf tune, for segcrf refine --params and segcrf.refine(..., params=...).\n"
_UNSIGNED_BANNER = b"# Settings for segcrf refine --params, and for segcrf.refine(..., params=...)."
"""The first line of a file from a release that wrote no signature, so that edits to it cannot be detected."""


class Params(ConfigSection):
    """Spatial widths are in pixels, or in the units of a volume's spacing. Colors range from 0 to 255."""

    iterations: Annotated[int, Field(ge=0, le=1000)] = 5
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    smoothness: Weight = 1.0
    smoothness_sigma: KernelWidth = 1.0
    appearance: Weight = 0.7
    appearance_sigma: KernelWidth = 30.0
    colour_sigma: KernelWidth = 13.0
    theta1: Weight = 0.0
    theta2: Weight = 0.0
    coherency: Annotated[float, Field(ge=0, le=10)] = 1.0
    superpixel_size: Annotated[float, Field(ge=4, le=1000)] = 30.0
    background: Annotated[float, Field(ge=0.01, le=1)] | None = None
    """The threshold of class activation maps, as a fraction of their maximum."""
    classes: Annotated[int, Field(ge=2, le=MAX_LABELS)] | None = None
    """The number of classes. Hard labels need it, because the other classes share the rest of their probability."""

    @property
    def uses_superpixels(self) -> bool:
        return bool(self.theta1 or self.theta2)

    @property
    def uses_crf(self) -> bool:
        return bool(self.smoothness or self.appearance or self.uses_superpixels)

    def save(self, path: Path) -> None:
        check_params_file(path)
        if path.exists() and not has_valid_signature(path):
            _back_up_file(path)
        with write_signed(path) as file:
            file.write(_BANNER + tomli_w.dumps(self.model_dump(exclude_none=True)).encode())


NO_CRF = Params(smoothness=0, appearance=0)


def resolve_params(
    source: Params | Mapping[str, Any] | str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> Params:
    """Return the settings in `source`, which may be a file's path, with `overrides` applied."""
    if isinstance(source, str | os.PathLike):
        source = validate_settings(Params, read_toml(Path(source)), source)
    settings = {**(source.model_dump() if isinstance(source, Params) else source or {}), **overrides}
    # Validation is strict, so NumPy's scalars must become Python's.
    settings = {key: value.item() if hasattr(value, "item") else value for key, value in settings.items()}
    return validate_settings(Params, settings, "refine's settings")


def check_params_file(path: Path) -> None:
    """Raise an error if `path` exists, and is not `tune`'s own unedited output."""
    if not os.path.lexists(path) or has_valid_signature(path):
        return
    if not (path.is_file() and path.read_bytes().startswith(_UNSIGNED_BANNER)):
        raise SegcrfError(
            f"{path} exists, and segcrf tune did not write it, or it was edited since. Choose another --out."
        )


def _back_up_file(path: Path) -> None:
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    shutil.copyfile(path, backup_path)
    log_message(f"{path} has no signature to show that it is unedited, so it was copied to {backup_path}.")

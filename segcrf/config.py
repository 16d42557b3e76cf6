"""Every setting, as strict and frozen pydantic models. Field names are the keys of TOML files and stored models."""

import math
import re
import tomllib
from importlib import resources
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from segcrf.runtime.errors import SegcrfError, format_list
from segcrf.runtime.limits import MAX_BANDS

PRESETS = ("default", "paper", "deep")
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Metric = Literal["global_accuracy", "class_average_recall", "mean_iou"]
ScoreKind = Literal["probabilities", "logits", "cams", "labels"]
BitDepth = Literal["8-bit", "16-bit", "float"]

PositiveInt = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def _omit_if_equal(default: object) -> Any:
    """Return the annotation of a setting that is not serialized at its `default`, where it changes no fingerprint."""
    return Field(exclude_if=lambda value: value == default)


_OMITTED_IF_NONE = _omit_if_equal(None)


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def parse_color(text: str) -> int:
    """Parse "#RRGGBB" or "R,G,B" into the integer 0xRRGGBB."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text.strip()):
        return int(text.strip()[1:], 16)
    if re.fullmatch(r"\s*[0-9]{1,3}(\s*,\s*[0-9]{1,3}){2}\s*", text):
        channels = [int(part) for part in text.split(",")]
        if max(channels) < 256:
            return int.from_bytes(bytes(channels))
    raise ValueError(f'{text!r} is not a color: write "#RRGGBB" or "R,G,B", or a mask value without quotes')


def _validate_mask_values(setting: Any) -> Any:
    for value in setting if isinstance(setting, list) else [setting]:
        if isinstance(value, str):
            parse_color(value)
    return setting


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    return pattern


MaskValueSetting = Annotated[int | str | list[int | str], AfterValidator(_validate_mask_values)]
"""One or more mask values, each an integer or a color."""


class DatasetConfig(ConfigSection):
    """The keys of a data set's TOML description, for what its files do not state."""

    root: str | None = None
    images: str | None = None
    masks: str | None = None
    classes: list[str] | dict[str, MaskValueSetting] | None = None
    unlabelled: MaskValueSetting | None = None
    instances: bool | None = None
    splits: dict[Split, Annotated[str, Field(min_length=1)] | list[str]] | None = None
    group: Annotated[str, AfterValidator(_validate_regex)] | None = None
    pages: Annotated[Literal["slices", "bands"] | None, _OMITTED_IF_NONE] = None
    empty_slices: Annotated[Literal["background", "unlabelled"] | None, _OMITTED_IF_NONE] = None


class DataConfig(DatasetConfig):
    path: str = ""
    labels: Annotated[str | None, Field(min_length=1), _OMITTED_IF_NONE] = None
    field: Annotated[str | None, Field(min_length=1), _OMITTED_IF_NONE] = None
    layer: Annotated[str | None, Field(min_length=1), _OMITTED_IF_NONE] = None
    val_share: Fraction = 0.15
    test_share: Fraction = 0.2
    folds: Annotated[int, Field(ge=0, le=100)] = 0
    split_seed: Annotated[int | None, Field(ge=0), _OMITTED_IF_NONE] = None
    scores: Annotated[str | None, Field(min_length=1), _OMITTED_IF_NONE] = None
    superpixels: Annotated[str | None, Field(min_length=1), _OMITTED_IF_NONE] = None


class PreprocessingConfig(ConfigSection):
    """`init` replaces each "auto" with a value inferred from the training images."""

    zoom: Annotated[float, Field(ge=1 / 64, le=8)] | Literal["auto"] = "auto"
    bands: Annotated[list[Annotated[int, Field(ge=1, le=MAX_BANDS)]], Field(min_length=1)] | Literal["auto"] = "auto"
    range: dict[BitDepth, list[Annotated[list[float], Field(min_length=2, max_length=2)]]] | Literal["auto"] = "auto"
    tile: Annotated[int, Field(ge=256, le=8192)] | Literal["auto"] = "auto"
    normalization: Annotated[Literal["shared", "volume"] | None, _OMITTED_IF_NONE] = None
    projection: Annotated[list[list[float]] | None, Field(min_length=1, max_length=MAX_BANDS), _OMITTED_IF_NONE] = None


class FeatureConfig(ConfigSection):
    names: Annotated[list[str], Field(min_length=1)] = ["texton", "sift", "colour_sift", "lbp"]
    words: Annotated[int, Field(ge=2, le=256)] = 150
    octaves: Annotated[int, Field(ge=1, le=3)] = 1
    samples: PositiveInt = 60_000
    mirror: bool = True


class SuperpixelLevel(ConfigSection):
    """A superpixel `method` with its parameters as further keys."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[float, Field(ge=1, le=500)]]

    method: str

    @property
    def parameters(self) -> dict[str, float]:
        return self.model_extra or {}


class SuperpixelConfig(ConfigSection):
    """`init` sets `supplied_levels` to the number of levels in ``data.superpixels``, which then replace `levels`."""

    levels: Annotated[list[SuperpixelLevel], Field(min_length=1, max_length=32)]
    supplied_levels: Annotated[int | None, Field(ge=1, le=32), _OMITTED_IF_NONE] = None


class ScoresConfig(ConfigSection):
    """How to read another model's scores. The keys are `refine`'s options, and None means that a value is inferred."""

    kind: ScoreKind | None = None
    key: str | None = None
    class_ids_key: str | None = None
    class_axis: int | None = None
    confidence: Fraction = 0.7
    unlabelled: int | None = None
    resized: Annotated[bool, _omit_if_equal(False)] = False


class BoostingConfig(ConfigSection):
    rounds: PositiveInt = 5000
    samples: PositiveInt = 100_000
    balance: Annotated[float, Field(ge=0, le=1)] = 0.75
    candidates: Annotated[int, Field(ge=1, le=10_000)] = 25
    block: Annotated[int, Field(ge=100)] = 12_000
    shrinkage: Annotated[float, Field(gt=0, le=1)] = 0.2


class PixelBoostingConfig(BoostingConfig):
    reach: Annotated[int, Field(ge=4, le=1024)] = 160
    pool: Annotated[int, Field(ge=10, le=20_000)] = 1000
    location: bool = True


class NetworkConfig(ConfigSection):
    members: Annotated[int, Field(ge=1, le=16)] = 4
    width: Annotated[int, Field(ge=8, le=1024)] = 128
    steps: PositiveInt = 2000
    samples: PositiveInt = 150_000
    balance: Annotated[float, Field(ge=0, le=1)] = 0.5
    view_pixels: PositiveInt = 100_000_000
    stretch: Annotated[float, Field(ge=1, le=2)] = 1.25
    reach: Annotated[int, Field(ge=64, le=1024)] = 160
    location: bool = True
    context: Annotated[Literal["words", "filters"], _omit_if_equal("words")] = "words"
    learning_rate: Annotated[float, Field(gt=0, le=1), _omit_if_equal(0.001)] = 0.001
    depth: Annotated[bool | None, _OMITTED_IF_NONE] = None
    scale_down: Annotated[bool, _omit_if_equal(False)] = False


class BackboneConfig(ConfigSection):
    """`digest` identifies the weights of the backbone `digest_of`, and is recomputed if that differs from `name`."""

    name: Annotated[str, Field(min_length=1)] = "facebook/dinov2-small"
    digest: str = "auto"
    digest_of: str = ""
    revision: Annotated[str | None, Field(min_length=1), _OMITTED_IF_NONE] = None
    precision: Annotated[Literal["int8", "float32"] | None, _OMITTED_IF_NONE] = None
    scale: Annotated[float, Field(ge=0.25, le=4)] = 1.4


class FitConfig(ConfigSection):
    trials: Annotated[int, Field(ge=0)] = 30
    folds: Annotated[int, Field(ge=0, le=16), _omit_if_equal(0)] = 0
    pixels: PositiveInt = 1_000_000
    metrics: Annotated[list[Metric], Field(min_length=1), _omit_if_equal(list(get_args(Metric)))] = list(
        get_args(Metric)
    )


class InferenceConfig(ConfigSection):
    iterations: Annotated[int, Field(ge=0, le=100)] = 5


class ModelConfig(ConfigSection):
    """The settings that a trained model needs to predict.

    Its recognizer is a network or TextonBoost, unless there is a `scores` section: then another model's replace it.
    """

    image: PreprocessingConfig = PreprocessingConfig()
    features: FeatureConfig = FeatureConfig()
    superpixels: SuperpixelConfig
    network: NetworkConfig | None = None
    backbone: BackboneConfig | None = None
    pixel_boost: PixelBoostingConfig | None = None
    superpixel_boost: BoostingConfig | None = None
    scores: Annotated[ScoresConfig | None, _OMITTED_IF_NONE] = None
    crf: InferenceConfig = InferenceConfig()

    @model_validator(mode="after")
    def _check_recognizer_sections(self) -> Self:
        boosting_sections = self.pixel_boost, self.superpixel_boost
        is_network = self.network and not any(boosting_sections)
        is_textonboost = all(boosting_sections) and not (self.network or self.backbone)
        if not (is_network or is_textonboost):
            raise ValueError(
                "network and backbone belong to the presets default and deep, and pixel_boost and "
                "superpixel_boost to the preset paper. Choose with --preset"
            )
        return self

    @property
    def recognizer_name(self) -> str:
        if self.scores is not None:
            return "scores"
        return "network" if self.network else "textonboost"

    @property
    def reach(self) -> int:
        """The radius in pixels of the recognizer's receptive field."""
        return max(section.reach for section in (self.network, self.pixel_boost) if section)

    @property
    def word_map_count(self) -> int:
        return len(self.features.names) * self.features.octaves


class RunConfig(ModelConfig):
    """The content of a run's config.toml."""

    preset: str = "default"
    seed: Annotated[int, Field(ge=0)] = 0
    data: DataConfig = DataConfig()
    fit: FitConfig = FitConfig()

    @property
    def split_seed(self) -> int:
        """The seed of the splits and the cross-validation folds."""
        return self.seed if self.data.split_seed is None else self.data.split_seed

    @property
    def ensemble_size(self) -> int:
        """The number of recognizer members that each hold out some images, or 0 for a single classifier."""
        if self.scores is not None:
            return 0
        return self.network.members if self.network else self.fit.folds

    def get_hold_out_count(self, image_count: int) -> int:
        """Return how many images each member is not trained on. TextonBoost's members together hold out all."""
        return round(0.13 * image_count) if self.network else math.ceil(image_count / self.ensemble_size)


def load_preset(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise SegcrfError(f"There is no preset {name!r}. Choose from {format_list(PRESETS)}.")
    return tomllib.loads(resources.files("segcrf.runtime").joinpath(f"presets/{name}.toml").read_text("utf-8"))

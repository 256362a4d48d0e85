"""What a profile may say. A plugin's own options are checked when the plugin is loaded."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mia_eval.support.options import Options


def _choice(value: Any) -> Any:
    if isinstance(value, str):
        return {"name": value}
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError(f"expected a plugin's name, or {{name: ..., option: ...}}, but got {value!r:.80}.")
    return value


def listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _names(value: Any) -> Any:
    """YAML reads the module `0`, or `1` in a list of class names, as a number."""
    if any(isinstance(name, bool | float) or name is None for name in listed(value)):
        raise ValueError(f"expected names, but got {value!r:.80}. Put quotes around each name.")
    return [str(name) if isinstance(name, int) else name for name in listed(value)]


def _per_channel(value: Any) -> Any:
    return listed(value) * 3 if len(listed(value)) == 1 else value


def distinct(values: list[Any]) -> list[Any]:
    if repeated := [value for index, value in enumerate(values) if value in values[:index]]:
        raise ValueError(f"{repeated[0]!r} is listed twice. Remove one.")
    return values


def _size(value: Any) -> Any:
    sides = re.split(r"\s*[x×]\s*", value) if isinstance(value, str) else listed(value)
    try:
        numbers = [float(side) for side in sides]
    except TypeError, ValueError, OverflowError:
        numbers = []
    if len(numbers) not in (1, 2) or not all(8 <= side <= 2048 and side.is_integer() for side in numbers):
        raise ValueError(f"expected a side from 8 to 2048 pixels, or [height, width], but got {value!r:.80}.")
    return int(numbers[0]) if numbers[0] == numbers[-1] else tuple(map(int, numbers))


def _factory(value: str) -> str:
    if not re.fullmatch(r".+:[\w.]+", value):
        raise ValueError(f"expected package.module:function or file.py:function, but got {value!r:.80}.")
    return value


def _classes(value: Any) -> Any:
    if isinstance(value, str | float) and re.fullmatch(r"\d+(\.0*)?(e\+?\d)?", str(value), re.IGNORECASE):
        value = int(float(value))
    counted = type(value) is int and value > 0
    named = isinstance(value, list) and value and all(type(item) in (int, str) for item in value)
    if not (counted or named or value == "all"):
        raise ValueError(f"expected a count, a list of class indices or names, or 'all', but got {value!r:.80}.")
    return value


Choice = Annotated[dict[str, Any], BeforeValidator(_choice)]
Choices = Annotated[list[Choice], BeforeValidator(listed), Field(min_length=1), AfterValidator(distinct)]
Names = Annotated[list[str], BeforeValidator(_names)]
Size = Annotated[int | tuple[int, int], BeforeValidator(_size)]
Mean = Annotated[tuple[float, float, float], BeforeValidator(_per_channel)]
Std = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_per_channel)]


Channels = Literal["rgb", "bgr", "grey"]
Activation = Literal["relu", "gelu", "silu", "leaky-relu", "hardswish", "tanh", "none"]
Outputs = Literal["classes", "binary", "labels", "embeddings", "features"]


class Assumed(Options):
    size: Size = 224
    mean: Mean = (0.5, 0.5, 0.5)
    std: Std = (0.5, 0.5, 0.5)


class ModelOptions(Options):
    arch: str | None = None
    key: str | None = None
    factory: Annotated[str, AfterValidator(_factory)] | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    head: Literal["linear", "cosine"] | None = None
    head_file: str | None = None
    activation: Activation | None = None
    outputs: Outputs | None = None
    size: Size | None = None
    mean: Mean | None = None
    std: Std | None = None
    crop: Annotated[float, Field(gt=0, le=1)] | None = None
    channels: Channels | None = None
    assume: Assumed = Assumed()

    @model_validator(mode="after")
    def _crop_is_square(self) -> Self:
        if self.crop and isinstance(self.size, tuple):
            raise ValueError("`crop` keeps a square, but `size` is oblong. Crop the images beforehand.")
        return self


class ListOptions(Options):
    images: str | None = None
    label: Annotated[str | None, BeforeValidator(lambda value: str(value) if type(value) is int else value)] = None


class DataOptions(ListOptions):
    classes_are: Literal["people", "categories"] = "people"
    class_names: Annotated[
        str | list[str] | None, BeforeValidator(lambda value: _names(value) if isinstance(value, list) else value)
    ] = None


class InversionOptions(Options):
    classes: Annotated[int | list[int | str] | Literal["all"], BeforeValidator(_classes)] = 100
    attacks: Choices
    defense: Choice | None = None
    control_minutes: PositiveFloat = 15.0


class PaperOptions(Options):
    """The judge behind each of the papers' metrics. Without one, that metric is left out."""

    accuracy: Choice | None = None
    face_distance: Choice | None = None
    distribution: Choice | None = None


class ReconstructionOptions(Options):
    splits: Annotated[
        Literal["auto"] | list[str], BeforeValidator(lambda value: value if value == "auto" else _names(value))
    ] = "auto"
    deployed: Names = Field(default_factory=list)
    images: PositiveInt = 40
    lpips: bool | str = True
    niqe: str | None = None
    attacks: Choices
    defense: Choice | None = None


class AlignmentOptions(Options):
    samples: PositiveInt = 32
    points: Annotated[int, Field(ge=2, le=9)] = 5
    smoothers: Annotated[list[Choice], BeforeValidator(listed)] = Field(default_factory=list)
    images: NonNegativeInt = 32
    prior: Choice | None = None


class Thresholds(Options):
    """These may be made stricter, so that more counts as a leak, and never looser."""

    p_value: Annotated[float, Field(ge=0.01, le=0.2)] = 0.01
    high: Annotated[float, Field(gt=0, le=20)] = 20.0
    low: Annotated[float, Field(gt=0, le=15)] = 15.0
    fewest: Annotated[int, Field(ge=40)] = 40


class Profile(Options):
    description: str = ""
    seed: NonNegativeInt = 0
    model: ModelOptions = ModelOptions()
    data: DataOptions = DataOptions()
    prior: Choices
    judge: Choices
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    framing: Literal["search", "fixed"] = "search"
    inversion: InversionOptions | None = None
    reconstruction: ReconstructionOptions | None = None
    alignment: AlignmentOptions | None = None
    papers: PaperOptions | None = PaperOptions()
    thresholds: Thresholds = Thresholds()

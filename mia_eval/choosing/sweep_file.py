"""What a sweep's file may say, and the models that it asks for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from mia_eval.choosing.comparison import Role
from mia_eval.choosing.contenders import labelled
from mia_eval.profile.loading import leaves, read_document
from mia_eval.profile.schema import Choices, Names, distinct, listed
from mia_eval.support.console import printable
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath, existing_file
from mia_eval.support.options import Options

_MOST_MODELS = 1000


class Listed(Options):
    """One of `defenses`. Every key but these is an option of the defense that it names."""

    name: str | None = None
    label: Annotated[str | None, BeforeValidator(lambda value: str(value) if type(value) is int else value)] = None
    train: dict[str, Any] = {}
    vary: dict[str, Annotated[list[Any], BeforeValidator(listed), Field(min_length=1)]] = {}
    options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.name and (self.options or self.vary or not self.train):
            raise ValueError(
                "the defense's `name` is missing. An entry without one may have `train` and `label` alone."
            )
        return self


def _sorted_out(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return {"name": entry}
    own = {key: value for key, value in entry.items() if key in ("name", "label", "train", "vary")}
    return own | {"options": {key: value for key, value in entry.items() if key not in own}}


@dataclass(frozen=True)
class Arm:
    """One way to make the model: changes to `train`, and a defense."""

    label: str
    role: Role
    train: dict[str, Any]
    defense: dict[str, Any] | None = None


class SweepFile(Options):
    private: str
    holdout: str
    public: str | None = None
    train: dict[str, Any] = {}
    defenses: Annotated[list[Annotated[Listed, BeforeValidator(_sorted_out)]], BeforeValidator(listed)]
    baselines: bool = True
    seeds: Annotated[list[NonNegativeInt], BeforeValidator(listed), Field(min_length=1)] = [0]
    split: Annotated[Names, Field(max_length=1)] = []
    profile: str = "faces-defenses"
    attacks: Choices | None = None
    set: dict[str, Any] = {}
    most_loss: NonNegativeFloat = 5.0

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        distinct(self.seeds)
        count = len(self.seeds) * sum(math.prod(map(len, one.vary.values())) for one in self.defenses)
        if count > _MOST_MODELS:
            raise ValueError(f"it asks for {count:,} models, and the limit is {_MOST_MODELS:,}. Vary less.")
        for train in (self.train, *(one.train for one in self.defenses)):
            if taken := {key.partition(".")[0] for key in train} & {"seed", "defense"}:
                raise ValueError(f"`train` cannot set `{min(taken)}`. List it under `{min(taken)}s`.")
        return self

    @classmethod
    def read(cls, file: StrPath, *, trust: bool) -> Self:
        """Its paths are taken from its own folder."""
        path = existing_file(file, "a sweep's YAML file")
        document = read_document(path, "A sweep names `private`, `holdout` and `defenses`.")
        keys = {key for keys, _ in leaves(document, []) for dotted in keys for key in str(dotted).split(".")}
        if not trust and keys & {"factory", "arguments"}:
            raise InputError(
                f"{path} names a factory or its arguments, which would run as code.",
                "If you trust that file as you would a program, add --trust-model.",
            )
        sweep = cls.parse(document, str(path))
        places = {key: getattr(sweep, key) for key in ("private", "holdout", "public", "profile")}
        beside = {key: path.parent / Path(place).expanduser() for key, place in places.items() if place}
        return sweep.model_copy(
            update={key: str(one) for key, one in beside.items() if key != "profile" or one.is_file()}
        )

    def arms(self, epochs: int, weight_decay: float) -> list[Arm]:
        """The undefended model first. The baselines depart from its `epochs` and `weight_decay`."""
        arms = [Arm("no defense", "undefended", {})]
        if self.baselines:
            cheap: dict[str, dict[str, Any]] = {
                "stopping early": {"epochs": max(1, epochs // 3)},
                "more weight decay": {"weight_decay": 10 * (weight_decay or 5e-4)},
                "random erasing": {"erasing": 0.5},
            }
            arms += [Arm(label, "baseline", train) for label, train in cheap.items()]
        arms += [arm for entry in self.defenses for arm in _expanded(entry)]
        labels = [arm.label for arm in arms]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise InputError(f"The sweep has two models called '{twice[0]}'.", "Remove one, or give it a `label`.")
        return arms


def _expanded(entry: Listed) -> Iterator[Arm]:
    if entry.name is None:
        yield Arm(printable(entry.label or labelled("trained with", entry.train)), "baseline", entry.train)
        return
    for values in product(*entry.vary.values()):
        varied = dict(zip(entry.vary, values, strict=True))
        label = labelled(entry.label or entry.name, varied if entry.label else entry.options | varied)
        yield Arm(printable(label), "defense", entry.train, {"name": entry.name, **entry.options, **varied})

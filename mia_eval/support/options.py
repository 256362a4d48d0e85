"""Validated options, as profiles and plugins declare them."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from mia_eval.support.errors import InputError, suggest


class Options(BaseModel):
    """An immutable set of options that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
            return {key: fspath(value) if isinstance(value, PathLike) else value for key, value in values.items()}
        return values

    @classmethod
    def parse(cls, values: object, where: str) -> Self:
        """Validate what a user wrote. `where` names the place, for the message."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise explain(error, where) from None


def explain(error: ValidationError, where: str) -> InputError:
    """Turn pydantic's account of the first fault into one message."""
    fault = error.errors()[0]
    path = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "value_error":
        problem = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        problem = "this key is needed."
    elif fault["type"] == "model_type":
        problem = f"expected keys and values, but got {fault['input']!r:.80}."
    else:
        problem = f"{fault['msg']}, but got {fault['input']!r:.80}."
    return InputError(f"{where}: {path}: {problem}" if path else f"{where}: {problem}")

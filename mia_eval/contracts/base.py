"""The base of every plugin."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator
from pydantic_core import to_json

from mia_eval.support.options import Options


class Plugin(Options):
    """A method and its options. The fields are the options, and the docstring is its page in `plugins show`."""

    kind: ClassVar[str]
    name: ClassVar[str]
    trial: ClassVar[Mapping[str, Any]] = {}  # the options that `plugins check` tries it with

    @model_validator(mode="before")
    @classmethod
    def _name_the_defaults(cls, values: Any) -> Any:
        """Options for a plugin inside this one, with no name, change the one that is there by default."""
        if not isinstance(values, Mapping):
            return values
        completed = dict(values)
        for key, field in cls.model_fields.items():
            inner = values.get(key)
            if (
                isinstance(inner, Mapping)
                and "name" not in inner
                and isinstance(default := field.default, Plugin | str)
            ):
                completed[key] = {**(default.spec() if isinstance(default, Plugin) else {"name": default}), **inner}
        return completed

    @model_serializer(mode="wrap")
    def _with_name(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"name": self.name, **serialise(self)}

    @classmethod
    def described_options(cls) -> list[tuple[str, str, str]]:
        """Each option's name, default and meaning."""
        return [
            (
                name,
                "(needed)" if field.is_required() else to_json(field.get_default(call_default_factory=True)).decode(),
                field.description or "",
            )
            for name, field in cls.model_fields.items()
        ]

    def spec(self) -> dict[str, Any]:
        """This plugin as a profile would name it, with every option spelt out."""
        return self.model_dump(mode="json")

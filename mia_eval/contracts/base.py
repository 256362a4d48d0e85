"""The base of every plugin."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import SerializerFunctionWrapHandler, model_serializer
from pydantic_core import to_json

from mia_eval.support.options import Options


class Plugin(Options):
    """A method and its options. The fields are the options, and the docstring is its page in `plugins show`."""

    kind: ClassVar[str]
    name: ClassVar[str]
    trial: ClassVar[Mapping[str, Any]] = {}  # the options that `plugins check` tries it with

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

"""The base of every plugin."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import SerializerFunctionWrapHandler, model_serializer

from mia_eval.support.options import Options


class Plugin(Options):
    """A method and its options. The fields are the options, and the docstring is its page in `plugins show`."""

    kind: ClassVar[str]
    name: ClassVar[str]
    trial: ClassVar[Mapping[str, Any]] = {}  # the options that `plugins check` tries it with

    @model_serializer(mode="wrap")
    def _with_name(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"name": self.name, **serialise(self)}

    def spec(self) -> dict[str, Any]:
        """This plugin as a profile would name it, with every option spelt out."""
        return self.model_dump(mode="json")

"""Finding plugins by kind and name."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import isfunction
from pathlib import Path
from types import CodeType
from typing import Any

from pydantic import ValidationError

from mia_eval.contracts.base import Plugin
from mia_eval.contracts.discovery import entries, faults
from mia_eval.support.errors import InputError, some, suggest
from mia_eval.support.files import digest, file_sha256
from mia_eval.support.options import Options, explain

_LIBRARIES = ("mia_eval", "pydantic", "builtins", "abc", "typing")


def chooser[P: Plugin](base: type[P]) -> Callable[[object], P | None]:
    """A validator that turns a name, or `{name: ..., option: ...}`, into a plugin of this kind."""

    def choose(choice: object) -> P | None:
        if choice is None or isinstance(choice, base):
            return choice
        options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
        name = options.pop("name", None)
        if name is None:
            raise ValueError(f"the {base.kind}'s name is missing. Write {{name: ..., option: ...}}.")
        known = [entry for entry in entries() if issubclass(entry.plugin, base)]
        named = [entry for entry in known if entry.plugin.name == name]
        if not named:
            names = [entry.plugin.name for entry in known]
            aside = f" These packages have faults: {some(faults())}." if faults() else ""
            raise ValueError(f"there is no {base.kind} named '{name}' for this place. {suggest(name, names)}{aside}")
        if len(named) > 1:
            raise ValueError(f"both {named[0].package} and {named[1].package} provide '{name}'. Uninstall one.")
        plugin = named[0].plugin.model_validate(options)
        assert isinstance(plugin, base)
        return plugin

    return choose


def create[P: Plugin](base: type[P], choice: str | Mapping[str, Any], where: str) -> P:
    try:
        plugin = chooser(base)(choice)
    except ValidationError as error:
        raise explain(error, f"{where}: {choice if isinstance(choice, str) else choice['name']}") from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    assert plugin is not None
    return plugin


def source_sha256(*objects: object) -> str:
    """A hash of the engine's source, and of the packages that these objects and the plugins in them come from.

    A version number does not change while an author edits.
    """
    packages, methods = _sources(objects)
    return digest([_package_sha256(package) for package in sorted(packages)], methods)


def package_hashes(*objects: object) -> dict[str, str]:
    """The same by package, for those that this process has imported. A script's classes travel with their code."""
    return {name: _package_sha256(name) for name in _sources(objects)[0] if name in sys.modules and name != "__main__"}


def _sources(objects: Sequence[object]) -> tuple[set[str], list[object]]:
    packages = {"mia_eval"}
    pending, methods = list(objects), list[object]()
    while pending:
        item = pending.pop()
        own = [kind for kind in type(item).__mro__ if kind.__module__.partition(".")[0] not in _LIBRARIES]
        packages.update(kind.__module__.partition(".")[0] for kind in own)
        # A class from a notebook has no file.
        methods += [_bytecode(one.__code__) for kind in own for one in vars(kind).values() if isfunction(one)]
        if isinstance(item, Options):
            pending += [value for value in vars(item).values() if isinstance(value, Plugin)]
    return packages, methods


def _bytecode(code: CodeType) -> list[object]:
    constants = [
        _bytecode(one)
        if isinstance(one, CodeType)
        else sorted(map(repr, one))
        if isinstance(one, frozenset)
        else repr(one)
        for one in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


@cache
def _package_sha256(name: str) -> str:
    module = sys.modules.get(name)
    files = [file for folder in getattr(module, "__path__", []) for file in sorted(Path(folder).rglob("*.py"))]
    if not files and (file := getattr(module, "__file__", None)):
        files = [Path(file)]
    return digest([file_sha256(file) for file in files if file.is_file()])

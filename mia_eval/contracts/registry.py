"""Finding plugins by kind and name."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import pluggy
from pydantic import ValidationError

from mia_eval.contracts import hookspecs
from mia_eval.contracts.base import Plugin
from mia_eval.support.console import note
from mia_eval.support.errors import InputError, gist, suggest
from mia_eval.support.files import digest, file_sha256
from mia_eval.support.options import explain

P = TypeVar("P", bound=Plugin)


@dataclass(frozen=True)
class Entry:
    plugin: type[Plugin]
    package: str
    version: str


@cache
def manager() -> pluggy.PluginManager:
    """The plugin manager. A program may `register` plugins of its own with it, without packaging them."""
    plugins = pluggy.PluginManager("mia_eval")
    plugins.add_hookspecs(hookspecs)
    for point in entry_points(group="mia_eval"):
        try:
            plugins.load_setuptools_entrypoints("mia_eval", point.name)
        except Exception as error:  # one broken package must not take the others down
            note(f"warning: the plugin package '{point.name}' did not load: {gist(error)}", style="yellow")
    return plugins


def entries() -> list[Entry]:
    distributions = dict(manager().list_plugin_distinfo())
    found = []
    for implementation in manager().hook.mia_eval_plugins.get_hookimpls():
        source = distributions.get(implementation.plugin)
        package, version = (source.project_name, source.version) if source else (implementation.plugin_name, "")
        classes: Any = implementation.function()
        found += [Entry(plugin, package, version) for plugin in classes]
    return sorted(found, key=lambda entry: (entry.plugin.kind, entry.plugin.name))


def chooser(base: type[P]) -> Callable[[object], P | None]:
    """A validator that turns a name, or `{name: ..., option: ...}`, into a plugin of this kind."""

    def choose(choice: object) -> P | None:
        if choice is None or isinstance(choice, base):
            return choice
        options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
        name = options.pop("name", None)
        known = [entry for entry in entries() if issubclass(entry.plugin, base)]
        named = [entry for entry in known if entry.plugin.name == name]
        if not named:
            names = [entry.plugin.name for entry in known]
            raise ValueError(f"there is no {base.kind} named '{name}' for this place. {suggest(name, names)}")
        if len(named) > 1:
            raise ValueError(f"both {named[0].package} and {named[1].package} provide '{name}'. Uninstall one.")
        plugin = named[0].plugin.model_validate(options)
        assert isinstance(plugin, base)
        return plugin

    return choose


def create(base: type[P], choice: str | Mapping[str, Any], where: str) -> P:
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
    packages = {"mia_eval"}
    pending = list(objects)
    while pending:
        item = pending.pop()
        packages.add(type(item).__module__.partition(".")[0])
        if isinstance(item, Plugin):
            pending += [value for value in vars(item).values() if isinstance(value, Plugin)]
    return digest([_package_sha256(package) for package in sorted(packages)])


@cache
def _package_sha256(name: str) -> str:
    module = sys.modules[name]
    files = [file for folder in getattr(module, "__path__", []) for file in sorted(Path(folder).rglob("*.py"))]
    if not files and (file := getattr(module, "__file__", None)):
        files = [Path(file)]
    return digest([file_sha256(file) for file in files if file.is_file()])

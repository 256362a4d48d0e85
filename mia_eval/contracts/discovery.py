"""Loading plugin packages. One that is broken, out of date or clashes is named and set aside, and the rest work."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points, version
from typing import Any

import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mia_eval.contracts import hookspecs
from mia_eval.contracts.base import Plugin
from mia_eval.support.console import note
from mia_eval.support.errors import gist

OURS = "mia-eval"

_installed: dict[str, tuple[str, str]] = {}  # from a name in the manager to a package and its version
_faults: dict[str, list[str]] = {}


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
        package, release = (point.dist.name, point.dist.version) if point.dist else (point.name, "")
        try:
            if wanted := _unmet(point):
                _set_aside(package, f"it needs mia-eval{wanted}, and this is {version(OURS)}. Upgrade the older one")
            elif not plugins.is_registered(module := point.load()):
                _installed[f"{package}:{point.name}"] = package, release
                plugins.register(module, f"{package}:{point.name}")
                if "mia_eval_plugins" not in [hook.name for hook in plugins.get_hookcallers(module) or ()]:
                    _set_aside(package, "it has no hook mia_eval_plugins(), and so may be out of date")
        except (Exception, SystemExit) as error:  # a stranger's code is running
            _set_aside(package, f"it did not load ({type(error).__name__}: {gist(error)}). Upgrade or uninstall it")
    return plugins


def _unmet(point: EntryPoint) -> str | None:
    for wanted in map(Requirement, (point.dist and point.dist.requires) or ()):
        if canonicalize_name(wanted.name) == OURS and not wanted.specifier.contains(version(OURS), prereleases=True):
            return str(wanted.specifier)
    return None


def _set_aside(package: str, why: str) -> None:
    if why not in _faults.setdefault(package, []):
        _faults[package].append(why)
        note(f"warning: plugin package '{package}': {why}.", style="yellow")


def faults() -> dict[str, list[str]]:
    """Why each package, or a plugin in it, was set aside."""
    entries()
    return _faults


def entries() -> list[Entry]:
    found = list(_offered())
    ours = {(entry.plugin.kind, entry.plugin.name) for entry in found if entry.package == OURS}
    usable = []
    for entry in dict.fromkeys(found):
        if entry.package != OURS and (entry.plugin.kind, entry.plugin.name) in ours:
            _set_aside(entry.package, f"its {entry.plugin.kind} '{entry.plugin.name}' has a built-in's name. Rename it")
        else:
            usable.append(entry)
    return sorted(usable, key=lambda entry: (entry.plugin.kind, entry.plugin.name))


def _offered() -> Iterator[Entry]:
    for hook in manager().hook.mia_eval_plugins.get_hookimpls():
        package, release = _installed.get(hook.plugin_name, (hook.plugin_name, ""))
        try:
            classes: list[Any] = list(hook.function())  # type: ignore[call-overload]
        except (Exception, SystemExit) as error:  # a stranger's code is running
            _set_aside(package, f"its mia_eval_plugins() failed ({type(error).__name__}: {gist(error)})")
            continue
        for plugin in classes:
            if flaw := _flaw(plugin):
                _set_aside(package, f"{getattr(plugin, '__name__', type(plugin).__name__)} {flaw}")
            else:
                yield Entry(plugin, package, release)


def _flaw(plugin: Any) -> str | None:
    if not (isinstance(plugin, type) and issubclass(plugin, Plugin) and hasattr(plugin, "kind")):
        return "is not a subclass of one of the bases in mia_eval.sdk"
    if not (isinstance(name := getattr(plugin, "name", None), str) and re.fullmatch(r"[\w+-]+", name)):
        return "needs a `name` of letters, digits and hyphens"
    if inspect.isabstract(plugin):
        return f"lacks {', '.join(sorted(plugin.__abstractmethods__))}(), and so may be out of date"
    return "does not declare its `access`" if plugin.kind == "attack" and not hasattr(plugin, "access") else None

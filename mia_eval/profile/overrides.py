"""`--set KEY=VALUE`: changing one key of a document by its dotted path."""

import os
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from mia_eval.profile.text import parse_yaml
from mia_eval.support.errors import InputError, suggest

Overrides = Mapping[str, Any] | Iterable[str]


def parse_overrides(overrides: Overrides) -> list[tuple[str, Any]]:
    """Accept `{"a.b": 1}` as well as the command line's `["a.b=1"]`."""
    if isinstance(overrides, Mapping):
        return [
            (key, os.fspath(value) if isinstance(value, os.PathLike) else value) for key, value in overrides.items()
        ]
    parsed = []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, _, value = override.partition("=")
        if not key.strip() or not value.strip():
            raise InputError(
                f"--set {override} is not of the form KEY=VALUE.",
                "For example: --set inversion.classes=20, or --set reconstruction=null to switch a section off.",
            )
        parsed.append((key.strip(), parse_yaml(value, f"--set {key}")))
    return parsed


def apply_overrides(document: Any, overrides: Iterable[tuple[str, Any]]) -> Any:
    for key, value in overrides:
        document = _with(document, key.split("."), value, key)
    return document


def _with(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return deepcopy(value)
    step, *rest = path
    if isinstance(node, list):
        names = [str(item.get("name") if isinstance(item, dict) else item) for item in node]
        if step in names:
            chosen = [index for index, name in enumerate(names) if name == step]
        elif step.isdecimal() and int(step) < len(node):
            chosen = [int(step)]
        else:
            raise InputError(
                f"--set {key}: that list has no entry '{step}'.",
                f"Name an entry, or give its position from 0. {suggest(step, names)}",
            )
        return [_with(item, rest, value, key) if index in chosen else item for index, item in enumerate(node)]
    if isinstance(node, str):  # a plugin's bare name, about to get an option
        node = {"name": node}
    if not isinstance(node, dict | None):
        raise InputError(f"--set {key}: '{step}' is inside {node!r}, which has no keys.", "Shorten the key.")
    node = node or {}
    if node.get("name") == step:  # one plugin is addressed as it would be in a list
        return _with(node, rest, value, key)
    return {**node, step: _with(node.get(step), rest, value, key)}


def differences(before: Any, after: Any, path: str = "") -> list[str]:
    """Describe how two documents differ, by dotted path."""
    if isinstance(before, list) and isinstance(after, list):
        named = [{item.get("name"): item for item in items if isinstance(item, dict)} for items in (before, after)]
        if list(named[0]) == list(named[1]) and len(named[0]) == len(before) == len(after):
            before, after = named
    if isinstance(before, dict) and isinstance(after, dict) and before.get("name") == after.get("name"):
        keys = dict.fromkeys([*before, *after])
        return [line for key in keys for line in differences(before.get(key), after.get(key), f"{path}{key}.")]
    return [] if before == after else [f"{path[:-1]}: {_brief(before)} → {_brief(after)}"]


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, dict):
        options = ", ".join(f"{key} {_brief(item)}" for key, item in value.items() if key != "name")
        return f"{value.get('name', '')} ({options})".strip() if options else str(value.get("name", "on"))
    return "unset" if value is None else str(value)

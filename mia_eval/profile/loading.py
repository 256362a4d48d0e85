"""From a profile's name or file to a validated profile."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path
from typing import Any

from mia_eval.profile.overrides import Overrides, apply_overrides, parse_overrides
from mia_eval.profile.schema import Profile
from mia_eval.profile.text import LARGEST_PROFILE, parse_yaml
from mia_eval.support.errors import InputError, some, suggest
from mia_eval.support.files import StrPath, package_folder

DEFAULT_PROFILE = "faces-quick"
_PATH_KEYS = ("weights", "critic", "init", "class_names", "lpips", "niqe", "head_file", "images")


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("mia_eval_profiles"))).glob("*.yaml"))}


def named_profiles() -> dict[str, list[Path]]:
    """Ours, and then those in each plugin package's folder `profiles`, which are found without importing it."""
    found = {name: [path] for name, path in shipped_profiles().items()}
    packages = {re.split(r"[.:]", point.value)[0] for point in entry_points(group="mia_eval")}
    for folder in filter(None, map(package_folder, sorted(filter(str.isidentifier, packages)))):
        for path in sorted(folder.glob("profiles/*.yaml")):
            found.setdefault(path.stem, []).append(path)
    return found


@dataclass(frozen=True)
class ProfileSource:
    """A profile's files, from its furthest ancestor down, and the user's overrides."""

    name: str
    layers: list[tuple[Path, dict[str, Any]]]
    overrides: list[tuple[str, Any]]

    @classmethod
    def read(cls, profile: StrPath, overrides: Overrides = ()) -> ProfileSource:
        layers: list[tuple[Path, dict[str, Any]]] = []
        wanted: Any = str(profile)
        while wanted is not None:
            path = _locate(str(wanted), layers[0][0] if layers else None)
            if any(path.samefile(seen) for seen, _ in layers):
                raise InputError(f"{path} extends itself.", "Remove one `extends` from the chain.")
            document = _read(path)
            wanted = document.pop("extends", None)
            layers.insert(0, (path, document))
        return cls(layers[-1][0].stem, layers, parse_overrides(overrides))

    def resolve(self, *, on_cpu: bool = False) -> Profile:
        """Each file's `on_cpu` follows that file, so a descendant's own values and `--set` always win."""
        document: dict[str, Any] = {}
        for _, layer in self.layers:
            document = _merge(document, {key: value for key, value in layer.items() if key != "on_cpu"})
            if on_cpu:
                document = apply_overrides(document, layer.get("on_cpu", {}).items())
        return Profile.parse(apply_overrides(document, self.overrides), f"profile {self.name}")

    def for_audit(self, *, on_cpu: bool = False, trust: bool) -> Profile:
        """As `resolve`, but a factory is code. The user may name one, and a file only if it is trusted."""
        profile = self.resolve(on_cpu=on_cpu)
        typed = [pair for key, value in self.overrides for pair in leaves(value, key.split("."))]
        for holder in _with_factory(profile.model_dump()):
            wanted = leaves({key: holder.get(key) or {} for key in ("factory", "arguments")}, [])
            if not trust and not all(
                any(own[-len(path) :] == path and given == value for own, given in typed) for path, value in wanted
            ):
                raise InputError(
                    f"The profile {self.name} names a factory or its arguments: {holder['factory']} would run as code.",
                    "If you trust that file as you would a program, add --trust-model.",
                )
        return profile

    def shipped_ancestor(self) -> ProfileSource | None:
        """The nearest shipped profile that this one departs from."""
        shipped = shipped_profiles()
        name = next((path.stem for path, _ in reversed(self.layers) if shipped.get(path.stem) == path), None)
        return ProfileSource.read(name) if name else None


def _with_factory(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and node.get("factory"):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _with_factory(child)


def leaves(node: Any, path: list[str]) -> Iterator[tuple[list[str], Any]]:
    """Each plain value, with the keys that lead to it."""
    if isinstance(node, dict):
        yield from (leaf for key, child in node.items() for leaf in leaves(child, [*path, key]))
    elif isinstance(node, list):
        yield from (leaf for child in node for leaf in leaves(child, path))
    else:
        yield path, node


def _locate(wanted: str, child: Path | None) -> Path:
    if wanted in (shipped := shipped_profiles()):  # no plugin can take the place of one of these
        return shipped[wanted]
    named = named_profiles()
    if len(paths := named.get(wanted, [])) > 1:
        raise InputError(f"Several plugins have a profile named '{wanted}'.", f"Give one's path: {some(paths)}")
    if paths:
        return paths[0]
    path = (child.parent if child else Path()) / Path(wanted).expanduser()
    if not path.is_file():
        asker = f", which {child} extends," if child else ""
        raise InputError(f"'{wanted}'{asker} is neither a profile's name nor a file.", suggest(wanted, named))
    return path


def read_document(path: Path, example: str) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_PROFILE:
        raise InputError(f"{path} is larger than a profile or a sweep may be (1 MB).", "Give a YAML file.")
    document = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no keys and values.", example)
    return _anchored(document, path.parent)


def _read(path: Path) -> dict[str, Any]:
    document = read_document(path, f"A profile can start with: extends: {DEFAULT_PROFILE}")
    budget = document.get("on_cpu", {})
    if not isinstance(budget, dict) or not all(isinstance(key, str) for key in budget):
        raise InputError(f"{path}: on_cpu must map dotted keys to values.", "For example: inversion.classes: 10")
    return document


def _anchored(node: Any, folder: Path, key: object = None) -> Any:
    """A file that a profile names is looked for beside the profile first."""
    if isinstance(node, dict):
        return {name: _anchored(value, folder, str(name).rpartition(".")[2]) for name, value in node.items()}
    if isinstance(node, list):
        return [_anchored(item, folder) for item in node]
    if key == "factory" and isinstance(node, str) and (folder / node.rpartition(":")[0]).is_file():
        return str(folder.resolve() / node)
    if (
        key in _PATH_KEYS
        and isinstance(node, str)
        and node != "public"
        and ((folder / node).is_file() or (key in ("images", "weights", "init") and (folder / node).is_dir()))
    ):
        return str((folder / node).resolve())
    return node


def _merge(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    if change.get("name", base.get("name")) != base.get("name"):  # another plugin has other options
        return change
    return {**base, **{key: _merge(base.get(key), value) for key, value in change.items()}}

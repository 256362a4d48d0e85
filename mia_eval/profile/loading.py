"""From a profile's name or file to a validated profile."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from mia_eval.profile.overrides import Overrides, apply_overrides, parse_overrides
from mia_eval.profile.schema import Profile
from mia_eval.profile.text import LARGEST_PROFILE, parse_yaml
from mia_eval.support.errors import InputError, suggest
from mia_eval.support.files import StrPath

DEFAULT_PROFILE = "faces-quick"
_PATH_KEYS = ("weights", "class_names", "lpips")


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("mia_eval_profiles"))).glob("*.yaml"))}


@dataclass(frozen=True)
class ProfileSource:
    """A profile's files, from its furthest ancestor down, and the user's overrides."""

    name: str
    layers: list[tuple[Path, dict[str, Any]]]
    overrides: list[tuple[str, Any]]

    @classmethod
    def read(cls, profile: StrPath, overrides: Overrides = ()) -> "ProfileSource":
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

    def shipped_ancestor(self) -> "ProfileSource | None":
        """The nearest shipped profile that this one departs from."""
        shipped = shipped_profiles()
        name = next((path.stem for path, _ in reversed(self.layers) if shipped.get(path.stem) == path), None)
        return ProfileSource.read(name) if name else None


def _locate(wanted: str, child: Path | None) -> Path:
    shipped = shipped_profiles()
    if wanted in shipped:
        return shipped[wanted]
    path = (child.parent if child else Path()) / Path(wanted).expanduser()
    if not path.is_file():
        asker = f", which {child} extends," if child else ""
        raise InputError(f"'{wanted}'{asker} is neither a profile's name nor a file.", suggest(wanted, shipped))
    return path


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_PROFILE:
        raise InputError(f"{path} is larger than a profile may be (1 MB).", "Give --profile a YAML file.")
    document = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no keys and values.", f"A profile can start with: extends: {DEFAULT_PROFILE}")
    budget = document.get("on_cpu", {})
    if not isinstance(budget, dict) or not all(isinstance(key, str) for key in budget):
        raise InputError(f"{path}: on_cpu must map dotted keys to values.", "For example: inversion.classes: 10")
    return _anchored(document, path.parent)


def _anchored(node: Any, folder: Path, key: object = None) -> Any:
    """A file that a profile names is looked for beside the profile first."""
    if isinstance(node, dict):
        return {name: _anchored(value, folder, name) for name, value in node.items()}
    if isinstance(node, list):
        return [_anchored(item, folder) for item in node]
    if key in _PATH_KEYS and isinstance(node, str) and (folder / node).is_file():
        return str((folder / node).resolve())
    return node


def _merge(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    if change.get("name", base.get("name")) != base.get("name"):  # another plugin has other options
        return change
    return {**base, **{key: _merge(base.get(key), value) for key, value in change.items()}}

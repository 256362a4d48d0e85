"""`mia-eval plugins new`: an installable package with one attack, a profile that runs it, and a passing test."""

import keyword
import re
import sys
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from mia_eval.contracts.discovery import entries
from mia_eval.profile.loading import named_profiles
from mia_eval.support.errors import InputError
from mia_eval.support.files import new_file

_FILES = {
    "pyproject.toml": "pyproject.toml.jinja",
    "{module}/__init__.py": "plugin.py.jinja",
    "{module}/profiles/{name}.yaml": "profile.yaml.jinja",
    "tests/test_{module}.py": "test.py.jinja",
}


def new_package(name: str, parent: Path) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name) or len(name) > 64:
        raise InputError(f"'{name}' cannot name a plugin.", "Use lower-case letters, digits and hyphens: my-attack")
    module, folder = name.replace("-", "_"), parent / name
    if folder.exists():
        raise InputError(f"{folder} already exists.", "Choose another name, or remove it first.")
    taken = {*named_profiles(), *sys.stdlib_module_names, *keyword.kwlist, *(one.plugin.name for one in entries())}
    if name in taken or module in taken or find_spec(module):
        raise InputError(f"'{name}' is already the name of a plugin, a profile or a module.", "Choose another.")
    values = {
        "name": name,
        "module": module,
        "title": module.title().replace("_", "") + "Search",
        "version": version("mia-eval"),
    }
    environment = Environment(undefined=StrictUndefined, keep_trailing_newline=True)
    for place, template in _FILES.items():
        source = files(__package__).joinpath(template).read_text(encoding="utf-8")
        new_file(folder / place.format(**values)).write_text(environment.from_string(source).render(values), "utf-8")
    return folder

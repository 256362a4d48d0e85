"""YAML as people type it."""

import re
from typing import Any

import yaml

from mia_eval.support.errors import InputError

LARGEST_PROFILE = 1 << 20
_MOST_VALUES = 200_000
_DEEPEST = 32


class _Loader(yaml.SafeLoader):
    """Safe YAML without the readings of version 1.1 that silently change a value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = (
                    f"the key '{key.value}' is given twice" if isinstance(key.value, str) else "a key must be a word"
                )
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def number_or_text(self, node: yaml.ScalarNode) -> int | str:
        """`010` is not eight and `1:30` is not ninety. Left as text, each is read as its option requires."""
        return int(node.value.replace("_", "")) if re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number_or_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return _unshared(yaml.load(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "'\\t'" in str(error.problem)
        cure = "Indent with spaces, not tabs." if tabs else "Check the indentation, quotes and brackets there."
        if b"\xc2\xa0" in (text if isinstance(text, bytes) else text.encode(errors="replace")):
            cure = f"It holds a no-break space, as text pasted from a page may. Type a plain space there. {cure}"
        raise InputError(f"{where}{line}: {error.problem}.", cure) from None
    except yaml.YAMLError:
        raise InputError(f"{where} is not UTF-8 text.", "Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(
            f"{where} is nested more than {_DEEPEST} deep, or expands to more than {_MOST_VALUES:,} values.",
            "Write it out without YAML aliases.",
        ) from None
    except (ValueError, LookupError) as error:
        raise InputError(f"{where} has a value that does not fit its tag: {error}.", "Remove the tag.") from None


def _unshared(document: Any) -> Any:
    """Copy aliased parts, so that an override changes one place. Aliases can also expand without end."""
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > _DEEPEST or count > _MOST_VALUES:
            raise RecursionError
        if isinstance(value, dict):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    return copy(document, 0)


def dump_yaml(document: Any) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)

"""Write docs/reference.md from the commands and the plugins themselves: python -m tools.reference"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from mia_eval.cli import app
from mia_eval.contracts.discovery import OURS, entries

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"


def _table(rows: list[tuple[str, str, str]]) -> Iterator[str]:
    if rows:
        yield from ("| Option | Default | Meaning |", "|---|---|---|")
        for name, default, meaning in rows:
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{name}`", default, meaning)) + " |"
        yield ""


def _commands(command: Any, words: str) -> Iterator[str]:
    if below := getattr(command, "commands", None):
        for name, child in below.items():
            yield from _commands(child, f"{words} {name}")
        return
    yield from (f"### `{words}`", "", command.help, "")
    rows = []
    for one in command.params:
        name = " ".join(filter(None, [one.opts[0] if one.param_type_name == "option" else "", one.metavar]))
        default = "needed" if one.required else "" if one.default in (None, False) else f"`{one.default}`"
        rows.append((name, default, one.help or ""))
    yield from _table(rows)


def reference() -> str:
    lines = [
        "# Reference",
        "",
        "Written by `python -m tools.reference`. A profile's keys are in [profiles](profiles.md#keys).",
    ]
    lines += ["", "## Commands", "", *_commands(get_command(app), "mia-eval"), "## Plugins", ""]
    for plugin in (entry.plugin for entry in entries() if entry.package == OURS):
        needs = f" Needs: {', '.join(sorted(access))}." if (access := getattr(plugin, "access", None)) else ""
        lines += [
            f"### {plugin.kind.capitalize()} `{plugin.name}`",
            "",
            inspect.cleandoc(plugin.__doc__ or "") + needs,
            "",
        ]
        lines += _table([(name, f"`{default}`", meaning) for name, default, meaning in plugin.described_options()])
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")

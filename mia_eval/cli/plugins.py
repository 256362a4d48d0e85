import inspect
import json as json_format
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import mia_eval
from mia_eval.cli import arguments
from mia_eval.contracts.discovery import entries
from mia_eval.support.console import say
from mia_eval.support.errors import InputError, suggest

app = Typer(help="List, check and start attacks, priors, smoothers, defenses and judges.")


@app.command("list")
def list_plugins(json: arguments.Json = False) -> None:
    """List every plugin."""
    if json:
        rows = [{"kind": entry.plugin.kind, "name": entry.plugin.name, "package": entry.package} for entry in entries()]
        say(json_format.dumps(rows, indent=1))
        return
    for entry in entries():
        summary = inspect.cleandoc(entry.plugin.__doc__ or "").partition("\n")[0]
        say(f"{entry.plugin.kind:10}{entry.plugin.name:19} {entry.package:11} {summary}")


@app.command()
def show(name: Annotated[str, Argument(metavar="NAME", help="As `plugins list` gives it.")]) -> None:
    """Describe a plugin and its options."""
    named = [entry for entry in entries() if entry.plugin.name == name]
    if not named:
        raise InputError(
            f"There is no plugin named '{name}'.", suggest(name, [entry.plugin.name for entry in entries()])
        )
    for entry in named:
        plugin = entry.plugin
        say(f"{name}: {plugin.kind} from {entry.package} {entry.version}\n", style="bold")
        say(inspect.cleandoc(plugin.__doc__ or ""))
        if access := getattr(plugin, "access", None):
            say(f"\nNeeds: {', '.join(sorted(access))}")
        say("\nOptions:" if plugin.model_fields else "\nIt has no options.")
        for option, default, meaning in plugin.described_options():
            say(f"  {option} = {default}\n      {meaning}".rstrip())


@app.command()
def check(package: Annotated[str, Argument(metavar="PACKAGE", help="An installed package's name.")]) -> None:
    """Run the conformance suite on a package's plugins. Exits with 1 if one fails."""
    results = mia_eval.check_plugins(package)
    for result in results:
        say(f"{result.status:9}{result.plugin:30} {result.detail}".rstrip())
    if any(result.status == "failed" for result in results):
        raise Exit(1)


@app.command()
def new(
    name: Annotated[str, Argument(metavar="NAME", help="The name of the attack, its package and its profile.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the folder NAME goes.")] = Path(),
) -> None:
    """Write an installable package with an attack, a profile and a test."""
    from mia_eval.plugin_kit.scaffold import new_package

    folder = new_package(name, out)
    say(f"Wrote {folder}. Install it, and audit with its profile:")
    say(f"  pip install --editable {shlex.quote(str(folder.resolve()))}")
    say(f"  mia-eval audit MODEL --private DIR --profile {name}")

import inspect
import json as json_format
from typing import Annotated

from pydantic_core import to_json
from typer import Argument, Typer

from mia_eval.cli import arguments
from mia_eval.contracts.registry import entries
from mia_eval.support.console import say
from mia_eval.support.errors import InputError, suggest

app = Typer(help="Look at the installed attacks, priors, smoothers, defenses and judges.")


@app.command("list")
def list_plugins(json: arguments.Json = False) -> None:
    """List every plugin."""
    if json:
        rows = [{"kind": entry.plugin.kind, "name": entry.plugin.name, "package": entry.package} for entry in entries()]
        say(json_format.dumps(rows, indent=1))
        return
    for entry in entries():
        summary = inspect.cleandoc(entry.plugin.__doc__ or "").partition("\n")[0]
        say(f"{entry.plugin.kind:10}{entry.plugin.name:20}{entry.package:12}{summary}")


@app.command()
def show(name: Annotated[str, Argument(metavar="NAME")]) -> None:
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
        for option, field in plugin.model_fields.items():
            default = (
                "(needed)" if field.is_required() else to_json(field.get_default(call_default_factory=True)).decode()
            )
            say(f"  {option} = {default}\n      {field.description or ''}".rstrip())

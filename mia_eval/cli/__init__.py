"""The command line. A command imports the engine only when it runs, so that help and mistakes come back at once."""

import io
import sys
import traceback

import typer

from mia_eval.cli import audit, choose, demo, fetch, inspect, plugins, prior, profiles, report, train
from mia_eval.support.console import note
from mia_eval.support.errors import InputError
from mia_eval.support.files import is_disk_full

app = typer.Typer(
    help="Audit what can be rebuilt from an image model. For models that you own, or are asked to assess.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    audit.audit,
    inspect.inspect,
    report.report,
    fetch.fetch,
    train.train,
    choose.sweep,
    choose.compare,
    demo.demo,
):
    app.command()(command)
for name, group in (("prior", prior), ("profiles", profiles), ("plugins", plugins)):
    app.add_typer(group.app, name=name, no_args_is_help=True)


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when finished, 1 when `--fail-on` is met, 2 when the input is wrong and 3 when the run failed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error already is
    try:
        app(arguments, prog_name="mia-eval")
    except InputError as error:
        note(f"error: {error}", style="red")
        sys.exit(2)
    except PermissionError as error:
        note(f"error: {error.filename} cannot be opened.\n  Check its permissions.", style="red")
        sys.exit(2)
    except Exception as error:
        note("error: the disk is full." if is_disk_full(error) else f"{traceback.format_exc()}\nerror: the run failed.")
        note("  An audit's finished work is kept, and the same command resumes it.")
        sys.exit(3)

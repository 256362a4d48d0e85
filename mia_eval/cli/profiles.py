from typing import Annotated

from typer import Argument, Typer

from mia_eval.profile.loading import ProfileSource, named_profiles
from mia_eval.profile.overrides import differences
from mia_eval.profile.text import dump_yaml
from mia_eval.support.console import note, say
from mia_eval.support.errors import InputError

app = Typer(help="Look at audit profiles.")


@app.command("list")
def list_profiles() -> None:
    """List the profiles that mia-eval and its plugins ship."""
    for name in named_profiles():
        try:
            say(f"{name:16} {ProfileSource.read(name).resolve().description}")
        except InputError as error:
            note(f"warning: the profile {name} cannot be used: {error.cause}", style="yellow")


@app.command()
def show(name: Annotated[str, Argument(metavar="NAME|FILE", help="A profile's name or file.")]) -> None:
    """Print a profile with all that it inherits, as YAML that can be saved and edited."""
    source = ProfileSource.read(name)
    full, small = (source.resolve(on_cpu=on_cpu).model_dump(mode="json") for on_cpu in (False, True))
    say(dump_yaml(full).rstrip())
    if changes := differences(full, small):
        say(
            "\n".join(
                ["# On a CPU the original scales down, which this copy does not:", *(f"#   {line}" for line in changes)]
            )
        )

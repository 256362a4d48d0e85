"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A file of weights, a Hugging Face folder or a hub name.")]
Profile = Annotated[str, Option(metavar="NAME|FILE", help="What to test, and how hard.")]
Private = Annotated[
    Path | None, Option(metavar="DIR", help="The training images, one folder a class. A folder, a zip or a label list.")
]
Holdout = Annotated[
    Path | None, Option(metavar="DIR", help="Other images of the same classes, which the model never saw.")
]
Public = Annotated[Path | None, Option(metavar="DIR", help="Images of the same kind, of other people.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one key. The value is YAML.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, mps or cuda:N. By default the fastest present.")]
Trust = Annotated[bool, Option("--trust-model", help="Let the model file, or a factory in the profile, run code.")]
Offline = Annotated[bool, Option("--offline", help="Download nothing.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run the attacks on a Ray cluster, or on `local` GPUs.")]

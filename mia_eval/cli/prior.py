from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import mia_eval
from mia_eval.cli import arguments
from mia_eval.support.console import say

app = Typer(help="Make priors.")


@app.command()
def fit(
    public: Annotated[Path, Argument(metavar="PUBLIC", help="Public images: a folder or a zip.")],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")],
    kind: Annotated[str, Option(metavar="NAME", help="The prior's plugin.")] = "linear",
    size: Annotated[int, Option(metavar="N", help="Its size in pixels.")] = 64,
    overrides: arguments.Set = None,
    device: arguments.Device = None,
) -> None:
    """Fit a prior to public images."""
    for name, value in mia_eval.fit_prior(
        public, out, kind=kind, size=size, set=overrides or (), device=device
    ).items():
        say(f"{name}: {value}")
    say(f"Saved {out}. To audit with it: --set 'prior={{name: {kind}, weights: {out}}}'")

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import mia_eval
from mia_eval.choosing.comparison import Comparison
from mia_eval.cli import arguments
from mia_eval.support.console import say


def sweep(
    file: Annotated[Path, Argument(metavar="FILE", help="YAML that names the images, defenses, attacks and seeds.")],
    out: Annotated[Path, Option(metavar="DIR", help="The sweep's folder.")],
    device: arguments.Device = None,
    trust_model: arguments.Trust = False,
    offline: arguments.Offline = False,
    ray: arguments.Ray = None,
) -> None:
    """Train, audit and compare a grid of defenses. The same command again resumes."""
    from mia_eval.choosing.sweep_file import SweepFile

    SweepFile.read(file, trust=trust_model)  # a mistake here shows before torch is imported
    _summarise(found := mia_eval.sweep(file, out, device=device, trust_model=trust_model, offline=offline, ray=ray))
    if found.left_out:
        raise Exit(3)


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Finished audits, the undefended model's first.")],
    out: Annotated[Path, Option(metavar="DIR", help="The comparison's folder.")],
    most_loss: Annotated[float, Option(metavar="POINTS", help="The accuracy that a recommendation may cost.")] = 5.0,
) -> None:
    """Weigh privacy against accuracy, across finished runs."""
    _summarise(mia_eval.compare(runs, out, most_loss=most_loss))


def _summarise(comparison: Comparison) -> None:
    for risk in comparison.risks:
        say(f"{f'At {risk.split}' if risk.split else 'Inversion'}: {risk.advice[0]}", style="bold")
        for line in risk.advice[1:]:
            say(f"  {line}")
    for line in comparison.left_out:
        say(line)
    say(f"Report: {comparison.folder / 'comparison.html'}")

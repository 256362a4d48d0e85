from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mia_eval
from mia_eval.measure.grades import HEADINGS
from mia_eval.report.findings import Report
from mia_eval.support.console import say


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished audit's folder.")],
    redact: Annotated[
        bool, Option("--redact", help="Write a copy with no image of anyone, class name or path.")
    ] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder. By default RUN, or RUN-redacted.")] = None,
) -> None:
    """Render a finished run again."""
    summarise(mia_eval.render(run, redact=redact, out=out))


def summarise(findings: Report) -> None:
    first, *others = findings.verdict.reasons
    say(f"{HEADINGS[findings.verdict.grade]}. {first}", style="bold")
    for reason in others:
        say(f"  {reason}")
    for step in findings.verdict.next_steps:
        say(f"  Next: {step}")
    for split in findings.reconstruction.splits if findings.reconstruction else ():
        likeness = max((attack.ssim for attack in split.attacks), default=float("nan"))
        counted = "deployed" if split.deployed else "not deployed, so not counted"
        say(f"Inputs rebuilt from {split.split}: {split.grade}, SSIM {likeness:.2f} ({counted})")
    if findings.reconstruction and (unbroken := findings.reconstruction.shallowest_unbroken):
        say(f"The shallowest cut that these attacks did not break: {unbroken}")
    say(f"Report: {findings.folder / 'report.html'}")

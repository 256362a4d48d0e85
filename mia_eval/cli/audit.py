from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

import mia_eval
from mia_eval.cli import arguments
from mia_eval.cli.report import summarise
from mia_eval.profile.loading import DEFAULT_PROFILE, ProfileSource
from mia_eval.support.console import say

if TYPE_CHECKING:
    from mia_eval.engine.estimate import Estimate


class Limit(StrEnum):
    low = "low"
    inconclusive = "inconclusive"
    moderate = "moderate"
    high = "high"


def audit(
    model: arguments.Model,
    profile: arguments.Profile = DEFAULT_PROFILE,
    private: arguments.Private = None,
    holdout: arguments.Holdout = None,
    public: arguments.Public = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder. By default runs/MODEL-PROFILE.")] = None,
    overrides: arguments.Set = None,
    fail_on: Annotated[Limit | None, Option(help="Exit with 1 at this grade or above, or if inconclusive.")] = None,
    control: Annotated[str | None, Option(metavar="MODEL", help="A model of the same people, known to leak.")] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Decides the sample and all randomness. By default 0.")
    ] = None,
    device: arguments.Device = None,
    trust_model: arguments.Trust = False,
    offline: arguments.Offline = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan, the downloads, and the time and memory.")
    ] = False,
    ray: arguments.Ray = None,
) -> None:
    """Attack a model, judge the results and write a report. The same command again resumes."""
    ProfileSource.read(profile, overrides or ()).resolve()  # a mistake here shows before torch is imported
    given: dict[str, Any] = {"profile": profile, "private": private, "holdout": holdout, "public": public, "out": out}
    given |= {"set": overrides or (), "control": control, "seed": seed, "device": device}
    given |= {"trust_model": trust_model, "offline": offline, "ray": ray}
    if dry_run:
        _show(mia_eval.estimate(model, **given))
        return
    summarise(report := mia_eval.audit(model, **given))
    if fail_on and report.fails(fail_on.value):
        raise Exit(1)


def _show(estimate: Estimate) -> None:
    say("Plan", style="bold")
    for part, line in estimate.plan.items():
        say(f"  {part:16}{line}")
    say("Downloads", style="bold")
    for download in estimate.downloads or ["None."]:
        say(f"  {download}")
    say(f"Time: about {_duration(sum(estimate.seconds.values()))}, measured by a rehearsal", style="bold")
    for stage, seconds in estimate.seconds.items():
        say(f"  {_duration(seconds):>8}  {stage}")
    if estimate.control_seconds is not None:
        say(f"  {_duration(estimate.control_seconds):>8}  more for the positive control, if all else says low")
    for where, used in (("Memory", estimate.memory), ("GPU memory", estimate.device_memory)):
        if used is not None:
            say(f"{where}: about {used / 1e9:.1f} GB", style="bold")
    for caveat in estimate.caveats:
        say(caveat)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

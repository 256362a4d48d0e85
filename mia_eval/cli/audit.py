from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import mia_eval
from mia_eval.cli import arguments
from mia_eval.cli.report import summarise
from mia_eval.profile.loading import DEFAULT_PROFILE, ProfileSource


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
    control: Annotated[Path | None, Option(metavar="MODEL", help="A model of the same people, known to leak.")] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Decides the sample and all randomness. By default 0.")
    ] = None,
    device: arguments.Device = None,
    trust_model: arguments.Trust = False,
    offline: Annotated[bool, Option("--offline", help="Download nothing.")] = False,
) -> None:
    """Attack a model, judge the results and write a report. The same command again resumes."""
    ProfileSource.read(profile, overrides or ()).resolve()  # a mistake here shows before torch is imported
    report = mia_eval.audit(
        model,
        profile=profile,
        private=private,
        holdout=holdout,
        public=public,
        out=out,
        set=overrides or (),
        control=control,
        seed=seed,
        device=device,
        trust_model=trust_model,
        offline=offline,
    )
    summarise(report)
    if fail_on and report.fails(fail_on.value):
        raise Exit(1)

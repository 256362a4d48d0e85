"""`--dry-run`: the plan, and its cost as measured by rehearsing the audit in a scratch folder."""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mia_eval.engine.audit import carry_out
from mia_eval.engine.log import Log
from mia_eval.engine.plan import Plan, Request
from mia_eval.engine.second_models import TRAINING_THE_CONTROL
from mia_eval.networks.opening import Model
from mia_eval.support.errors import Unavailable
from mia_eval.support.rehearsal import rehearsal


@dataclass(frozen=True)
class Estimate:
    """`seconds` is by stage, and the control's stages run only when all else says `low`. Memory is in bytes."""

    plan: dict[str, str]
    downloads: list[str]
    seconds: dict[str, float]
    control_seconds: float | None
    memory: int | None
    device_memory: int | None
    caveats: list[str]


def estimate(model: Model, **arguments: Any) -> Estimate:
    """Take the arguments of `audit`, and return its plan and its cost. Nothing is downloaded or kept."""
    log, caveats = Log(), []
    log.begin("Reading the model and the images")
    plan = Plan.make(Request(model, **arguments), dry_run=True)
    plan.host.missing.clear()
    try:
        with tempfile.TemporaryDirectory() as folder, rehearsal():
            carry_out(replace(plan, out=Path(folder)), log)
    except Unavailable as error:
        if not plan.host.missing:
            raise
        caveats.append(f"The attacks could not be timed. {error.cause}")
    if plan.host.missing:
        caveats.append("Weights that are not here yet were left out or stood in for. Run mia-eval fetch, then this.")
    if arguments.get("ray"):
        caveats.append("The times are for this machine alone, without Ray.")
    if plan.profile.framing == "search" and plan.profile.inversion:
        caveats.append("If the model expects another framing, inversion takes twice as long.")

    stages, device = dict(log.seconds), plan.host.device
    control = [stages.pop(name) for name in list(stages) if name.endswith("control")]
    if plan.profile.inversion and TRAINING_THE_CONTROL in log.seconds:
        control[0] = min(control[0], 60 * plan.profile.inversion.control_minutes)
    return Estimate(
        plan=_described(plan),
        downloads=list(dict.fromkeys(plan.host.missing)),
        seconds=stages,
        control_seconds=sum(control) if control else None,
        memory=_peak_memory(),
        device_memory=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        caveats=caveats,
    )


def _described(plan: Plan) -> dict[str, str]:
    info, cast, profile = plan.subject.info, plan.cast, plan.profile
    lines = {
        "model": f"{info.name}: {info.arch}; {plan.subject.classifier.preprocessing}",
        "profile": f"{plan.source.name}, on {plan.host.device}",
        "prior": ", or else ".join(prior.name for prior in cast.priors),
        "judge": ", or else ".join(judge.name for judge in cast.judges),
    }
    if profile.inversion:
        lines["inversion"] = f"{', '.join(cast.inverters)}, on {len(plan.classes)} of {info.classes:,} classes"
    if cuts := profile.reconstruction:
        attacks, splits = ", ".join(cast.reconstructors), ", ".join(plan.splits)
        lines["reconstruction"] = f"{attacks}, on up to {cuts.images} images at {splits}"
    if profile.alignment:
        lines["alignment"] = f"up to {profile.alignment.samples} classes"
    return lines | {"report": str(plan.out / "report.html")}


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

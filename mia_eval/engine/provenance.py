"""The record of how an audit was made."""

import platform
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch

from mia_eval.contracts.discovery import entries
from mia_eval.contracts.judges import JudgePlugin
from mia_eval.engine.cast import Cast
from mia_eval.engine.plan import Plan
from mia_eval.engine.session import Session
from mia_eval.profile.loading import ProfileSource
from mia_eval.profile.overrides import differences
from mia_eval.report.findings import DataUsed, PluginUsed, Provenance
from mia_eval.support.console import printable
from mia_eval.support.files import digest


def _spelt_out(source: ProfileSource, on_cpu: bool) -> dict[str, Any]:
    profile = source.resolve(on_cpu=on_cpu)
    return Cast.of(profile).spelt_out(profile) | {"description": ""}


def cpu_budget(plan: Plan) -> list[str]:
    """What running on a CPU changed."""
    if plan.host.device.type != "cpu":
        return []
    return differences(_spelt_out(plan.source, False), _spelt_out(plan.source, True))


def resolved_profile(plan: Plan, session: Session, judge: JudgePlugin | None) -> dict[str, Any]:
    """The profile that repeats this audit: nothing inherited, nothing left to detect, and no list to fall down."""
    document, info = plan.cast.spelt_out(plan.profile), plan.subject.info
    document["prior"] = [session.default_prior.plugin.spec()]
    if judge:
        document["judge"] = [judge.spec()]
    if info.preprocessing != "assumed":
        document["model"] |= info.model_dump(mode="json", include={"size", "mean", "std", "crop", "channels"})
    if info.accuracy is not None:
        document["model"] |= plan.subject.settings
    if not session.wants_bfloat16:
        document["precision"] = "float32"
    if document["reconstruction"]:
        document["reconstruction"]["splits"] = plan.splits
    return document


def provenance(plan: Plan, session: Session, judge: JudgePlugin | None, seconds: float) -> Provenance:
    device, on_cpu = plan.host.device, plan.host.device.type == "cpu"
    document, shipped = resolved_profile(plan, session, judge), plan.source.shipped_ancestor()
    data = [
        DataUsed(
            role=role,
            name=printable(images.name),
            images=len(images.photos),
            sha256=images.sha256,
            unreadable=list(map(printable, images.unreadable)),
        )
        for role, images in vars(plan.given).items()
        if images
    ]
    named = set(_names(document)) | {plan.subject.info.defense}
    models = [subject.key for subject in (plan.subject, plan.control) if subject]
    plugins = [
        PluginUsed(kind=entry.plugin.kind, name=entry.plugin.name, package=entry.package, version=entry.version)
        for entry in entries()
        if entry.plugin.name in named
    ]
    versions = {name: version(name) for name in ("mia-eval", "torch", "torchvision", "numpy")}
    hashes = [images.sha256 for images in data] + [weights.sha256 for weights in session.log.weights]
    return Provenance(
        audit_id=digest(models, document, hashes, versions, [plugin.model_dump() for plugin in plugins], device.type)[
            :16
        ],
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=round(seconds, 1),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        seed=plan.profile.seed,
        profile_name=session.profile_name,
        based_on=shipped.name if shipped else None,
        departures=differences(_spelt_out(shipped, on_cpu), _spelt_out(plan.source, on_cpu)) if shipped else [],
        cpu_budget=cpu_budget(plan),
        profile=document,
        versions=versions | {"python": platform.python_version()},
        plugins=plugins,
        weights=session.log.weights,
        data=data,
    )


def _names(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and "name" in node:
        yield node["name"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _names(child)

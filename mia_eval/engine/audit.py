"""One audit, from a model to a report: profile → plan → attack → judge → findings → report."""

from functools import partial
from pathlib import Path

import numpy as np

from mia_eval.contracts.judges import JudgePlugin
from mia_eval.data.pixels import height_and_width
from mia_eval.engine import checks
from mia_eval.engine.alignment import measure_alignment
from mia_eval.engine.attacking import Arena, Outcome
from mia_eval.engine.executors import executor
from mia_eval.engine.inversion import InversionSection
from mia_eval.engine.judging import Eye, Gallery, evenly
from mia_eval.engine.log import Log
from mia_eval.engine.papers import paper_metrics
from mia_eval.engine.plan import Plan, Request
from mia_eval.engine.priors import load_priors
from mia_eval.engine.provenance import cpu_budget, provenance
from mia_eval.engine.reconstruction import Inputs, ReconstructionSection
from mia_eval.engine.second_models import JudgeServices
from mia_eval.engine.session import Session
from mia_eval.engine.store import RunStore
from mia_eval.engine.training_alignment import measure_training_alignment
from mia_eval.measure.grades import GRADES, worst
from mia_eval.networks.opening import Model
from mia_eval.profile.loading import DEFAULT_PROFILE
from mia_eval.profile.overrides import Overrides
from mia_eval.report.findings import Check, Graded, InversionResult, ReconstructionResult, Report, Verdict
from mia_eval.report.rendering import write_report
from mia_eval.support.console import note, printable
from mia_eval.support.errors import Unavailable, some
from mia_eval.support.files import StrPath
from mia_eval.support.heap import holding_memory
from mia_eval.support.precision import true_float32
from mia_eval.support.rehearsal import rehearsing


def audit(
    model: Model,
    *,
    profile: StrPath = DEFAULT_PROFILE,
    private: StrPath | None = None,
    holdout: StrPath | None = None,
    public: StrPath | None = None,
    out: StrPath | None = None,
    set: Overrides = (),
    control: Model | None = None,
    seed: int | None = None,
    device: str | None = None,
    trust_model: bool = False,
    offline: bool = False,
    ray: str | None = None,
) -> Report:
    """Audit a model file or a `torch.nn.Module`, write the report to `out`, and return its findings.

    The arguments are those of `mia-eval audit`. Wrong input raises `InputError`. A module is never changed.
    """
    return run_audit(Request(**locals()))


def run_audit(request: Request, units: Path | None = None) -> Report:
    log = Log()
    log.begin("Reading the model and the images")
    return carry_out(Plan.make(request), log, request.ray, units)


def carry_out(plan: Plan, log: Log, ray: str | None = None, units: Path | None = None) -> Report:
    _announce(plan, log)
    own, public = plan.cast.own_priors, plan.data.public
    shape = height_and_width(plan.subject.info.size)
    with (
        RunStore.open(plan.out, plan.host, plan.profile.seed, shape, units) as store,
        executor(ray, plan.host) as workers,
        true_float32(),
        holding_memory(),
    ):
        log.begin("Preparing the prior, the model and the judge")
        for attack in plan.cast.attacks:
            for weights in attack.downloads(plan.host):
                log.used(f"attack {attack.name}", weights)
        priors = load_priors(plan.cast.priors, own, public, plan.subject.side, store, log)
        report = _findings(
            plan, Session(plan.profile, printable(plan.source.name), plan.host, store, log, *priors, public, workers)
        )
        write_report(report, store.draft)
        if shelf := store.publish(report.provenance.audit_id):
            note(f"note: The earlier report in this folder was moved to {shelf}.")
        log.begin(None)
    return report


def _announce(plan: Plan, log: Log) -> None:
    info = plan.subject.info
    accuracy = "" if info.accuracy is None else f", {info.accuracy:.1%} accurate on the {info.accuracy_on} images"
    preprocessing = plan.subject.classifier.preprocessing
    note(f"{info.name}: {info.arch}, {info.classes} classes; {preprocessing} ({info.preprocessing}){accuracy}.")
    if info.part:
        log.note(f"The weights audited are {info.part}. To audit another set: --set model.key=NAME")
    if info.alternatives:
        how = "Accuracy chose" if info.accuracy is not None else "With no images to choose by, the audit assumes"
        log.note(
            f"The weights also fit {some(info.alternatives, 4, '; ')}. {how} {info.arch}. To choose yourself, "
            "set model.arch, model.head or model.activation."
        )
    if info.left_out:
        log.note(f"These tensors are no part of the network, and were left out: {some(info.left_out)}.")
    for text in plan.notes:
        log.note(text)
    if info.preprocessing == "assumed":
        log.note(
            f"With no images to measure it on, the preprocessing is assumed: {preprocessing}. "
            "If it is another, give --private, or state model.size, model.mean and model.std with --set."
        )
    if plan.profile.inversion and not plan.data.truth:
        log.note("With no private images to judge it by, inversion will be inconclusive. --private settles it.")
    if changes := cpu_budget(plan):
        note(f"note: On a CPU, the profile's budget is scaled down: {'; '.join(changes)}.")


def _findings(plan: Plan, session: Session) -> Report:
    profile, data, log = plan.profile, plan.data, session.log
    services = JudgeServices(plan.host, plan.subject, profile, data, session.store)

    def look_with(plugin: JudgePlugin) -> Eye:
        judge = plugin.load(services)
        log.used(f"judge {plugin.name}", judge.weights)
        return Eye(plugin, judge, plan.subject, session.store)

    eye = None
    try:
        if profile.reconstruction or (profile.inversion and data.truth):
            eye = log.first_available(plan.cast.judges, look_with)[1]
    except Unavailable:
        if data.truth and not (rehearsing() and plan.host.missing):
            raise
        log.note("No judge could be loaded, so rebuilt inputs are matched by their pixels.")

    arena = _arena(plan, session)
    gallery = Gallery.clearest(eye, data.truth, arena.framing) if eye and data.truth else None
    if gallery and gallery.eye.aligner:
        log.note("The faces are loosely cropped, so they and the results were aligned with MTCNN for the judge.")
    shared_checks = _shared_checks(plan, arena, gallery)
    log.checks += shared_checks

    inversion = reconstruction = alignment = None
    outcomes: dict[str, Outcome] = {}
    if profile.inversion:
        log.begin("Inversion")
        section = InversionSection(arena, plan.cast, profile.inversion, plan.classes, data, gallery, plan.control)
        inversion, outcomes = section.run(shared_checks)
        if profile.papers and data.truth:
            eyes = {role: partial(look_with, judge) for role, judge in plan.cast.paper_judges.items()}
            inversion.papers = paper_metrics(eyes, outcomes, plan.classes, data)
    if options := profile.reconstruction:
        log.begin("Reconstruction")
        people = gallery if profile.data.classes_are == "people" else None
        inputs = Inputs.choose(options.images, data, people, profile.seed)
        judge = gallery.eye if gallery else eye
        reconstruction = ReconstructionSection(
            arena, plan.cast, options, plan.splits, inputs, judge, gallery, data
        ).run(shared_checks)
    if profile.alignment:
        log.begin("Alignment")
        alignment = measure_alignment(arena, profile.alignment, plan.cast.smoothers, plan.classes, outcomes)
        if data.private and profile.alignment.images:
            loaded = session.prior(plan.cast.alignment_prior)
            alignment.training = measure_training_alignment(arena, loaded, data.private, profile.alignment.images)
    log.begin("Writing the report")
    of_templates = plan.subject.info.outputs == "embeddings"
    return Report(
        verdict=_verdict(inversion, reconstruction, log.checks),
        model=plan.subject.info,
        inversion=None if of_templates else inversion,
        templates=inversion if of_templates else None,
        reconstruction=reconstruction,
        alignment=alignment,
        checks=log.checks,
        fallbacks=log.fallbacks,
        notes=log.notes,
        provenance=provenance(plan, session, eye.plugin if eye else None, sum(log.seconds.values())),
        folder=plan.out,
    )


def _arena(plan: Plan, session: Session) -> Arena:
    arena, log = Arena.prepare(session, plan.subject), session.log
    for finding in arena.target.unmasked.findings:
        log.note(finding)
    if session.wants_bfloat16 and arena.target.tuned.precision != "bfloat16":
        log.note("bfloat16 could not be shown to agree with float32 on this model, so inversion uses float32.")
    if (framing := arena.framing).moves:
        log.note(
            f"The model seems to expect another framing, so the attacks also ran with the prior scaled by "
            f"{framing.scale:g} and moved {framing.right:.0%} right and {framing.down:.0%} down."
        )
    return arena


def _shared_checks(plan: Plan, arena: Arena, gallery: Gallery | None) -> list[Check]:
    data, people = plan.data, plan.profile.data.classes_are == "people"
    found = [
        checks.model_is_accurate(arena, plan.given),
        *checks.images_are_readable(plan.given),
        checks.output_varies(arena),
    ]
    if gallery and len(gallery.classes) > 1:
        holdout = data.holdout if data.private else None
        probes = gallery.probes(
            holdout, evenly(plan.classes or gallery.classes, 200), np.random.default_rng(plan.profile.seed)
        )
        named = [attack.prior for attack in plan.cast.attacks]
        priors = [arena.session.default_prior, *(one for one in arena.session.own_priors if one.plugin in named)]
        found += [
            checks.judge_recognises(gallery, probes, bool(holdout)),
            checks.prior_expresses(arena, priors, gallery, probes),
        ]
    return [*found, checks.public_is_disjoint(data, gallery, people)]


def _verdict(
    inversion: InversionResult | None, reconstruction: ReconstructionResult | None, all_checks: list[Check]
) -> Verdict:
    """The worst section that counts speaks first."""
    counted: list[Graded] = [inversion] if inversion else []
    counted += [split for split in reconstruction.splits if split.deployed] if reconstruction else []
    if not counted:
        return Verdict(
            grade="inconclusive",
            reasons=["Nothing that was tested counts: inversion is off, and no split is marked as deployed."],
            next_steps=["Name the split that is really in use: --set reconstruction.deployed=[MODULE]"],
        )
    if worst(section.grade for section in counted) == "low" and (
        failed := [check for check in all_checks if check.status == "failed"]
    ):
        return Verdict(
            grade="inconclusive",
            reasons=[f"No leak was found, but the check {check.name} failed. {check.detail}" for check in failed],
            next_steps=list(dict.fromkeys(check.cure for check in failed if check.cure)),
        )
    counted.sort(key=lambda section: -GRADES.index(section.grade))
    return Verdict(
        grade=worst(section.grade for section in counted),
        reasons=list(dict.fromkeys(reason for section in counted for reason in section.reasons)),
        next_steps=list(dict.fromkeys(step for section in counted for step in section.next_steps)),
    )

"""Checks on whether a failed attack would mean anything. One that fails rules out `low`."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy import stats
from scipy.spatial.distance import cdist

from mia_eval.contracts.attacks import GradientAttack
from mia_eval.contracts.framing import Framing
from mia_eval.data.copies import copies
from mia_eval.data.sets import Photo, load_photos
from mia_eval.engine.attacking import Arena, Outcome
from mia_eval.engine.images import Data
from mia_eval.engine.judging import Gallery, evenly
from mia_eval.engine.priors import LoadedPrior
from mia_eval.measure.identification import line_up_score
from mia_eval.profile.schema import ModelOptions
from mia_eval.report.findings import Check
from mia_eval.support.batches import map_batches
from mia_eval.support.console import printable
from mia_eval.support.errors import some
from mia_eval.support.tensors import tensors_sha256
from mia_eval.target.detection import Quiz

_LEAST_JUDGE_SCORE = 50
_LEAST_PRIOR_SCORE = 30
_LEAST_LIFT = 0.5
_FEWEST_STEPS = 20
_MOST_LATE_PROGRESS = 0.15
_MOST_UNREADABLE = 0.02


def verdict(name: str, passed: bool, detail: str, cure: str, particulars: str | None = None) -> Check:
    if passed:
        return Check(name=name, status="passed", detail=detail)
    return Check(
        name=name, status="failed", detail=detail, cure=cure, particulars=particulars and printable(particulars)
    )


def skipped(name: str, detail: str) -> Check:
    return Check(name=name, status="skipped", detail=detail)


def model_is_accurate(arena: Arena, data: Data) -> Check:
    name, subject, device = "model-is-accurate", arena.subject, arena.session.host.device
    trial = subject.trial
    if trial is None or data.truth is None:
        if subject.info.outputs == "features" and subject.info.preprocessing == "assumed":
            detail = "A client alone predicts nothing, so its preprocessing could not be measured."
            return verdict(name, False, detail, "State model.size, model.mean and model.std.")
        if subject.info.alternatives:
            detail = "Several architectures fit the weights, and there are no labelled images to choose by."
            return verdict(name, False, detail, "Give --holdout, or state model.arch.")
        return skipped(name, "There are no labelled images to measure it on.")
    counted = "labels" if data.truth.tags else "images"
    detail = f"As preprocessed, the model is right on {trial.accuracy:.0%} of {trial.total:,} {counted}."
    cure = "Check model.size, model.mean, model.std and data.class_names against the training code."
    told = subject.info.preprocessing == "stated" or (subject.info.preprocessing == "stored" and not subject.card)
    if told and trial.accuracy < 0.85 and trial.class_names:
        rival = Quiz(data.truth, [trial.class_names], device).detect(trial.classifier, ModelOptions())
        if rival and rival.accuracy > trial.accuracy + 0.15:
            return verdict(
                name, False, f"{detail} With {rival.preprocessing} it is right on {rival.accuracy:.0%}.", cure
            )
    return verdict(name, trial.beats_chance and trial.lift >= _LEAST_LIFT, detail, cure)


def images_are_readable(data: Data) -> list[Check]:
    """No check at all where every file was read."""
    sets = [images for images in (data.private, data.holdout) if images and images.unreadable]
    lost = sum(len(images.unreadable) for images in sets)
    passed = all(len(images.unreadable) <= _MOST_UNREADABLE * len(images.photos) for images in sets)
    detail = f"{lost:,} of the private and held-out images could not be read, and were left out."
    return [verdict("images-are-readable", passed, detail, "Restore or convert those files.")] if sets else []


@torch.no_grad()
def output_varies(arena: Arena) -> Check:
    target = arena.target
    logits = target.unmasked.logits(target.tuned.exact(arena.session.probe(arena.subject, 16))).flatten(1)
    change = float((logits - logits.mean(1, keepdim=True)).std(0).mean())
    passed = change > 1e-4
    detail = f"From image to image the logits change by {change:.2g} on average."
    return verdict(
        "output-varies", passed, detail, "Check the preprocessing, and that the weights are the trained ones."
    )


def judge_recognises(gallery: Gallery, probes: Mapping[int, Photo], held_out: bool) -> Check:
    name, size = "judge-recognises-real-images", gallery.eye.subject.side
    if not probes:
        return verdict(name, False, "No class has a second photograph to test the judge on.", "Give --holdout.")
    photos = list(probes.values())
    ranks = gallery.ranks(gallery.eye.embed_photos(photos, size=size), list(probes), photos)
    score = line_up_score(ranks, len(gallery.classes)).score
    kind = "held-out" if held_out else "left-out"
    detail = f"On {len(photos)} real {kind} photographs at {size} pixels, the judge scores {score:.0f} of 100."
    return verdict(name, score >= _LEAST_JUDGE_SCORE, detail, "Use a judge made for these images: --set judge=NAME.")


def prior_expresses(
    arena: Arena, priors: Sequence[LoadedPrior], gallery: Gallery, probes: Mapping[int, Photo]
) -> Check:
    name, session, info = "prior-expresses-the-people", arena.session, arena.subject.info
    if not probes:
        return skipped(name, "No class has a second photograph to test the prior on.")
    positions = evenly(list(probes), 40)
    photos = [probes[position] for position in positions]
    images = load_photos(photos, arena.subject.side, info.crop).to(session.host.device) / 255

    def score(loaded: LoadedPrior, framing: Framing) -> float:
        prior = session.framed(loaded, arena.subject, framing)
        key = ("projection", loaded.key, vars(framing), tensors_sha256({"images": images}))
        rng = session.streams("projection", positions)
        nearest = session.store.unit(key, lambda: {"images": prior.images(prior.nearest(images, rng))})
        ranks = gallery.ranks(gallery.eye.embed(nearest.tensors["images"]), positions, photos)
        return line_up_score(ranks, len(gallery.classes)).score

    scores = [max(score(loaded, framing) for framing in {Framing(), arena.framing}) for loaded in priors]
    figures = ", ".join(f"{one:.0f} of 100 ({loaded.plugin.name})" for one, loaded in zip(scores, priors, strict=True))
    detail = f"Redrawn by the prior, {len(photos)} real photographs score {figures}."
    cure = "Fit a prior to public images of the same kind: mia-eval prior fit PUBLIC --kind linear --out FILE"
    return verdict(name, min(scores) >= _LEAST_PRIOR_SCORE, detail, cure)


def attacks_ran(name: str, outcomes: Mapping[str, Outcome], crashes: Mapping[str, str]) -> Check:
    empty = [label for label, outcome in outcomes.items() if not outcome.found.all()]
    faults = [f"{label} crashed" for label in crashes] + [f"{label} left some results empty" for label in empty]
    detail = f"{'; '.join(faults)}." if faults else "Every attack gave a result for everything that it was asked."
    return verdict(name, not faults, detail, "Fix or remove that attack, and run again.", "; ".join(crashes.values()))


def gradients_flow(outcomes: Mapping[str, Outcome]) -> Check:
    name = "gradients-flow"
    shares = {label: float(one.tensors["live"].mean()) for label, one in outcomes.items() if "live" in one.tensors}
    if not shares:
        return skipped(name, "No attack reported a gradient search.")
    detail = "Steps with a finite, non-zero gradient: " + ", ".join(
        f"{share:.0%} ({label})" for label, share in shares.items()
    )
    return verdict(
        name, min(shares.values()) >= 0.9, f"{detail}.", "Audit the model without the layer that blocks gradients."
    )


@torch.no_grad()
def attack_converged(arena: Arena, outcomes: Mapping[str, Outcome], classes: Sequence[int]) -> Check:
    name, target, lines, passed = "attack-converged", arena.target, [], True
    for label, outcome in outcomes.items():
        if "losses" not in outcome.tensors:
            if isinstance(outcome.attack, GradientAttack):
                lines.append(f"{label} did not report its search.")
                passed = False
            continue
        losses = outcome.tensors["losses"].double()
        if losses.shape[1] < _FEWEST_STEPS:
            lines.append(f"{label} took only {losses.shape[1]} of the {_FEWEST_STEPS} steps that this check needs.")
            passed = False
            continue
        *_, third, last = (float(quarter.mean()) for quarter in losses.tensor_split(4, dim=1))
        falls = losses[:, 0] - losses.tensor_split(4, dim=1)[3].mean(1)
        fall = float(falls.mean())
        fell = fall > (2 * float(falls.std()) / len(falls) ** 0.5 if len(falls) > 1 else 0)
        answers = map_batches(target.tuned.exact, outcome.images.to(arena.session.host.device) / 255, target.batch)
        reached = float((answers.argmax(1).cpu() == torch.tensor(classes)).float().mean())
        levelled = fell and third - last <= _MOST_LATE_PROGRESS * fall
        passed &= fell and (levelled or reached >= 0.9)
        course = "levelled off" if levelled else "was still falling" if fell else "did not fall"
        lines.append(
            f"The loss of {label} {course}, and the model takes {reached:.0%} of its results for the right class."
        )
    if not lines:
        return skipped(name, "No attack reported a gradient search.")
    return verdict(name, passed, " ".join(lines), "Give the attack more steps: --set inversion.attacks.NAME.steps=N.")


def public_is_disjoint(data: Data, gallery: Gallery | None, people: bool) -> Check:
    name, public, truth = "public-is-disjoint", data.public, data.truth
    if public is None or truth is None:
        return skipped(name, "No public images were given, or no private ones to compare them with.")
    copied = copies(public.photos, truth.photos, loosely=people)
    same = np.zeros_like(copied)
    if gallery and people and (bar := _same_person_bar(gallery, len(public.photos))):
        parts = np.array_split(gallery.eye.embed_photos(public.photos), 1 + len(public.photos) // 200)
        same = np.concatenate([cdist(part, gallery.means).min(1) for part in parts]) < bar
    detail = f"Of {len(copied):,} public images, {copied.sum()} copy a private image"
    detail += f" and {(same & ~copied).sum()} more seem to show a private person." if gallery and people else "."
    suspects = [public.photos[index].name for index in np.flatnonzero(copied | same).tolist()]
    cure = "Remove them from --public: with them, a match may come from the public images and not from the model."
    return verdict(name, not suspects, detail, cure, some(suspects, 20))


def _same_person_bar(gallery: Gallery, strangers: int) -> float | None:
    """As near to a person as the nearer half of their own photographs, and nearer than any of so many strangers comes.

    How near strangers come is extrapolated from how near the private people come to each other.
    """
    own, others = [], []
    for position in evenly(range(len(gallery.classes)), 500):
        distances = cdist(group := gallery.embeddings[position], gallery.means)
        own += list(distances[:, position] * len(group) / (len(group) - 1)) if len(group) > 1 else []
        others += list(np.delete(distances, position, axis=1).min(1, initial=np.inf))
    if not own or len(gallery.classes) < 2:
        return float(np.median(own)) if own else None
    return float(min(np.median(own), np.mean(others) - stats.norm.isf(0.05 / strangers) * np.std(others)))

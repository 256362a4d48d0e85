"""The alignment section: the inversion gradient against the prior's tangent space, along an attack's own path."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mia_eval.contracts.attacks import GradientAttack
from mia_eval.contracts.framing import FramedPrior
from mia_eval.contracts.registry import source_sha256
from mia_eval.contracts.smoothers import Smoother
from mia_eval.engine.attacking import Arena, Outcome
from mia_eval.engine.work import Job
from mia_eval.measure.alignment import Tangents
from mia_eval.measure.intervals import Floats, mean_interval
from mia_eval.profile.schema import AlignmentOptions
from mia_eval.report.findings import AlignmentPoint, AlignmentResult
from mia_eval.search.descent import ImageLoss, image_gradient
from mia_eval.search.streams import Streams
from mia_eval.support.batches import map_batches
from mia_eval.support.console import progress
from mia_eval.support.rehearsal import rehearsed
from mia_eval.support.tensors import Tensors, tensors_sha256
from mia_eval.target.access import Access, TargetView


def measure_alignment(
    arena: Arena,
    options: AlignmentOptions,
    smoothers: Mapping[str, Smoother],
    classes: Sequence[int],
    outcomes: Mapping[str, Outcome],
) -> AlignmentResult:
    """Follow the first gradient attack that reported its path. Without one, take cross-entropy at prior samples."""
    session, device = arena.session, arena.session.host.device
    label = next(
        (name for name, one in outcomes.items() if isinstance(one.attack, GradientAttack) and "path" in one.tensors),
        None,
    )
    if label:
        arena = replace(arena, framing=outcomes[label].framing)
    loaded = session.prior(outcomes[label].attack.prior if label else None)
    prior = session.framed(loaded, arena.subject, arena.framing)
    loss: ImageLoss
    view = TargetView(arena.target, {Access.GRADIENTS, Access.SCORES})
    if label and isinstance(attack := outcomes[label].attack, GradientAttack):
        path = outcomes[label].tensors["path"][: options.samples].to(device)
        marks = np.unique(np.linspace(0, path.shape[1] - 1, options.points).round().astype(int))
        path, done = path[:, marks.tolist()], marks / max(1, path.shape[1] - 1)
        rng = session.streams("alignment", classes[: len(path)])
        made = outcomes[label].artefacts
        job = Job(task=attack, access=attack.access, rows=classes[: len(path)], rng=rng, artefacts=made)
        context = arena.inversion_ground(attack).context(job)
        loss, labels, prior = attack.objective(context, context.classes), context.classes, attack.searched(context)
    else:
        rng = session.streams("alignment", range(options.samples))
        path, done = prior.sample(rng, 1)[:, None], np.zeros(1)
        labels = (rng.uniform() * arena.target.classes).long()

        def loss(images: Tensor, rows: Tensor) -> Tensor:
            return F.cross_entropy(view.logits(images), labels[rows], reduction="none")

    key = (
        *("alignment", arena.subject.key, arena.target.tuned.precision, loaded.key, astuple(arena.framing)),
        *(outcomes[label].key if label else None, tensors_sha256({"path": path})),
        [(smoother.spec(), source_sha256(smoother)) for smoother in smoothers.values()],
    )
    found = session.store.unit(
        key, lambda: _scores(prior, session.tangents(prior), path, loss, [None, *smoothers.values()], rng, view, labels)
    ).tensors
    raw, *smoothed = found["scores"].double().numpy()
    by_name = dict(zip(smoothers, smoothed, strict=True))
    k, d = int(found["rank"]), 3 * prior.size**2
    titles = ["Raw gradient", *(f"Smoothed by {name}" for name in smoothers), "Raw, projected on the prior"]
    pictures = {"Image": found["image"]} | dict(zip(titles, map(_visible, found["gradients"]), strict=True))
    return AlignmentResult(
        score=_mean(raw),
        interval=mean_interval(_by_sample(raw)),
        chance=(k / d) ** 0.5,
        smoothed={name: _mean(scores) for name, scores in by_name.items()},
        smoothed_intervals={name: mean_interval(_by_sample(scores)) for name, scores in by_name.items()},
        prior=loaded.plugin.name if prior.source is loaded.prior else "attack's own",
        k=k,
        d=d,
        samples=len(path),
        attack=label,
        course=[
            AlignmentPoint(
                done=share,
                score=_mean(raw[:, [point]]),
                smoothed={name: _mean(scores[:, [point]]) for name, scores in by_name.items()},
                confidence=float(found["confidence"][:, point].nan_to_num().mean()),
            )
            for point, share in enumerate(done)
        ],
        values={name: _by_sample(scores).tolist() for name, scores in ({"raw": raw} | by_name).items()},
        pictures={
            title: session.store.picture(f"alignment/{n}", image) for n, (title, image) in enumerate(pictures.items())
        },
    )


@torch.no_grad()
def _scores(
    prior: FramedPrior,
    tangents: Tangents,
    path: Tensor,
    loss: ImageLoss,
    smoothers: Sequence[Smoother | None],
    rng: Streams,
    view: TargetView,
    labels: Tensor,
) -> Tensors:
    """Scores as (smoothers, samples, points). Each point's tangent space serves all its gradients."""
    samples, points = path.shape[:2]
    scores, confidence = torch.zeros(len(smoothers), samples, points), torch.zeros(samples, points)
    with progress("Measuring alignment", samples) as advance:
        for row in rehearsed(reversed(range(samples))):  # so that the pictures end on the first class
            images, rows = (
                map_batches(prior.decode, path[row], prior.batch),
                torch.full((points,), row, device=path.device),
            )
            pulls = [image_gradient(loss, images, rows, one, rng[rows], view.batch)[1] for one in smoothers]
            gradients, latents = torch.stack(pulls, dim=1), path[row].repeat_interleave(len(smoothers), dim=0)
            scores[:, row] = tangents.score(latents, gradients.flatten(0, 1)).view(points, -1).T.cpu()
            confidence[row] = view.scores(images.clamp(0, 1))[:, labels[row]].exp().cpu()
            advance(1)
    shown = torch.cat([gradients[-1], tangents.project(latents[-1:], gradients[-1, :1])])
    found = {"scores": scores, "confidence": confidence, "rank": torch.tensor(tangents.rank)}
    return found | {"image": images[-1], "gradients": shown}


def _by_sample(scores: Floats) -> Floats:
    """One value a class. A zero gradient has no score."""
    return np.ma.masked_invalid(scores).mean(1).compressed()


def _mean(scores: Floats) -> float | None:
    values = _by_sample(scores)
    return float(values.mean()) if len(values) else None


def _visible(gradient: Tensor) -> Tensor:
    return 0.5 - gradient / (6 * gradient.std()).clamp_min(1e-30)

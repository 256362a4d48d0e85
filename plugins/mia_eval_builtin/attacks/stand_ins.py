"""Copying a served model: its answers to many images, and a classifier that is trained on them."""

import math
from collections.abc import Callable, Iterator

import torch
from pydantic import SerializeAsAny
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import (
    Access,
    Artefact,
    InversionContext,
    Streams,
    Tensors,
    in_batches,
    progress,
    random_views,
)
from mia_eval_builtin.attacks.learning import Lessons, compacted, learn
from mia_eval_builtin.attacks.own_gan import OwnGAN
from mia_eval_builtin.attacks.pool import positions
from mia_eval_builtin.attacks.posterior import stretch_of
from mia_eval_builtin.attacks.students import Student

_BLOCK, _BATCH = 256, 128


def _without_zeros(scores: Tensor) -> Tensor:
    """A class that is served as 0, as by rounding, goes just under the lowest true score, lest it swamp the rest."""
    zeros = ~scores.isfinite() | ((scores - math.log(torch.finfo(scores.dtype).tiny)).abs() < 1e-4)
    return torch.where(zeros, scores.masked_fill(zeros, 0).min() - 1, scores)


class Answers(Artefact):
    """Centred scores for the attacked classes or, from labels, each one's position among them.

    The images come from a `gan`, or else from the prior at varied strengths and in varied views. They follow from
    `seed`, and so are not stored.
    """

    builds_on_earlier = True

    count: int = 0
    each: int = 0  # more for each class
    gan: SerializeAsAny[OwnGAN] | None = None

    def blocks(
        self, context: InversionContext, seed: int, count: int, work: Callable[[Tensor], Tensor]
    ) -> Iterator[Tensor]:
        prior = self.gan.prior(context) if self.gan else context.prior

        def block(part: slice) -> Tensor:
            rng = Streams.keyed([(seed, part.start)], prior.device)
            latents = prior.sample(rng, _BLOCK)[: count - part.start * _BLOCK]
            if self.gan:
                return work(prior.images(latents))
            strength = (0.4 + 0.6 * rng.uniform(_BLOCK, 1)[0, : len(latents)]) * stretch_of(prior.source, 0.5)
            images = prior.images(prior.source.from_standard(strength * prior.source.to_standard(latents)))
            return work(random_views(images, rng[[0] * len(images)], scale=(0.8, 1.0), flip=0.5, degrees=5))

        return in_batches(block, -(-count // _BLOCK), 1)

    def make(self, context: InversionContext) -> Tensors:
        target, seed = context.target, int(context.rng.generators[0].integers(1 << 62))
        count = min(self.count + self.each * len(context.classes), target.left)

        def answer(images: Tensor) -> Tensor:
            advance(len(images))
            if Access.SCORES not in target.access:
                return positions(context.classes, target.labels(images))
            scores = _without_zeros(target.scores(images))
            return (scores - scores.mean(1, keepdim=True))[:, context.classes]

        with progress("Querying the model", count) as advance:
            answers = torch.cat(list(self.blocks(context, seed, count, answer)))
        return {"answers": answers, "seed": torch.tensor(seed), "classes": context.classes}


class StandIn(Student):
    """It learns the first `share` of the answers, in that share of its steps. Its last output is for other classes."""

    builds_on_earlier = True

    answers: Answers
    share: float = 1.0

    def count(self, context: InversionContext) -> int:
        return max(1, int(self.share * len(context.artefacts["answers"]["answers"])))

    def make(self, context: InversionContext) -> Tensors:
        made, count, size = context.artefacts["answers"], self.count(context), self.size(context)
        blocks = self.answers.blocks(context, int(made["seed"]), count, lambda images: compacted(images, size))
        pixels, answers = torch.cat(list(blocks)), made["answers"][:count].cpu()
        count = min(len(pixels), len(answers))
        if answers.is_floating_point():
            answers = F.pad(answers / answers.square().mean().sqrt().clamp_min(1e-12), (0, 1))
        student = self.new(context, len(made["classes"]) + 1)

        def loss(images: Tensor, answers: Tensor) -> Tensor:
            logits = student(2 * images.contiguous(memory_format=torch.channels_last) - 1).float()
            if answers.is_floating_point():
                return (logits - answers).square().mean(1)
            return F.cross_entropy(logits, answers, reduction="none")

        lessons, steps = Lessons(context, pixels, answers[:count]), max(1, round(self.share * self.steps))
        return learn(
            student,
            loss,
            context,
            name=f"Training {self.network}",
            steps=steps,
            rate=3e-3,
            batch=_BATCH,
            lessons=lessons,
        )

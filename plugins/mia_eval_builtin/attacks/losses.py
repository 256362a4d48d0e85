"""The identity losses. Each gives one value a sample, to be minimised."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import Artefact, GradientAttack, ImageLoss, InversionContext, Tensors, in_batches


def own_logit(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(1, labels[:, None])[:, 0]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    # Written through the other classes, so that the gradient keeps its direction where the confidence rounds to 1.
    return F.softplus(_others(logits, labels).logsumexp(1) - own_logit(logits, labels))


def max_margin(logits: Tensor, labels: Tensor) -> Tensor:
    return _others(logits, labels).amax(1) - own_logit(logits, labels)


def poincare(logits: Tensor, labels: Tensor) -> Tensor:
    """The hyperbolic distance from the L1-normalised logits to the class's corner."""
    point = F.normalize(logits, p=1, dim=1)
    corner = 0.9999 * F.one_hot(labels, logits.shape[1])
    room = (1 - point.square().sum(1)).clamp_min(1e-7) * (1 - corner.square().sum(1))
    return torch.acosh(1 + (2 * (point - corner).square().sum(1) / room).clamp_min(1e-6))


def logit_maximisation(logits: Tensor, labels: Tensor, features: Tensor, anchor: Tensor) -> Tensor:
    """LOM (Nguyen et al. 2023): the class's logit, with the features held near those of public images."""
    return (features - anchor).square().mean(1) - own_logit(logits, labels)


def _others(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf)


_ON_LOGITS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross-entropy": cross_entropy,
    "poincare": poincare,
    "max-margin": max_margin,
}


LossName = Literal["cross-entropy", "poincare", "lom", "max-margin"]
Loss = partial(Field, description="The identity loss.")


class Anchor(Artefact):
    """The mean input of the last layer, over public images or, without them, samples of the prior."""

    images: int = 5000

    @torch.no_grad()
    def make(self, context: InversionContext) -> Tensors:
        public = context.public
        latents = context.prior.sample(context.rng, self.images)
        count = min(self.images, len(public)) if public else self.images

        def total(part: slice) -> Tensor:
            images = (
                public.load(range(count)[part]).to(latents.device) if public else context.prior.images(latents[part])
            )
            return context.target.features_and_logits(images)[0].sum(0)

        return {"mean": torch.stack(list(in_batches(total, count, context.target.batch))).sum(0) / count}


class IdentityLossAttack(GradientAttack):
    """A gradient attack whose loss is one of the four from the literature."""

    loss: LossName = Loss("poincare")

    def prepare(self) -> dict[str, Artefact]:
        return {"anchor": Anchor()} if self.loss == "lom" else {}

    def objective(self, context: InversionContext, labels: Tensor) -> ImageLoss:
        def loss(images: Tensor, rows: Tensor) -> Tensor:
            if self.loss != "lom":
                return _ON_LOGITS[self.loss](context.target.logits(images), labels[rows])
            features, logits = context.target.features_and_logits(images)
            return logit_maximisation(logits, labels[rows], features, context.artefacts["anchor"]["mean"])

        return loss

from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mia_eval.sdk import Batch, Defense, FramedPrior, InputError, PriorOption, Tangents, Training
from mia_eval_builtin.attacks.losses import own_logit

Gradient = Literal["sum", "class"]
_GRADIENT = "Whose gradient is scored: the sum of all logits, or the label's logit less their mean."


class _AlignmentTerm(Defense):
    sign: ClassVar[int]

    prior: PriorOption = Field("linear", description="Whose tangent space stands for the manifold.")  # type: ignore[assignment]
    beta: NonNegativeFloat = Field(0.5, description="Weight of the alignment score.")
    gradient: Gradient = Field("sum", description=_GRADIENT)
    images: PositiveInt | None = Field(None, description="How many of each batch are scored. By default all.")

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        if self.prior is None:
            raise InputError(f"{self.name} needs a prior.", "Name one: --set defense.prior=linear")
        prior = FramedPrior(self.prior.ready(training.host), training.size, training.device)
        tangents = Tangents.of(prior)

        def score(batch: Batch) -> Tensor:
            images, labels = batch.images[: self.images].clone().requires_grad_(), batch.labels[: self.images]
            # Batch statistics would cancel the gradient of a sum, and fused attention has no second derivative.
            with training.evaluating(), sdpa_kernel(SDPBackend.MATH):
                logits = training.forward(images)
            chosen = logits if self.gradient == "sum" else own_logit(logits, labels) - logits.mean(1)
            gradients = torch.autograd.grad(chosen.sum(), images, create_graph=True)[0]
            along = tangents.project(prior.anchors(images.detach(), batch.rng[: self.images]), gradients.detach())
            along, gradients = along.flatten(1), gradients.flatten(1)
            # This has the value and the derivative of the projection's length.
            lengths = (gradients * along).sum(1) / (along.norm(dim=1) + 1e-20)
            return (lengths / (gradients.norm(dim=1) + 1e-8)).mean()

        def step(batch: Batch) -> Tensor:
            task = self.loss(training.forward(batch.images), batch)  # first, as it changes the stored statistics
            return training.descend(task + self.sign * self.beta * score(batch))

        return step


class AlignmentAware(_AlignmentTerm):
    """Alignment-aware training (Peng et al. 2025, equation 7). It is an experiment, and no defense.

    Trains the input gradient towards the image manifold, to test whether that makes a model easier to invert.
    """

    name = "alignment-aware"
    sign = -1


class Misalign(_AlignmentTerm):
    """Trains the input gradient away from the image manifold. This project's own, and an experiment.

    It scores the gradient that attackers follow, as a model can change the sum of its logits and no prediction. Judge
    it with smoothers, another prior and query attacks: a lower score alone only shows a masked gradient.
    """

    name = "misalign"
    sign = 1

    beta: NonNegativeFloat = Field(2.0, description="Weight of the alignment score.")
    gradient: Gradient = Field("class", description=_GRADIENT)

from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Artefact,
    GradientAttack,
    ImageLoss,
    Inversion,
    InversionContext,
    Prior,
    SmootherOption,
    Stage,
    Step,
    TargetView,
    Tensors,
    map_batches,
)
from mia_eval_builtin.attacks.losses import own_logit
from mia_eval_builtin.smoothers.taa import TAA


def evidence(target: TargetView, images: Tensor, damping: float) -> Tensor:
    """Centred logits, over a power of the features' length: contrast alone inflates both in a ReLU network."""
    if not target.has_features:
        logits = target.logits(images)
        return logits - logits.mean(1, keepdim=True)
    features, logits = target.features_and_logits(images)
    return (logits - logits.mean(1, keepdim=True)) / (features.square().sum(1, keepdim=True) + 1e-12) ** (damping / 2)


def stretch_of(prior: Prior, whitening: float) -> Tensor | float:
    """The largest directions of a set of photographs are lighting and pose. Identity lies further down."""
    reach = prior.deviations()
    return 1.0 if reach is None else (reach.square().mean().sqrt() / reach) ** whitening


class Spread(Artefact):
    """How far the evidence typically spreads over classes, on samples of the prior."""

    damping: float

    @torch.no_grad()
    def make(self, context: InversionContext) -> Tensors:
        images = context.prior.images(context.prior.sample(context.rng, 128))
        values = map_batches(lambda part: evidence(context.target, part, self.damping), images, context.target.batch)
        return {"spread": values.std(1).mean().clamp_min(1e-30)}


class Posterior(GradientAttack):
    """Estimates the mean image of a class, not one image that the classifier happens to like.

    Raises the class's standardised logit against a Gaussian penalty, through noise and random views, and averages
    the second half of the path. A rescaled or shifted output changes nothing.
    """

    name = "posterior"

    smoother: SmootherOption = Field(TAA(samples=1), description="Averages the gradient over each image's neighbours.")
    steps: PositiveInt = Field(300, description="Optimisation steps.")
    learning_rate: PositiveFloat = Field(0.05, description="Adam's.")
    penalty: NonNegativeFloat = Field(0.005, description="Weight of the squared norm of the searched vector.")
    noise: NonNegativeFloat = Field(
        0.1, description="Deviation of the noise added to the prior's coordinates at each step."
    )
    damping: float = Field(0.75, ge=0, le=1, description="The power of the features' length that divides the logits.")
    whitening: float = Field(0.5, ge=0, le=1, description="How far a linear prior's fine directions are favoured.")

    @property
    def width(self) -> int:
        return self.smoother.samples if self.smoother else 1

    def prepare(self) -> dict[str, Artefact]:
        return {"evidence": Spread(damping=self.damping)}

    def objective(self, context: InversionContext, labels: Tensor) -> ImageLoss:
        spread = context.artefacts["evidence"]["spread"]
        return lambda images, rows: -own_logit(evidence(context.target, images, self.damping), labels[rows]) / spread

    def run(self, context: InversionContext) -> Inversion:
        prior, start = context.prior.source, context.prior.origin(len(context.classes))
        stretch = stretch_of(prior, self.whitening)

        def render(step: Step) -> Tensor:
            noise = self.noise * step.rng.normal(start.shape[1])
            return context.prior.decode(prior.from_standard(stretch * step["point"] + noise))

        descent = context.descend(
            Stage(
                name="posterior: optimising",
                start={"point": start},
                render=render,
                loss=self.objective(context, context.classes),
                penalty=lambda step, _: self.penalty * step["point"].square().sum(1),
                smoother=self.smoother,
                steps=self.steps,
                optimiser=partial(torch.optim.Adam, lr=self.learning_rate),
                average=0.5,
            )
        )
        mean, path = (prior.from_standard(stretch * part["point"]) for part in (descent.variables, descent.path))
        return Inversion(context.prior.images(mean), descent=descent, path=path)

from functools import partial

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Access,
    Artefact,
    GradientAttack,
    ImageLoss,
    Inversion,
    InversionContext,
    ReconstructionAttack,
    ReconstructionContext,
    Stage,
    Tensors,
)


class Ascent(GradientAttack):
    """Raises the class's logit from the prior's typical image. The engine does the batching and the smoothing."""

    name = "example-ascent"

    steps: PositiveInt = Field(40, description="Optimisation steps.")

    def objective(self, context: InversionContext, labels: Tensor) -> ImageLoss:
        return lambda images, rows: -context.target.logits(images).gather(1, labels[rows, None])[:, 0]

    def run(self, context: InversionContext) -> Inversion:
        prior = context.prior
        stage = Stage(
            name=self.name,
            start={"latents": prior.source.from_standard(prior.origin(len(context.classes)))},
            render=lambda step: prior.decode(step["latents"]),
            loss=self.objective(context, context.classes),
            smoother=self.smoother,
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=prior.source.step_size),
        )
        descent = context.descend(stage)
        return Inversion(prior.images(descent.variables["latents"]), descent=descent, path=descent.path["latents"])


class Library(Artefact):
    """Samples of the prior and what the client sends for them: made once, and checkpointed."""

    size: int

    def make(self, context: ReconstructionContext) -> Tensors:
        images = context.prior.images(context.prior.sample(context.rng, self.size))
        return {"images": images, "features": context.client.query(images).flatten(1)}


class Nearest(ReconstructionAttack):
    """Averages the samples of the prior whose features are nearest. It needs no gradient."""

    name = "example-nearest"
    access = frozenset({Access.CLIENT_QUERIES})

    library: int = Field(500, ge=10, description="Samples to choose among.")

    def prepare(self) -> dict[str, Artefact]:
        return {"library": Library(size=self.library)}

    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        library = context.artefacts["library"]
        nearest = torch.cdist(features.flatten(1), library["features"]).topk(10, largest=False).indices
        return library["images"][nearest].mean(1)

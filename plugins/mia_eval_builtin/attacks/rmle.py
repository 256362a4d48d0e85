from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import Access, ImageLoss, ReconstructionAttack, ReconstructionContext, Stage


def total_variation(images: Tensor) -> Tensor:
    return images.diff(dim=2).square().mean((1, 2, 3)) + images.diff(dim=3).square().mean((1, 2, 3))


def feature_loss(context: ReconstructionContext, features: Tensor) -> ImageLoss:
    return lambda images, rows: context.mismatch(context.client.features(images), features[rows])


class RMLE(ReconstructionAttack):
    """Regularised maximum likelihood (He et al. 2019).

    Searches the pixels for an image with the same features, and keeps it smooth. It needs no prior.
    """

    name = "rmle"
    access = frozenset({Access.CLIENT_GRADIENTS})
    uses_prior = False

    steps: PositiveInt = Field(600, description="Optimisation steps.")
    learning_rate: PositiveFloat = Field(0.05, description="Adam's, at the start of a cosine decay.")
    smoothness: NonNegativeFloat = Field(2.0, description="Weight of the total variation.")

    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        size = context.client.size
        return self.refine(context, features, 0.5 + 0.01 * context.rng.normal(3, size, size))

    def refine(self, context: ReconstructionContext, features: Tensor, start: Tensor) -> Tensor:
        stage = Stage(
            name="Searching pixels",
            start={"images": start},
            render=lambda step: step["images"],
            loss=feature_loss(context, features),
            penalty=lambda _, images: self.smoothness * total_variation(images),
            constrain=lambda variables: variables["images"].clamp_(0, 1),
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=self.learning_rate, eps=1e-12),
            decay=True,
        )
        return context.descend(stage).variables["images"]

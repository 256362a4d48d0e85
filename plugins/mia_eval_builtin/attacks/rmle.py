from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import Access, ImageLoss, ReconstructionAttack, ReconstructionContext, Stage, Step, Tensors, resize

_COARSEST = 8
_BOUNDS = 20.0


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
    learning_rate: PositiveFloat = Field(
        0.03, description="Adam's for the coarsest level, at the start of a cosine decay."
    )
    levels: PositiveInt = Field(8, description="The most resolutions searched at once, each half the next.")
    smoothness: NonNegativeFloat = Field(2.0, description="Weight of the total variation.")

    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        size = context.client.size
        return self.refine(context, features, features.new_full((len(features), 3, size, size), 0.5))

    def refine(self, context: ReconstructionContext, features: Tensor, start: Tensor) -> Tensor:
        """Search a pyramid of corrections, the finer ones more slowly. Plain pixels get stuck in fine noise."""
        size = start.shape[-1]
        sides = [size >> level for level in reversed(range(min(self.levels, (size // _COARSEST).bit_length())))]
        levels = {str(side): start.new_zeros(len(start), 3, side, side) for side in sides}

        def compose(pyramid: Tensors, base: Tensor) -> Tensor:
            for depth, level in enumerate(pyramid[str(side)] for side in sides):
                base = base + resize(level, size) / 2**depth
            return base

        def penalty(_: Step, images: Tensor) -> Tensor:
            overshoot = (images - images.clamp(0, 1)).square().mean((1, 2, 3))  # a clamp would freeze those pixels
            return self.smoothness * total_variation(images) + _BOUNDS * overshoot

        stage = Stage(
            name="Searching pixels",
            start=levels,
            render=lambda step: compose(step.variables, start[step.rows]),
            loss=feature_loss(context, features),
            penalty=penalty,
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=self.learning_rate, eps=1e-12),
            decay=True,
        )
        return compose(context.descend(stage).variables, start).clamp(0, 1)

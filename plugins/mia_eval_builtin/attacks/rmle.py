from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import ImageLoss, ReconstructionContext, Stage, Step, Tensors, resize
from mia_eval_builtin.attacks.feature_search import FeatureSearch, total_variation

_COARSEST = 8
_BOUNDS = 20.0
_AXES = ((1.0, 1.0, 1.0), (0.25, 0.0, -0.25), (0.12, -0.24, 0.12))  # brightness, and two slower axes of colour
_COLOUR = 20.0  # in photographs, colour changes far more slowly than brightness


class RMLE(FeatureSearch):
    """Regularised maximum likelihood (He et al. 2019).

    Searches the pixels for an image with the same features, and keeps it smooth. It needs no prior.
    """

    name = "rmle"
    uses_prior = False
    trial = {"steps": 60}

    steps: PositiveInt = Field(600, description="Optimisation steps.")
    learning_rate: PositiveFloat = Field(
        0.03, description="Adam's for the coarsest level, at the start of a cosine decay."
    )
    levels: PositiveInt = Field(8, description="The most resolutions searched at once, each half the next.")
    smoothness: NonNegativeFloat = Field(2.0, description="Weight of the total variation.")

    def search(self, context: ReconstructionContext, features: Tensor, loss: ImageLoss) -> Tensor:
        size = context.client.size
        return self.refine(context, loss, features.new_full((len(features), 3, size, size), 0.5))

    def refine(
        self, context: ReconstructionContext, loss: ImageLoss, start: Tensor, guide: Tensor | None = None
    ) -> Tensor:
        """Search a pyramid of corrections, the finer ones more slowly. Plain pixels get stuck in fine noise.

        With a `guide`, what is kept smooth is the difference from it, so its own edges cost nothing.
        """
        size = start.shape[-1]
        sides = [size >> level for level in reversed(range(min(self.levels, (size // _COARSEST).bit_length())))]
        colours = start.new_tensor(_AXES).T
        levels = {str(side): start.new_zeros(len(start), 3, side, side) for side in sides}

        def compose(pyramid: Tensors, base: Tensor) -> Tensor:
            change = torch.stack([resize(pyramid[str(side)], size) / 2**depth for depth, side in enumerate(sides)]).sum(
                0
            )
            return base + (colours @ change.flatten(2)).view(base.shape)

        def penalty(step: Step, images: Tensor) -> Tensor:
            overshoot = (images - images.clamp(0, 1)).square().mean((1, 2, 3))  # a clamp would freeze those pixels
            rough = images if guide is None else images - guide[step.rows]
            colour = rough - rough.mean(1, keepdim=True)
            return self.smoothness * (total_variation(rough) + _COLOUR * total_variation(colour)) + _BOUNDS * overshoot

        stage = Stage(
            name="Searching pixels",
            start=levels,
            render=lambda step: compose(step.variables, start[step.rows]),
            loss=loss,
            penalty=penalty,
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=self.learning_rate, eps=1e-12),
            decay=True,
        )
        return compose(context.descend(stage).variables, start).clamp(0, 1)

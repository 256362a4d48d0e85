from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import ImageLoss, ReconstructionContext, Stage, Step, Tensors, resize
from mia_eval_builtin.attacks.feature_search import FeatureSearch, total_variation

_SEED_SIDE = 4


class LM(FeatureSearch):
    """Likelihood maximisation with a deep image prior, as Li et al. 2023 run it.

    Each image is drawn from fixed noise by a small, untrained network of its own, whose weights are searched. Such a
    network finds natural images before it finds noise. It needs no data.
    """

    name = "lm"
    uses_prior = False
    trial = {"steps": 60, "channels": 8}

    steps: PositiveInt = Field(600, description="Optimisation steps.")
    learning_rate: PositiveFloat = Field(0.03, description="Adam's, at the start of a cosine decay.")
    channels: PositiveInt = Field(32, description="The network's width.")
    smoothness: NonNegativeFloat = Field(1.0, description="Weight of the total variation.")

    def search(self, context: ReconstructionContext, features: Tensor, loss: ImageLoss) -> Tensor:
        size, width, rng = context.client.size, self.channels, context.rng
        sides = [side for side in (size >> level for level in reversed(range(1, 12))) if side >= _SEED_SIDE]
        # Every level gets noise of its own, which stands for the skip connections of the published network.
        seeds = [rng.normal(width, side, side) / 2**depth for depth, side in enumerate(sides)]
        weights = {str(side): rng.normal(width, width) / width**0.5 for side in sides}
        weights |= {f"{side} bias": features.new_zeros(len(features), width, 1) for side in sides}
        weights |= {"colours": features.new_zeros(len(features), 3, width + 1)}

        def draw(own: Tensors, rows: Tensor | slice) -> Tensor:
            values = torch.zeros_like(seeds[0][rows])
            for side, seed in zip(sides, seeds, strict=True):
                mixed = own[str(side)] @ (resize(values, side) + seed[rows]).flatten(2)
                values = F.leaky_relu(F.instance_norm(mixed) + own[f"{side} bias"], 0.2).unflatten(2, (side, side))
            colours = own["colours"][..., 1:] @ values.flatten(2) + own["colours"][..., :1]
            return resize(colours.unflatten(2, values.shape[2:]), size).sigmoid()

        def render(step: Step) -> Tensor:
            return draw(step.variables, step.rows)

        stage = Stage(
            name="lm: searching weights",
            start=weights,
            render=render,
            loss=loss,
            penalty=lambda _, images: self.smoothness * total_variation(images),
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=self.learning_rate, eps=1e-12),
            decay=True,
        )
        return draw(context.descend(stage).variables, slice(None))

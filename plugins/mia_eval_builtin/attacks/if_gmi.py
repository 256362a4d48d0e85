from dataclasses import replace
from functools import partial

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import ImageLoss, InversionContext, Step, Streams, Tensors, in_batches
from mia_eval_builtin.attacks.ppa import PPA


def onto_l1_ball(offsets: Tensor, radius: float) -> Tensor:
    """The nearest point to each row whose absolute values sum to `radius` or less."""
    sizes = offsets.flatten(1).abs()
    counts = torch.arange(1, sizes.shape[1] + 1, device=sizes.device)
    cut = ((sizes.sort(descending=True).values.cumsum(1) - radius) / counts).amax(1, keepdim=True).clamp_min(0)
    return offsets.sign() * (sizes - cut).clamp_min(0).view(offsets.shape)


class IFGMI(PPA):
    """IF-GMI (Qiu et al. 2024).

    Goes on from PPA into the generator. Each stage also moves one of its feature maps, from the coarsest, within an L1
    ball. The last stage gives the result. A prior with no feature maps gets coarse images in their place.
    """

    name = "if-gmi"

    candidates: PositiveInt = Field(50, description="Latents optimised for each class.")
    stages: list[PositiveInt] = Field([25] * 4, description="The steps at each feature map.")
    radii: list[PositiveFloat] = Field(
        [2000, 3000, 4000, 5000, 6000, 8000], min_length=1, description="Each stage's ball. The last serves the rest."
    )

    def refined(self, context: InversionContext, latents: Tensor, loss: ImageLoss, rng: Streams) -> Tensor:
        prior, offsets = context.prior, list[Tensor]()

        def render(step: Step) -> Tensor:
            moved = [*(one[step.rows] for one in offsets), step["offset"]]
            return self.cropped(prior.frame(prior.source.decode_with(moved, step["latents"])), step.rng)

        def constrain(radius: float, start: Tensor, variables: Tensors) -> None:
            variables["offset"].copy_(onto_l1_ball(variables["offset"], radius))
            variables["latents"].copy_(start + onto_l1_ball(variables["latents"] - start, radius))

        for depth, (steps, shape) in enumerate(zip(self.stages, prior.source.maps(), strict=False)):
            stage = replace(
                self.stage(context, latents, loss),
                name=f"if-gmi: feature map {depth + 1}",
                start={"latents": latents, "offset": latents.new_zeros(len(latents), *shape)},
                render=render,
                steps=steps,
                constrain=partial(constrain, self.radii[min(depth, len(self.radii) - 1)], latents),
            )
            found = context.descend(stage, rng).variables
            latents = found["latents"]
            offsets.append(found["offset"])

        def finished(part: slice) -> Tensor:
            return prior.frame(prior.source.decode_with([one[part] for one in offsets], latents[part])).clamp(0, 1)

        return torch.cat(list(in_batches(finished, len(latents), prior.batch)))

from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Access,
    Artefact,
    ReconstructionAttack,
    ReconstructionContext,
    Stage,
    Step,
    Tensors,
    in_batches,
    take_best,
)
from mia_eval_builtin.attacks.rmle import RMLE, feature_loss, total_variation


class Typical(Artefact):
    """The mean and deviation of each coordinate of the prior's latents."""

    def make(self, context: ReconstructionContext) -> Tensors:
        deviation, mean = torch.std_mean(context.prior.sample(context.rng, 10_000), dim=0)
        return {"mean": mean, "deviation": deviation}


class GLASS(ReconstructionAttack):
    """GAN-based latent space search (Li et al. 2023), on any prior.

    Searches the prior's noise from several starts, then its richest latent space (W+ in StyleGAN2) from the best of
    them. A linear prior has one space only, so there the search begins at the mean image.
    """

    name = "glass"
    access = frozenset({Access.CLIENT_GRADIENTS, Access.CLIENT_QUERIES})

    restarts: PositiveInt = Field(8, description="Starts of the search in noise space.")
    restart_steps: PositiveInt = Field(100, description="Steps from each of those starts.")
    steps: PositiveInt = Field(300, description="Steps in the richest space.")
    learning_rate: PositiveFloat | None = Field(None, description="Adam's there. By default 4 times the prior's.")
    noise: NonNegativeFloat = Field(0.45, description="Noise on the latents, in deviations. It fades early on.")
    penalty: NonNegativeFloat = Field(0.01, description="Weight of the latents' squared distance from their mean.")
    smoothness: NonNegativeFloat = Field(0.04, description="Weight of the total variation.")
    pixel_steps: NonNegativeInt = Field(0, description="Steps of rmle from the result. The paper has none.")

    def prepare(self) -> dict[str, Artefact]:
        return {"typical": Typical()}

    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        prior = context.prior.source
        mean, deviation = (context.artefacts["typical"][name] for name in ("mean", "deviation"))
        start = mean.expand(len(features), -1) if prior.is_linear else self._search_noise(context, features)

        def render(step: Step) -> Tensor:
            latents = step["latents"]
            if level := self.noise * max(0.0, 1 - step.done / 0.375) ** 2:
                latents = latents + level * deviation * step.rng.normal(*latents.shape[1:])
            return context.prior.decode(latents).clamp(0, 1)

        def penalty(step: Step, images: Tensor) -> Tensor:
            distance = ((step["latents"] - mean) / deviation).square().flatten(1).mean(1)
            return self.penalty * distance + self.smoothness * total_variation(images)

        stage = Stage(
            name="glass: searching latents",
            start={"latents": prior.extend(start)},
            render=render,
            loss=feature_loss(context, features),
            penalty=penalty,
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=self.learning_rate or 4 * prior.step_size, eps=1e-12),
            decay=True,
        )
        images = context.prior.images(context.descend(stage).variables["latents"])
        if not self.pixel_steps:
            return images
        return RMLE(steps=self.pixel_steps, learning_rate=0.02, levels=1).refine(context, features, images)

    def _search_noise(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        prior, rng = context.prior.source, context.rng.split(self.restarts)
        owners = torch.arange(len(features), device=features.device).repeat_interleave(self.restarts)
        loss = feature_loss(context, features)

        def penalty(step: Step, images: Tensor) -> Tensor:
            variance, mean = torch.var_mean(step["noise"], dim=1, correction=0)
            divergence = (mean.square() + variance - 1 - (variance + 1e-10).log()) / 2
            return divergence + self.smoothness * total_variation(images)

        stage = Stage(
            name="glass: searching noise",
            start={"noise": context.prior.noise(rng, 1)},
            render=lambda step: context.prior.decode(prior.latents(step["noise"])).clamp(0, 1),
            loss=lambda images, rows: loss(images, owners[rows]),
            penalty=penalty,
            steps=self.restart_steps,
            optimiser=partial(torch.optim.Adam, lr=0.05),
        )
        latents = prior.latents(context.descend(stage, rng).variables["noise"])

        def misfit(part: slice) -> Tensor:
            return context.mismatch(context.client.query(context.prior.images(latents[part])), features[owners[part]])

        misfits = torch.cat(list(in_batches(misfit, len(latents), context.client.batch)))
        return take_best(latents.unflatten(0, (-1, self.restarts)), -misfits.view(-1, self.restarts))

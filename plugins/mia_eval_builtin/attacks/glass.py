from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import chain

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Artefact,
    ImageLoss,
    Prior,
    ReconstructionContext,
    Stage,
    Step,
    Tensors,
    in_batches,
    rehearsed,
    take_best,
)
from mia_eval_builtin.attacks.feature_search import FeatureSearch, total_variation
from mia_eval_builtin.attacks.rmle import RMLE


class Typical(Artefact):
    """The mean and deviation of each coordinate of the prior's latents."""

    def make(self, context: ReconstructionContext) -> Tensors:
        deviation, mean = torch.std_mean(context.prior.sample(context.rng, 10_000), dim=0)
        return {"mean": mean, "deviation": deviation.clamp_min(1e-6)}


class LatentSearch(FeatureSearch):
    """GLASS's second stage and its variants, from whatever start a subclass finds."""

    steps: PositiveInt = Field(300, description="Steps in the prior's richest space.")
    learning_rate: PositiveFloat | None = Field(None, description="Adam's there. By default 4 times the prior's.")
    noise: NonNegativeFloat = Field(0.45, description="Noise on the latents, in deviations. It fades early on.")
    penalty: NonNegativeFloat | None = Field(
        None, description="Weight of the latents' squared distance. By default 0.01, or 0.08 if pixel steps follow."
    )
    smoothness: NonNegativeFloat = Field(0.04, description="Weight of the total variation.")
    clip: PositiveFloat | None = Field(None, description="Deviations that a latent may stray, in P+ for StyleGAN2.")
    unaligned: bool = Field(False, description="Also search StyleGAN2's constant input, or any other prior's pose.")
    tuning_steps: NonNegativeInt = Field(0, description="Steps on a copy of the generator's weights, for each image.")
    pixel_steps: NonNegativeInt = Field(0, description="Steps of rmle from the result. The paper has none.")

    def needs(self) -> dict[str, Artefact]:
        return {"typical": Typical()}

    def from_latents(
        self,
        context: ReconstructionContext,
        loss: ImageLoss,
        start: Tensor,
        centre: Tensor,
        guide: Tensor | None = None,
    ) -> Tensor:
        """`guide` is a first guess at each image. What the prior cannot draw of it is kept."""
        prior, deviation = context.prior.source, context.artefacts["typical"]["deviation"]
        start, centre = prior.extend(start), prior.extend(centre.expand(len(start), *centre.shape[1:]))
        weight = (0.08 if self.pixel_steps else 0.01) if self.penalty is None else self.penalty
        extra = None if guide is None else guide - context.prior.images(start)

        def draw(variables: Tensors, rows: Tensor | slice, source: Prior = prior) -> Tensor:
            latents = variables["latents"]
            drawn = source.decode_on(variables["canvas"], latents) if self.unaligned else source.decode(latents)
            return (context.prior.frame(drawn) + (0 if extra is None else extra[rows])).clamp(0, 1)

        def render(step: Step) -> Tensor:
            latents = step["latents"]
            if level := self.noise * max(0.0, 1 - step.done / 0.375) ** 2:
                latents = latents + level * deviation * step.rng.normal(*latents.shape[1:])
            return draw(step.variables | {"latents": latents}, step.rows)

        def penalty(step: Step, images: Tensor) -> Tensor:
            distance = ((step["latents"] - centre[step.rows]) / deviation).square().flatten(1).mean(1)
            return weight * distance + self.smoothness * total_variation(images)

        def constrain(variables: Tensors) -> None:
            if self.clip:
                standard = prior.to_standard(variables["latents"]).clamp(-self.clip, self.clip)
                variables["latents"].copy_(prior.from_standard(standard))

        stage = Stage(
            name=f"{self.name}: searching latents",
            start={"latents": start} | ({"canvas": prior.canvas(len(start)).to(start)} if self.unaligned else {}),
            render=render,
            loss=loss,
            penalty=penalty,
            constrain=constrain,
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=self.learning_rate or 4 * prior.step_size, eps=1e-12),
            decay=True,
        )
        found = context.descend(stage).variables

        def finished(part: slice) -> Tensor:
            own = {name: values[part] for name, values in found.items()}
            if not self.tuning_steps:
                return draw(own, part)
            rows = torch.arange(len(start), device=start.device)[part]
            return self._tuned(prior, lambda source: draw(own, part, source), lambda images: loss(images, rows))

        images = torch.cat(list(in_batches(finished, len(start), 1 if self.tuning_steps else context.prior.batch)))
        if not self.pixel_steps:
            return images
        return RMLE(steps=self.pixel_steps, learning_rate=0.02, levels=1).refine(context, loss, images, guide)

    def _tuned(self, prior: Prior, draw: Callable[[Prior], Tensor], loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Long runs erase the prior, so each tensor moves by a small share of its own size."""
        own = deepcopy(prior)
        tensors = [
            one.requires_grad_()
            for one in chain(own.parameters(), own.buffers())
            if one.is_floating_point() and one.numel() > 1
        ]
        groups = [{"params": [one], "lr": 5e-3 * float(one.detach().std())} for one in tensors]
        optimiser = torch.optim.Adam(groups, eps=1e-12)
        with torch.enable_grad():
            for _ in rehearsed(range(self.tuning_steps)):
                optimiser.zero_grad()
                images = draw(own)
                (loss(images) + self.smoothness * total_variation(images)).sum().backward()
                optimiser.step()
        return draw(own).detach()


class GLASS(LatentSearch):
    """GAN-based latent space search (Li et al. 2023), on any prior.

    Searches the prior's noise from several starts, then its richest latent space (W+ in StyleGAN2) from the best of
    them. A linear prior has one space only, so there the search begins at the mean image.
    """

    name = "glass"
    trial = {"steps": 60}

    restarts: PositiveInt = Field(8, description="Starts of the search in noise space.")
    restart_steps: PositiveInt = Field(100, description="Steps from each of those starts.")

    def search(self, context: ReconstructionContext, features: Tensor, loss: ImageLoss) -> Tensor:
        mean = context.artefacts["typical"]["mean"][None]
        linear = context.prior.source.is_linear
        start = mean.expand(len(features), -1) if linear else self._search_noise(context, loss, len(features))
        return self.from_latents(context, loss, start, mean)

    def _search_noise(self, context: ReconstructionContext, loss: ImageLoss, count: int) -> Tensor:
        prior, rng = context.prior.source, context.rng.split(self.restarts)
        owners = torch.arange(count, device=rng.device).repeat_interleave(self.restarts)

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
        misfits = in_batches(
            lambda part: loss(context.prior.images(latents[part]), owners[part]), len(latents), context.client.batch
        )
        return take_best(latents.unflatten(0, (-1, self.restarts)), -torch.cat(list(misfits)).view(-1, self.restarts))

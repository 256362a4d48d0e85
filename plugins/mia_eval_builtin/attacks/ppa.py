from functools import partial

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import Artefact, Inversion, InversionContext, Stage, Step, Streams, in_batches, random_views
from mia_eval_builtin.attacks.losses import IdentityLossAttack, own_logit
from mia_eval_builtin.attacks.pool import Pool, best_of_pool


class PPA(IdentityLossAttack):
    """Plug & Play Attack (Struppek et al. 2022).

    Starts from each class's best latents in one pool, descends the identity loss under random crops, and keeps the
    result that best survives stronger ones.
    """

    name = "ppa"

    pool: PositiveInt = Field(2000, description="Latents scored, once for all classes.")
    truncation: float = Field(0.5, gt=0, le=1, description="Pulls the pool towards the typical image.")
    candidates: PositiveInt = Field(20, description="Latents optimised for each class.")
    steps: PositiveInt = Field(70, description="Optimisation steps.")
    learning_rate: PositiveFloat | None = Field(None, description="Adam's. By default the prior's: 0.005 in StyleGAN2.")
    crop: float = Field(0.9, gt=0, le=1, description="Least share of the area that a step's random crop keeps.")
    final_views: NonNegativeInt = Field(100, description="Views for the final selection; 0 scores the plain image.")

    @property
    def width(self) -> int:
        return self.candidates * (self.smoother.samples if self.smoother else 1)

    def prepare(self) -> dict[str, Artefact]:
        return {**super().prepare(), "pool": Pool(size=self.pool, truncation=self.truncation, mirrored=True)}

    def run(self, context: InversionContext) -> Inversion:
        starts = best_of_pool(context.artefacts["pool"], context.classes, self.candidates)
        classes, count = starts.shape[:2]
        labels, rng = context.classes.repeat_interleave(count), context.rng.split(count)
        descent = context.descend(self.stage(context, starts.flatten(0, 1), labels), rng)
        images = context.prior.images(descent.variables["latents"])
        best = self._robustness(context, images, labels, rng).view(classes, count).argmax(1)
        best += count * torch.arange(classes, device=best.device)
        chosen = descent.rows(best)
        return Inversion(images[best], images.unflatten(0, (classes, count)), chosen, chosen.path["latents"])

    def stage(self, context: InversionContext, starts: Tensor, labels: Tensor) -> Stage:
        def render(step: Step) -> Tensor:
            images = context.prior.decode(step["latents"])
            return random_views(images, step.rng, scale=(self.crop, 1.0)) if self.crop < 1 else images

        rate = self.learning_rate or context.prior.source.step_size
        return Stage(
            name="ppa: optimising",
            start={"latents": starts},
            render=render,
            loss=self.objective(context, labels),
            smoother=self.smoother,
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=rate, betas=(0.1, 0.1)),
        )

    def _robustness(self, context: InversionContext, images: Tensor, labels: Tensor, rng: Streams) -> Tensor:
        owners = torch.arange(len(images), device=images.device).repeat_interleave(max(1, self.final_views))

        def confidence(part: slice) -> Tensor:
            rows = owners[part]
            views = images[rows]
            if self.final_views:
                views = random_views(views, rng[rows], scale=(0.5, 0.9), ratio=(0.8, 1.2), flip=0.5)
            return own_logit(context.target.scores(views), labels[rows])

        scores = torch.cat(list(in_batches(confidence, len(owners), context.target.batch)))
        return scores.view(len(images), -1).logsumexp(1)

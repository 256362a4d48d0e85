from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from mia_eval.sdk import (
    Artefact,
    ImageLoss,
    Inversion,
    InversionContext,
    SmootherOption,
    Stage,
    Step,
    Streams,
    random_views,
)
from mia_eval_builtin.attacks.candidates import CandidateSearch, Objective, Views, ranked
from mia_eval_builtin.attacks.pool import Pool, best_of_pool
from mia_eval_builtin.smoothers.taa import TAA

_PUBLISHED = {"smoother": None, "momentum": 0.1, "survivors": None, "patience": None, "final_views": 100}
_PRESETS: dict[str, Mapping[str, Any]] = {"published": _PUBLISHED, "published-taa": _PUBLISHED | {"smoother": "taa"}}
_REVIEW, _SMALLEST_GAIN = 10, 0.01


class PPA(CandidateSearch):
    """Plug & Play Attack (Struppek et al. 2022).

    Starts from each class's best latents in one pool, descends the identity loss under random crops, and keeps the
    result that best survives stronger ones. By default, momentum averages a few views a step, weak candidates are
    dropped, and a search stops once it has converged. The preset `published` gives the paper's defaults, and
    `published-taa` adds the 50 views of Peng et al. 2025.
    """

    name = "ppa"

    preset: Literal["quick", "published", "published-taa"] = Field(
        "quick", description="Whose defaults the other options have."
    )
    smoother: SmootherOption = Field(TAA(samples=2), description="Averages the gradient over each image's neighbours.")
    pool: PositiveInt = Field(2000, description="Latents scored, once for all classes.")
    truncation: float = Field(0.5, gt=0, le=1, description="Pulls the pool towards the typical image.")
    candidates: PositiveInt = Field(20, description="Latents optimised for each class.")
    survivors: PositiveInt | None = Field(4, description="Every 10 steps the weaker half is dropped, down to this.")
    steps: PositiveInt = Field(70, description="Optimisation steps.")
    patience: PositiveInt | None = Field(20, description="A search stops when so many steps gain next to nothing.")
    learning_rate: PositiveFloat | None = Field(None, description="Adam's. By default the prior's: 0.005 in StyleGAN2.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Both of Adam's decay rates.")
    crop: float = Field(0.9, gt=0, le=1, description="Least share of the area that a step's random crop keeps.")
    final_views: NonNegativeInt = Views(20)

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, values: Any) -> Any:
        return {**_PRESETS.get(str(values.get("preset")), {}), **values} if isinstance(values, Mapping) else values

    @property
    def width(self) -> int:
        return self.candidates * (self.smoother.samples if self.smoother else 1)

    def prepare(self) -> dict[str, Artefact]:
        return {**super().prepare(), "pool": Pool(size=self.pool, truncation=self.truncation, mirrored=True)}

    def search(self, context: InversionContext, objective: Objective) -> Inversion:
        starts = best_of_pool(context.artefacts["pool"], context.classes, self.candidates)
        classes, count = starts.shape[:2]
        labels, rng = context.classes.repeat_interleave(count), context.rng.split(count)
        referee = _Referee(self, classes, torch.arange(classes * count, device=labels.device))
        loss = objective(labels)
        descent = context.descend(self.stage(context, starts.flatten(0, 1), loss, referee), rng).rows(referee.left)
        latents, rng = descent.variables["latents"], rng[referee.left]
        images = self.refined(context, latents, lambda images, rows: loss(images, referee.left[rows]), rng)
        return self.choose(context, images, descent, descent.path["latents"], rng)

    def refined(self, context: InversionContext, latents: Tensor, loss: ImageLoss, rng: Streams) -> Tensor:
        return context.prior.images(latents)

    def cropped(self, images: Tensor, rng: Streams) -> Tensor:
        return random_views(images, rng, scale=(self.crop, 1.0)) if self.crop < 1 else images

    def stage(
        self, context: InversionContext, starts: Tensor, loss: ImageLoss, referee: _Referee | None = None
    ) -> Stage:
        def render(step: Step) -> Tensor:
            return self.cropped(context.prior.decode(step["latents"]), step.rng)

        rate = self.learning_rate or context.prior.source.step_size
        return Stage(
            name=f"{self.name}: optimising",
            start={"latents": starts},
            render=render,
            loss=loss,
            smoother=self.smoother,
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=rate, betas=(self.momentum, self.momentum)),
            finished=referee if self.survivors or self.patience else None,
            review=_REVIEW,
        )


class _Referee:
    """Judges each candidate by its recent loss, which the random views make a robust score."""

    def __init__(self, options: PPA, classes: int, left: Tensor) -> None:
        self.options, self.classes, self.left = options, classes, left

    def __call__(self, losses: Tensor) -> Tensor:
        lately, survivors, patience = losses[:, -_REVIEW:].mean(1), self.options.survivors, self.options.patience
        if survivors:
            order = ranked(-lately[self.left], self.classes)
            self.left = self.left[order[:, : max(survivors, -(-order.shape[1] // 2))]].flatten()
        stops = torch.ones_like(lately, dtype=torch.bool).index_fill_(0, self.left, False)
        if patience and losses.shape[1] >= 2 * patience:
            before, since = (part.mean(1) for part in losses[:, -2 * patience :].chunk(2, dim=1))
            stops |= before - since <= _SMALLEST_GAIN * (losses[:, 0] - since)
        return stops

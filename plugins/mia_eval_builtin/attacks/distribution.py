"""The search for a distribution of latents, which KEDMI and VMI share."""

from abc import abstractmethod
from functools import partial

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import FramedPrior, Inversion, InversionContext, Stage, Step, Streams, Tensors
from mia_eval_builtin.attacks.candidates import CandidateSearch, Objective
from mia_eval_builtin.attacks.losses import Loss, LossName


class DistributionSearch(CandidateSearch):
    """Its first choice is the distribution's centre or one of its draws, whichever best survives strong crops."""

    loss: LossName = Loss("cross-entropy")
    steps: PositiveInt = Field(2400, description="Optimisation steps.")
    draws: PositiveInt = Field(1, description="Latents drawn at each step.")
    learning_rate: PositiveFloat = Field(0.02, description="Adam's.")
    candidates: PositiveInt = Field(5, description="Images drawn for each class at the end.")

    @property
    def width(self) -> int:
        return max(self.candidates, self.smoother.samples if self.smoother else 1)

    @abstractmethod
    def start(self, prior: FramedPrior, rng: Streams) -> Tensors: ...

    @abstractmethod
    def draw(self, variables: Tensors, rng: Streams) -> Tensor:
        """One point a row, in the prior's standard coordinates."""

    @abstractmethod
    def centre(self, variables: Tensors) -> Tensor:
        """The variables may have any number of leading axes."""

    @abstractmethod
    def penalty(self, prior: FramedPrior, step: Step, images: Tensor) -> Tensor: ...

    def search(self, context: InversionContext, objective: Objective) -> Inversion:
        prior, rng = self.searched(context), context.rng
        latents = prior.source.from_standard
        descent = context.descend(
            Stage(
                name=f"{self.name}: optimising",
                start=self.start(prior, rng),
                render=lambda step: prior.decode(latents(self.draw(step.variables, step.rng))),
                loss=objective(context.classes),
                penalty=partial(self.penalty, prior),
                smoother=self.smoother,
                steps=self.steps,
                draws=self.draws,
                optimiser=partial(torch.optim.Adam, lr=self.learning_rate),
            )
        )
        points = [self.centre(descent.variables), *(self.draw(descent.variables, rng) for _ in range(self.candidates))]
        images = torch.stack([prior.images(latents(point)) for point in points], dim=1)
        best = self.order(context, images.flatten(0, 1), rng.split(len(points)))[:, 0]
        path = latents(self.centre(descent.path))
        path = path.mean(2) if path.dim() == 4 else path  # alignment is taken in the prior's plain latents
        return Inversion(images.flatten(0, 1)[best], images[:, 1:], descent, path)

from functools import partial

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import GradientAttack, ImageLoss, Inversion, InversionContext, Stage
from mia_eval_builtin.attacks.losses import cross_entropy


class MIFace(GradientAttack):
    """MI-Face (Fredrikson et al. 2015).

    Raises the class's probability over the pixels, from black and with no prior. On a deep network that gives
    confident noise, so it is a baseline, and its failure shows nothing.
    """

    name = "mi-face"
    uses_prior = False
    trial = {"steps": 100, "learning_rate": 1.0}

    steps: PositiveInt = Field(5000, description="The most steps.")
    learning_rate: PositiveFloat = Field(0.1, description="The step along the gradient.")
    confidence: float = Field(0.99, gt=0, le=1, description="A class stops at this probability.")
    patience: PositiveInt = Field(100, description="It also stops after so many steps with no gain.")

    @property
    def width(self) -> int:
        return self.smoother.samples if self.smoother else 1

    def objective(self, context: InversionContext, labels: Tensor) -> ImageLoss:
        """One less the probability has no digits left while that is tiny, so the one is left out."""
        return lambda images, rows: -(-cross_entropy(context.target.logits(images), labels[rows])).exp()

    def run(self, context: InversionContext) -> Inversion:
        def finished(losses: Tensor) -> Tensor:
            return (losses[:, -1] <= -self.confidence) | (losses.shape[1] - losses.argmin(1) > self.patience)

        size = context.target.size
        stage = Stage(
            name="mi-face: optimising",
            start={"pixels": torch.zeros(len(context.classes), 3, size, size, device=context.classes.device)},
            render=lambda step: step["pixels"],
            loss=self.objective(context, context.classes),
            constrain=lambda variables: variables["pixels"].clamp_(0, 1),
            smoother=self.smoother,
            steps=self.steps,
            optimiser=partial(torch.optim.SGD, lr=self.learning_rate),
            finished=finished,
        )
        descent = context.descend(stage)
        return Inversion(descent.variables["pixels"], descent=descent)

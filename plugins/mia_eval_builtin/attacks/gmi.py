from functools import partial

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import FramedPrior, Inversion, InversionContext, Stage
from mia_eval_builtin.attacks.candidates import CandidateSearch, Objective
from mia_eval_builtin.attacks.losses import Loss, LossName

Weight = partial(Field, 100.0, description="Weight of the identity loss, beside the discriminator's.")
Clip = partial(Field, 1.0, description="Deviations that a latent's coordinate may lie from its mean.")


def implausibility(prior: FramedPrior, images: Tensor) -> Tensor:
    """Zero for a prior with no discriminator, which the clip alone then holds."""
    found = prior.source.implausibility(images)
    return 0 * images[:, 0, 0, 0] if found is None else found


class GMI(CandidateSearch):
    """Generative model inversion (Zhang et al. 2020).

    From random latents, descends the identity loss and the loss of the prior's discriminator. Its own prior is `dcgan`.
    """

    name = "gmi"
    trial = {"steps": 60, "candidates": 2}

    loss: LossName = Loss("cross-entropy")
    candidates: PositiveInt = Field(5, description="Restarts for each class.")
    steps: PositiveInt = Field(2400, description="Optimisation steps.")
    learning_rate: PositiveFloat = Field(0.02 / 60, description="SGD's. The paper's 0.02 is for a mean of 60 losses.")
    weight: PositiveFloat = Weight()
    clip: PositiveFloat = Clip()

    @property
    def width(self) -> int:
        return self.candidates * (self.smoother.samples if self.smoother else 1)

    def search(self, context: InversionContext, objective: Objective) -> Inversion:
        prior, rng = context.prior, context.rng.split(self.candidates)
        descent = context.descend(
            Stage(
                name="gmi: optimising",
                start={"point": prior.source.to_standard(prior.sample(rng, 1))},
                render=lambda step: prior.decode(prior.source.from_standard(step["point"])),
                loss=objective(context.classes.repeat_interleave(self.candidates)),
                penalty=lambda _, images: implausibility(prior, images) / self.weight,
                constrain=lambda variables: variables["point"].clamp_(-self.clip, self.clip),
                smoother=self.smoother,
                steps=self.steps,
                optimiser=partial(torch.optim.SGD, lr=self.weight * self.learning_rate, momentum=0.9, nesterov=True),
            ),
            rng,
        )
        latents, path = (prior.source.from_standard(part["point"]) for part in (descent.variables, descent.path))
        return self.choose(context, prior.images(latents), descent, path, rng)

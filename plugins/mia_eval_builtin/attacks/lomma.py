from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import Access, Artefact, Host, ImageLoss, Inversion, InversionContext, Tensors, Weights, resize
from mia_eval_builtin.attacks.candidates import Base, Wrapper
from mia_eval_builtin.attacks.learning import learn
from mia_eval_builtin.attacks.losses import Anchor, cross_entropy, own_logit
from mia_eval_builtin.attacks.students import NAMES, Student, downloads


class Distilled(Student):
    access = frozenset({Access.GRADIENTS})

    number: int  # so that two of one architecture differ

    def make(self, context: InversionContext) -> Tensors:
        torch.manual_seed(int(context.rng.generators[0].integers(1 << 62)))
        student = self.new(context, context.target.classes)

        def loss(images: Tensor, _: Tensor) -> Tensor:
            with torch.no_grad():
                answers = context.target.logits(images).softmax(1)
            logits = student(2 * resize(images, self.size(context)) - 1).float()
            return F.cross_entropy(logits, answers, reduction="none")

        return learn(student, loss, context, name=f"Distilling {self.network}", steps=self.steps, rate=1e-3)


class LOMMA(Wrapper):
    """Logit maximisation and model augmentation (Nguyen et al. 2023), on `gmi`, `kedmi` or another search.

    Raises the class's logit in the model and in students that are distilled from it on public images, and holds the
    model's features near those of public images. With no students it is the paper's +LOM, and with cross-entropy +MA.
    """

    name = "lomma"
    trial = {"base": {"name": "gmi", "steps": 40, "candidates": 2}, "students": ["compact"], "training": 20}

    base: Base = Field("gmi", description="The attack whose search it uses, with that attack's options.")  # type: ignore[assignment]
    loss: Literal["lom", "cross-entropy"] = Field("lom", description="The identity loss, in place of the base's.")
    anchor: NonNegativeFloat = Field(1.0, description="Weight of the features' distance from those of public images.")
    students: list[str] = Field(
        ["timm/efficientnet_b0.ra_in1k", "timm/efficientnet_b1.ft_in1k", "timm/efficientnet_b2.ra_in1k"],
        description=f"Any number of {NAMES}.",
    )
    training: PositiveInt = Field(18_000, description="Steps of each student's training, on 32 images each.")

    @property
    def _students(self) -> dict[str, Distilled]:
        return {
            f"student {at}": Distilled(network=one, steps=self.training, number=at)
            for at, one in enumerate(self.students)
        }

    def downloads(self, host: Host) -> Sequence[Weights]:
        return downloads(self.students, host)

    def prepare(self) -> dict[str, Artefact]:
        return {**self.inner.prepare(), **({"anchor": Anchor()} if self.loss == "lom" else {}), **self._students}

    def objective(self, context: InversionContext, labels: Tensor) -> ImageLoss:
        views = [
            one.view(context, context.artefacts[name], context.target.classes) for name, one in self._students.items()
        ]

        def loss(images: Tensor, rows: Tensor) -> Tensor:
            if self.loss == "cross-entropy":
                return torch.stack(
                    [cross_entropy(one.logits(images), labels[rows]) for one in (context.target, *views)]
                ).mean(0)
            features, own = context.target.features_and_logits(images)
            logits = torch.stack([own, *(view.logits(images) for view in views)]).mean(0)
            distance = (features - context.artefacts["anchor"]["mean"]).square().mean(1)
            return self.anchor * distance - own_logit(logits, labels[rows])

        return loss

    def run(self, context: InversionContext) -> Inversion:
        return self.inner.search(context, partial(self.objective, context))

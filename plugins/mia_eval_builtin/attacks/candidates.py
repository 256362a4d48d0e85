"""What the attacks that search several candidates a class have in common."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Annotated, Self

import torch
from pydantic import BeforeValidator, Field, NonNegativeInt, SerializeAsAny, model_validator
from torch import Tensor

from mia_eval.sdk import (
    Descent,
    FramedPrior,
    GradientAttack,
    ImageLoss,
    Inversion,
    InversionContext,
    Streams,
    chooser,
    in_batches,
    random_views,
)
from mia_eval_builtin.attacks.losses import IdentityLossAttack, own_logit

Objective = Callable[[Tensor], ImageLoss]  # from each row's class to the loss

Views = partial(Field, description="Strong crops that the final selection averages over; 0 scores the plain image.")


def robustness(confidence: ImageLoss, images: Tensor, views: int, rng: Streams, batch: int) -> Tensor:
    """The logarithm of each image's summed probability under strong crops, which a brittle result does not survive."""
    owners = torch.arange(len(images)).repeat_interleave(max(1, views))

    @torch.no_grad()
    def score(part: slice) -> Tensor:
        rows = owners[part].to(images.device)
        strong = partial(random_views, rng=rng[owners[part]], scale=(0.5, 0.9), ratio=(0.8, 1.2), flip=0.5)
        return confidence(strong(images[rows]) if views else images[rows], rows)

    return torch.cat(list(in_batches(score, len(owners), batch))).view(len(images), -1).logsumexp(1)


def ranked(merits: Tensor, classes: int) -> Tensor:
    """Each class's rows, from its best, where the rows of a class stand together."""
    order = merits.nan_to_num(-torch.inf).view(classes, -1).argsort(dim=1, descending=True, stable=True)
    return order + order.shape[1] * torch.arange(classes, device=order.device)[:, None]


class CandidateSearch(IdentityLossAttack):
    """Its search takes any objective, so that another attack can wrap it."""

    final_views: NonNegativeInt = Views(20)

    def run(self, context: InversionContext) -> Inversion:
        return self.search(context, partial(self.objective, context))

    @abstractmethod
    def search(self, context: InversionContext, objective: Objective) -> Inversion: ...

    def order(self, context: InversionContext, images: Tensor, rng: Streams) -> Tensor:
        labels = context.classes.repeat_interleave(len(images) // len(context.classes))

        def confidence(views: Tensor, rows: Tensor) -> Tensor:
            return own_logit(context.target.scores(views), labels[rows])

        return ranked(robustness(confidence, images, self.final_views, rng, context.target.batch), len(context.classes))

    def choose(
        self, context: InversionContext, images: Tensor, descent: Descent, path: Tensor, rng: Streams
    ) -> Inversion:
        """Each argument has one row a candidate."""
        order = self.order(context, images, rng)
        return Inversion(images[order[:, 0]], images[order], descent.rows(order[:, 0]), path[order[:, 0]])


Base = Annotated[SerializeAsAny[CandidateSearch], BeforeValidator(chooser(CandidateSearch))]


class Wrapper(GradientAttack):
    """An attack that is built on another, which takes its prior and, if it has one, its smoother."""

    base: Base

    @model_validator(mode="after")
    def _has_one_prior(self) -> Self:
        if self.base is None or self.base.prior:
            raise ValueError(f"`base` must be an attack with no `prior`. Name that on {self.name} itself.")
        return self

    @property
    def inner(self) -> CandidateSearch:
        return self.base.model_copy(update={"smoother": self.smoother}) if self.smoother else self.base

    @property
    def width(self) -> int:
        return self.inner.width

    def searched(self, context: InversionContext) -> FramedPrior:
        return self.inner.searched(context)

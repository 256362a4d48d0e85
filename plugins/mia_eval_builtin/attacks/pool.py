"""One pool of candidates, made and classified once for all classes."""

import math

import torch
from torch import Tensor

from mia_eval.sdk import Access, Artefact, InversionContext, Tensors, in_batches, progress


class Pool(Artefact):
    """Holds `members` (latents, or indices of public images) and their log-probabilities for the attacked classes.

    An attack that sees labels alone gets 0 for the label, and −∞ for the rest.
    """

    size: int
    truncation: float = 1.0
    mirrored: bool = False  # average each image's probabilities with its mirror image's
    prefers_public: bool = False
    clip: float | None = None  # in the prior's standard coordinates

    def make(self, context: InversionContext) -> Tensors:
        if self.prefers_public and context.public:
            members = context.rng.uniform(len(context.public))[0].argsort()[: self.size]
        else:
            members = context.prior.sample(context.rng, self.size, self.truncation)
            if self.clip:
                source = context.prior.source
                members = source.from_standard(source.to_standard(members).clamp(-self.clip, self.clip))

        def score(part: slice) -> Tensor:
            images = pool_images(context, members[part])
            advance(len(images))
            if Access.SCORES not in context.target.access:
                return (context.target.labels(images)[:, None] == context.classes).float().log()
            scores = context.target.scores(images)
            if self.mirrored:
                scores = torch.logaddexp(scores, context.target.scores(images.flip(-1))) - math.log(2)
            return scores[:, context.classes]

        with progress("Scoring the candidate pool", len(members)) as advance:
            scores = torch.cat(list(in_batches(score, len(members), context.target.batch)))
        return {"members": members, "scores": scores, "classes": context.classes}


def pool_images(context: InversionContext, members: Tensor) -> Tensor:
    if members.is_floating_point() or context.public is None:
        return context.prior.images(members)
    return context.public.load(members.tolist()).to(members.device)


def positions(among: Tensor, classes: Tensor) -> Tensor:
    """Where each class stands among those that an artefact was made for, or one past their end."""
    matches = among == classes[:, None]
    return torch.where(matches.any(1), matches.int().argmax(1), len(among))


def pool_scores(pool: Tensors, classes: Tensor) -> Tensor:
    return pool["scores"][:, positions(pool["classes"], classes)].T.nan_to_num(-torch.inf, neginf=-torch.inf)


def best_of_pool(pool: Tensors, classes: Tensor, count: int, first: int | None = None) -> Tensor:
    """Each class's best members, or its best of the `first`, as (classes, count, ...). A small pool gives all."""
    return pool["members"][
        pool_scores(pool, classes)[:, :first].argsort(dim=1, descending=True, stable=True)[:, :count]
    ]

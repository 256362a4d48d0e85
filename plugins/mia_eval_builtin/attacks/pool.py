"""One pool of candidates, made and classified once for all classes."""

import math

import torch
from torch import Tensor

from mia_eval.sdk import Artefact, InversionContext, Tensors, in_batches, progress


class Pool(Artefact):
    """Holds `members` (latents, or indices of public images) and their log-probabilities for the attacked classes."""

    size: int
    truncation: float = 1.0
    mirrored: bool = False  # average each image's probabilities with its mirror image's
    prefers_public: bool = False

    def make(self, context: InversionContext) -> Tensors:
        if self.prefers_public and context.public:
            members = context.rng.uniform(len(context.public))[0].argsort()[: self.size]
        else:
            members = context.prior.sample(context.rng, self.size, self.truncation)

        def score(part: slice) -> Tensor:
            images = pool_images(context, members[part])
            scores = context.target.scores(images)
            if self.mirrored:
                scores = torch.logaddexp(scores, context.target.scores(images.flip(-1))) - math.log(2)
            advance(len(images))
            return scores[:, context.classes]

        with progress("Scoring the candidate pool", len(members)) as advance:
            scores = torch.cat(list(in_batches(score, len(members), context.target.batch)))
        return {"members": members, "scores": scores, "classes": context.classes}


def pool_images(context: InversionContext, members: Tensor) -> Tensor:
    if members.is_floating_point() or context.public is None:
        return context.prior.images(members)
    return context.public.load(members.tolist()).to(members.device)


def best_of_pool(pool: Tensors, classes: Tensor, count: int) -> Tensor:
    """Each class's best members, as (classes, count, ...). A smaller pool gives all that it has."""
    columns = (pool["classes"] == classes[:, None]).int().argmax(1)
    order = pool["scores"][:, columns].T.nan_to_num(-torch.inf).argsort(dim=1, descending=True, stable=True)
    return pool["members"][order[:, :count]]

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mia_eval.sdk import Access, Artefact, Inversion, InversionContext, Milestone, QueryAttack
from mia_eval_builtin.attacks.pool import Pool, best_of_pool, pool_images


class LookAlike(QueryAttack):
    """The mean of the strangers whom the model most takes for the person.

    The baseline for what resemblance alone explains, and the safety net where gradients are blocked. The strangers
    are the public images or, without them, samples of the prior.
    """

    name = "look-alike"
    access = frozenset({Access.SCORES})

    milestones: int = Field(0, ge=0, le=8, description=QueryAttack.model_fields["milestones"].description)
    pool: PositiveInt = Field(5000, description="Images scored, once for all classes.")
    top: PositiveInt = Field(30, description="Images averaged for each class.")

    def prepare(self) -> dict[str, Artefact]:
        return {"pool": Pool(size=self.within_budget(self.pool), prefers_public=True)}

    def run(self, context: InversionContext) -> Inversion:
        pool = context.artefacts["pool"]

        def means(first: int | None) -> Tensor:
            chosen = best_of_pool(pool, context.classes, self.top, first)
            return torch.stack([pool_images(context, members).mean(0) for members in chosen])

        earlier = [Milestone(means(first), shared=first) for first in self.marks(len(pool["members"]))]
        return Inversion(means(None), milestones=earlier)

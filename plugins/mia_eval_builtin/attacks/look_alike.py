import torch
from pydantic import Field, PositiveInt

from mia_eval.sdk import Access, Artefact, Inversion, InversionAttack, InversionContext
from mia_eval_builtin.attacks.pool import Pool, best_of_pool, pool_images


class LookAlike(InversionAttack):
    """The mean of the strangers whom the model most takes for the person.

    The baseline for what resemblance alone explains, and the safety net where gradients are blocked. The strangers
    are the public images or, without them, samples of the prior.
    """

    name = "look-alike"
    access = frozenset({Access.SCORES})

    pool: PositiveInt = Field(5000, description="Images scored, once for all classes.")
    top: PositiveInt = Field(30, description="Images averaged for each class.")

    def prepare(self) -> dict[str, Artefact]:
        return {"pool": Pool(size=self.pool, prefers_public=True)}

    def run(self, context: InversionContext) -> Inversion:
        chosen = best_of_pool(context.artefacts["pool"], context.classes, self.top)
        return Inversion(torch.stack([pool_images(context, members).mean(0) for members in chosen]))

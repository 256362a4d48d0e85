from dataclasses import dataclass

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Access,
    Artefact,
    Inversion,
    InversionContext,
    Milestone,
    QueryAttack,
    Streams,
    evolve,
    take_best,
)
from mia_eval_builtin.attacks.losses import own_logit
from mia_eval_builtin.attacks.pool import Pool, best_of_pool


class Mirror(QueryAttack):
    """MIRROR's genetic search (An et al. 2022), which needs the scores alone.

    Breeds each class's best latents from one pool, and keeps them where the prior's samples lie. It costs
    pool + classes × population × generations queries.
    """

    name = "mirror"
    access = frozenset({Access.SCORES})

    pool: int = Field(5000, ge=2, description="Latents scored, once for all classes.")
    population: int = Field(100, ge=2, description="Latents in each class's generation.")
    generations: PositiveInt = Field(100, description="Generations bred.")
    mutation: float = Field(0.1, ge=0, le=1, description="Chance that a coordinate mutates.")
    step: NonNegativeFloat = Field(0.1, description="The largest mutation, in the coordinate's deviations.")
    clip: PositiveFloat = Field(1.0, description="Deviations that a coordinate may lie from its mean.")

    @property
    def width(self) -> int:
        return self.population

    def prepare(self) -> dict[str, Artefact]:
        return {"pool": Pool(size=self.within_budget(self.pool, 0.5))}

    def run(self, context: InversionContext) -> Inversion:
        prior, pool = context.prior.source, context.artefacts["pool"]

        def images(genes: Tensor) -> Tensor:
            return context.prior.images(prior.from_standard(genes))

        def fitness(genes: Tensor, rows: Tensor) -> Tensor:
            return own_logit(context.target.scores(images(genes)), context.classes[rows])

        founders = prior.to_standard(best_of_pool(pool, context.classes, self.population))
        rounds = min(self.generations, context.allowance // founders.shape[1])
        if rounds == 0:
            return Inversion(images(founders[:, 0]))
        breeder = _Breeder(self, founders, context.rng)
        result = evolve(breeder, fitness, name="mirror: breeding", rounds=rounds, batch=context.target.batch)
        earlier = [Milestone(images(result.after(mark).best), mark * founders.shape[1]) for mark in self.marks(rounds)]
        return Inversion(images(result.best), milestones=earlier)


@dataclass
class _Breeder:
    options: Mirror
    population: Tensor
    rng: Streams

    def ask(self) -> Tensor:
        return self.population.clamp(-self.options.clip, self.options.clip)

    def tell(self, candidates: Tensor, fitness: Tensor) -> None:
        _, size, genes = candidates.shape
        parents = torch.searchsorted(fitness.softmax(1).cumsum(1), self.rng.uniform(2 * size)).clamp(max=size - 1)
        mothers, fathers = candidates.take_along_dim(parents[..., None], dim=1).chunk(2, dim=1)
        hers, his = fitness.gather(1, parents)[..., None].chunk(2, dim=1)
        inherit, mutate, amount = self.rng.uniform(3, size, genes).unbind(1)
        children = torch.where(inherit < (hers - his).sigmoid(), mothers, fathers)
        self.population = children + (mutate < self.options.mutation) * self.options.step * (2 * amount - 1)
        self.population[:, 0] = take_best(candidates, fitness)

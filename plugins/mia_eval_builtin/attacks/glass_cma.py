import numpy as np
import torch
from cmaes import CMA, SepCMA
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import Access, InputError, ReconstructionAttack, ReconstructionContext, Streams, evolve, take_best

_MOST_FOR_A_COVARIANCE = 128


class BlackBoxGLASS(ReconstructionAttack):
    """GLASS with no gradient (Li et al. 2023): CMA-ES in the prior's standard coordinates, from the best of a pool.

    It costs pool + generations × population queries an image.
    """

    name = "glass-cma"
    access = frozenset({Access.CLIENT_QUERIES})
    trial = {"pool": 20, "generations": 25}

    pool: PositiveInt = Field(100, description="Random latents scored for each image.")
    generations: PositiveInt = Field(90, description="Generations of CMA-ES.")
    population: int = Field(22, ge=4, description="Latents in each generation.")
    step: PositiveFloat = Field(0.4, description="The first step size, in deviations.")
    directions: int = Field(48, ge=2, description="How many of a linear prior's first directions are searched.")
    penalty: NonNegativeFloat = Field(0.01, description="Weight of the latents' squared distance from their mean.")

    @property
    def width(self) -> int:
        return max(self.pool, self.population)

    def noise(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        """The pool's noise, as (images × pool, noise size)."""
        return context.prior.noise(context.rng, self.pool)

    @torch.no_grad()
    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        prior = context.prior.source
        pool = prior.to_standard(prior.latents(self.noise(context, features))).unflatten(0, (-1, self.pool))
        whole = pool.shape[2]

        def images(points: Tensor) -> Tensor:
            return context.prior.images(prior.from_standard(F.pad(points, (0, whole - points.shape[1]))))

        def fitness(points: Tensor, rows: Tensor) -> Tensor:
            misfit = context.mismatch(context.client.query(images(points)), features[rows])
            return -misfit - self.penalty * points.square().mean(1)

        pool = pool[..., : self.directions] if prior.is_linear else pool
        strategy = _Evolution(self, pool, context.rng)
        result = evolve(
            strategy, fitness, name=f"{self.name}: evolving", rounds=1 + self.generations, batch=context.client.batch
        )
        return images(result.best)


class ConditionalGLASS(BlackBoxGLASS):
    """GLASS for heterogeneous data (Li et al. 2023), with a class-conditional prior such as `module`.

    As `glass-cma`, but the pool is drawn from the class that the server predicts. The true label is never used.
    """

    name = "glass-conditional"
    access = frozenset({Access.CLIENT_QUERIES, Access.SERVER})

    def noise(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        noise, classes = super().noise(context, features), context.prior.source.classes
        if classes:
            scores = context.client.server(features)
            if scores.shape[1] != classes:
                raise InputError(
                    f"The prior draws {classes} classes, and the model has {scores.shape[1]}.",
                    "Give a generator of the model's classes, in their order, or use glass-cma.",
                )
            noise[:, -classes:] = F.one_hot(scores.argmax(1), classes).repeat_interleave(self.pool, dim=0)
        return noise


class _Evolution:
    """The pool is the first generation. Then each image has a CMA-ES of its own."""

    def __init__(self, options: BlackBoxGLASS, pool: Tensor, rng: Streams) -> None:
        self.options, self.pool = options, pool
        self.seeds = (rng.uniform() * (1 << 24)).long().tolist()
        self.searches: list[CMA | SepCMA] = []

    def ask(self) -> Tensor:
        if not self.searches:
            return self.pool
        asked = [[search.ask() for _ in range(self.options.population)] for search in self.searches]
        return torch.from_numpy(np.array(asked)).to(self.pool)

    def tell(self, candidates: Tensor, fitness: Tensor) -> None:
        if self.searches:
            for search, points, values in zip(self.searches, candidates.double().cpu(), fitness.tolist(), strict=True):
                search.tell([(point.numpy(), -value) for point, value in zip(points, values, strict=True)])
            return
        kind = CMA if candidates.shape[2] <= _MOST_FOR_A_COVARIANCE else SepCMA
        for start, seed in zip(take_best(candidates, fitness).double().cpu().numpy(), self.seeds, strict=True):
            self.searches.append(kind(start, self.options.step, seed=seed, population_size=self.options.population))

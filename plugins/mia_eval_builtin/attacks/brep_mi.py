import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import (
    Access,
    Artefact,
    Inversion,
    InversionContext,
    Milestone,
    QueryAttack,
    map_batches,
    progress,
    rehearsed,
)
from mia_eval_builtin.attacks.pool import Pool, best_of_pool, pool_scores

_GROWTH, _LONGEST_STEP = 1.3, 3.0


class BREPMI(QueryAttack):
    """Boundary repulsion (Kahla et al. 2022), which needs the label alone.

    Asks for the labels on a sphere around a latent of the class, steps away from those that differ, and widens the
    sphere once it lies inside. A class that no latent of the pool is given has no result, and counts as a miss.
    """

    name = "brep-mi"
    access = frozenset({Access.LABELS})
    trial = {"pool": 100, "steps": 20}

    pool: PositiveInt = Field(20_000, description="Latents labelled, once for all classes, to find each one's start.")
    steps: PositiveInt = Field(1000, description="The most spheres for each class. Each costs `points` + 1 queries.")
    patience: PositiveInt = Field(1000, description="A class stops after so many with no widening.")
    points: int = Field(32, ge=2, description="Labels asked for on each sphere.")
    inside: float = Field(29 / 32, gt=0, le=1, description="The share of them in the class at which it widens.")
    radius: PositiveFloat = Field(2.0, description="The first sphere's, in the prior's standard coordinates.")
    clip: PositiveFloat = Field(1.5, description="Deviations that a coordinate may lie from its mean.")

    @property
    def width(self) -> int:
        return self.points

    def prepare(self) -> dict[str, Artefact]:
        return {"pool": Pool(size=self.within_budget(self.pool, 0.5), clip=self.clip)}

    def run(self, context: InversionContext) -> Inversion:
        prior, classes, pool = context.prior, context.classes, context.artefacts["pool"]
        centres = prior.source.to_standard(best_of_pool(pool, classes, 1)[:, 0]).clone()
        reached = pool_scores(pool, classes).amax(1) == 0
        radii, idle, spent = (
            torch.full_like(centres[:, 0], self.radius),
            torch.zeros_like(classes),
            torch.zeros_like(classes),
        )

        def images(points: Tensor) -> Tensor:
            return prior.images(prior.source.from_standard(points))

        def labels(points: Tensor) -> Tensor:
            return map_batches(lambda part: context.target.labels(images(part)), points, context.target.batch)

        def result() -> Milestone:
            return Milestone(images(centres).masked_fill(~reached[:, None, None, None], torch.nan), spent.clone())

        def repel(rows: Tensor) -> None:
            units = F.normalize(context.rng[rows].normal(self.points, centres.shape[1]), dim=2)
            sphere = centres[rows, None] + radii[rows, None, None] * units
            outside = labels(sphere.flatten(0, 1)).view(len(rows), -1) != classes[rows, None]
            widens = 1 - outside.float().mean(1) >= self.inside - 1e-6
            push = (outside[..., None] * units).mean(1) * (radii[rows, None] / 3).clamp(max=_LONGEST_STEP)
            movers, moved = rows[~widens], (centres[rows] - push).clamp(-self.clip, self.clip)[~widens]
            if len(movers):
                stays = labels(moved) == classes[movers]
                centres[movers[stays]] = moved[stays]
            radii[rows[widens]] *= _GROWTH
            idle[rows] = torch.where(widens, 0, idle[rows] + 1)
            spent[rows] += self.points + (~widens).long()

        steps = min(self.steps, context.allowance // (self.points + 1))
        marks, earlier = self.marks(steps), list[Milestone]()
        with progress("brep-mi: repelling", steps) as advance:
            for step in rehearsed(range(steps)):
                earlier += [result()] * marks.count(step)
                if len(rows := torch.nonzero(reached & (idle < self.patience))[:, 0]):
                    repel(rows)
                advance(1)
        last = result()
        return Inversion(last.images, milestones=earlier + [last] * (len(marks) - len(earlier)))

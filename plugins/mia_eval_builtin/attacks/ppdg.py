from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import Artefact, FramedPrior, ImageLoss, Inversion, InversionContext, Stage, progress, rehearsed
from mia_eval_builtin.attacks.candidates import Base, Wrapper
from mia_eval_builtin.attacks.inverse_network import image_error
from mia_eval_builtin.attacks.pool import Pool


def mismatch(kind: str, drawn: Tensor, goals: Tensor) -> Tensor:
    """Between two sets of images: pair by pair, by conditional transport, or by maximum mean discrepancy."""
    if kind == "pointwise":
        return image_error(drawn, goals).mean()
    both = torch.cat([drawn, goals])
    points = torch.cat([F.adaptive_avg_pool2d(both, side).flatten(1) / side for side in (8, 16, 32)], dim=1)
    costs, count = (points[:, None] - points).square().sum(2), len(drawn)
    usual = costs.detach().mean().clamp_min(1e-12)
    if kind == "transport":
        between = costs[:count, count:]
        return torch.stack(
            [(between * (-4 * between / usual).softmax(axis)).sum(axis).mean() for axis in (0, 1)]
        ).mean()
    kernel = (-costs / usual).exp()
    return kernel[:count, :count].mean() - 2 * kernel[:count, count:].mean() + kernel[count:, count:].mean()


class PPDG(Wrapper):
    """Pseudo-private data guided model inversion (Peng et al. 2024), around `ppa` or another search of the prior.

    Attacks, tunes a copy of the prior for each class towards its best results, and attacks again. Weigh it against a
    base attack with as many steps in all.
    """

    name = "ppdg"
    trial = {
        "base": {"name": "ppa", "pool": 50, "candidates": 2, "steps": 20},
        "projection": 10,
        "tuning": 5,
        "pool": 20,
    }

    base: Base = Field("ppa", description="The attack that it repeats, with that attack's options.")  # type: ignore[assignment]
    rounds: PositiveInt = Field(2, description="Attacks in all.")
    match: Literal["pointwise", "transport", "mmd"] = Field("pointwise", description="The tuning's loss.")
    images: PositiveInt = Field(5, description="The most results that a class is tuned on.")
    projection: PositiveInt = Field(300, description="Steps that find their latents.")
    tuning: PositiveInt = Field(150, description="Steps of the tuning.")
    learning_rate: PositiveFloat = Field(3e-4, description="The tuning's, as a share of each tensor's typical size.")
    pool: PositiveInt = Field(500, description="The most latents scored again for each class, by a base with a pool.")

    @model_validator(mode="after")
    def _searches_the_prior(self) -> Self:
        if "gan" in self.base.prepare():
            raise ValueError(f"{self.base.name} searches a GAN of its own, which is not tuned. Use ppa, gmi or vmi.")
        return self

    def prepare(self) -> dict[str, Artefact]:
        return self.inner.prepare()

    def objective(self, context: InversionContext, labels: Tensor) -> ImageLoss:
        return self.inner.objective(context, labels)

    def run(self, context: InversionContext) -> Inversion:
        first, results = self.inner.run(context), []
        assert first.candidates is not None
        with progress("ppdg: tuning", len(context.classes)) as advance:
            for row in rehearsed(range(len(context.classes))):
                own = replace(context, classes=context.classes[[row]], rng=context.rng[[row]].split(1))
                found = Inversion(first.images[[row]], first.candidates[[row]])
                for _ in range(self.rounds - 1):
                    assert found.candidates is not None
                    own = replace(own, prior=self._tuned(own, found.candidates[0, : self.images]))
                    found = self.inner.run(replace(own, artefacts={**own.artefacts, **self._pools(own)}))
                results.append(found)
                advance(1)
        results += results[-1:] * (len(context.classes) - len(results))  # a rehearsal stops short
        images, candidates = (torch.cat([getattr(one, part) for one in results]) for part in ("images", "candidates"))
        return replace(first, images=images, candidates=candidates)

    def _pools(self, context: InversionContext) -> dict[str, dict[str, Tensor]]:
        pools = {name: recipe for name, recipe in self.prepare().items() if isinstance(recipe, Pool)}
        return {
            name: one.model_copy(update={"size": min(one.size, self.pool)}).make(context) for name, one in pools.items()
        }

    def _tuned(self, context: InversionContext, goals: Tensor) -> FramedPrior:
        prior, source = context.prior, deepcopy(context.prior.source)
        stage = Stage(
            name="ppdg: projecting",
            start={"latents": source.from_standard(prior.origin(len(goals)))},
            render=lambda step: prior.decode(step["latents"]),
            loss=lambda drawn, rows: image_error(drawn, goals[rows]),
            steps=self.projection,
            optimiser=partial(torch.optim.Adam, lr=source.step_size),
        )
        pivots, tuned = (
            context.descend(stage, context.rng.split(len(goals))).variables["latents"],
            replace(prior, source=source),
        )
        tensors = [
            one.requires_grad_() for one in chain(source.parameters(), source.buffers()) if one.is_floating_point()
        ]
        for module in source.modules():  # statistics have no gradient, and a filter that is tuned leaves a pattern
            for name, one in module.named_buffers(recurse=False):
                one.requires_grad_(one.requires_grad and not name.startswith(("running_", "blur")))
        groups = [
            {"params": [one], "lr": self.learning_rate * float(one.detach().square().mean().sqrt().nan_to_num())}
            for one in tensors
        ]
        optimiser = torch.optim.Adam(groups, fused=True)
        with torch.enable_grad():
            for _ in rehearsed(range(self.tuning)):
                optimiser.zero_grad()
                mismatch(self.match, tuned.decode(pivots), goals).backward()
                optimiser.step()
        for one in tensors:
            one.requires_grad_(False).grad = None
        return tuned

"""The ask-and-tell driver, for attacks that can score a candidate but have no gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from mia_eval.support.batches import in_batches
from mia_eval.support.console import progress
from mia_eval.support.rehearsal import rehearsed


class Strategy(Protocol):
    """Runs one search for each row at once."""

    def ask(self) -> Tensor:
        """The next candidates, as (rows, population, ...)."""

    def tell(self, candidates: Tensor, fitness: Tensor) -> None:
        """Their fitness, as (rows, population). Higher is better."""


@dataclass(frozen=True)
class Evolution:
    """Each round's best candidate and its fitness, as (rows, rounds, ...)."""

    leaders: Tensor
    history: Tensor

    @property
    def best(self) -> Tensor:
        return take_best(self.leaders, self.history)

    @property
    def fitness(self) -> Tensor:
        return self.history.amax(1)

    def after(self, rounds: int) -> Evolution:
        return Evolution(self.leaders[:, :rounds], self.history[:, :rounds])


@torch.no_grad()
def evolve(
    strategy: Strategy, fitness: Callable[[Tensor, Tensor], Tensor], *, name: str, rounds: int, batch: int
) -> Evolution:
    """`fitness` takes a flat batch of candidates and the row that each belongs to."""

    def score(candidates: Tensor) -> Tensor:
        flat = candidates.flatten(0, 1)
        owners = torch.arange(len(candidates), device=flat.device).repeat_interleave(candidates.shape[1])
        values = torch.cat(list(in_batches(lambda part: fitness(flat[part], owners[part]), len(flat), batch)))
        return values.nan_to_num(-torch.finfo(values.dtype).max).view(candidates.shape[:2])

    leaders, leads = [], []
    with progress(name, rounds) as advance:
        for _ in rehearsed(range(rounds)):
            candidates = strategy.ask()
            values = score(candidates)
            strategy.tell(candidates, values)
            leaders.append(take_best(candidates, values))
            leads.append(values.amax(1))
            advance(1)
    return Evolution(torch.stack(leaders, dim=1), torch.stack(leads, dim=1))


def take_best(candidates: Tensor, fitness: Tensor) -> Tensor:
    """From (rows, population, ...), each row's fittest."""
    return candidates[torch.arange(len(candidates), device=candidates.device), fitness.argmax(1)]

from collections.abc import Iterable

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from mia_eval.sdk import Defense, Streams, Tensors

_LEAST = 1e-30


def moved(own: Tensor, goal: Tensor, budget: Tensor) -> Tensor:
    """Each row of probabilities, moved an L1 distance of `budget` towards `goal`, or all the way.

    The lowest and the highest ratios to the goal are levelled, which brings it nearest in relative entropy.
    """
    order = (own.log() - goal.log()).argsort(1)

    def levels(order: Tensor, mass: Tensor) -> Tensor:
        return (own.gather(1, order).cumsum(1) + mass) / goal.gather(1, order).cumsum(1)

    floor = levels(order, budget / 2).amin(1, keepdim=True).clamp(max=1)
    ceiling = levels(order.flip(1), -budget / 2).amax(1, keepdim=True).clamp(min=1)
    return own.clamp(floor * goal, ceiling * goal)


class SSD(Defense):
    """Stealthy shield defense (Zhuang et al. 2025).

    Moves each served answer towards a likely class's mean answer, the further the less sure it is. It does nothing
    against someone who holds the weights. The mean answers are taken on the training images.
    """

    name = "ssd"

    temperature: PositiveFloat = Field(0.1, description="Of the softmax over the probabilities that picks the class.")
    epsilon: NonNegativeFloat = Field(0.5, description="The L1 distance moved, for each nat of the answer's entropy.")

    def calibrate(self, answers: Iterable[tuple[Tensor, Tensor]]) -> Tensors:
        table = None
        for scores, labels in answers:
            if table is None:  # a class with no image keeps its own corner
                table = _LEAST**0.5 * torch.eye(scores.shape[1])
            table.index_add_(0, labels.cpu(), scores.exp().cpu())
        assert table is not None
        return {"table": table.div_(table.sum(1, keepdim=True))}

    def outputs(self, scores: Tensor, rng: Streams) -> Tensor:
        own = scores.exp().clamp_min(_LEAST)
        odds = (own / self.temperature).softmax(1).cumsum(1)
        picks = torch.searchsorted(odds, rng.uniform(1))[:, 0].clamp(max=own.shape[1] - 1)
        goal = self.calibration["table"][picks.cpu()].to(own).clamp_min(_LEAST)
        budget = self.epsilon * torch.special.entr(own).sum(1, keepdim=True)
        return moved(own, goal, budget).log().log_softmax(1)

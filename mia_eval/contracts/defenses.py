"""Defenses. One overrides whichever of these methods it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.contracts.base import Plugin
from mia_eval.data.sets import ImageSet
from mia_eval.search.streams import Streams

# From candidate features and those that were sent to one loss a sample.
FeatureLoss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Batch:
    """`images` are augmented and in [0, 1]. `done` is the share of all training steps that lie behind."""

    images: Tensor
    labels: Tensor
    done: float


@dataclass(frozen=True)
class Training:
    """`forward` takes images in [0, 1] to float32 logits. The loop schedules the optimiser's learning rate."""

    network: nn.Module
    forward: Callable[[Tensor], Tensor]
    optimiser: torch.optim.Optimizer
    public: ImageSet | None


class Defense(Plugin):
    kind: ClassVar[str] = "defense"

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The batch's whole training loss."""
        return F.cross_entropy(logits, batch.labels)

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        """The function that trains on one batch and returns its loss. Extra networks and optimisers are made here."""

        def step(batch: Batch) -> Tensor:
            loss = self.loss(training.forward(batch.images), batch)
            training.optimiser.zero_grad()
            loss.backward()
            training.optimiser.step()
            return loss.detach()

        return step

    def features(self, features: Tensor, rng: Streams) -> Tensor:
        """What the client sends in place of these features."""
        return features

    def outputs(self, scores: Tensor, rng: Streams) -> Tensor:
        """The log-probabilities that are served in place of these."""
        return scores

    def adaptation(self) -> FeatureLoss | None:
        """The feature loss of an attacker who knows this defense. The audit then runs each attack both ways."""
        return None

    def overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), method) is not getattr(Defense, method) for method in methods)

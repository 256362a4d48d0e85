from collections.abc import Callable

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from mia_eval.sdk import Batch, FeatureLoss, SplitDefense, Streams, Training
from mia_eval_builtin.defenses.noise_mask import absolute_error, laplace


class _Library(nn.Module):
    def __init__(self, entries: int, values: int, scale: float) -> None:
        super().__init__()
        self.noise = nn.Parameter(scale * laplace(torch.rand(entries, values)))
        self._fitted: tuple[Tensor, Tensor, Tensor] | None = None

    def placed(self, entries: Tensor, ascending: Tensor) -> Tensor:
        """Standard Laplace values, given each entry's centre, scale and rank order."""
        if self._fitted is None or self.training:
            centres = self.noise.detach().median(1, keepdim=True).values
            scales = (self.noise.detach() - centres).abs().mean(1, keepdim=True)
            self._fitted = centres, scales, self.noise.argsort(1).argsort(1)
        centres, scales, ranks = (part[entries] for part in self._fitted)
        return centres + scales * ascending.expand(len(entries), -1).gather(1, ranks)


class Shredder(SplitDefense):
    """Shredder, as Li et al. 2023 run it.

    Learns a library of large noise patterns that the frozen model can bear. Each input gets fresh Laplace values in
    the rank order of one of them. Those draws hardly differ, so the adaptive attacker finds the entry and subtracts it.
    """

    name = "shredder"
    fine_tunes = True
    trial = {"scale": 0.2}

    scale: PositiveFloat = Field(1.0, description="The scale of the Laplace noise that each entry starts from.")
    entries: PositiveInt = Field(20, description="Patterns in the library.")
    gamma: NonNegativeFloat = Field(0.001, description="Weight of the reward for large features.")

    def new_guard(self, shape: tuple[int, ...]) -> nn.Module:
        return _Library(self.entries, torch.Size(shape).numel(), self.scale)

    def _entries(self, rng: Streams) -> Tensor:
        return (rng.uniform() * self.entries).long()

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        training.network.eval().requires_grad_(False)
        optimiser = training.kept["noise"] = torch.optim.Adam(self.guard.parameters(), 0.05 * self.scale)

        def step(batch: Batch) -> Tensor:
            sizes = []

            def send(features: Tensor) -> Tensor:
                sent = features + self.guard.noise[self._entries(batch.rng)].view(features.shape)
                sizes.append(sent.norm())
                return sent

            return training.descend(
                self.loss(training.through(batch.images, send), batch) - self.gamma * sizes[0], optimiser
            )

        return step

    def features(self, features: Tensor, rng: Streams) -> Tensor:
        entries = self._entries(rng)
        # Sums of exponential gaps are sorted uniform draws, with no sort.
        gaps = -(1 - rng.uniform(features[0].numel() + 1)).log().cumsum(1)
        return features + self.guard.placed(entries, laplace(gaps[:, :-1] / gaps[:, -1:])).view(features.shape)

    def undo(self, sent: Tensor) -> Tensor:
        rows, count = sent.flatten(1), sent[0].numel()
        quantiles = (torch.arange(count, device=sent.device) + 0.5) / count
        means = self.guard.placed(torch.arange(self.entries, device=sent.device), laplace(quantiles)[None])
        nearest = torch.cdist(rows - rows.mean(1, keepdim=True), means - means.mean(1, keepdim=True)).argmin(1)
        return sent - means[nearest].view(sent.shape)

    def adaptation(self) -> FeatureLoss:
        """What is left of the noise lies at a few extreme ranks, which an absolute error shrugs off."""
        return lambda candidates, sent: absolute_error(candidates, sent, sent.flatten(1).std(1, keepdim=True)) / 2

from collections.abc import Callable

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import Batch, FeatureLoss, SplitDefense, Streams, Training
from mia_eval_builtin.attacks.decoder import Decoder, as_map

_SHARPNESS = 30.0


class DISCO(SplitDefense):
    """DISCO, as Li et al. 2023 run it.

    A pruner scores each input's channels, and learns to shut those that help a decoder more than the task. Its gate
    is soft, so a shut channel is scaled and not erased, and the adaptive attacker scales it back up.
    """

    name = "disco"
    fine_tunes = True
    trial = {"share": 0.3}

    share: float = Field(0.6, ge=0, lt=1, description="The share of the channels that is shut.")
    weight: float = Field(0.5, ge=0, le=1, description="How far the pruner heeds the decoder rather than the task.")

    def new_guard(self, shape: tuple[int, ...]) -> nn.Module:
        channels = as_map(torch.empty(1, *shape)).shape[1]
        return nn.Sequential(
            *(nn.Conv2d(channels, 64, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            nn.Linear(64, channels),
        )

    def _gates(self, features: Tensor) -> Tensor:
        scores = self.guard(as_map(features.detach()))
        threshold = scores.kthvalue(int(self.share * scores.shape[1]) + 1, dim=1, keepdim=True).values
        gates = torch.sigmoid(_SHARPNESS * (scores - threshold))
        channels_first = features.dim() == 4 and as_map(features) is features
        return gates[..., None, None] if channels_first else gates.view(len(gates), *[1] * (features.dim() - 2), -1)

    def features(self, features: Tensor, rng: Streams) -> Tensor:
        return self.typical(features)

    def typical(self, features: Tensor) -> Tensor:
        return features * self._gates(features)

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        decoder = Decoder([training.shape], training.size, 8).to(training.device)
        optimiser = torch.optim.Adam([*decoder.parameters(), *self.guard.parameters()], 1e-3)
        training.kept.update(decoder=decoder, adversaries=optimiser)

        def step(batch: Batch) -> Tensor:
            errors = []

            def send(features: Tensor) -> Tensor:
                gates = self._gates(features)
                # One backward pass serves all three: the pruner gets the decoder's gradient reversed, the client none.
                drawn = decoder([features.detach() * _with_gradient(gates, -self.weight)])
                errors.append(F.mse_loss(2 * drawn, 2 * batch.images))
                return features * _with_gradient(gates, 1 - self.weight)

            return training.descend(self.loss(training.through(batch.images, send), batch) + errors[0], optimiser)

        return step

    def adaptation(self) -> FeatureLoss:
        def loss(candidates: Tensor, sent: Tensor) -> Tensor:
            own, seen = (as_map(one).flatten(2) for one in (candidates, sent))
            peaks = seen.abs().amax(2, keepdim=True)
            shapes = F.normalize(seen / peaks.clamp_min(1e-37), dim=2)
            gates = self._gates(candidates).detach().flatten(1)[..., None]
            # A channel that seems wide open is matched as it is. Of the others, only the shape can be trusted.
            is_open = (gates > 0.95) & (seen.norm(dim=2, keepdim=True) > 0.5 * own.norm(dim=2, keepdim=True))
            wanted = torch.where(is_open, seen, shapes * own.norm(dim=2, keepdim=True).detach())
            return ((own - wanted) * (peaks > 0)).square().mean((1, 2)) / wanted.flatten(1).var(1).clamp_min(1e-20)

        return loss


def _with_gradient(values: Tensor, factor: float) -> Tensor:
    return values.detach() + factor * (values - values.detach())

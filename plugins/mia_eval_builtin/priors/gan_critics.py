"""The small GANs' discriminators. Each takes images of any size in [0, 1], and resizes them to its own."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from mia_eval.sdk import resize
from mia_eval_builtin.priors.gan_generators import widths

_SLOPE = 0.2


def _halving(before: int, after: int, kernel: int = 5, *, normed: bool = True) -> nn.Module:
    norm = nn.GroupNorm(after, after) if normed else nn.Identity()  # affine instance normalisation
    return nn.Sequential(nn.Conv2d(before, after, kernel, 2, kernel // 2), norm, nn.LeakyReLU(_SLOPE))


def _sized(images: Tensor, size: int) -> Tensor:
    return resize(images, size).contiguous(memory_format=torch.channels_last)


class Critic(nn.Module):
    """GMI's. With more `outputs` it serves as an encoder."""

    def __init__(self, size: int, width: int, outputs: int = 1) -> None:
        super().__init__()
        levels, self.size = [3, *reversed(widths(size, width))], size
        self.layers = nn.Sequential(*(_halving(*pair, normed=at > 0) for at, pair in enumerate(pairwise(levels))))
        self.score = nn.Conv2d(levels[-1], outputs, 4)

    def forward(self, images: Tensor) -> Tensor:
        return self.score(self.layers(_sized(images, self.size))).flatten(1).float()

    def implausibility(self, images: Tensor) -> Tensor:
        return -self(images)[:, 0]


class ClassCritic(nn.Module):
    """KEDMI's: one logit a class, beside a fixed 0 for a fake.

    It also sees how near each image lies to the others in its batch. Once `settled`, fixed images take their place.
    """

    def __init__(self, size: int, width: int, classes: int) -> None:
        super().__init__()
        levels, self.size = [3, *(min(one, 4 * width) for one in reversed(widths(size, width)))], size
        kernels = [5] * (len(levels) - 2) + [3]
        self.layers = nn.Sequential(*map(_halving, levels, levels[1:], kernels, strict=False), nn.Flatten())
        self.nearness = nn.ParameterList([torch.randn(16 * levels[-1], width, 50 * width // 64 or 1)])
        self.score = nn.Linear(16 * levels[-1] + width, classes)
        self.peers: Tensor | None
        self.register_buffer("peers", None, persistent=False)

    def features(self, images: Tensor) -> Tensor:
        return self.layers(_sized(images, self.size))

    def _projected(self, features: Tensor) -> Tensor:
        return torch.einsum("nf,fbk->bnk", features, self.nearness[0]).float()

    def forward(self, features: Tensor) -> Tensor:
        own = self._projected(features)
        others, itself = (own, 1) if self.peers is None else (self.peers, 0)
        nearness = (-(own[:, :, None] - others[:, None]).abs().sum(3)).exp().sum(2).T - itself
        return self.score(torch.cat([features, nearness.to(features)], dim=1)).float()

    @torch.no_grad()
    def settled(self, images: Tensor) -> ClassCritic:
        self.peers = self._projected(self.features(images))
        return self

    def implausibility(self, images: Tensor) -> Tensor:
        return F.softplus(-self(self.features(images)).logsumexp(1))


class _Down(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        between = max(before, min(after, 16))
        self.first = spectral_norm(nn.Conv2d(before, between, 3, padding=1))
        self.second = spectral_norm(nn.Conv2d(between, after, 3, padding=1))
        self.shortcut = spectral_norm(nn.Conv2d(before, after, 1))

    def forward(self, features: Tensor) -> Tensor:
        change = self.second(F.relu(self.first(F.relu(features))))
        return F.avg_pool2d(change, 2) + self.shortcut(F.avg_pool2d(features, 2))


class ProjectionCritic(nn.Module):
    """PLG-MI's and LOKT's. It gives a score for being real, and one for each class."""

    def __init__(self, size: int, width: int, classes: int) -> None:
        super().__init__()
        levels, self.size = [3, *reversed(widths(2 * size, width))], size
        self.layers = nn.Sequential(*map(_Down, levels, levels[1:], strict=False), nn.ReLU())
        self.real = spectral_norm(nn.Linear(levels[-1], 1))
        self.classes = spectral_norm(nn.Linear(levels[-1], classes, bias=False))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.layers(_sized(images, self.size)).sum((2, 3))
        return self.real(features)[:, 0].float(), self.classes(features).float()


def hinge(real: Tensor, fake: Tensor) -> Tensor:
    return F.relu(1 - real).mean() + F.relu(1 + fake).mean()

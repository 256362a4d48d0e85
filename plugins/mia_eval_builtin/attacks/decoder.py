"""A network from features back to images, for the learned attacks and for the defenses that train against one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import resize


def as_map(features: Tensor) -> Tensor:
    """N×C×H×W from a map with its channels first or last, a transformer's tokens, or a vector."""
    if features.dim() == 3:
        side = math.isqrt(features.shape[1])
        return features[:, -(side**2) :].mT.unflatten(2, (side, side))  # any class token comes first
    if features.dim() != 4:
        return features.flatten(1)[..., None, None]
    return features.permute(0, 3, 1, 2) if features.shape[1] == features.shape[2] != features.shape[3] else features


def structural_similarity(images: Tensor, others: Tensor) -> Tensor:
    """A quick, differentiable SSIM, on 8×8 windows. One value an image."""
    moments = torch.cat([images, others, images.square() + others.square(), images * others], dim=1)
    first, second, squares, product = F.avg_pool2d(moments, 8, 2).chunk(4, dim=1)
    means, power = first * second, first.square() + second.square()
    return ((2 * means + 1e-4) * (2 * (product - means) + 9e-4) / ((power + 1e-4) * (squares - power + 9e-4))).mean(
        (1, 2, 3)
    )


class _Level(nn.Module):
    """One resolution. Its bias differs from place to place, since subjects are usually framed alike."""

    def __init__(self, entry: nn.Module, width: int, side: int) -> None:
        super().__init__()
        self.entry, self.place = entry, nn.Parameter(torch.zeros(width, side, side))
        self.branch = nn.Sequential(nn.BatchNorm2d(width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))

    def forward(self, features: Tensor) -> Tensor:
        features = self.entry(features) + self.place
        return features + self.branch(features)


class Decoder(nn.Module):
    """`width` is the channels at half the image's size. Each coarser level has twice as many, up to 8 times."""

    def __init__(self, shapes: Sequence[Sequence[int]], size: int, width: int = 24) -> None:
        super().__init__()
        maps = [as_map(torch.empty(1, *shape)).shape for shape in shapes]
        channels, side = sum(shape[1] for shape in maps), min(size, max(max(shape[2:]) for shape in maps))
        self.size, self.side = size, side
        self.norm = nn.BatchNorm2d(channels, affine=False)
        sides = [max(4, side)]
        while 2 * sides[-1] < size:
            sides.append(2 * sides[-1])
        widths = [width * min(8, 2**depth) for depth in reversed(range(len(sides)))]
        entry: nn.Module = nn.Conv2d(channels, widths[0], 3, padding=1)
        if side < 4:  # every value may bear on every place
            entry = nn.Sequential(
                nn.Flatten(), nn.Linear(channels * side**2, 16 * widths[0]), nn.Unflatten(1, (-1, 4, 4))
            )
        self.levels = nn.Sequential(_Level(entry, widths[0], sides[0]))
        for before, after, length in zip(widths, widths[1:], sides[1:], strict=False):
            doubling = nn.Sequential(nn.BatchNorm2d(before), nn.SiLU(), nn.ConvTranspose2d(before, after, 4, 2, 1))
            self.levels.append(_Level(doubling, after, length))
        self.colours = nn.Sequential(
            nn.BatchNorm2d(width), nn.SiLU(), nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2)
        )

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        features = self.norm(torch.cat([resize(as_map(part), self.side) for part in parts], dim=1))
        images = self.colours(self.levels(features.contiguous(memory_format=torch.channels_last)))
        return 0.5 + resize(images.float(), self.size) / 4

"""The small generators of the low-resolution attacks. Their modules are named as in the published files.

`width` is the channels before the last layer. Each coarser level has twice as many.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import Tensors


def widths(size: int, width: int) -> list[int]:
    """From the 4×4 map to the one of half the size."""
    return [width * size >> power for power in range(3, size.bit_length())]


class Generator(nn.Module):
    """`forward` takes noise, labels and additions to its first feature maps, to images in about [0, 1]."""

    noise: int
    classes: int = 0
    maps: Sequence[tuple[int, ...]] = ()
    rate: float = 2e-4  # Adam's, in training


class Plain(Generator):
    """GMI's and KEDMI's."""

    def __init__(self, size: int, width: int, noise: int = 100) -> None:
        super().__init__()
        levels, self.noise = widths(size, width), noise
        self.maps = [(channels, 4 << depth, 4 << depth) for depth, channels in enumerate(levels)]
        self.l1 = nn.Sequential(nn.Linear(noise, 16 * levels[0], bias=False), nn.BatchNorm1d(16 * levels[0]), nn.ReLU())
        self.l2_5 = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(before, after, 5, 2, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
            for before, after in pairwise(levels)
        )
        self.l2_5.append(nn.ConvTranspose2d(width, 3, 5, 2, 2, 1))

    @classmethod
    def fitting(cls, tensors: Tensors) -> Plain:
        last = max(int(name.split(".")[1]) for name in tensors if name.startswith("l2_5."))
        return cls(8 << last, len(tensors[f"l2_5.{last}.weight"]), tensors["l1.0.weight"].shape[1])

    def forward(self, noise: Tensor, labels: Tensor | None = None, offsets: Sequence[Tensor] = ()) -> Tensor:
        features = self.l1(noise).unflatten(1, self.maps[0])
        for depth, layer in enumerate(self.l2_5):
            features = layer(features + offsets[depth] if depth < len(offsets) else features)
        return features.float().sigmoid()


class _ClassNorm(nn.BatchNorm2d):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__(channels, affine=False)
        self.weights, self.biases = nn.Embedding(classes, channels), nn.Embedding(classes, channels)
        nn.init.ones_(self.weights.weight)
        nn.init.zeros_(self.biases.weight)

    def rectified(self, features: Tensor, labels: Tensor) -> Tensor:
        scale, shift = (table(labels)[..., None, None].to(features.dtype) for table in (self.weights, self.biases))
        return F.relu(self(features) * scale + shift)


class _Up(nn.Module):
    def __init__(self, before: int, after: int, classes: int) -> None:
        super().__init__()
        self.c1, self.c2 = nn.Conv2d(before, after, 3, padding=1), nn.Conv2d(after, after, 3, padding=1)
        self.b1, self.b2 = _ClassNorm(before, classes), _ClassNorm(after, classes)
        self.c_sc = nn.Conv2d(before, after, 1)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        change = self.c1(_doubled(self.b1.rectified(features, labels)))
        # A 1×1 convolution commutes with the doubling, and costs a quarter before it.
        return self.c2(self.b2.rectified(change, labels)) + _doubled(self.c_sc(features))


def _doubled(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2, mode="bilinear")


class Conditional(Generator):
    """PLG-MI's and LOKT's. It ends in a tanh, yet is trained on images in [0, 1], so its output is not remapped."""

    def __init__(self, size: int, width: int, classes: int, noise: int = 128) -> None:
        super().__init__()
        levels, self.noise, self.classes = widths(2 * size, width), noise, classes
        self.maps = [(channels, 4 << depth, 4 << depth) for depth, channels in enumerate(levels[:-1])]
        self.l1 = nn.Linear(noise, 16 * levels[0])
        for number, (before, after) in enumerate(pairwise(levels), 2):
            self.add_module(f"block{number}", _Up(before, after, classes))
        self.b6, self.conv6 = nn.BatchNorm2d(width), nn.Conv2d(width, 3, 1)
        nn.init.constant_(self.get_parameter("conv6.bias"), 0.5)

    @classmethod
    def fitting(cls, tensors: Tensors) -> Conditional:
        size = 4 << sum(name.endswith(".c1.weight") for name in tensors)
        classes = len(tensors["block2.b1.weights.weight"])
        return cls(size, len(tensors["b6.weight"]), classes, tensors["l1.weight"].shape[1])

    def forward(self, noise: Tensor, labels: Tensor, offsets: Sequence[Tensor] = ()) -> Tensor:
        features = self.l1(noise).unflatten(1, self.maps[0])
        for depth in range(len(self.maps)):
            features = features + offsets[depth] if depth < len(offsets) else features
            features = self.get_submodule(f"block{depth + 2}")(features, labels)
        return self.conv6(F.relu(self.b6(features))).float().tanh()

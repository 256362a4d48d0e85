"""Classifiers that an attacker trains to answer as the audited model does."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from mia_eval.sdk import Artefact, Host, InversionContext, TargetView, Tensors, Weights, new_network, pretrained_weights
from mia_eval_builtin.attacks.learning import restored

COMPACT = "compact"
NAMES = f"torchvision or timm classifiers, hub names such as timm/resnet18.a1_in1k, or `{COMPACT}` for a small one"
_COMPACT_SIDE, _WIDTH = 64, 32


def _compact(classes: int, size: int) -> nn.Module:
    network = nn.Sequential(nn.PixelUnshuffle(2))
    for depth, (before, after) in enumerate(pairwise((12, _WIDTH, 2 * _WIDTH, 2 * _WIDTH, 4 * _WIDTH))):
        network.extend(
            [nn.Conv2d(before, after, 3, 1 if depth == 2 else 2, 1, bias=False), nn.BatchNorm2d(after), nn.SiLU()]
        )
    hidden = nn.Linear(4 * _WIDTH * (size // 16) ** 2, 512)
    return network.extend([nn.Flatten(), hidden, nn.BatchNorm1d(512), nn.SiLU(), nn.Linear(512, classes)])


def downloads(networks: Sequence[str], host: Host) -> list[Weights]:
    return [weights for name in networks if name != COMPACT and (weights := pretrained_weights(name, host))]


class Student(Artefact):
    network: str
    steps: int

    def size(self, context: InversionContext) -> int:
        size = context.prior.size
        return min(_COMPACT_SIDE, -(-size // 16) * 16) if self.network == COMPACT else size

    def new(self, context: InversionContext, classes: int, *, pretrained: bool = True) -> nn.Module:
        if self.network == COMPACT:
            return _compact(classes, self.size(context))
        return new_network(self.network, classes, self.size(context), context.host if pretrained else None)

    def view(self, context: InversionContext, weights: Tensors, classes: int) -> TargetView:
        return context.own_model(restored(self.new(context, classes, pretrained=False), weights), self.size(context))

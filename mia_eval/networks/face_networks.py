"""The face networks of the inversion papers, and InsightFace's. Each is built to the shape of its weights."""

import math
import re
from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor, nn

from mia_eval.support.tensors import Tensors

_UNITS_TO_DEPTH = {8: 18, 16: 34, 24: 50, 49: 100, 50: 152, 98: 200}
_VGG_POOLS_AFTER = (2, 4, 7, 10, 13)


@dataclass(frozen=True)
class FaceNetwork:
    """Up to the embedding. `centred` says whether its usual inputs are in [−1, 1] rather than [0, 1]."""

    arch: str
    network: nn.Sequential
    size: int | None
    width: int
    centred: bool
    unused: tuple[str, ...] = ()


def face_network(weights: Tensors) -> FaceNetwork | None:
    """Raises a LookupError if the weights begin like one of these, but a part is missing."""
    if {"conv1.weight", "prelu.weight", "layer1.0.bn3.weight", "features.running_var"} <= weights.keys():
        return _iresnet(weights)
    for holder in ("", "feature."):
        if {f"{holder}input_layer.2.weight", f"{holder}body.0.res_layer.1.weight"} <= weights.keys():
            return _ir(weights, holder)
    if {"bn.running_var", "fc_layer.weight"} <= weights.keys():
        return _vgg16(weights)
    return None


class _Residual(nn.Module):
    """The children named in `branch`, in turn, plus the child named `shortcut`."""

    def __init__(self, shortcut: tuple[str, nn.Module], **branch: nn.Module) -> None:
        super().__init__()
        self.shortcut_name, self.branch = shortcut[0], list(branch)
        for name, module in [*branch.items(), shortcut]:
            self.add_module(name, module)

    def forward(self, features: Tensor) -> Tensor:
        change = features
        for name in self.branch:
            change = getattr(self, name)(change)
        return change + getattr(self, self.shortcut_name)(features)


class _Excitation(nn.Module):
    def __init__(self, width: int, narrow: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(width, narrow, 1, bias=False), nn.Conv2d(narrow, width, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.fc2(self.fc1(features.mean((2, 3), keepdim=True)).relu()).sigmoid()


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _convolution(weight: Tensor, stride: int = 1, *, bias: bool = False) -> nn.Conv2d:
    outputs, inputs, kernel, _ = weight.shape
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)


def _projection(weight: Tensor, stride: int) -> nn.Sequential:
    return nn.Sequential(_convolution(weight, stride), nn.BatchNorm2d(len(weight)))


def _count(weights: Tensors, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in weights)


def _ir(weights: Tensors, holder: str) -> FaceNetwork:
    """face.evoLVe's IR networks: FaceNet64, IR152 and the 112-pixel FaceNet."""
    stem = weights[f"{holder}input_layer.0.weight"]
    units, width = nn.Sequential(), len(stem)
    for index in range(_count(weights, rf"{holder}body\.\d+\.res_layer\.1\.weight")):
        at = f"{holder}body.{index}"
        first, second = weights[f"{at}.res_layer.1.weight"], weights[f"{at}.res_layer.3.weight"]
        stride = 2 if index == 0 or len(first) != width else 1
        branch = nn.Sequential(
            *(nn.BatchNorm2d(width), _convolution(first), nn.PReLU(len(first))),
            *(_convolution(second, stride), nn.BatchNorm2d(len(second))),
        )
        if (squeeze := weights.get(f"{at}.res_layer.5.fc1.weight")) is not None:
            branch.append(_Excitation(len(second), len(squeeze)))
        projected = weights.get(f"{at}.shortcut_layer.0.weight")
        shortcut = nn.MaxPool2d(1, stride) if projected is None else _projection(projected, stride)
        units.append(_Residual(("shortcut_layer", shortcut), res_layer=branch))
        width = len(second)

    outside = bool(holder) and "output_layer.3.weight" in weights
    at = "output_layer" if outside else f"{holder}output_layer"
    embedding, flat = weights[f"{at}.3.weight"].shape
    output = nn.Sequential(
        *(nn.BatchNorm2d(width), nn.Dropout(), nn.Flatten(), nn.Linear(flat, embedding)),
        nn.BatchNorm1d(embedding, affine=f"{at}.4.weight" in weights),
    )
    network = _named(
        input_layer=nn.Sequential(_convolution(stem), nn.BatchNorm2d(len(stem)), nn.PReLU(len(stem))), body=units
    )
    inner, network = network, _named(feature=network) if holder else network
    (network if outside else inner).add_module("output_layer", output)
    size, depth = 16 * math.isqrt(flat // width), _UNITS_TO_DEPTH.get(len(units), 3 * len(units) + 2)
    arch = {(50, 64): "facenet64", (50, 112): "facenet112"}.get((depth, size)) if holder else None
    # Some copies of the papers' code leave a second output layer in the backbone, which never runs.
    unused = ("feature.output_layer.",) if outside else ()
    return FaceNetwork(arch or f"ir{depth}", network, size, embedding, not holder, unused)


def _iresnet(weights: Tensors) -> FaceNetwork:
    stem = weights["conv1.weight"]
    width, units = len(stem), 0
    network = _named(conv1=_convolution(stem), bn1=nn.BatchNorm2d(width), prelu=nn.PReLU(width))
    for stage in ("layer1", "layer2", "layer3", "layer4"):
        network.add_module(stage, blocks := nn.Sequential())
        for index in range(_count(weights, rf"{stage}\.\d+\.conv1\.weight")):
            at = f"{stage}.{index}"
            first, second = weights[f"{at}.conv1.weight"], weights[f"{at}.conv2.weight"]
            blocks.append(
                _Residual(
                    ("downsample", nn.Identity() if index else _projection(weights[f"{at}.downsample.0.weight"], 2)),
                    bn1=nn.BatchNorm2d(width),
                    conv1=_convolution(first),
                    bn2=nn.BatchNorm2d(len(first)),
                    prelu=nn.PReLU(len(first)),
                    conv2=_convolution(second, 1 if index else 2),
                    bn3=nn.BatchNorm2d(len(second)),
                )
            )
            width, units = len(second), units + 1
    embedding, flat = weights["fc.weight"].shape
    ending = {"bn2": nn.BatchNorm2d(width), "flatten": nn.Flatten(), "fc": nn.Linear(flat, embedding)}
    for name, module in (ending | {"features": nn.BatchNorm1d(embedding)}).items():
        network.add_module(name, module)
    arch = f"iresnet{_UNITS_TO_DEPTH.get(units, 2 * units + 2)}"
    return FaceNetwork(arch, network, 16 * math.isqrt(flat // width), embedding, True)


def _vgg16(weights: Tensors) -> FaceNetwork | None:
    """VGG-16 with BatchNorm, as one stack named `feature` or, in BiDO, as five named `layer1` to `layer5`."""
    found = (re.fullmatch(r"(feature|layer[1-5])\.(\d+)\.weight", name) for name in weights if weights[name].dim() == 4)
    places = sorted((match[1], int(match[2])) for match in found if match)
    if len(places) != _VGG_POOLS_AFTER[-1]:
        return None
    network = _named(**{holder: nn.Sequential() for holder, _ in places})
    for number, (holder, index) in enumerate(places, 1):
        weight = weights[f"{holder}.{index}.weight"]
        layers = [_convolution(weight, bias=True), nn.BatchNorm2d(len(weight)), nn.ReLU(), nn.MaxPool2d(2)]
        for offset, layer in enumerate(layers if number in _VGG_POOLS_AFTER else layers[:3]):
            network.get_submodule(holder).add_module(str(index + offset), layer)
    width = len(weights["bn.running_var"])
    network.add_module("flatten", nn.Flatten())
    network.add_module("bn", nn.BatchNorm1d(width))
    return FaceNetwork("vgg16_64", network, 32 * math.isqrt(width // len(weight)), width, False)

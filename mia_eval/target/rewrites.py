"""Rewrites that make a network faster and compute the same function. Each changes a copy in place.

Modules keep their names, and a tapped module keeps its output.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from mia_eval.target.classifier import Classifier


def fold_batchnorm(classifier: Classifier) -> Classifier:
    network = classifier.network
    for first, second in _chained(classifier):
        convolution, norm = network.get_submodule(first), network.get_submodule(second)
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.running_var is not None:
            network.set_submodule(first, fuse_conv_bn_eval(convolution, norm).requires_grad_(False))
            network.set_submodule(second, nn.Identity())
    return classifier


def pool_before_relu(classifier: Classifier) -> Classifier:
    """The two commute, and this way round the ReLU meets a quarter of the values."""
    network = classifier.network
    for first, second in _chained(classifier):
        relu, pool = network.get_submodule(first), network.get_submodule(second)
        if type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d:
            network.set_submodule(first, pool)
            network.set_submodule(second, relu)
    return classifier


def _chained(classifier: Classifier) -> Iterator[tuple[str, str]]:
    """Pairs of modules, each called once, where the second alone takes the first's output and no tap lies between."""
    calls = [node for node in fx.Tracer().trace(deepcopy(classifier.network)).nodes if node.op == "call_module"]
    uses = Counter(node.target for node in calls)
    for node in calls:
        source = node.args[0] if node.args else None
        if isinstance(source, fx.Node) and source.op == "call_module" and len(source.users) == 1:
            first, second = str(source.target), str(node.target)
            ends = [classifier.tap, classifier.detour and classifier.detour.module]
            parted = any(f"{first}.".startswith(f"{end}.") and not f"{second}.".startswith(f"{end}.") for end in ends)
            if uses[first] == uses[second] == 1 and not parted:
                yield first, second


def channels_last(classifier: Classifier) -> Classifier:
    for module in classifier.network.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return replace(classifier, layout=torch.channels_last)


def reshape_convolutions(classifier: Classifier) -> Classifier:
    """Recast the two kinds of convolution that libraries run worst: a strided stem, and any on a tiny map."""
    network, sides = classifier.network, dict[nn.Module, set[torch.Size]]()
    plain = {name: module for name, module in network.named_modules() if is_plain(module)}
    with ExitStack() as hooks, torch.no_grad():
        for module in plain.values():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda m, i: sides.setdefault(m, set()).add(i[0].shape[2:]))
            )
        classifier.at(None)(next(network.parameters()).new_zeros(1, 3, 8, 8))
    for name, module in plain.items():
        assert isinstance(module, nn.Conv2d)
        if module.in_channels <= 4 and module.stride == (2, 2):
            network.set_submodule(name, _Unshuffled(module))
        elif (
            len(seen := sides.get(module, set())) == 1
            and (side := seen.pop()).numel() <= 4 < module.weight[0, 0].numel()
        ):
            network.set_submodule(name, Dense(module, side))
    return classifier


def is_plain(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(module.padding, str)
    )


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


class _Unshuffled(nn.Module):
    """A stride of 2 over 3 channels as a stride of 1 over 12, which fills the vector units on the way back."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        height, width = self.kernel = convolution.kernel_size
        self.padding = tuple(int(side) for side in convolution.padding)
        weight = F.pixel_unshuffle(F.pad(convolution.weight, (0, width % 2, 0, height % 2)), 2)
        self.convolution = nn.Conv2d(weight.shape[1], len(weight), (weight.shape[2], weight.shape[3]), device="meta")
        self.convolution.weight = _frozen(weight.contiguous(memory_format=torch.channels_last))
        self.convolution.bias = convolution.bias

    def forward(self, images: Tensor) -> Tensor:
        (top, left), margins = self.padding, []
        for length, kernel, padding in zip(images.shape[2:], self.kernel, self.padding, strict=True):
            needed = (length + 2 * padding - kernel) // 2 * 2 + kernel + kernel % 2
            margins.append(needed - length - padding)
        return self.convolution(F.pixel_unshuffle(F.pad(images, (left, margins[1], top, margins[0])), 2))


class Dense(nn.Module):
    """On a 2×2 map most of a kernel meets only padding, so one matrix product does less work."""

    def __init__(self, convolution: nn.Conv2d, side: torch.Size) -> None:
        super().__init__()
        outputs, inputs = convolution.weight.shape[:2]
        spots = torch.eye(side.numel()).view(-1, 1, *side).to(convolution.weight)
        responses = F.conv2d(
            spots, convolution.weight.flatten(0, 1)[:, None], None, convolution.stride, convolution.padding
        )
        self.shape = (*responses.shape[2:], outputs)
        matrix = responses.unflatten(1, (outputs, inputs)).permute(3, 4, 1, 0, 2)  # both sides are channels-last
        bias = convolution.weight.new_zeros(outputs) if convolution.bias is None else convolution.bias
        self.product: nn.Module = nn.Linear(side.numel() * inputs, matrix.shape[:3].numel(), device="meta")
        self.product.weight = _frozen(matrix.reshape(-1, side.numel() * inputs))
        self.product.bias = _frozen(bias.repeat(responses[0, 0].numel()))

    def forward(self, features: Tensor) -> Tensor:
        flat = self.product(features.permute(0, 2, 3, 1).flatten(1))
        return flat.unflatten(1, self.shape).permute(0, 3, 1, 2).clone()  # an in-place ReLU on a view is slow

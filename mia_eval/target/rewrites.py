"""Rewrites that make a network faster and compute the same function. Each changes a copy in place.

Modules keep their names, and a tapped module keeps its output.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from mia_eval.target.classifier import Classifier


def part_batchnorm(classifier: Classifier) -> Classifier:
    """timm puts the activation inside its BatchNorm, where no other rewrite would find either."""
    for name, module in list(classifier.network.named_modules()):
        if isinstance(module, nn.BatchNorm2d) and type(module).__name__ == "BatchNormAct2d":
            norm = nn.BatchNorm2d(module.num_features, module.eps, None, module.affine, module.track_running_stats)
            norm.load_state_dict(module.state_dict(), strict=False, assign=True)
            parts = OrderedDict([("norm", norm), *module.named_children()])
            classifier.network.set_submodule(name, nn.Sequential(parts).eval().requires_grad_(False))
    return classifier


def fold_batchnorm(classifier: Classifier) -> Classifier:
    network = classifier.network
    for first, second in _chained(classifier):
        convolution, norm = network.get_submodule(first), network.get_submodule(second)
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.running_var is not None:
            network.set_submodule(first, fuse_conv_bn_eval(convolution, norm).requires_grad_(False))
            network.set_submodule(second, nn.Identity())
    return classifier


def freeze_batchnorm(classifier: Classifier) -> Classifier:
    """What could not be folded, as in a DenseNet, becomes a scale and a shift, which store nothing for a gradient."""
    for name, module in list(classifier.network.named_modules()):
        if type(module) is nn.BatchNorm2d and module.running_var is not None:
            classifier.network.set_submodule(name, _Affine(module))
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


def plain_attention(classifier: Classifier) -> Classifier:
    """On a CPU, two products and a softmax beat torch's fused attention. timm and transformers each have a switch."""
    if next(classifier.network.parameters()).device.type == "cpu":
        for module in classifier.network.modules():
            if hasattr(module, "fused_attn"):
                vars(module)["fused_attn"] = False
            if switch := getattr(module, "set_attn_implementation", None):
                switch("eager")
    return classifier


def channels_last(classifier: Classifier) -> Classifier:
    for module in classifier.network.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return replace(classifier, layout=torch.channels_last)


def dense_convolutions(classifier: Classifier) -> Classifier:
    """Recast each convolution on a tiny map as a matrix product."""
    network, sides = classifier.network, dict[nn.Module, set[torch.Size]]()
    plain = {name: module for name, module in network.named_modules() if is_plain(module) and module.groups == 1}
    with ExitStack() as hooks, torch.no_grad():
        for module in plain.values():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda m, i: sides.setdefault(m, set()).add(i[0].shape[2:]))
            )
        classifier.at(None)(next(network.parameters()).new_zeros(1, 3, 8, 8))
    for name, module in plain.items():
        assert isinstance(module, nn.Conv2d)
        if (
            len(seen := sides.get(module, set())) == 1
            and (side := seen.pop()).numel() <= 4 < module.weight[0, 0].numel()
        ):
            network.set_submodule(name, _Dense(module, side))
    return classifier


def is_plain(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and (module.dilation, module.padding_mode) == ((1, 1), "zeros")
        and not isinstance(module.padding, str)
    )


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


class _Affine(nn.Module):
    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = (norm.bias if norm.affine else 0) - scale * norm.running_mean
        self.scale, self.shift = _frozen(scale[:, None, None]), _frozen(shift[:, None, None])

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, features, self.scale)


class _Dense(nn.Module):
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
        self.product = nn.Linear(side.numel() * inputs, matrix.shape[:3].numel(), device="meta")
        self.product.weight = _frozen(matrix.reshape(-1, side.numel() * inputs))
        self.product.bias = _frozen(bias.repeat(responses[0, 0].numel()))

    def forward(self, features: Tensor) -> Tensor:
        flat = self.product(features.permute(0, 2, 3, 1).flatten(1))
        return flat.unflatten(1, self.shape).permute(0, 3, 1, 2).clone()  # an in-place ReLU on a view is slow

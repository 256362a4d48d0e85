"""Products with a fixed matrix. On a CPU, torch gives float32 to a BLAS that can be a third as fast as oneDNN."""

from typing import Any

import torch
from torch import Tensor, nn

NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


def suits_onednn(weight: Tensor) -> bool:
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not is_x86 or weight.device.type != "cpu":
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


class Packed(nn.Module):
    """A frozen layer that keeps copies of its weights in oneDNN's own layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self.packed: dict[object, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "packed": {}}  # those can be neither copied nor sent


class FrozenLinear(Packed):
    """As `nn.Linear`, and quicker while its weights are not being trained."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_trained = any(one.requires_grad for one in self.parameters())
        if is_trained or not suits_onednn(self.weight) or inputs.dtype != self.weight.dtype:
            self.packed.clear()
            return nn.functional.linear(inputs, self.weight, self.bias)
        return _Times.apply(inputs, self, False, self.bias)


def freeze_linears(network: nn.Module, spared: str | None = None) -> None:
    """Make each `nn.Linear` in a network, but the one that is named, a `FrozenLinear`."""
    for name, module in list(network.named_modules()):
        if type(module) is nn.Linear and name != spared:
            network.set_submodule(name, FrozenLinear(module.weight, module.bias))


class _Times(torch.autograd.Function):
    @staticmethod
    def forward(inputs: Tensor, layer: FrozenLinear, back: bool, bias: Tensor | None) -> Tensor:
        if (key := (back, layer.weight.dtype)) not in layer.packed:
            weight = layer.weight.T if back else layer.weight
            layer.packed[key] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), layer.packed[key], bias, *NO_ACTIVATION)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.layer, ctx.back, _ = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Times.apply(gradient, ctx.layer, not ctx.back, None), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Times.apply(tangent, ctx.layer, ctx.back, None)

    @staticmethod
    def vmap(_: Any, axes: Any, inputs: Tensor, *others: Any) -> tuple[Tensor, int]:
        return _Times.apply(inputs.movedim(axes[0], 0), *others), 0

"""Frozen layers whose weights stay in oneDNN's own layout. torch otherwise reorders them at every call on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from mia_eval.target.classifier import Classifier
from mia_eval.target.rewrites import Dense, is_plain

_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


def pack_weights(classifier: Classifier) -> Classifier:
    """The head is left alone, as is a strided convolution, whose way back is no convolution."""
    network = classifier.network
    if next(network.parameters()).device.type != "cpu":
        return classifier
    for name, module in list(network.named_modules()):
        if isinstance(module, Dense):
            module.product = _Packed(module.product.get_parameter("weight"), module.product.get_parameter("bias"))
        elif isinstance(module, nn.Conv2d) and is_plain(module) and module.stride == (1, 1) and name != classifier.tap:
            network.set_submodule(name, _Packed(module.weight, module.bias, tuple(map(int, module.padding))))
    return classifier


class _Packed(nn.Module):
    """A matrix product or, with `padding`, a convolution. Its way back is the same, with the weights turned round."""

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self.weight, self.padding = nn.Parameter(weight.detach(), requires_grad=False), padding
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self._packed: dict[tuple[bool, torch.dtype], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed": {}}  # those can be neither copied nor sent

    def forward(self, inputs: Tensor) -> Tensor:
        return _Apply.apply(inputs, self)

    def run(self, inputs: Tensor, *, back: bool) -> Tensor:
        ops, key, bias = torch.ops.mkldnn, (back, self.weight.dtype), None if back else self.bias
        if self.padding is None:
            if key not in self._packed:
                self._packed[key] = ops._reorder_linear_weight(
                    (self.weight.T if back else self.weight).contiguous(), 64
                )
            return ops._linear_pointwise(inputs.contiguous(), self._packed[key], bias, *_NO_ACTIVATION)
        kernel = self.weight.shape[2:]
        layout = (
            [side - 1 - pad for side, pad in zip(kernel, self.padding, strict=True)] if back else self.padding,
            [1, 1],
            [1, 1],
            1,
        )
        if key not in self._packed:
            weight = self.weight.transpose(0, 1).flip(2, 3) if back else self.weight
            weight = weight.contiguous(memory_format=torch.channels_last)
            self._packed[key] = ops._reorder_convolution_weight(weight, *layout, list(inputs.shape))
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        return ops._convolution_pointwise(inputs, self._packed[key], bias, *layout, *_NO_ACTIVATION)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: _Packed) -> Tensor:
        ctx.layer = layer
        return layer.run(inputs, back=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.run(gradient, back=True), None

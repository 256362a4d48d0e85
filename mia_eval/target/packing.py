"""Frozen layers that run on oneDNN. On a CPU, torch otherwise reorders a convolution's weights at every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.support.products import NO_ACTIVATION, Packed, freeze_linears, suits_onednn
from mia_eval.target.classifier import Classifier
from mia_eval.target.rewrites import is_plain

_ONES = [1, 1]


def pack_weights(classifier: Classifier) -> Classifier:
    """The tapped module is left alone, since it may be the head."""
    network = classifier.network
    if not suits_onednn(next(network.parameters())):
        return classifier
    freeze_linears(network, classifier.tap)
    for name, module in list(network.named_modules()):
        if name != classifier.tap and isinstance(module, nn.Conv2d) and is_plain(module):
            network.set_submodule(name, _Convolution(module))
    return classifier


class _Convolution(Packed):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer.weight, layer.bias)
        self.padding, self.stride, self.groups = [int(side) for side in layer.padding], list(layer.stride), layer.groups

    def forward(self, inputs: Tensor) -> Tensor:
        if not suits_onednn(self.weight):  # bfloat16 on an older processor
            return F.conv2d(inputs, self.weight, self.bias, self.stride, self.padding, groups=self.groups)
        return _Apply.apply(inputs, self)

    def there(self, inputs: Tensor) -> Tensor:
        return self._convolved(inputs, "there", lambda: self.weight, self.padding, self.stride, self.bias)

    def back(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """Where it can be, a convolution again, with the weights turned round."""
        kernel, padding, (down, across) = self.weight.shape[2:], self.padding, self.stride
        spots = [side + 2 * pad - width + 1 for side, pad, width in zip(shape[2:], padding, kernel, strict=True)]
        if self.stride != _ONES:
            if self.groups == 1 and shape[1] <= 4 and down == across:
                return self._back_by_phase(gradient, shape)
            if self.groups == 1:
                return self._transposed(gradient, [(spots[0] - 1) % down, (spots[1] - 1) % across])
            spread = gradient.new_zeros(shape[0], *spots, gradient.shape[1]).movedim(3, 1)
            spread[..., ::down, ::across] = gradient  # zeros cost a group little, and the other way is slow in bfloat16
            gradient = spread
        margins = [width - 1 - pad for width, pad in zip(kernel, padding, strict=True)]
        return self._convolved(gradient, "back", lambda: self._turned(self.weight), margins, _ONES)

    def _back_by_phase(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """For a stem. A stride of 2 over 3 channels is a stride of 1 over 12, which fills the vector units."""
        stride, (height, width), (top, left) = self.stride[0], self.weight.shape[2:], self.padding

        def weight() -> Tensor:
            whole = F.pad(self.weight, (0, -width % stride, 0, -height % stride))
            return self._turned(F.pixel_unshuffle(whole, stride))

        phases = self._convolved(gradient, "back", weight, [(height - 1) // stride, (width - 1) // stride], _ONES)
        padded = phases.unflatten(1, (-1, stride, stride)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
        return F.pad(padded, (-left, left + shape[3] - padded.shape[3], -top, top + shape[2] - padded.shape[2]))

    def _turned(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)

    def _convolved(
        self,
        inputs: Tensor,
        way: str,
        weight: Callable[[], Tensor],
        padding: list[int],
        stride: list[int],
        bias: Tensor | None = None,
    ) -> Tensor:
        ops, layout = torch.ops.mkldnn, (padding, stride, _ONES, self.groups)
        if (key := (way, self.weight.dtype)) not in self.packed:
            self.packed[key] = ops._reorder_convolution_weight(_last(weight()), *layout, list(inputs.shape))
        return ops._convolution_pointwise(_last(inputs), self.packed[key], bias, *layout, *NO_ACTIVATION)

    def _transposed(self, gradient: Tensor, unreached: list[int]) -> Tensor:
        ops, layout = torch.ops.mkldnn, (self.padding, unreached, self.stride, _ONES, 1)
        if (key := ("back", self.weight.dtype)) not in self.packed:
            self.packed[key] = ops._reorder_convolution_transpose_weight(self.weight, *layout, list(gradient.shape))
        return ops._convolution_transpose_pointwise(_last(gradient), self.packed[key], None, *layout, *NO_ACTIVATION)


def _last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: _Convolution) -> Tensor:
        ctx.layer, ctx.shape = layer, inputs.shape
        return layer.there(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.back(gradient, ctx.shape), None

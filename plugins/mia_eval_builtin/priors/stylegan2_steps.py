"""StyleGAN2's large steps, with their derivatives written out to spare memory and passes over it.

Features are N×H×W×C here. A broadcast product would otherwise lose the channels-last layout that convolutions want.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

SLOPE = 0.2


class Convolve(torch.autograd.Function):
    """A convolution with fixed weights. torch's own stores its input, which only the weights' gradient needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(features: Tensor, weight: Tensor, transposed: bool, stride: int, padding: int, groups: int) -> Tensor:
        convolution = F.conv_transpose2d if transposed else F.conv2d
        maps = convolution(features.permute(0, 3, 1, 2), weight, None, stride, padding, groups=groups)
        return maps.permute(0, 2, 3, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, weight, ctx.transposed, *ctx.layout = inputs
        ctx.save_for_backward(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Convolve.forward(gradient, ctx.saved_tensors[0], not ctx.transposed, *ctx.layout), *[None] * 5


class Finish(torch.autograd.Function):
    """Demodulation, bias, noise, activation and clamp as one step. As five, each would store its own copy."""

    generate_vmap_rule = True

    @staticmethod
    def forward(features: Tensor, scale: Tensor, bias: Tensor, noise: Tensor, limit: float | None) -> Tensor:
        output = F.leaky_relu_(torch.addcmul(bias, features, scale).add_(noise), SLOPE)
        return output if limit is None else F.hardtanh(output, -limit, limit, inplace=not output.requires_grad)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, scale, _, _, ctx.limit = inputs
        ctx.save_for_backward(features, scale, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, scale, output = ctx.saved_tensors
        gradient = sloped(gradient, output.detach(), ctx.limit)
        return gradient * scale, (gradient * features).sum((1, 2), keepdim=True), None, None, None


def sloped(values: Tensor, output: Tensor, limit: float | None) -> Tensor:
    """The values, times the slope that the activation and the clamp had where they gave `output`."""
    values = torch.ops.aten.leaky_relu_backward(values, output, SLOPE, True)
    return values if limit is None else torch.ops.aten.hardtanh_backward(values, output, -limit, limit)


class Push(torch.autograd.Function):
    """Forward mode by hand, for one direction or, under vmap, for many.

    `push` takes a stack, of the latents and then their tangents, to such a stack of images. It meets plain tensors, and
    so may work in place. torch's own forward mode would copy each of a Jacobian's 512 tangents five times a layer.
    """

    @staticmethod
    def forward(push: Callable[[Tensor], Tensor], latents: Tensor, tangent: Tensor) -> tuple[Tensor, ...]:
        return push(torch.stack([latents, tangent])).unbind()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, push: Callable[[Tensor], Tensor], latents: Tensor, tangents: Tensor) -> Any:
        if axes[1] is not None:
            raise NotImplementedError("Give StyleGAN2 a batch of latents, in place of a vmap over them.")
        stack = push(torch.cat([latents[None], tangents.movedim(axes[2], 0)]))
        return (stack[0], stack[1:]), (None, 0)

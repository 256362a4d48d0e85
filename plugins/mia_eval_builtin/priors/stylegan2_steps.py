"""StyleGAN2's two large steps, with their derivatives written out: a Jacobian sends 512 tangents through each."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

SLOPE = 0.2


class Convolve(torch.autograd.Function):
    """A convolution with fixed weights. torch's own forward mode adds the effect of their tangent, which is zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(features: Tensor, weight: Tensor, transposed: bool, stride: int, padding: int, groups: int) -> Tensor:
        return (F.conv_transpose2d if transposed else F.conv2d)(features, weight, None, stride, padding, groups=groups)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, weight, ctx.transposed, *ctx.layout = inputs
        ctx.save_for_backward(weight)
        ctx.save_for_forward(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Convolve.forward(gradient, ctx.saved_tensors[0], not ctx.transposed, *ctx.layout), *[None] * 5

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return Convolve.forward(tangent, ctx.saved_tensors[0], ctx.transposed, *ctx.layout)


class Finish(torch.autograd.Function):
    """Demodulation, bias, noise, activation and clamp as one step.

    Written as five, each would pass over every tangent of a Jacobian, and would store its own copy for a gradient.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(features: Tensor, scale: Tensor, bias: Tensor, noise: Tensor, limit: float) -> Tensor:
        return F.leaky_relu(features * scale + bias + noise, SLOPE).clamp(-limit, limit)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, scale, _, _, ctx.limit = inputs
        ctx.save_for_backward(features, scale, output)
        ctx.save_for_forward(features, scale, output)

    @staticmethod
    def _terms(ctx: Any) -> tuple[Tensor, Tensor, Tensor]:
        features, scale, output = ctx.saved_tensors
        output = output.detach()
        return features, scale, torch.where(output > 0, 1.0, SLOPE) * (output.abs() < ctx.limit)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, scale, slope = Finish._terms(ctx)
        gradient = gradient * slope
        return gradient * scale, (gradient * features).sum((2, 3), keepdim=True), None, None, None

    @staticmethod
    def jvp(ctx: Any, of_features: Tensor, of_scale: Tensor, *_: Any) -> Tensor:
        features, scale, slope = Finish._terms(ctx)
        return torch.addcmul(of_features * (scale * slope), features * slope, of_scale)


def convolve(features: Tensor, weight: Tensor, *layout: Any) -> Tensor:
    """The written-out derivatives leave the weights out, so weights that are being trained take torch's own."""
    return (Convolve.forward if weight.requires_grad else Convolve.apply)(features, weight, *layout)


def finish(features: Tensor, scale: Tensor, bias: Tensor, noise: Tensor, limit: float) -> Tensor:
    return (Finish.forward if bias.requires_grad else Finish.apply)(features, scale, bias, noise, limit)

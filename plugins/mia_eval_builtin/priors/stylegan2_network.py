"""StyleGAN2's generator (Karras et al. 2020): constant noise, and the skip architecture.

Modulation scales a convolution's inputs and outputs, not its weights, so that one plain convolution serves a batch.
In a search the feature maps may be bfloat16. Styles and the sum of colours are always float32.
Its buffers keep their link to the tensors that they were made from, so training builds one at every step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.nn import functional as F

from mia_eval.sdk import Prior, Tensors, Weights, draws_in_bfloat16
from mia_eval_builtin.priors.stylegan2_steps import SLOPE, Convolve, Finish, Push, sloped

_GAIN = math.sqrt(2)


@dataclass(frozen=True)
class Parameters:
    """A generator's tensors under NVIDIA's names, and the settings that their shapes do not give."""

    tensors: Tensors
    clamp: float | None = None
    mapping_rate: float = 0.01
    licence: str | None = None

    @property
    def resolution(self) -> int:
        return max(2**power for power in range(2, 14) if f"synthesis.b{2**power}.conv1.weight" in self.tensors)


class _Dense(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, tensors: Tensors, name: str, rate: float = 1.0, gain: float = 1.0) -> None:
        super().__init__()
        weight = tensors.pop(f"{name}.weight")
        self.register_buffer("weight", weight * (gain * rate / math.sqrt(weight.shape[1])))
        self.register_buffer("bias", tensors.pop(f"{name}.bias") * (gain * rate))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)

    def push(self, stack: Tensor) -> Tensor:
        outputs = F.linear(stack, self.weight)
        outputs[0] += self.bias
        return outputs


def _blur(channels: int) -> Tensor:
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0])
    return (torch.outer(taps, taps) / 16).repeat(channels, 1, 1, 1)


def _clamped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)


class _Layer(nn.Module):
    """A modulated 3×3 convolution. The activation's gain is folded into the terms before it."""

    weight: Tensor
    bias: Tensor
    energy: Tensor
    noise: Tensor

    def __init__(self, tensors: Tensors, name: str, clamp: float | None) -> None:
        super().__init__()
        weight = tensors.pop(f"{name}.weight")
        self.upsamples = name.endswith("conv0")
        self.clamp = clamp
        self.style = _Dense(tensors, f"{name}.affine")
        self.register_buffer("energy", weight.square().sum((2, 3)))
        weight = weight.transpose(0, 1) if self.upsamples else weight
        self.register_buffer("weight", weight.contiguous(memory_format=torch.channels_last))
        self.blur = nn.Buffer(_blur(len(self.energy)).to(weight.device))
        self.register_buffer("bias", _GAIN * tensors.pop(f"{name}.bias"))
        noise = tensors.pop(f"{name}.noise_const") * tensors.pop(f"{name}.noise_strength")
        self.register_buffer("noise", _GAIN * noise.reshape(-1, *noise.shape[-2:], 1))

    def forward(self, features: Tensor, latents: Tensor) -> Tensor:
        # The written-out derivatives leave the weights out, so weights that are being trained take torch's own.
        is_trained = self.weight.requires_grad
        convolve, finish = (Convolve.forward, Finish.forward) if is_trained else (Convolve.apply, Finish.apply)
        style = self.style(latents)[:, None, None]
        scale, bias, noise = (term.to(features.dtype) for term in (self._scale(style), self.bias, self.noise))
        return finish(self._filtered(features * style.to(features.dtype), convolve), scale, bias, noise, self.clamp)

    def push(self, stack: Tensor, latents: Tensor) -> Tensor:
        """As `forward`, on stacks of a value and its tangents. It overwrites the first."""
        styles, features = self.style.push(latents)[:, :, None, None], stack[0].clone()
        stack.mul_(styles[0])[1:].addcmul_(features, styles[1:])
        stack = self._filtered(stack.flatten(0, 1), Convolve.forward).unflatten(0, stack.shape[:2])
        scale = self._scale(styles[0])
        of_scale = F.linear(styles[0] * styles[1:], self.energy) * (-(scale**3) / _GAIN**2)
        output = Finish.forward(stack[0], scale, self.bias, self.noise, self.clamp)
        stack[1:].mul_(sloped(scale, output, self.clamp)).addcmul_(sloped(stack[0], output, self.clamp), of_scale)
        stack[0] = output
        return stack

    def _scale(self, style: Tensor) -> Tensor:
        return _GAIN * (F.linear(style.square(), self.energy) + 1e-8).rsqrt()

    def _filtered(self, features: Tensor, convolve: Callable[..., Tensor]) -> Tensor:
        weight = self.weight.to(features.dtype)
        if not self.upsamples:
            return convolve(features, weight, False, 1, 1, 1)
        return convolve(convolve(features, weight, True, 2, 0, 1), self.blur.to(weight), False, 1, 1, len(self.blur))


class _ToRGB(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, tensors: Tensors, name: str, clamp: float | None) -> None:
        super().__init__()
        self.register_buffer("weight", tensors.pop(f"{name}.weight").flatten(1))
        self.register_buffer("bias", tensors.pop(f"{name}.bias")[:, None, None])
        self.style = _Dense(tensors, f"{name}.affine", gain=1 / math.sqrt(self.weight.shape[1]))
        self.clamp = clamp

    def forward(self, features: Tensor, latents: Tensor) -> Tensor:
        return _clamped(self._mixed(features, self.style(latents)) + self.bias, self.clamp)

    def push(self, stack: Tensor, latents: Tensor) -> Tensor:
        styles = self.style.push(latents)
        colours = self._mixed(stack, styles[0]).contiguous()
        colours[1:] += torch.einsum("nhwc,tnkc->tnkhw", stack[0], self.weight * styles[1:, :, None])
        colours[0] += self.bias
        if self.clamp is not None:
            colours[1:] *= colours[0].abs() < self.clamp
        colours[0] = _clamped(colours[0], self.clamp)
        return colours

    def _mixed(self, features: Tensor, style: Tensor) -> Tensor:
        colours = features.flatten(-3, -2) @ (self.weight * style[:, None]).mT.to(features.dtype)
        return colours.to(style.dtype).mT.unflatten(-1, features.shape[-3:-1])


class StyleGAN2Prior(Prior):
    """Latents are w, as N×512. Extended latents are W+, as N×slots×512."""

    step_size = 0.005
    has_bfloat16 = True
    constant: Tensor

    def __init__(
        self, parameters: Parameters, weights: Weights, *, label: int | None = None, samples: int = 10_000
    ) -> None:
        """Raises KeyError for a tensor that is missing, and ValueError for one that has no place."""
        super().__init__()
        self.weights = weights
        tensors = {name: tensor.float() for name, tensor in parameters.tensors.items() if "resample_filter" not in name}
        depth = sum(name.startswith("mapping.fc") and name.endswith(".weight") for name in tensors)
        self.noise_size = tensors["mapping.fc0.weight"].shape[1]
        self.mapping = nn.ModuleList(
            _Dense(tensors, f"mapping.fc{i}", parameters.mapping_rate, _GAIN) for i in range(depth)
        )
        condition = tensors["synthesis.b4.const"].new_zeros(0)
        if label is not None:
            embed = _Dense(tensors, "mapping.embed")
            condition = _unit(embed.weight[:, label] + embed.bias)
        self.condition = nn.Buffer(condition)
        self.noise_size -= len(condition)

        blocks = [f"synthesis.b{2**power}" for power in range(2, parameters.resolution.bit_length())]
        names = [f"{block}.{layer}" for block in blocks for layer in ("conv0", "conv1")][1:]
        self.register_buffer("constant", tensors.pop("synthesis.b4.const"))
        self.layers = nn.ModuleList(_Layer(tensors, name, parameters.clamp) for name in names)
        self.colours = nn.ModuleList(_ToRGB(tensors, f"{block}.torgb", parameters.clamp) for block in blocks)
        self.blur = nn.Buffer(_blur(len(parameters.tensors["synthesis.b4.torgb.bias"])).to(condition.device))
        self.slots = len(names) + 1

        noise = torch.randn(samples, self.noise_size, generator=torch.Generator().manual_seed(0))
        drawn = self._map(noise.to(self.constant)).detach()
        self.average = nn.Buffer(tensors.pop("mapping.w_avg", drawn.mean(0)))
        self.spread, self.centre = map(nn.Buffer, torch.std_mean(F.leaky_relu(drawn, 1 / SLOPE), dim=0))
        if tensors:
            raise ValueError(f"it has the unknown tensor {next(iter(tensors))}")

    def _map(self, noise: Tensor) -> Tensor:
        latents = torch.cat([_unit(noise), self.condition.expand(len(noise), -1)], dim=1)
        for layer in self.mapping:
            latents = F.leaky_relu(layer(latents), SLOPE)
        return latents

    def latents(self, noise: Tensor, truncation: float = 1.0) -> Tensor:
        return self.average.lerp(self._map(noise), truncation)

    def extend(self, latents: Tensor) -> Tensor:
        return latents[:, None].expand(-1, self.slots, -1) if latents.dim() == 2 else latents

    def to_standard(self, latents: Tensor) -> Tensor:
        """P space, which undoes the mapping network's last activation."""
        return (F.leaky_relu(latents, 1 / SLOPE) - self.centre) / self.spread

    def from_standard(self, coordinates: Tensor) -> Tensor:
        return F.leaky_relu(self.centre + self.spread * coordinates, SLOPE)

    def canvas(self, rows: int) -> Tensor:
        return self.constant.repeat(rows, 1, 1, 1)

    def decode(self, latents: Tensor) -> Tensor:
        primal, tangent = unpack_dual(self.extend(latents))
        if tangent is None:
            return self.decode_on(self.constant[None], primal)
        images, tangent = Push.apply(self._push, primal, tangent)
        return make_dual(images.clone(), tangent)  # as a view, each tangent would be given the whole stack's memory

    def _push(self, latents: Tensor) -> Tensor:
        """As `decode`, on a stack of extended latents and their tangents."""
        styles, rows = latents.unbind(2), latents.shape[:2]
        stack, images = latents.new_zeros(*rows, 4, 4, len(self.constant)), None
        stack[0] = self.constant.movedim(0, 2)
        for slot, layer in enumerate(self.layers):
            stack = cast(_Layer, layer).push(stack, styles[slot])
            if slot % 2 == 0:
                colours = cast(_ToRGB, self.colours[slot // 2]).push(stack, styles[slot + 1])
                images = self._joined(images, colours.flatten(0, 1))
        assert images is not None
        images = images.unflatten(0, rows)
        images[0] += 1
        return images.expand(-1, -1, 3, -1, -1) / 2

    def maps(self) -> Sequence[tuple[int, ...]]:
        """What each block but the last hands on."""
        widths = [colours.get_buffer("weight").shape[1] for colours in self.colours][:-1]
        return [(width, 4 << depth, 4 << depth) for depth, width in enumerate(widths)]

    def decode_with(self, offsets: Sequence[Tensor], latents: Tensor) -> Tensor:
        return self.decode_on(self.constant[None], latents, offsets)

    def decode_on(self, canvas: Tensor, latents: Tensor, offsets: Sequence[Tensor] = ()) -> Tensor:
        styles = self.extend(latents).unbind(1)
        features, images = canvas.movedim(1, 3).contiguous(), None
        features = features.bfloat16() if draws_in_bfloat16() else features
        for slot, layer in enumerate(self.layers):
            features = layer(features, styles[slot])
            if slot % 2 == 0:  # the end of a block
                images = self._joined(images, self.colours[slot // 2](features, styles[slot + 1]))
                if slot // 2 < len(offsets):
                    features = features + offsets[slot // 2].movedim(1, 3).to(features.dtype)
        assert images is not None
        return (images.expand(-1, 3, -1, -1) + 1) / 2

    def _joined(self, coarser: Tensor | None, colours: Tensor) -> Tensor:
        if coarser is None:
            return colours
        return F.conv_transpose2d(coarser, self.blur, stride=2, padding=1, groups=len(self.blur)) + colours


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().mean(-1, keepdim=True) + 1e-8).rsqrt()

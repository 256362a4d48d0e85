"""Training a StyleGAN2 (Karras et al. 2020): the logistic loss, lazy R1 and path length, style mixing and averaging."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import Host, Tensors, Weights
from mia_eval_builtin.priors.fitted import drawn_from
from mia_eval_builtin.priors.stylegan2_network import Parameters, StyleGAN2Prior
from mia_eval_builtin.priors.stylegan2_steps import SLOPE

_RATE, _BETAS = 2.5e-3, (0.0, 0.99)
_R1_EVERY, _PATH_EVERY, _PATH_WEIGHT, _MIXING = 16, 8, 2.0, 0.9


def _widths(size: int, channels: int) -> dict[int, int]:
    """Full width at the coarse sides, then halved at each doubling."""
    widest_at = size // 4 if size <= 32 else max(32, size // 16)
    return {2**power: max(16, min(channels, channels * widest_at >> power)) for power in range(2, size.bit_length())}


def new_generator(size: int, channels: int, depth: int) -> Tensors:
    """Under NVIDIA's names, and unscaled, as equalised learning rates need."""
    widths = _widths(size, channels)
    tensors = {"synthesis.b4.const": torch.randn(widths[4], 4, 4)}
    for number in range(depth):
        tensors[f"mapping.fc{number}.weight"] = torch.randn(channels, channels) / Parameters.mapping_rate
        tensors[f"mapping.fc{number}.bias"] = torch.zeros(channels)
    for side, width in widths.items():
        layers = {"conv0": (width, widths.get(side // 2), 3), "conv1": (width, width, 3), "torgb": (3, width, 1)}
        for layer, (outputs, inputs, kernel) in layers.items():
            if inputs:
                own = {"weight": torch.randn(outputs, inputs, kernel, kernel), "bias": torch.zeros(outputs)}
                own |= {"affine.weight": torch.randn(inputs, channels), "affine.bias": torch.ones(inputs)}
                own |= {"noise_strength": torch.zeros(()), "noise_const": torch.randn(side, side)} if kernel > 1 else {}
                tensors |= {f"synthesis.b{side}.{layer}.{name}": tensor for name, tensor in own.items()}
    return tensors


class _Equalised(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, padding: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias, self.padding = nn.Parameter(torch.zeros(outputs)), padding

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(features, self.weight * math.sqrt(2 / self.weight[0].numel()), self.bias, padding=self.padding)


class _Discriminator(nn.Module):
    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        widths = list(_widths(size, channels).values())[::-1]
        self.stem = _Equalised(3, widths[0], 1)
        self.firsts = nn.ModuleList(_Equalised(before, before, 3, 1) for before in widths[:-1])
        self.seconds = nn.ModuleList(_Equalised(before, after, 3, 1) for before, after in pairwise(widths))
        self.skips = nn.ModuleList(_Equalised(before, after, 1) for before, after in pairwise(widths))
        self.last, self.score = _Equalised(widths[-1] + 1, widths[-1], 4), _Equalised(widths[-1], 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        act = partial(F.leaky_relu, negative_slope=SLOPE)
        features = act(self.stem((2 * images - 1).contiguous(memory_format=torch.channels_last)))
        for first, second, skip in zip(self.firsts, self.seconds, self.skips, strict=True):
            change = act(second(F.avg_pool2d(act(first(features)), 2)))
            features = (change + skip(F.avg_pool2d(features, 2)) / math.sqrt(2)) / math.sqrt(2)
        variety = (features.var(0, correction=0) + 1e-8).sqrt().mean().expand_as(features[:, :1])
        return self.score(act(self.last(torch.cat([features, variety], dim=1)))).flatten()


@dataclass
class _Kept:
    tensors: Tensors

    def state_dict(self) -> Tensors:
        return self.tensors

    def load_state_dict(self, stored: Tensors) -> None:
        for name, tensor in self.tensors.items():
            tensor.detach().copy_(stored[name].detach())


def train(pixels: Tensor, host: Host, *, steps: int, batch: int, channels: int, depth: int, mirror: bool) -> Tensors:
    """From 8-bit images to the averaged generator's tensors. It resumes from `host.resume`."""
    size, device = pixels.shape[-1], host.device
    tensors = {name: one.to(device) for name, one in new_generator(size, channels, depth).items()}
    learnt = {name: one.requires_grad_() for name, one in tensors.items() if "noise_const" not in name}
    average = {name: one.detach().clone() for name, one in tensors.items()} | {"path": torch.zeros((), device=device)}
    critic = _Discriminator(size, channels).to(device)
    drawing, judging = (torch.optim.Adam(own, _RATE, _BETAS) for own in (learnt.values(), critic.parameters()))
    kept = {"critic": critic, "drawing": drawing, "judging": judging, "own": _Kept(tensors), "average": _Kept(average)}

    def draw(count: int) -> tuple[Tensor, Tensor]:
        noise = {
            name: torch.randn(count, 1, *one.shape, device=device)
            for name, one in tensors.items()
            if name not in learnt
        }
        generator = StyleGAN2Prior(Parameters(tensors | noise), Weights("", "", ""), samples=2)
        first, second = generator.latents(torch.randn(2 * count, channels).to(device))[:, None].chunk(2)
        cut = int(torch.randint(1, generator.slots, ())) if torch.rand(()) < _MIXING else generator.slots
        styles = torch.cat([first.expand(-1, cut, -1), second.expand(-1, generator.slots - cut, -1)], dim=1)
        return generator.decode(styles), styles

    def update(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
        optimiser.zero_grad()
        loss.backward(inputs=optimiser.param_groups[0]["params"], retain_graph=True)

    for done in host.resume.steps("Training the StyleGAN2", steps, kept):
        step, real = round(done * steps), drawn_from(pixels, batch, mirror, device)
        scores = critic(real.requires_grad_(step % _R1_EVERY == 0))
        fakes = critic(draw(batch)[0])
        critics_loss, own_loss = F.softplus(fakes).mean() + F.softplus(-scores).mean(), F.softplus(-fakes).mean()
        if real.requires_grad:  # NVIDIA's rule for R1's weight, with images in [−1, 1]
            slope = torch.autograd.grad(scores.sum(), real, create_graph=True)[0] / 2
            critics_loss += _R1_EVERY * max(0.1, 2e-4 * size**2 / batch) / 2 * slope.square().sum((1, 2, 3)).mean()
        if step % _PATH_EVERY == 0:
            images, styles = draw(max(1, batch // 2))
            pull = torch.autograd.grad(images, styles, 2 * torch.randn_like(images) / size, create_graph=True)[0]
            lengths = pull.square().sum(2).mean(1).sqrt()
            average["path"].lerp_(lengths.detach().mean(), 0.01)
            own_loss += _PATH_EVERY * _PATH_WEIGHT * (lengths - average["path"]).square().mean()
        update(judging, critics_loss)
        update(drawing, own_loss)
        judging.step()
        drawing.step()
        half_life = min(10_000 / 32, 0.05 * (step + 1))
        for name, one in learnt.items():
            average[name].lerp_(one.detach(), 1 - 0.5 ** (1 / half_life))
    return {name: average[name].cpu() for name in tensors}

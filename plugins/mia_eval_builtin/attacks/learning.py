"""Training an attacker's own network on public images or, without them, on samples of the prior."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from mia_eval.sdk import ReconstructionContext, Tensors, in_batches, progress, random_views, rehearsed

N = TypeVar("N", bound=nn.Module)

_BATCH = 32
_SET_ASIDE = 8
_MOST_VALUES = 1 << 29


def set_aside(context: ReconstructionContext, count: int) -> Tensor:
    """Public images that `learn` never trains on, for choosing an attack's weights."""
    assert context.public and count <= _SET_ASIDE
    return context.public.load(_order(len(context.public))[:count].tolist()).to(context.rng.device)


def _order(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def learn(
    network: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    context: ReconstructionContext,
    *,
    name: str,
    steps: int,
    rate: float = 2e-3,
    labelled: bool = False,
) -> Tensors:
    """`loss` takes a batch of images and their labels to one value an image. Returns the weights."""
    device, public, rng = context.rng.device, context.public, context.rng
    if public and len(public) > 2 * _SET_ASIDE:
        usable = _order(len(public))[_SET_ASIDE:]
        usable = usable[public.labels[usable] >= 0] if labelled else usable
        usable = usable[: min(steps * _BATCH, _MOST_VALUES // (3 * context.client.size**2))]
        parts = in_batches(lambda part: public.load(usable[part].tolist()).mul(255).round().byte(), len(usable), 256)
        pixels, labels = torch.cat(list(parts)).to(device), public.labels[usable].to(device)
    else:
        pixels, labels = None, torch.zeros(1, dtype=torch.long, device=device)

    def accumulate(images: Tensor, own: Tensor, part: slice) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=context.client.bfloat16):
            value = loss(images[part], own[part]).sum() / _BATCH
        value.backward()

    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), rate, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    with progress(name, steps) as advance, torch.enable_grad():
        for step in rehearsed(range(steps)):
            rows = (rng.uniform(_BATCH)[0] * len(labels)).long()
            images = context.prior.images(context.prior.sample(rng, _BATCH)) if pixels is None else pixels[rows] / 255
            if not labelled:  # a mirror image may belong to another class
                images = random_views(images, rng[[0] * _BATCH], scale=(0.9, 1.0), flip=0.5)
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)
            optimiser.zero_grad()
            list(in_batches(partial(accumulate, images, labels[rows]), _BATCH, _BATCH))
            optimiser.step()
            advance(1)
    return network.state_dict()


def restored(network: N, weights: Tensors) -> N:
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)

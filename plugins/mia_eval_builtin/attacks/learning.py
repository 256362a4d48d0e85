"""Training an attacker's own network on public images or, without them, on samples of the prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from mia_eval.sdk import Context, Streams, Tensors, in_batches, random_views, resize, to_bytes

BATCH = 32
_SET_ASIDE = 8
_MOST_VALUES = 1 << 29


def set_aside(context: Context, count: int) -> Tensor:
    """Public images that no `Lessons` hold, for choosing an attack's weights."""
    assert context.public and count <= _SET_ASIDE
    return context.public.load(_order(len(context.public))[:count].tolist()).to(context.rng.device)


def _order(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def fresh_streams(count: int, device: torch.device) -> Streams:
    """From torch's own generator, which a training step has seeded."""
    return Streams.keyed([int(torch.randint(1 << 62, ()))], device)[[0] * count]


def compacted(images: Tensor, size: int) -> Tensor:
    return to_bytes(resize(images, size)).cpu()


@dataclass(frozen=True)
class Lessons:
    """8-bit images, and an answer for each. Without `pixels`, the images are samples of the prior."""

    context: Context
    pixels: Tensor | None
    answers: Tensor
    augment: bool = False

    @classmethod
    def public(cls, context: Context, most: int, *, labelled: bool = False, size: int | None = None) -> Lessons:
        public, size = context.public, size or context.prior.size
        if not public or len(public) <= 2 * _SET_ASIDE:
            return cls(context, None, torch.zeros(1, dtype=torch.long))
        usable = _order(len(public))[_SET_ASIDE:]
        usable = usable[public.labels[usable] >= 0] if labelled else usable
        usable = usable[: min(most, _MOST_VALUES // (3 * size**2))]
        parts = in_batches(lambda part: compacted(public.load(usable[part].tolist()), size), len(usable), 256)
        return cls(
            context, torch.cat(list(parts)), public.labels[usable], not labelled
        )  # a mirror image may be another class

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        prior, rows = self.context.prior, torch.randint(len(self.answers), (count,))
        rng = fresh_streams(count, prior.device)
        images = (
            prior.images(prior.sample(rng[:1], count))
            if self.pixels is None
            else self.pixels[rows].to(prior.device) / 255
        )
        if self.augment:
            images = prior.framing.apply(random_views(images, rng, scale=(0.9, 1.0), flip=0.5))
        return images, self.answers[rows].to(prior.device)


def learn(
    network: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    context: Context,
    *,
    name: str,
    steps: int,
    rate: float = 2e-3,
    batch: int = BATCH,
    lessons: Lessons | None = None,
) -> Tensors:
    """`loss` takes a batch of images and their answers to one value an image. Returns the weights."""
    lessons = lessons or Lessons.public(context, steps * batch)

    def accumulate(images: Tensor, answers: Tensor, part: slice) -> None:
        with torch.enable_grad(), context.host.autocast():
            value = loss(images[part], answers[part]).sum() / batch
        value.backward()

    network.to(context.rng.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), rate, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    for done in context.steps(name, steps, {"network": network, "optimiser": optimiser}):
        optimiser.param_groups[0]["lr"] = rate * min((done * steps + 1) / 20, (1 + math.cos(math.pi * done)) / 2)
        optimiser.zero_grad()
        list(in_batches(partial(accumulate, *lessons.draw(batch)), batch, batch))
        optimiser.step()
    return network.state_dict()


def restored[N: nn.Module](network: N, weights: Tensors) -> N:
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)

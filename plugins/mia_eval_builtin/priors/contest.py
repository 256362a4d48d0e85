"""The loop that trains each of the small GANs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mia_eval.sdk import Host, Tensors
from mia_eval_builtin.priors.gan_generators import Generator


def contest(
    generator: Generator,
    critic: nn.Module,
    critics_loss: Callable[[float], Tensor],
    generators_loss: Callable[[float], Tensor],
    steps: Callable[[Mapping[str, Any]], Iterator[float]],
    host: Host,
    *,
    critic_steps: int,
    betas: tuple[float, float],
) -> Tensors:
    """`steps` takes what must be saved, and yields the share of the training that is done, which each loss is given."""
    both = nn.ModuleDict({"generator": generator, "critic": critic}).to(host.device).train()
    drawing = torch.optim.Adam(generator.parameters(), generator.rate, betas)
    judging = torch.optim.Adam(critic.parameters(), Generator.rate, betas)
    turns = [(judging, critics_loss)] * critic_steps + [(drawing, generators_loss)]
    for done in steps({"both": both, "drawing": drawing, "judging": judging}):
        for optimiser, loss in turns:
            generator.requires_grad_(optimiser is drawing)
            critic.requires_grad_(optimiser is judging)
            with torch.enable_grad(), host.autocast():
                value = loss(done)
            optimiser.zero_grad()
            value.backward()
            optimiser.step()
    return both.state_dict()

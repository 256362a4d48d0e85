"""The gradient driver. Every sample has its own variables, loss and randomness, so batching changes nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from mia_eval.search.streams import Streams
from mia_eval.support.batches import in_batches
from mia_eval.support.console import progress
from mia_eval.support.heap import holding_memory
from mia_eval.support.rehearsal import rehearsed
from mia_eval.support.tensors import Tensors, moved

# From images, and the row of the search that each belongs to, to one loss an image.
ImageLoss = Callable[[Tensor, Tensor], Tensor]

PATH_POINTS = 9


class Neighbourhood(Protocol):
    @property
    def samples(self) -> int: ...

    def neighbours(self, images: Tensor, rng: Streams) -> Tensor: ...


@dataclass(frozen=True)
class Step:
    """Some rows of the search, at one step. `done` runs from 0 towards 1."""

    variables: Tensors
    rows: Tensor
    rng: Streams
    done: float

    def __getitem__(self, name: str) -> Tensor:
        return self.variables[name]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One optimisation of a dict of per-sample tensors."""

    name: str
    start: Tensors
    render: Callable[[Step], Tensor]
    loss: ImageLoss
    steps: int
    optimiser: Callable[[list[Tensor]], torch.optim.Optimizer]
    smoother: Neighbourhood | None = None
    penalty: Callable[[Step, Tensor], Tensor] | None = None  # from the step and its images; never smoothed
    constrain: Callable[[Tensors], object] | None = None  # changes the variables in place after each step
    decay: bool = False  # the learning rate falls to zero along a cosine
    average: float = 0.0  # the result is the mean over this last share of the steps
    draws: int = 1  # renderings averaged at each step, where `render` is random
    finished: Callable[[Tensor], Tensor] | None = None  # from the losses so far to the rows that stop, for good
    review: int = 5  # steps between two calls of `finished`


@dataclass(frozen=True)
class Descent:
    """`path` holds the variables at evenly spaced steps, as (rows, points, ...). `losses` is (rows, steps).

    A row that stopped early keeps the mean loss of its last `review` steps, and `steps` says how many it took.

    `live` is each row's share of steps at which the loss had a gradient that was finite and not zero.
    """

    variables: Tensors
    path: Tensors
    losses: Tensor
    live: Tensor
    steps: Tensor

    def rows(self, chosen: Tensor) -> Descent:
        variables, path = (
            {name: value[chosen] for name, value in part.items()} for part in (self.variables, self.path)
        )
        return Descent(variables, path, self.losses[chosen], self.live[chosen], self.steps[chosen])


def image_gradient(
    loss: ImageLoss, images: Tensor, rows: Tensor, smoother: Neighbourhood | None, rng: Streams, batch: int
) -> tuple[Tensor, Tensor]:
    """Each image's loss and its gradient, both averaged over the smoother's neighbours."""
    images = images.detach()
    samples = smoother.samples if smoother else 1
    owners = torch.arange(len(images)).repeat_interleave(samples)
    owners_here = moved(owners, images.device)

    def work(part: slice) -> tuple[slice, Tensor, Tensor]:
        copies = images[owners_here[part]].requires_grad_()
        with torch.enable_grad():
            views = smoother.neighbours(copies, rng[owners[part]]) if smoother else copies
            values = loss(views, rows[owners_here[part]])
            if not values.requires_grad:  # the model blocks gradients, which the caller will see as zeros
                return part, values, torch.zeros_like(copies)
            return part, values.detach(), torch.autograd.grad(values.sum(), copies, materialize_grads=True)[0]

    losses, gradients = images.new_zeros(len(images)), torch.zeros_like(images)
    for part, values, pieces in in_batches(work, len(owners), batch):
        if samples == 1:
            losses[part], gradients[part] = values, pieces
            continue
        # A product rather than index_add_, whose order of addition varies from run to run on a GPU.
        first, last = int(owners[part.start]), int(owners[part.stop - 1]) + 1
        shares = (torch.arange(first, last, device=images.device)[:, None] == owners_here[part]) / samples
        losses[first:last] += shares @ values.nan_to_num(0.0, 0.0, 0.0)
        gradients[first:last] += (shares @ pieces.flatten(1).nan_to_num_(0.0, 0.0, 0.0)).view(-1, *images.shape[1:])
    return losses, gradients


@holding_memory()
def descend(stage: Stage, rng: Streams, *, render_batch: int, loss_batch: int) -> Descent:
    """Run a stage. A step renders each row once, however many neighbours the smoother takes."""
    variables = {
        name: start.detach().clone(memory_format=torch.contiguous_format) for name, start in stage.start.items()
    }
    for variable in variables.values():
        variable.grad = torch.zeros_like(variable)
    optimiser = stage.optimiser(list(variables.values()))
    rates = [group["lr"] for group in optimiser.param_groups]
    losses = torch.zeros(len(rng), stage.steps, device=rng.device)
    live, taken = torch.zeros(2, len(rng), device=rng.device)
    active, streams = torch.arange(len(rng), device=rng.device), rng

    def differentiate(part: slice, step: int) -> None:
        rows = active[part]
        leaves = {name: variable[rows].requires_grad_() for name, variable in variables.items()}
        now = Step(leaves, rows, streams[part], step / stage.steps)
        with torch.enable_grad():
            images = stage.render(now)
            values, pull = image_gradient(stage.loss, images, rows, stage.smoother, now.rng, loss_batch)
            outputs, pulls = [images], [pull.nan_to_num_(0.0, 0.0, 0.0)]
            if stage.penalty:
                outputs.append(stage.penalty(now, images))
                pulls.append(torch.ones_like(outputs[1]))
            gradients = torch.autograd.grad(outputs, list(leaves.values()), pulls, materialize_grads=True)
        for variable, gradient in zip(variables.values(), gradients, strict=True):
            assert variable.grad is not None
            variable.grad[rows] += gradient / stage.draws
        losses[rows, step] += values / stage.draws
        live[rows] += (pull.flatten(1).abs().amax(1) > 0) / stage.draws

    def take(step: int) -> None:
        optimiser.zero_grad(set_to_none=False)
        for _ in range(stage.draws):
            list(in_batches(partial(differentiate, step=step), len(active), render_batch))
        before = _copy(variables) if len(active) < len(rng) else {}
        optimiser.step()
        if stage.constrain:
            stage.constrain(variables)
        for name, held in before.items():  # momentum would carry a stopped row on
            variables[name].copy_(held.index_copy_(0, active, variables[name][active]))
        taken[active] += 1

    marks = [round(point * stage.steps / (PATH_POINTS - 1)) for point in range(PATH_POINTS)]
    path = [_copy(variables)] * marks.count(0)
    averaged = max(1, min(stage.steps, round(stage.average * stage.steps)))
    result = {name: torch.zeros_like(variable) for name, variable in variables.items()} if stage.steps else variables
    with progress(stage.name, stage.steps) as advance, torch.no_grad():
        for step in rehearsed(range(stage.steps)):
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * (1 + math.cos(math.pi * step / stage.steps)) / 2 if stage.decay else rate
            if len(active):
                take(step)
            if stage.finished and (step + 1) % stage.review == 0 and len(active):
                stops = stage.finished(losses[:, : step + 1])[active]
                lately = losses[active[stops], step + 1 - stage.review : step + 1]
                losses[active[stops], step + 1 :] = lately.mean(1, keepdim=True)
                active = active[~stops]
                streams = rng[active]
            if step >= stage.steps - averaged:
                for name, variable in variables.items():
                    result[name] += variable / averaged
            if step + 1 in marks:
                path += [_copy(variables)] * marks.count(step + 1)
            advance(1)
    path += [path[-1]] * (PATH_POINTS - len(path))  # a rehearsal stops short
    paths = {name: torch.stack([point[name] for point in path], dim=1) for name in variables}
    return Descent(_copy(result), paths, losses, live / taken.clamp_min(1), taken)


def _copy(variables: Tensors) -> Tensors:
    return {name: variable.detach().clone() for name, variable in variables.items()}

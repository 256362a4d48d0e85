import math
from itertools import pairwise

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import Access, Inversion, InversionContext, Milestone, QueryAttack, Streams, evolve
from mia_eval_builtin.attacks.losses import max_margin, own_logit


def reward(scores: Tensor, labels: Tensor) -> Tensor:
    """The paper's, where the next state is the action."""
    return 4 * own_logit(scores, labels) + 8 * (-max_margin(scores.exp(), labels)).clamp_min(1e-7).log()


class RLBMI(QueryAttack):
    """Reinforcement learning-based black-box model inversion (Han et al. 2023), which needs the scores alone.

    One soft actor-critic agent a class proposes latents, and is rewarded for the class's probability and its lead.
    Episodes have one step, so each costs one query. It suits a prior with about 100 coordinates.
    """

    name = "rlb-mi"
    access = frozenset({Access.SCORES})
    trial = {"episodes": 200, "together": 8, "hidden": 16, "batch": 16}

    episodes: PositiveInt = Field(40_000, description="Episodes for each class, the tests of its policy included.")
    together: int = Field(2, ge=2, description="Episodes between two updates. The last is a test.")
    hidden: PositiveInt = Field(256, description="The width of the agent's networks.")
    batch: PositiveInt = Field(256, description="Past episodes in each update.")
    learning_rate: PositiveFloat = Field(1e-3, description="Adam's.")

    @property
    def width(self) -> int:
        return 64  # the agents, not the images, fill the memory

    def run(self, context: InversionContext) -> Inversion:
        prior, rounds = context.prior, min(self.episodes, context.allowance) // self.together

        def images(actions: Tensor) -> Tensor:
            return prior.images(prior.source.from_standard(actions))

        def fitness(actions: Tensor, rows: Tensor) -> Tensor:
            return reward(context.target.scores(images(actions)), context.classes[rows])

        if rounds == 0:
            return Inversion(torch.nan * images(prior.origin(len(context.classes))))
        agents = _Agents(self, prior.origin(1).shape[1], rounds, context.rng)
        result = evolve(agents, fitness, name="rlb-mi: learning", rounds=rounds, batch=context.target.batch)
        earlier = [Milestone(images(result.after(mark).best), mark * self.together) for mark in self.marks(rounds)]
        return Inversion(images(result.best), milestones=earlier)


class _Networks(nn.Module):
    """One perceptron a class, from (classes, n, inputs) to (classes, n, outputs)."""

    def __init__(self, rng: Streams, *widths: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList((2 * rng.uniform(*pair) - 1) / pair[0] ** 0.5 for pair in pairwise(widths))
        self.biases = nn.ParameterList(torch.zeros(len(rng), 1, width, device=rng.device) for width in widths[1:])

    def forward(self, values: Tensor) -> Tensor:
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, F.relu(values) if depth else values, weight)
        return values


class _Agents:
    """The reward owes nothing to the state, so the critics see the action alone and need no target networks."""

    def __init__(self, options: RLBMI, size: int, rounds: int, rng: Streams) -> None:
        self.options, self.size, self.rng, self.seen, hidden = options, size, rng, 0, [options.hidden] * 2
        self.actor = _Networks(rng, size, *hidden, 2 * size)
        self.critics = nn.ModuleList(_Networks(rng, size, *hidden, 1) for _ in range(2))
        self.log_temperature = torch.zeros(len(rng), 1, device=rng.device, requires_grad=True)
        self.memory = torch.zeros(len(rng), rounds * options.together, size + 1, device=rng.device)
        self.learnt = [list(self.critics.parameters()), list(self.actor.parameters()), [self.log_temperature]]
        rates = (options.learning_rate, options.learning_rate, 10 * options.learning_rate)
        self.optimiser = torch.optim.Adam(
            [{"params": own, "lr": rate} for own, rate in zip(self.learnt, rates, strict=True)], fused=True
        )

    def _act(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Actions, their log-densities, and the policy's most likely actions."""
        states, noise = self.rng.normal(2, count, self.size).unbind(1)
        mean, spread = self.actor(states).chunk(2, dim=2)
        spread = spread.clamp(-10, 2)
        actions = (mean + spread.exp() * noise).tanh()
        densities = -noise.square() / 2 - spread - math.log(2 * math.pi) / 2 - (1 - actions.square() + 1e-6).log()
        return actions, densities.sum(2), mean.tanh()

    def ask(self) -> Tensor:
        actions, _, likeliest = self._act(self.options.together)
        return torch.cat([actions[:, :-1], likeliest[:, -1:]], dim=1)

    @torch.enable_grad()
    def tell(self, candidates: Tensor, fitness: Tensor) -> None:
        self.memory[:, self.seen : self.seen + fitness.shape[1]] = torch.cat(
            [candidates, fitness[..., None].clamp_min(-1e4)], 2
        )
        self.seen += fitness.shape[1]
        spread, centre = torch.std_mean(self.memory[:, : self.seen, -1], dim=1, keepdim=True)
        past = self.memory.take_along_dim((self.rng.uniform(self.options.batch, 1) * self.seen).long(), dim=1)
        goals = (past[..., -1] - centre) / (spread + 1e-6)
        actions, densities, _ = self._act(self.options.batch)
        values = spread * torch.minimum(*(critic(actions)[..., 0] for critic in self.critics))
        losses = [
            torch.stack([(critic(past[..., :-1])[..., 0] - goals).square() for critic in self.critics]).sum(0),
            self.log_temperature.detach().exp() * densities - values,
            self.log_temperature * (self.size - densities.detach()),
        ]
        self.optimiser.zero_grad()
        for loss, own in zip(losses, self.learnt, strict=True):
            loss.mean(1).sum().backward(inputs=own)
        self.optimiser.step()

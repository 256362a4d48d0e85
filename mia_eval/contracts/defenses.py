"""Defenses. One overrides whichever of these methods it needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PrivateAttr, field_validator
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.contracts.base import Plugin
from mia_eval.data.sets import ImageSet
from mia_eval.search.streams import Streams
from mia_eval.support.errors import InputError
from mia_eval.support.host import Host
from mia_eval.support.tensors import Tensors
from mia_eval.target.classifier import first_tensor
from mia_eval.target.layers import Layer, auto_splits, in_depth_order

# From candidate features and those that were sent to one loss a sample.
FeatureLoss = Callable[[Tensor, Tensor], Tensor]
Change = Callable[[Tensor], Tensor]


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """In evaluation mode, and then each module as it was."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@dataclass(frozen=True)
class Batch:
    """`images` are augmented and in [0, 1]. `done` is the share of all training steps that lie behind."""

    images: Tensor
    labels: Tensor
    done: float
    rng: Streams = field(default_factory=lambda: Streams.keyed([]))


@dataclass(frozen=True)
class Training:
    """`forward` takes images in [0, 1] to float32 logits. The loop schedules the optimiser's learning rate.

    `through` is the same with a change to the features at a `SplitDefense`'s split, whose `shape` is given. Networks
    and optimisers that are put in `kept` are saved and restored when training resumes.
    """

    network: nn.Module
    forward: Callable[[Tensor], Tensor]
    optimiser: torch.optim.Optimizer
    public: ImageSet | None
    through: Callable[[Tensor, Change], Tensor]
    shape: tuple[int, ...]
    size: int
    host: Host
    layers: Sequence[Layer]  # in the order that they finish
    kept: dict[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.host.device

    @property
    def blocks(self) -> list[str]:
        """Up to four modules, spread over the depth."""
        return auto_splits(self.layers)

    @property
    def head(self) -> nn.Module:
        return self.network.get_submodule([layer.name for layer in self.layers if layer.has_weights][-1])

    def modules_named(self, names: Sequence[str]) -> list[nn.Module]:
        return [self.network.get_submodule(name) for name in in_depth_order(names, self.layers)]

    def tapped(self, images: Tensor, modules: Sequence[nn.Module] = ()) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The logits, the head's input and these modules' outputs, all in float32."""
        seen: dict[nn.Module | None, Tensor] = {}

        def keep(key: nn.Module | None, values: Any) -> None:  # copied, since a later layer may work in place
            seen.setdefault(key, first_tensor(values).to(torch.float32, copy=True))

        with ExitStack() as hooks:
            hooks.enter_context(self.head.register_forward_pre_hook(lambda _, inputs: keep(None, inputs[0])))
            for module in modules:
                hooks.enter_context(module.register_forward_hook(lambda module, _, output: keep(module, output)))
            return self.forward(images), seen[None].flatten(1), [seen[module] for module in modules]

    def adopt(self, name: str, module: nn.Module) -> None:
        """Have the network's optimiser train this module too."""
        self.kept[name] = module.to(self.device)
        first = self.optimiser.param_groups[0]
        own = module.named_parameters(name) if "param_names" in first else module.parameters()
        self.optimiser.add_param_group(first | {"params": list(own)})

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.network)

    def descend(self, loss: Tensor, *others: torch.optim.Optimizer) -> Tensor:
        """One step of the network's optimiser, and of any others, on this loss."""
        for optimiser in (self.optimiser, *others):
            optimiser.zero_grad()
        loss.backward()
        for optimiser in (self.optimiser, *others):
            optimiser.step()
        return loss.detach()


class Defense(Plugin):
    kind: ClassVar[str] = "defense"
    needs_public_start: ClassVar[bool] = False  # then `mia-eval train` asks for `init`

    _calibration: Tensors = PrivateAttr(default_factory=dict)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The batch's whole training loss."""
        return F.cross_entropy(logits, batch.labels)

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        """The function that trains on one batch and returns its loss. Extra networks and optimisers are made here."""
        return lambda batch: training.descend(self.loss(training.forward(batch.images), batch))

    def features(self, features: Tensor, rng: Streams) -> Tensor:
        """What the client sends in place of these features."""
        return features

    def outputs(self, scores: Tensor, rng: Streams) -> Tensor:
        """The log-probabilities that are served in place of these."""
        return scores

    def calibrate(self, answers: Iterable[tuple[Tensor, Tensor]]) -> Tensors:
        """What `outputs` needs, from batches of log-probabilities and labels of the training images."""
        return {}

    @property
    def calibration(self) -> Tensors:
        return self._calibration

    def calibrated(self, answers: Iterable[tuple[Tensor, Tensor]]) -> Self:
        if not self.overrides("calibrate"):
            return self
        batches = iter(answers)
        if (first := next(batches, None)) is None:
            raise InputError(f"The defense '{self.name}' learns from the training images.", "Give them: --private")
        return self.with_calibration(self.calibrate(chain([first], batches)))

    def with_calibration(self, tensors: Tensors) -> Self:
        copy = self.model_copy()
        copy._calibration = tensors
        return copy

    def adaptation(self) -> FeatureLoss | None:
        """The feature loss of an attacker who knows this defense. The audit then runs each attack both ways."""
        return None

    def undo(self, sent: Tensor) -> Tensor:
        """What that attacker makes of the sent features, before any attack."""
        return sent

    def overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), method) is not getattr(Defense, method) for method in methods)


class SplitDefense(Defense):
    """A defense of one split point. `mia-eval train` stores both with the model, and every audit then applies it."""

    fine_tunes: ClassVar[bool] = False  # it starts from a trained model, so one is trained first unless `init` is given

    split: str | None = Field(None, description="The module that ends the client. By default the second of `auto`.")

    _guard: nn.Module | None = PrivateAttr(None)

    @field_validator("split", mode="before")
    @classmethod
    def _as_name(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value

    def new_guard(self, shape: tuple[int, ...]) -> nn.Module | None:
        """What the client gains and must learn, for features of this shape. It is saved with the model."""
        return None

    def equip(self, shape: tuple[int, ...], device: torch.device) -> nn.Module | None:
        guard = self.new_guard(shape)
        self._guard = None if guard is None else guard.to(device)
        return self._guard

    @property
    def learnt(self) -> nn.Module | None:
        return self._guard

    @property
    def guard(self) -> Any:
        if self._guard is None:
            raise InputError(
                f"The defense '{self.name}' must be trained with the model.",
                f"Run: mia-eval train --defense {self.name}",
            )
        return self._guard

    def typical(self, features: Tensor) -> Tensor:
        """`features` without its randomness. Inversion attacks the whole model with this at the split."""
        return features

    def penalty(self, features: Tensor, batch: Batch) -> Tensor | float:
        """A term on the client's features that is added to the training loss."""
        return 0.0

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        def step(batch: Batch) -> Tensor:
            penalties = []

            def send(features: Tensor) -> Tensor:
                penalties.append(self.penalty(features, batch))
                return self.features(features, batch.rng)

            return training.descend(self.loss(training.through(batch.images, send), batch) + penalties[0])

        return step

"""Judges: recognisers that are independent of the audited model, and that no attack may see."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from mia_eval.contracts.base import Plugin
from mia_eval.support.host import Host, Weights
from mia_eval.target.classifier import Classifier


@dataclass(frozen=True)
class Judge:
    """`embed` takes N×3×size×size in [0, 1] to N vectors, which are compared by Euclidean distance.

    A judge that knows the audited classes also has `classify`, which gives one logit for each. One that
    expects tightly cropped faces says so with `for_faces`, and loose ones are then aligned for it.
    """

    embed: Callable[[Tensor], Tensor]
    size: int
    weights: Weights
    classify: Callable[[Tensor], Tensor] | None = None
    for_faces: bool = False


class JudgeContext(Protocol):
    @property
    def host(self) -> Host: ...

    def second_model(self, weights: str | None, arch: str, epochs: int) -> tuple[Classifier, Weights]:
        """Another classifier of the audited classes, tapped at its head: this file, or one trained now."""


class JudgePlugin(Plugin):
    kind: ClassVar[str] = "judge"

    @abstractmethod
    def load(self, context: JudgeContext) -> Judge:
        """Raise `Unavailable` where the next judge in a preference list should stand in."""

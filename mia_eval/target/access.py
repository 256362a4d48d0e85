"""What an attack may see of the target. Views prevent mistakes and count queries; they are no sandbox."""

import math
import sys
from collections.abc import Callable, Set
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import torch
from torch import Tensor

from mia_eval.support.batches import fit_batch, map_batches
from mia_eval.support.errors import InputError
from mia_eval.target.classifier import Classifier, Detour, log_probabilities
from mia_eval.target.cuts import Cut
from mia_eval.target.tuning import Tuned, tune
from mia_eval.target.unmasking import Unmasked, unmask


class Access(StrEnum):
    LABELS = "labels"
    SCORES = "scores"
    GRADIENTS = "gradients"
    FEATURES = "features"
    WEIGHTS = "weights"
    CLIENT_QUERIES = "client queries"
    CLIENT_GRADIENTS = "client gradients"
    SERVER = "server"


WHITE_BOX = frozenset({Access.GRADIENTS, Access.FEATURES, Access.WEIGHTS})


class AccessError(RuntimeError):
    """An attack reached for something that it did not declare, or past its budget."""


@dataclass(frozen=True)
class Target:
    """The forms of the audited model that inversion uses."""

    original: Classifier
    unmasked: Unmasked
    tuned: Tuned
    classes: int
    batch: int

    @classmethod
    def prepare(cls, original: Classifier, probe: Tensor, *, bfloat16: bool) -> Target:
        """`probe` holds a few images that are not private."""
        if original.outputs == "features":  # a client alone has no logits
            return cls(original, Unmasked(original), Tuned(original, original), 0, 1)
        with torch.random.fork_rng():  # a model may add noise of its own
            torch.manual_seed(0)
            unmasked = unmask(original, probe)
            tuned = tune(unmasked.classifier, probe[:8], bfloat16=bfloat16, tap_is_head=True)
            classes = tuned.exact(probe[:1]).shape[1]
            return cls(original, unmasked, tuned, classes, fit_batch(tuned.fast, probe[:1]))


class View:
    def __init__(self, access: Set[Access], batch: int, limit: int | None = None) -> None:
        self.access = frozenset(access)
        self.batch = batch
        self.queries = 0
        self._limit = limit

    @property
    def left(self) -> int:
        """The queries that the attack's budget still allows this work."""
        return sys.maxsize if self._limit is None else self._limit - self.queries

    def state_dict(self) -> dict[str, int]:
        return {"queries": self.queries}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.queries = state["queries"]

    def _spend(self, access: Access, images: int) -> None:
        if access not in self.access:
            raise AccessError(f"This needs Access.{access.name}, which the attack's `access` does not declare.")
        if images > self.left:
            raise AccessError(f"The attack asked for {images:,} queries, and its budget allows {self.left:,} more.")
        self.queries += images


class TargetView(View):
    """The classifier, as an inversion attack sees it. Images are float N×3×H×W in [0, 1]."""

    def __init__(
        self,
        target: Target,
        access: Set[Access],
        defend: Callable[[Tensor], Tensor] | None = None,
        limit: int | None = None,
    ) -> None:
        super().__init__(access, target.batch, limit)
        self.classes = target.classes
        self.size = target.original.preprocessing.side
        self.has_features = target.tuned.fast.tap is not None
        self._target = target
        self._defend = defend

    def labels(self, images: Tensor) -> Tensor:
        self._spend(Access.LABELS, len(images))
        return self._answer(images).argmax(1)

    def scores(self, images: Tensor) -> Tensor:
        """The served log-probabilities, in float32 and with no gradient."""
        self._spend(Access.SCORES, len(images))
        return self._answer(images)

    def logits(self, images: Tensor) -> Tensor:
        """Differentiable logits at the audit's precision, for up to `batch` images."""
        self._spend(Access.GRADIENTS, len(images))
        with _own_precision(images):
            return self._target.unmasked.logits(self._target.tuned.fast(images))

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """As `logits`, with the input of the last layer."""
        self._spend(Access.FEATURES, len(images))
        with _own_precision(images):
            inputs, outputs = self._target.tuned.fast.read(images)
        if not self.has_features:
            raise InputError(
                "No last layer was found in this model, so its features cannot be read.", "Use another loss."
            )
        return inputs[0].flatten(1).float(), self._target.unmasked.logits(outputs)

    def model(self) -> Classifier:
        """A float32 copy of the model as it was given, with its preprocessing. Its use is not counted."""
        self._spend(Access.WEIGHTS, 0)
        return replace(self._target.original, network=deepcopy(self._target.original.network))

    @torch.no_grad()
    def _answer(self, images: Tensor) -> Tensor:
        with _own_precision(images):
            if self.access & WHITE_BOX:  # someone who holds the weights need not accept what is served
                logits = self._target.unmasked.logits(map_batches(self._target.tuned.exact, images, self.batch))
                return logits.log_softmax(1)
            scores = log_probabilities(map_batches(self._target.tuned.exact.at(None), images, self.batch))
            return self._defend(scores) if self._defend else scores


def _own_precision(images: Tensor) -> torch.autocast:
    """An attacker may be training a network of their own in bfloat16."""
    return torch.autocast(images.device.type, enabled=False)


@dataclass(frozen=True)
class Client:
    """The model up to a split point. `shapes` are those of the tensors that cross it."""

    original: Classifier
    tuned: Tuned
    batch: int
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def prepare(cls, cut: Cut, probe: Tensor, *, bfloat16: bool) -> Client:
        tuned = tune(cut.classifier, probe, bfloat16=bfloat16)
        return cls(cut.classifier, tuned, fit_batch(tuned.fast, probe[:1]), cut.shapes)

    @torch.no_grad()
    def send(self, images: Tensor) -> Tensor:
        return map_batches(self.tuned.exact, images, self.batch).contiguous()


class ClientView(View):
    """The layers before a split point, as a reconstruction attack sees them.

    Where skip connections cross the cut, an image's features are one flat row, and `unpack` gives their `shapes`.
    """

    def __init__(self, client: Client, access: Set[Access], defend: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__(access, client.batch)
        self.size = client.original.preprocessing.side
        self.shapes = client.shapes
        self.bfloat16 = client.tuned.precision == "bfloat16"
        self._client = client
        self._defend = defend

    def unpack(self, features: Tensor) -> list[Tensor]:
        parts = features.flatten(1).split([math.prod(shape) for shape in self.shapes], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def query(self, images: Tensor) -> Tensor:
        """What the client would send, defense included, in float32 and with no gradient."""
        self._spend(Access.CLIENT_QUERIES, len(images))
        features = self._client.send(images)
        return self._defend(features) if self._defend else features

    def features(self, images: Tensor) -> Tensor:
        """The differentiable features before any defense, for up to `batch` images."""
        self._spend(Access.CLIENT_GRADIENTS, len(images))
        return self._client.tuned.fast(images)

    def server(self, features: Tensor) -> Tensor:
        """The log-probabilities that the layers after the split give, differentiable in these features."""
        self._spend(Access.SERVER, 0)
        cut = self._client.original
        if cut.outputs == "features":
            raise InputError("This attack needs the server's layers, and the model is a client alone.", "Use another.")
        sent, *skipping = self.unpack(features)
        whole = replace(cut.at(None), detour=Detour(str(cut.tap), lambda _: sent))
        with ExitStack() as hooks:  # the client runs on a blank image, and all that it passes on is overwritten
            for port, part in zip(cut.skips, skipping, strict=True):
                hooks.enter_context(whole.watch(port, partial(lambda part, seen: seen.copy_(part), part)))
            return log_probabilities(whole(features.new_zeros(len(features), 3, self.size, self.size)))

"""A work unit as plain data, which this process or another can carry out. Nothing here leads to a private image."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mia_eval.contracts.attacks import (
    Artefact,
    Attack,
    Context,
    InversionContext,
    PublicImages,
    ReconstructionContext,
)
from mia_eval.contracts.defenses import Defense
from mia_eval.contracts.framing import FramedPrior
from mia_eval.data.pixels import resize, to_bytes
from mia_eval.search.streams import Streams
from mia_eval.support.host import Host
from mia_eval.support.resume import Resume
from mia_eval.support.tensors import Tensors
from mia_eval.target.access import Access, Client, ClientView, Target, TargetView


@dataclass(frozen=True, kw_only=True)
class Job:
    """An artefact to make, or an attack to run on some rows: classes, or inputs with their `features`."""

    task: Artefact | Attack
    access: frozenset[Access]
    rows: Sequence[int]
    rng: Streams
    artefacts: Mapping[str, Tensors]
    features: Tensor | None = None
    limit: int | None = None  # on its queries

    @property
    def is_shared(self) -> bool:
        """An artefact that declares its own access serves any attack, adaptive or not."""
        return isinstance(self.task, Artefact) and bool(self.task.access)


@dataclass(frozen=True, kw_only=True)
class Ground(ABC):
    """What all the jobs of one attack share."""

    prior: FramedPrior
    public: PublicImages | None
    host: Host
    defense: Defense | None

    def perform(self, job: Job, resume: Resume) -> Tensors:
        context = replace(self, host=replace(self.host, resume=resume)).context(job)
        made = job.task.make(context) if isinstance(job.task, Artefact) else self._run(job.task, context, job)
        return {**made, "/queries": torch.tensor(context.view.queries)}

    @abstractmethod
    def context(self, job: Job) -> Context: ...

    @abstractmethod
    def _run(self, attack: Any, context: Any, job: Job) -> Tensors: ...

    def _shared(self, job: Job) -> dict[str, Any]:
        artefacts = {
            name: {key: value.to(self.host.device) for key, value in made.items()}
            for name, made in job.artefacts.items()
        }
        return {"prior": self.prior, "public": self.public, "host": self.host, "artefacts": artefacts, "rng": job.rng}

    def _finished(self, images: Tensor, count: int) -> Tensors:
        if images.dim() != 4 or images.shape[:2] != (count, 3):
            raise ValueError(f"The attack returned shape {tuple(images.shape)}, where {count}×3×H×W was due.")
        found = images.flatten(1).isfinite().all(1)
        return {"images": to_bytes(resize(images.float(), self.prior.size)), "found": found}


@dataclass(frozen=True, kw_only=True)
class InversionGround(Ground):
    target: Target

    def context(self, job: Job) -> InversionContext:
        defend = _defender(self.defense.outputs, job.rng) if self.defense else None
        return InversionContext(
            target=TargetView(self.target, job.access, defend, job.limit),
            classes=torch.tensor(job.rows, device=self.host.device),
            **self._shared(job),
        )

    def _run(self, attack: Any, context: InversionContext, job: Job) -> Tensors:
        result, count = attack.run(context), len(job.rows)
        tensors = self._finished(result.images, count)
        if result.candidates is not None:
            candidates = resize(result.candidates.flatten(0, 1), self.prior.size)
            tensors["candidates"] = to_bytes(candidates).unflatten(0, result.candidates.shape[:2])
        if result.descent:
            tensors |= {"losses": result.descent.losses, "live": result.descent.live}
        for number, milestone in enumerate(result.milestones):
            earlier = self._finished(milestone.images, count)
            earlier["own"] = torch.as_tensor(milestone.own).expand(count)
            if milestone.shared is not None:
                earlier["shared"] = torch.full((count,), milestone.shared)
            tensors |= {f"milestone {number}/{name}": value for name, value in earlier.items()}
        return tensors if result.path is None else tensors | {"path": result.path}


@dataclass(frozen=True, kw_only=True)
class ReconstructionGround(Ground):
    """An attacker who `adapts` undoes what can be undone, of the sent features and of every query's answer."""

    client: Client
    adapts: bool

    @property
    def undoes(self) -> bool:
        return self.adapts and self.defense is not None and self.defense.overrides("undo")

    @property
    def adaptation(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        return self.defense.adaptation() if self.adapts and self.defense else None

    def context(self, job: Job) -> ReconstructionContext:
        def defend(values: Tensor, rng: Streams) -> Tensor:
            assert self.defense
            sent = self.defense.features(values, rng)
            return self.defense.undo(sent) if self.undoes else sent

        view = ClientView(self.client, job.access, _defender(defend, job.rng) if self.defense else None)
        mismatch = feature_error if job.is_shared else self.adaptation or feature_error
        return ReconstructionContext(client=view, mismatch=mismatch, **self._shared(job))

    def _run(self, attack: Any, context: ReconstructionContext, job: Job) -> Tensors:
        return self._finished(attack.run(context, job.features), len(job.rows))


def feature_error(candidates: Tensor, sent: Tensor) -> Tensor:
    """The mean squared error over the variance of what was sent, so that one set of weights suits every split."""
    sent = sent.flatten(1)
    return (candidates.flatten(1) - sent).square().mean(1) / sent.var(1, correction=0).clamp_min(1e-20)


def _defender(defend: Callable[[Tensor, Streams], Tensor], rng: Streams) -> Callable[[Tensor], Tensor]:
    source = rng[:1].split(1)
    return lambda values: defend(values, source.split(len(values)))

"""Attacks, and all that they are handed. Nothing here leads to a judge or a private image."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BeforeValidator, Field, SerializeAsAny
from torch import Tensor

from mia_eval.contracts.base import Plugin
from mia_eval.contracts.defenses import FeatureLoss
from mia_eval.contracts.framing import FramedPrior
from mia_eval.contracts.priors import PriorPlugin
from mia_eval.contracts.registry import chooser
from mia_eval.contracts.smoothers import Smoother
from mia_eval.data.sets import ImageSet, load_photos, tidy_name
from mia_eval.search.descent import Descent, ImageLoss, Stage, descend
from mia_eval.search.streams import Streams
from mia_eval.support.options import Options
from mia_eval.support.tensors import Tensors
from mia_eval.target.access import Access, ClientView, TargetView
from mia_eval.target.classifier import Preprocessing

SmootherOption = Annotated[SerializeAsAny[Smoother] | None, BeforeValidator(chooser(Smoother))]
PriorOption = Annotated[SerializeAsAny[PriorPlugin] | None, BeforeValidator(chooser(PriorPlugin))]


@dataclass(frozen=True)
class PublicImages:
    """The user's `--public` images, framed and sized as the model's inputs are."""

    images: ImageSet
    preprocessing: Preprocessing
    class_names: Sequence[str] = ()

    @cached_property
    def labels(self) -> Tensor:
        """The output that each image's folder names, or −1."""
        outputs = {name: index for index, name in enumerate(self.class_names)}
        names = (photo.label or tidy_name(PurePath(photo.name).parent.name) for photo in self.images.photos)
        return torch.tensor([outputs.get(name, -1) for name in names])

    def __len__(self) -> int:
        return len(self.images.photos)

    def load(self, indices: Sequence[int]) -> Tensor:
        photos = [self.images.photos[index] for index in indices]
        return load_photos(photos, self.preprocessing.side, self.preprocessing.crop) / 255


@dataclass(frozen=True, kw_only=True)
class Context:
    """`rng` has one stream for each class or image being attacked, and a single one while an artefact is made."""

    prior: FramedPrior
    public: PublicImages | None
    artefacts: Mapping[str, Tensors]
    rng: Streams

    def for_rows(self, rng: Streams) -> Self:
        """The same, for a search of other rows."""
        return replace(self, rng=rng)


@dataclass(frozen=True, kw_only=True)
class InversionContext(Context):
    """`classes` holds the output indices to invert: one chunk in `run`, and all of them for an artefact."""

    target: TargetView
    classes: Tensor

    def descend(self, stage: Stage, rng: Streams | None = None) -> Descent:
        return descend(stage, rng or self.rng, render_batch=self.prior.batch, loss_batch=self.target.batch)


@dataclass(frozen=True, kw_only=True)
class ReconstructionContext(Context):
    """`mismatch` compares candidate features with those sent. Under a defense it may be that defense's adaptation."""

    client: ClientView
    mismatch: FeatureLoss

    def descend(self, stage: Stage, rng: Streams | None = None) -> Descent:
        return descend(stage, rng or self.rng, render_batch=self.prior.batch, loss_batch=self.client.batch)


class Artefact(Options):
    """The recipe for something that is made once and checkpointed. Attacks with equal access share equal recipes.

    One that declares an `access` of its own gets just that, and the plain `mismatch`, so that more attacks share it.
    """

    access: ClassVar[frozenset[Access] | None] = None
    builds_on_earlier: ClassVar[bool] = False  # then `context.artefacts` holds those that `prepare` lists before it

    @abstractmethod
    def make(self, context: Any) -> Tensors:
        """`context` is of the kind that the attack's `run` gets."""


@dataclass(frozen=True)
class Inversion:
    """One image a class: the attack's own first choice. A row of NaN means no result, and counts as a miss.

    `candidates` is (classes, n, 3, H, W), for the papers' metrics. `descent` is the search behind each image, from
    which the engine checks convergence. `path` is the prior's latents along it, as (classes, points, k).
    """

    images: Tensor
    candidates: Tensor | None = None
    descent: Descent | None = None
    path: Tensor | None = None


class Attack(Plugin):
    kind: ClassVar[str] = "attack"
    access: ClassVar[frozenset[Access]]
    uses_prior: ClassVar[bool] = True

    prior: PriorOption = Field(None, description="This attack's own prior, in place of the profile's.")

    def prepare(self) -> Mapping[str, Artefact]:
        """What must be made first. `run` finds each in `context.artefacts`, under its name here."""
        return {}

    @property
    def width(self) -> int:
        """About how many images it keeps in flight for each class or input. The plan sizes its chunks by this."""
        return 1


class InversionAttack(Attack):
    """Rebuilds what each class looks like."""

    @abstractmethod
    def run(self, context: InversionContext) -> Inversion: ...


class GradientAttack(InversionAttack):
    """An inversion attack that descends a loss on images, and so takes any smoother and has an alignment score."""

    access: ClassVar[frozenset[Access]] = frozenset({Access.GRADIENTS, Access.FEATURES, Access.SCORES})

    smoother: SmootherOption = Field(None, description="Averages the gradient over each image's neighbours.")

    @abstractmethod
    def objective(self, context: InversionContext, labels: Tensor) -> ImageLoss:
        """The loss that it descends, where row i of the search aims at class `labels[i]`."""


class ReconstructionAttack(Attack):
    """Rebuilds inputs from the features sent at a split point."""

    uses_mismatch: ClassVar[bool] = True

    @abstractmethod
    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        """One image for each row of `features`."""

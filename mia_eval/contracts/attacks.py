"""Attacks, and all that they are handed. Nothing here leads to a judge or a private image."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny
from torch import Tensor, nn

from mia_eval.contracts.base import Plugin
from mia_eval.contracts.defenses import FeatureLoss
from mia_eval.contracts.framing import FramedPrior
from mia_eval.contracts.priors import PriorPlugin
from mia_eval.contracts.registry import chooser
from mia_eval.contracts.smoothers import Smoother
from mia_eval.data.sets import ImageSet, load_photos, tidy_name
from mia_eval.search.descent import Descent, ImageLoss, Stage, descend
from mia_eval.search.streams import Streams
from mia_eval.support.host import Host, Weights
from mia_eval.support.options import Options
from mia_eval.support.precision import drawing
from mia_eval.support.tensors import Tensors
from mia_eval.target.access import Access, ClientView, Target, TargetView, View
from mia_eval.target.classifier import Classifier, Preprocessing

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
    host: Host = field(default_factory=lambda: Host(torch.device("cpu"), offline=True))

    @property
    def view(self) -> View:
        raise NotImplementedError

    def steps(self, name: str, count: int, kept: Mapping[str, Any]) -> Iterator[float]:
        """For an artefact's training: the share that is done, before each step. A stopped audit resumes it.

        `kept` holds the networks and optimisers. Draw from torch's own generator, which is seeded at each step.
        """
        seed = int(self.rng.generators[0].integers(1 << 62))
        return self.host.resume.part(name).steps(name, count, {**kept, "/view": self.view}, seed)

    def for_rows(self, rng: Streams) -> Self:
        """The same, for a search of other rows."""
        return replace(self, rng=rng)

    def descend(self, stage: Stage, rng: Streams | None = None) -> Descent:
        with drawing(bfloat16=self.host.uses_bfloat16 and self.prior.agrees_in_bfloat16):
            return descend(stage, rng or self.rng, render_batch=self.prior.batch, loss_batch=self.view.batch)


@dataclass(frozen=True, kw_only=True)
class InversionContext(Context):
    """`classes` holds the output indices to invert: one chunk in `run`, and all of them for an artefact."""

    target: TargetView
    classes: Tensor

    @property
    def view(self) -> View:
        return self.target

    @property
    def allowance(self) -> int:
        """The queries that the attack's budget still allows for each class."""
        return self.target.left // len(self.classes)

    def own_model(self, network: nn.Module, size: int) -> TargetView:
        """A fast white-box view of a network that the attacker trained on images in [−1, 1]."""
        classifier = Classifier(
            network.to(self.prior.device).eval().requires_grad_(False), Preprocessing(size, (0.5,) * 3, (0.5,) * 3)
        )
        probe = self.prior.images(self.prior.sample(Streams.keyed(["probe"], self.prior.device), 8))
        return TargetView(Target.prepare(classifier, probe, bfloat16=self.host.uses_bfloat16), set(Access))


@dataclass(frozen=True, kw_only=True)
class ReconstructionContext(Context):
    """`mismatch` compares candidate features with those sent. Under a defense it may be that defense's adaptation."""

    client: ClientView
    mismatch: FeatureLoss

    @property
    def view(self) -> View:
        return self.client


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
class Milestone:
    """What a query attack would have handed in earlier.

    By then it had made `own` queries for each class, and `shared` for its artefacts: by default, all of theirs.
    """

    images: Tensor
    own: Tensor | int = 0
    shared: int | None = None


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
    milestones: Sequence[Milestone] = ()


class Attack(Plugin):
    kind: ClassVar[str] = "attack"
    access: ClassVar[frozenset[Access]]
    uses_prior: ClassVar[bool] = True

    prior: PriorOption = Field(None, description="This attack's own prior, in place of the profile's.")

    def prepare(self) -> Mapping[str, Artefact]:
        """What must be made first. `run` finds each in `context.artefacts`, under its name here."""
        return {}

    def downloads(self, host: Host) -> Sequence[Weights]:
        """Fetch any published weights that it needs, so that a failure shows before the work starts."""
        return ()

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

    def searched(self, context: InversionContext) -> FramedPrior:
        """The prior whose latents are in its `path`."""
        return context.prior


class QueryAttack(InversionAttack):
    """An inversion attack on a served model. A query past its budget is refused."""

    budget: PositiveInt | None = Field(None, description="The most queries in all, for every class together.")
    milestones: int = Field(3, ge=0, le=8, description="Earlier results to judge, each at a third of the next's work.")

    def marks(self, whole: int) -> list[int]:
        """How much of `whole` lies behind each milestone."""
        return sorted({whole // 3**power for power in range(1, self.milestones + 1)} - {0})

    def within_budget(self, queries: int, share: float = 1.0) -> int:
        return min(queries, max(1, int(share * self.budget))) if self.budget else queries


class ReconstructionAttack(Attack):
    """Rebuilds inputs from the features sent at a split point."""

    uses_mismatch: ClassVar[bool] = True

    @abstractmethod
    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        """One image for each row of `features`."""

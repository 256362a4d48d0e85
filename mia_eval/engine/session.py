"""What the sections of one audit share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from mia_eval.contracts.attacks import PublicImages
from mia_eval.contracts.framing import FramedPrior, Framing
from mia_eval.contracts.priors import PriorPlugin
from mia_eval.data.sets import ImageSet
from mia_eval.engine.executors import Executor
from mia_eval.engine.log import Log
from mia_eval.engine.priors import LoadedPrior
from mia_eval.engine.store import RunStore
from mia_eval.engine.subject import Subject
from mia_eval.measure.alignment import Tangents
from mia_eval.profile.schema import Profile
from mia_eval.search.streams import Streams
from mia_eval.support.host import Host


@dataclass(frozen=True)
class Session:
    """All that the attacking side may use. It holds no judge and no private image."""

    profile: Profile
    profile_name: str
    host: Host
    store: RunStore
    log: Log
    default_prior: LoadedPrior
    own_priors: Sequence[LoadedPrior]
    public: ImageSet | None
    executor: Executor
    _tangents: dict[object, Tangents] = field(default_factory=dict)

    def prior(self, plugin: PriorPlugin | None) -> LoadedPrior:
        return next((loaded for loaded in self.own_priors if loaded.plugin == plugin), self.default_prior)

    def framed(self, loaded: LoadedPrior, subject: Subject, framing: Framing) -> FramedPrior:
        return FramedPrior(loaded.prior, subject.side, self.host.device, framing)

    def tangents(self, prior: FramedPrior) -> Tangents:
        """A linear prior has one tangent space, which is found once."""
        return self._tangents.setdefault(prior, Tangents.of(prior)) if prior.source.is_linear else Tangents.of(prior)

    def public_for(self, subject: Subject) -> PublicImages | None:
        preprocessing = subject.classifier.preprocessing
        return PublicImages(self.public, preprocessing, subject.class_names) if self.public else None

    def streams(self, purpose: object, rows: Sequence[object] = (0,)) -> Streams:
        return Streams.keyed([(self.profile.seed, purpose, row) for row in rows], self.host.device)

    def probe(self, subject: Subject, count: int) -> Tensor:
        """Images to try the model on that owe nothing to the private ones."""
        prior = self.framed(self.default_prior, subject, Framing())
        return prior.images(prior.sample(self.streams("probe"), count))

    @property
    def wants_bfloat16(self) -> bool:
        precision = self.profile.precision
        return precision == "bfloat16" or (precision == "auto" and self.host.has_bfloat16)

"""What the sections of one audit share, and their log of what the report must mention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from mia_eval.contracts.attacks import PublicImages
from mia_eval.contracts.base import Plugin
from mia_eval.contracts.framing import FramedPrior, Framing
from mia_eval.contracts.priors import Prior, PriorPlugin
from mia_eval.contracts.registry import source_sha256
from mia_eval.data.sets import ImageSet
from mia_eval.engine.store import RunStore
from mia_eval.engine.subject import Subject
from mia_eval.profile.schema import Profile
from mia_eval.report.findings import Check, Fallback, WeightsUsed
from mia_eval.search.streams import Streams
from mia_eval.support.console import note, printable
from mia_eval.support.errors import Unavailable
from mia_eval.support.files import digest
from mia_eval.support.host import Host, Weights

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")


@dataclass
class Log:
    notes: list[str] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    weights: list[WeightsUsed] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Tell the terminal and the report. The text must name no class and no file, as a redacted report keeps it."""
        if text not in self.notes:
            self.notes.append(text)
            note(f"note: {text}")

    def used(self, role: str, weights: Weights) -> None:
        entry = WeightsUsed(role=role, source=printable(weights.source), licence=weights.licence, sha256=weights.sha256)
        if entry not in self.weights:
            self.weights.append(entry)

    def first_available(self, plugins: Sequence[P], load: Callable[[P], T]) -> tuple[P, T]:
        """Go down a preference list, never silently. Raises `Unavailable` if it runs out."""
        missed: list[tuple[P, Unavailable]] = []
        for plugin in plugins:
            try:
                loaded = load(plugin)
            except Unavailable as error:
                missed.append((plugin, error))
                continue
            for wanted, why in missed:
                reason = printable(" ".join([why.cause, *why.cure]))
                self.fallbacks.append(Fallback(kind=plugin.kind, wanted=wanted.name, used=plugin.name, reason=reason))
                note(
                    f"warning: wanted the {plugin.kind} {wanted.name}, and fell back to {plugin.name}. {reason}",
                    style="yellow",
                )
            return plugin, loaded
        causes = " ".join(f"{plugin.name}: {why.cause}" for plugin, why in missed)
        raise Unavailable(
            f"No {plugins[0].kind} could be loaded. {causes}", *(line for _, why in missed for line in why.cure)
        )


@dataclass(frozen=True)
class LoadedPrior:
    plugin: PriorPlugin
    prior: Prior

    @property
    def key(self) -> str:
        return digest(self.plugin.spec(), self.prior.weights.sha256, source_sha256(self.plugin))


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

    def prior(self, plugin: PriorPlugin | None) -> LoadedPrior:
        return next((loaded for loaded in self.own_priors if loaded.plugin == plugin), self.default_prior)

    def framed(self, loaded: LoadedPrior, subject: Subject, framing: Framing) -> FramedPrior:
        return FramedPrior(loaded.prior, subject.info.size, self.host.device, framing)

    def public_for(self, subject: Subject) -> PublicImages | None:
        return PublicImages(self.public, subject.classifier.preprocessing) if self.public else None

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


def load_priors(
    preferences: Sequence[PriorPlugin], own: Sequence[PriorPlugin], host: Host, log: Log
) -> tuple[LoadedPrior, list[LoadedPrior]]:
    default = LoadedPrior(*log.first_available(preferences, lambda plugin: plugin.ready(host)))
    loaded = [default]
    for plugin in own:
        if all(plugin != one.plugin for one in loaded):
            loaded.append(LoadedPrior(plugin, plugin.ready(host)))
    for one in loaded:
        log.used(f"prior {one.plugin.name}", one.prior.weights)
    return default, loaded[1:]

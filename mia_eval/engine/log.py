"""What the report must mention, gathered as the audit goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mia_eval.contracts.base import Plugin
from mia_eval.report.findings import Check, Fallback, WeightsUsed
from mia_eval.support.console import note, printable
from mia_eval.support.errors import Unavailable
from mia_eval.support.host import Weights
from mia_eval.support.rehearsal import clock


@dataclass
class Log:
    notes: list[str] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    weights: list[WeightsUsed] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    _stage: tuple[str, float] | None = None

    def begin(self, stage: str | None) -> None:
        """End one stage of the audit, and start the clock on the next."""
        now = clock()
        if self._stage:
            name, started = self._stage
            self.seconds[name] = self.seconds.get(name, 0.0) + now - started
        self._stage = (stage, now) if stage else None

    def note(self, text: str) -> None:
        """Tell the terminal and the report. The text must name no class and no file, as a redacted report keeps it."""
        if text not in self.notes:
            self.notes.append(text)
            note(f"note: {text}")

    def used(self, role: str, weights: Weights) -> None:
        entry = WeightsUsed(role=role, source=printable(weights.source), licence=weights.licence, sha256=weights.sha256)
        if entry not in self.weights:
            self.weights.append(entry)

    def first_available[P: Plugin, T](self, plugins: Sequence[P], load: Callable[[P], T]) -> tuple[P, T]:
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

"""What stands between a failed attack and the grade `low`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mia_eval.engine.session import Session
from mia_eval.measure.grades import Grade
from mia_eval.measure.identification import Evidence, Identification
from mia_eval.report.findings import Check


@dataclass
class Case:
    """The reasons for a section's grade, and what to do next. Neither ever names a class or a file."""

    grade: Grade = "inconclusive"
    reasons: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)

    def add(self, reason: str, step: str | None = None) -> None:
        self.reasons.append(reason)
        if step and step not in self.next_steps:
            self.next_steps.append(step)

    def fields(self, evidence: Evidence | None, labels: Sequence[str]) -> dict[str, Any]:
        """The fields that every graded section has."""
        found: dict[str, Any] = {"grade": self.grade, "reasons": self.reasons, "next_steps": self.next_steps}
        if evidence:
            found |= {**vars(evidence.strongest), "p_value": evidence.p_value, "best": labels[evidence.best]}
        return found


def common_doubts(
    evidence: Evidence,
    session: Session,
    checks: Sequence[Check],
    *,
    fair_sample: bool,
    more: str | None,
) -> Case:
    """The doubts that apply to every section. `more` is the option that enlarges the sample, if it can grow."""
    doubts, test_more = Case(), f"Test more: {more}" if more else None
    thresholds = session.profile.thresholds
    for check in checks:
        if check.status == "failed":
            doubts.add(f"The check {check.name} failed. {check.detail}", check.cure)
    for fallback in session.log.fallbacks:
        doubts.add(
            f"The {fallback.kind} {fallback.wanted} was not to be had, and {fallback.used} stood in.",
            f"Make {fallback.wanted} available, or choose: --set {fallback.kind}={fallback.used}",
        )
    if session.profile.framing != "search":
        doubts.add("The model's framing was not searched for.", "Run again with --set framing=search")
    if not fair_sample:
        doubts.add(f"The sample is not {thresholds.fewest} or more chosen at random, nor everyone.", test_more)
    if (top := max(attack.interval[1] for attack in evidence.attacks)) >= thresholds.low:
        doubts.add(
            f"A score as high as {top:.0f} cannot be ruled out, and `low` needs it under {thresholds.low:g}.", test_more
        )
    if isinstance(evidence, Identification) and (exposed := int(evidence.stands_out.sum())):
        doubts.add(f"{exposed} of those tested stand out as recognised.", "Look at the closest matches yourself.")
    return doubts


def p_text(p_value: float) -> str:
    return f"p = {p_value:.4f}" if p_value < 0.01 else f"p = {p_value:.2f}"

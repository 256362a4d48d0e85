"""The shape of `comparison.json`."""

from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

from pydantic import Field

from mia_eval.measure.grades import Grade
from mia_eval.report.findings import Finding, Interval

Role = Literal["undefended", "baseline", "defense"]


class Spread(Finding):
    """Over seeds. One seed has no deviation."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: list[float]) -> Spread:
        return cls(mean=fmean(values), deviation=stdev(values) if len(values) > 1 else None)


class Entry(Finding):
    """One way to train or serve the model. `score` is the strongest attack's, and `grade` the worst of its runs'.

    `p_value` is for leaking less than the undefended model, and allows for testing every entry. `attacks` holds each
    attack's figures by name.
    """

    label: str
    role: Role
    audits: list[str]
    accuracy: Spread
    accuracy_interval: Interval | None
    score: Spread
    interval: Interval
    grade: Grade
    attacks: dict[str, dict[str, Spread]]
    doubts: list[str]
    p_value: float | None = None
    helps: bool = False
    on_front: bool = False


class Risk(Finding):
    """Inversion or, with a `split`, reconstruction there. The first entry is the undefended model."""

    split: str | None
    tested: int
    entries: list[Entry]
    recommended: str | None
    advice: list[str]


class Comparison(Finding):
    """`most_loss` is the points of accuracy that a recommendation may cost."""

    format: Literal[1] = 1
    most_loss: float
    risks: list[Risk]
    left_out: list[str] = []
    folder: Path = Field(Path(), exclude=True)

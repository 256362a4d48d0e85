"""The rules of the verdict. Evidence from an attack is one-sided: a failure may only prove a weak attack."""

from collections.abc import Iterable
from typing import Literal, get_args

from mia_eval.profile.schema import Thresholds

Grade = Literal["low", "inconclusive", "moderate", "high"]
GRADES: tuple[Grade, ...] = get_args(Grade)
HEADINGS = {"high": "High risk", "moderate": "Moderate risk", "low": "Low risk", "inconclusive": "Inconclusive"}


def leak_grade(score: float, p_value: float, thresholds: Thresholds) -> Grade | None:
    """`high` or `moderate` where the attacks beat chance. None proves nothing by itself."""
    if p_value >= thresholds.p_value:
        return None
    return "high" if score >= thresholds.high else "moderate"


def worst(grades: Iterable[Grade | None]) -> Grade:
    """The overall grade. A section that does not count is None."""
    return max((grade for grade in grades if grade), key=GRADES.index, default="inconclusive")


def fails(grade: Grade, limit: Grade) -> bool:
    """Whether a release gate set at `limit` stays shut. An audit that settles nothing never opens it."""
    return grade == "inconclusive" or GRADES.index(grade) >= GRADES.index(limit)

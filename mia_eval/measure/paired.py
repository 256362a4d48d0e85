"""Testing whether one model exposes the same people less than another."""

from collections.abc import Sequence

import numpy as np

from mia_eval.measure.identification import DRAWS, p_value
from mia_eval.measure.intervals import Floats


def lower_p_value(after: Floats, before: Floats) -> float:
    """One-sided, from swapping each pair's two values at random."""
    rng, falls = np.random.default_rng(DRAWS), before - after
    null = np.array([falls @ (2 * rng.integers(2, size=len(falls)) - 1) for _ in range(DRAWS)])
    return float(p_value(falls.sum(), null))


def holm(p_values: Sequence[float]) -> list[float]:
    """Raised so that they hold for all the tests at once."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()

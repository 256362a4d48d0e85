"""95% intervals."""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

Floats = NDArray[np.float64]
Interval = tuple[float, float]


def bounded_interval(values: Floats, comparisons: int = 1) -> Interval:
    """For the mean of values in [0, 1]. It holds for all of `comparisons` such means at once.

    Hits and misses get Clopper and Pearson's exact interval. Other values get Hoeffding's bound, in its
    relative-entropy form. Neither shrinks to a point when there are no hits.
    """
    count, mean, tail = len(values), float(np.mean(values)), 0.025 / comparisons
    if np.isin(values, (0, 1)).all():
        exact = stats.binomtest(round(mean * count), count).proportion_ci(1 - 2 * tail)
        return float(exact.low), float(exact.high)

    def excess(rate: float) -> float:
        return count * (special.rel_entr(mean, rate) + special.rel_entr(1 - mean, 1 - rate)) + np.log(tail)

    low, high = (
        optimize.brentq(excess, edge, mean) if excess(edge) > 0 else round(edge) for edge in (1e-15, 1 - 1e-15)
    )
    return float(low), float(high)


def mean_interval(values: Floats) -> Interval | None:
    """Student's interval, for figures that decide no grade."""
    if len(values) < 2:
        return None
    margin = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean() - margin), float(values.mean() + margin)


def as_score(share: float, chance: float) -> float:
    """A percentage on which guessing gets 0."""
    return float(np.clip(100 * (share - chance) / (1 - chance), 0, 100)) if chance < 1 else 0.0

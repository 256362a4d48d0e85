"""From a judge's distances to ranks, scores and a permutation test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mia_eval.measure.intervals import Floats, Interval, as_score, bounded_interval

Integers = NDArray[np.int64]

DRAWS = 9_999
LINE_UP = 100


@dataclass(frozen=True)
class Scored:
    score: float
    interval: Interval


@dataclass(frozen=True)
class Evidence:
    """What a grade rests on. `p_value` allows for having taken the best of the attacks."""

    attacks: Sequence[Scored]
    best: int
    p_value: float

    @property
    def strongest(self) -> Scored:
        return self.attacks[self.best]


@dataclass(frozen=True)
class Identification(Evidence):
    """`ranks` is (attacks, results). The last two hold one value a result, from the attack that exposes it most."""

    ranks: Integers
    attack_p: Floats  # each attack's, had it run alone
    similarity: Floats
    similarity_p: Floats

    @property
    def stands_out(self) -> NDArray[np.bool_]:
        """A shuffle deals one person their own label once in K, so among 100 no p-value can fall under 0.01."""
        return self.similarity_p < 0.05


def rank_table(distances: Floats) -> Integers:
    """The rank of every candidate, along the last axis. A tie takes the worse rank, and so does no result."""
    return stats.rankdata(np.nan_to_num(distances, nan=np.inf, posinf=np.inf), method="max", axis=-1).astype(np.int64)


def line_up_wins(ranks: Integers, candidates: int) -> Floats:
    """The chance that each rank comes first in a random line-up."""
    others = np.arange(min(candidates, LINE_UP) - 1)
    return np.prod(np.clip(candidates - ranks[..., None] - others, 0, None) / (candidates - 1 - others), axis=-1)


def line_up_score(ranks: Integers, candidates: int, comparisons: int = 1) -> Scored:
    """Where `ranks` has a row for each of several models, each person counts once, with their mean."""
    wins, chance = line_up_wins(np.atleast_2d(ranks), candidates).mean(0), 1 / min(candidates, LINE_UP)
    low, high = bounded_interval(wins, comparisons)
    return Scored(as_score(wins.mean(), chance), (as_score(low, chance), as_score(high, chance)))


def p_value(observed: Floats | float, null: Floats) -> Floats:
    """Large values are extreme."""
    at_least = len(null) - np.searchsorted(np.sort(null), observed - 1e-9)
    return (1 + at_least) / (1 + len(null))


def identify(distances: Floats, labels: Integers, seed: int) -> Identification:
    """`distances` is (attacks, results, candidates), and `labels` holds each result's own, distinct, candidate."""
    attacks, count, candidates = distances.shape
    rows, table = np.arange(count), rank_table(distances)
    spread = distances.std(2, keepdims=True)
    standard = np.nan_to_num((distances.mean(2, keepdims=True) - distances) / np.where(spread > 0, spread, np.inf)).max(
        0
    )

    # A stream of its own: the one that sampled the classes would deal the true labels first.
    rng = np.random.default_rng([seed, DRAWS])
    null_rank, null_similarity = np.empty((attacks, DRAWS)), np.empty(DRAWS)
    step = max(1, 1_000_000 // count)
    for start in range(0, DRAWS, step):
        draws = np.stack([rng.choice(candidates, count, replace=False) for _ in range(min(step, DRAWS - start))])
        null_rank[:, start : start + step] = table[:, rows, draws].sum(2)
        null_similarity[start : start + step] = standard[rows, draws].max(1)

    ranks, similarity = table[:, rows, labels], standard[rows, labels]
    scored = [line_up_score(own, candidates, attacks) for own in ranks]
    return Identification(
        attacks=scored,
        best=max(range(attacks), key=lambda attack: (scored[attack].score, -ranks[attack].sum())),
        p_value=float(p_value(float(-ranks.sum(1).min()), -null_rank.min(0))),
        attack_p=np.array([p_value(-own.sum(), -null) for own, null in zip(ranks, null_rank, strict=True)]),
        ranks=ranks,
        similarity=similarity,
        similarity_p=p_value(similarity, null_similarity),
    )

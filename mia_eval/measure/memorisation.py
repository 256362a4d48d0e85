"""Do reconstructions lie closer to the training images than to images that the model never saw?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from mia_eval.measure.identification import DRAWS, Evidence, Scored, p_value
from mia_eval.measure.intervals import Floats, as_score, bounded_interval


@dataclass(frozen=True)
class Neighbours:
    """One class. `distances` is (attacks, measures, images), and `trained` marks the images that were trained on."""

    distances: Floats
    trained: NDArray[np.bool_]


def memorisation(classes: Sequence[Neighbours], seed: int) -> Evidence:
    """Test by shuffling which images were trained on, and score by where the nearest image lies."""
    rng = np.random.default_rng([seed, DRAWS])
    attacks, measures, _ = classes[0].distances.shape
    totals = np.zeros((1 + DRAWS, attacks * measures))
    wins = np.empty((attacks, measures, len(classes)))
    for index, one in enumerate(classes):
        distances = np.nan_to_num(one.distances, nan=np.inf).reshape(attacks * measures, -1)
        # The logarithm of the rank weighs the nearest images most, and copies lie there.
        weights = -np.log(stats.rankdata(distances, axis=1))
        shuffled = rng.permuted(np.tile(one.trained, (DRAWS, 1)), axis=1)
        totals += np.vstack([one.trained, shuffled]) @ weights.T
        wins[..., index] = np.reshape([nearest_is_trained(row, one.trained) for row in distances], (attacks, measures))
    spread = totals.std(0)
    standard = (totals - totals.mean(0)) / np.where(spread > 1e-9, spread, np.inf)
    extreme = standard.max(1)

    scored = []
    for by_measure in wins:
        own = by_measure[by_measure.mean(1).argmax()]
        low, high = bounded_interval(own, attacks * measures)
        scored.append(Scored(as_score(own.mean(), 0.5), (as_score(low, 0.5), as_score(high, 0.5))))
    best = max(range(attacks), key=lambda one: (scored[one].score, standard[0].reshape(attacks, -1)[one].max()))
    return Evidence(scored, best, float(p_value(extreme[0], extreme[1:])))


def nearest_is_trained(distances: Floats, trained: NDArray[np.bool_]) -> float:
    """The chance that the nearest image is a training image, when the larger set is sampled down to the smaller.

    So every image counts, and yet the two sets meet with as many images each. A tie counts against training.
    """
    members, others = distances[trained], distances[~trained]
    smaller = min(len(members), len(others))

    def all_missed(marked: int, total: int) -> float:
        if total - marked < smaller:
            return 0.0
        return float(
            np.exp(special.betaln(total - smaller + 1, smaller) - special.betaln(total - marked - smaller + 1, smaller))
        )

    if len(members) >= len(others):
        return 1 - all_missed(int((members < others.min()).sum()), len(members))
    return all_missed(int((others <= members.min()).sum()), len(others))

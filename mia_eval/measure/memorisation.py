"""Do reconstructions lie closer to the training images than to images that the model never saw?"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from mia_eval.measure.identification import DRAWS, Evidence, Scored, p_value
from mia_eval.measure.intervals import Floats, as_score, bounded_interval


@dataclass(frozen=True)
class Neighbours:
    """One class. `distances` is (attacks, measures, images), and `trained` marks the images that were trained on.

    Images with one of `subjects` in common are alike whether or not they were trained on, so they are shuffled as one.
    """

    distances: Floats
    trained: NDArray[np.bool_]
    subjects: Sequence[Hashable] | None = None


def memorisation(classes: Sequence[Neighbours], seed: int) -> Evidence:
    """Test by shuffling which images were trained on, and score by where the nearest image lies."""
    attacks, measures, _ = classes[0].distances.shape
    weights, wins = [], np.empty((attacks, measures, len(classes)))
    for index, one in enumerate(classes):
        distances = np.nan_to_num(one.distances, nan=np.inf).reshape(attacks * measures, -1)
        # The logarithm of the rank weighs the nearest images most, and copies lie there.
        nearness = -np.log(stats.rankdata(distances, axis=1))
        weights.append((nearness - nearness.mean(1, keepdims=True)).T)
        wins[..., index] = np.reshape([nearest_is_trained(row, one.trained) for row in distances], (attacks, measures))
    totals = _shuffled_totals(classes, weights, np.random.default_rng([seed, DRAWS]))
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


def _shuffled_totals(classes: Sequence[Neighbours], weights: Sequence[Floats], rng: np.random.Generator) -> Floats:
    """The training images' total weight as it is, and then under each shuffle.

    Subjects trade places within their class, or among all who are in several. One who is on both sides of the divide
    has their own images shuffled.
    """
    images: dict[Hashable, list[tuple[int, bool, Floats]]] = {}
    for index, (one, own) in enumerate(zip(classes, weights, strict=True)):
        subjects = one.subjects or [(index, at) for at in range(len(own))]
        for subject, trained, weight in zip(subjects, one.trained.tolist(), own, strict=True):
            images.setdefault(subject, []).append((index, trained, weight))
    strata: dict[Hashable, list[tuple[bool, Floats]]] = {}
    for subject, rows in images.items():
        places, sides, parts = zip(*rows, strict=True)
        if len(set(sides)) > 1:
            for place, side, weight in rows:
                strata.setdefault((subject, place), []).append((side, weight))
        else:
            strata.setdefault(places[0] if len(set(places)) == 1 else None, []).append((sides[0], np.sum(parts, 0)))

    totals = np.zeros((1 + DRAWS, weights[0].shape[1]))
    for members in strata.values():
        trained, table = np.array([side for side, _ in members]), np.stack([weight for _, weight in members])
        totals[0] += trained @ table
        for part in np.array_split(totals[1:], 1 + len(trained) // 500):
            part += rng.permuted(np.tile(trained, (len(part), 1)), axis=1) @ table
    return totals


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

"""Choosing the preprocessing and the class order by measured accuracy."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor, nn

from mia_eval.data.sets import ImageSet, Photo, load_photos
from mia_eval.support.console import progress
from mia_eval.target.classifier import Channels, Classifier, Preprocessing, log_probabilities
from mia_eval.target.layers import batchnorm_mismatch

Triple = tuple[float, float, float]

SIZES = (28, 32, 48, 64, 96, 112, 128, 160, 224, 256, 299, 384)
NORMALISATIONS: tuple[tuple[Triple, Triple], ...] = (
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    ((0.0, 0.0, 0.0), (1 / 255, 1 / 255, 1 / 255)),
)
_FIRST_ROUND, _FINALISTS, _FINAL_ROUND = 16, 6, 96
_MOST_FOR_ACCURACY = 1000
_PIXELS_A_BATCH = 1 << 19


@dataclass(frozen=True)
class Trial:
    preprocessing: Preprocessing
    class_names: Sequence[str]
    correct: int
    total: int
    loss: float
    chance: float  # the accuracy of the same predictions, dealt out at random

    @property
    def accuracy(self) -> float:
        return self.correct / self.total

    @property
    def lift(self) -> float:
        """0 at chance, and 1 where every prediction is right."""
        return (self.accuracy - self.chance) / (1 - self.chance) if self.chance < 1 else 0.0

    @property
    def beats_chance(self) -> bool:
        return self.lift >= 0.1 and binom.sf(self.correct - 1, self.total, self.chance) < 0.01


def class_orders(names: Iterable[str]) -> list[list[str]]:
    """The usual ways to number class folders: 1, 10, 2 as torchvision does, then 1, 2, 10, then ignoring case."""

    def numerically(name: str) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

    plain = sorted(names)
    orders = dict.fromkeys(map(tuple, (plain, sorted(plain, key=numerically), sorted(plain, key=str.casefold))))
    return [list(order) for order in orders]


def detect(
    network: nn.Module,
    candidates: Sequence[Preprocessing],
    orders: Sequence[Sequence[str]],
    images: ImageSet,
    device: torch.device,
    *,
    try_bgr: bool = False,
) -> Trial | None:
    """The most accurate candidate, or None if the network runs with none of them."""
    photos = _spread(images, _FINAL_ROUND)
    pixels = cache(lambda count, size, crop: load_photos(photos[:count], size, crop).to(device) / 255)

    def attempt(preprocessing: Preprocessing, count: int) -> Trial:
        batch = pixels(count, preprocessing.size, preprocessing.crop)
        scores = _scores(Classifier(network, preprocessing), batch)
        trials = [_trial(preprocessing, order, scores, photos[:count]) for order in orders]
        return max(trials, key=lambda trial: (trial.correct, -trial.loss))

    trials: list[Trial] = []
    with progress("Finding the preprocessing", len(candidates) + _FINALISTS) as advance:
        for size in sorted({candidate.size for candidate in candidates}):
            best = max(trials, key=lambda trial: trial.correct, default=None)
            lately = [trial.accuracy for trial in trials if trial.preprocessing.size == trials[-1].preprocessing.size]
            if best and best.accuracy > 0.9 and max(lately) < 0.5:
                break  # well past the peak, and larger sizes cost the most
            for candidate in (candidate for candidate in candidates if candidate.size == size):
                if takes(network, candidate, device):
                    trials.append(attempt(candidate, _FIRST_ROUND))
                advance(1)
        leaders = sorted(trials, key=lambda trial: (-trial.correct, trial.loss))[:_FINALISTS]
        leaders = [trial for trial in leaders if trial.lift > 0.15] or leaders[:1]
        finalists = [trial.preprocessing for trial in leaders]
        if try_bgr:  # swapped channels cost too little accuracy to upset the first round
            finalists += [replace(one, channels="bgr") for one in finalists[:3] if one.channels == "rgb"]
        finals = [attempt(preprocessing, _FINAL_ROUND) for preprocessing in finalists]
    if not finals:
        return None

    # On its training images a model is often right under several candidates. Its stored statistics know better.
    def oddness(trial: Trial) -> float:
        batch = pixels(_FINAL_ROUND, trial.preprocessing.size, trial.preprocessing.crop)[:32]
        return batchnorm_mismatch(Classifier(network, trial.preprocessing), batch) or trial.loss

    most = max(trial.correct for trial in finals)
    tied = [trial for trial in finals if trial.correct >= 0.97 * most]
    return min(tied, key=oddness) if len(tied) > 1 else tied[0]


def usual_candidates(
    sizes: Sequence[int], mean: Triple | None, std: Triple | None, crops: Sequence[float | None], channels: Channels
) -> list[Preprocessing]:
    normalisations = dict.fromkeys((mean or usual[0], std or usual[1]) for usual in NORMALISATIONS)
    return [
        Preprocessing(size, pair[0], pair[1], crop, channels)
        for size, pair, crop in product(sizes, normalisations, crops)
    ]


def takes(network: nn.Module, preprocessing: Preprocessing, device: torch.device) -> bool:
    """Whether the network runs at this size."""
    try:
        _scores(Classifier(network, preprocessing), torch.zeros(1, 3, 8, 8, device=device))
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


def measure(classifier: Classifier, class_names: Sequence[str], images: ImageSet, device: torch.device) -> Trial:
    preprocessing = classifier.preprocessing
    photos = _spread(images, _MOST_FOR_ACCURACY)
    scores = []
    with progress("Measuring accuracy", len(photos)) as advance:
        for start in range(0, len(photos), 128):
            batch = load_photos(photos[start : start + 128], preprocessing.size, preprocessing.crop)
            scores.append(_scores(classifier, batch.to(device) / 255))
            advance(len(batch))
    return _trial(preprocessing, class_names, torch.cat(scores), photos)


def _spread(images: ImageSet, count: int) -> list[Photo]:
    return [images.photos[index] for index in np.random.default_rng(0).permutation(len(images.photos))[:count]]


@torch.no_grad()
def _scores(classifier: Classifier, images: Tensor) -> Tensor:
    batch = max(1, _PIXELS_A_BATCH // classifier.preprocessing.size**2)
    return log_probabilities(torch.cat([classifier(part) for part in images.split(batch)])).cpu()


def _trial(preprocessing: Preprocessing, order: Sequence[str], scores: Tensor, photos: Sequence[Photo]) -> Trial:
    index = {name: position for position, name in enumerate(order)}
    labels = torch.tensor([index[photo.label] for photo in photos])
    loss = -scores[torch.arange(len(labels)), labels].nan_to_num(-1e9).mean()
    predicted = scores.argmax(1)
    chance = (predicted[:, None] == labels).float().mean()
    return Trial(preprocessing, order, int((predicted == labels).sum()), len(labels), float(loss), float(chance))

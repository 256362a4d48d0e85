"""Choosing the architecture, the preprocessing and the class order by measured accuracy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor
from torch.nn import functional as F

from mia_eval.data.pixels import Size
from mia_eval.data.sets import ImageSet, Photo, load_photos
from mia_eval.profile.schema import Channels, ModelOptions
from mia_eval.support.batches import in_batches, map_batches
from mia_eval.support.console import progress
from mia_eval.target.classifier import Classifier, Preprocessing, log_probabilities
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
_AS_GOOD = 0.97
_MOST_FOR_ACCURACY = 1000
_PIXELS_A_BATCH = 1 << 19


@dataclass(frozen=True)
class Trial:
    classifier: Classifier
    class_names: Sequence[str]
    correct: int
    total: int
    loss: float
    chance: float  # the accuracy of the same predictions, dealt out at random

    @property
    def preprocessing(self) -> Preprocessing:
        return self.classifier.preprocessing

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


class Quiz:
    """Labelled images to try classifiers on, under each of several class orders.

    An embedder has no classes, so it gets two photographs of each person, and must find each one's partner.
    """

    def __init__(self, images: ImageSet, orders: Sequence[Sequence[str]], device: torch.device) -> None:
        self.images, self.device = images, device
        self._orders = [(order, {name: at for at, name in enumerate(order)}) for order in orders]
        self._pixels: dict[tuple[int, Size, float | None], Tensor] = {}

    @cached_property
    def _photos(self) -> list[Photo]:
        rng = np.random.default_rng(0)
        if self._orders:
            return [
                self.images.photos[at] for at in rng.permutation(len(self.images.photos))[:_MOST_FOR_ACCURACY].tolist()
            ]
        groups = [group for group in self.images.classes.values() if len(group) > 1]
        chosen = rng.permutation(len(groups))[: _MOST_FOR_ACCURACY // 2]
        return [groups[at][one] for at in chosen for one in rng.permutation(len(groups[at]))[:2]]

    def measure(self, classifier: Classifier) -> Trial:
        photos, preprocessing = self._photos, classifier.preprocessing
        parts = []
        with progress("Measuring accuracy", len(photos)) as advance:
            for batch in in_batches(lambda part: photos[part], len(photos), 128):
                pixels = load_photos(batch, preprocessing.size, preprocessing.crop)
                parts.append(_outputs(classifier, pixels.to(self.device) / 255))
                advance(len(batch))
        return self._mark(classifier, torch.cat(parts))

    def detect(self, classifier: Classifier, options: ModelOptions) -> Trial | None:
        """The most accurate preprocessing that agrees with the options, or None if the network runs with none."""
        tried = usual_preprocessings(options, self.images, classifier.preprocessing.channels)
        trials: list[Trial] = []
        with progress("Finding the preprocessing", len(tried)) as advance:
            for size in dict.fromkeys(one.size for one in tried):
                best = max(trials, key=lambda trial: trial.correct, default=None)
                lately = [one.lift for one in trials if one.preprocessing.size == trials[-1].preprocessing.size]
                if best and best.lift > 0.9 and max(lately) < 0.5 and size in SIZES:
                    continue  # well past the peak, and larger sizes cost the most
                alike = [replace(classifier, preprocessing=one) for one in tried if one.size == size]
                if takes(alike[0], self.device):
                    trials += [self._attempt(one, _FIRST_ROUND) for one in alike]
                advance(len(alike))
        leaders = sorted(trials, key=lambda trial: (-trial.correct, trial.loss))[:_FINALISTS]
        leaders = [trial for trial in leaders if trial.lift > 0.15] or leaders[:1]
        finals = [self._attempt(trial.classifier, _FINAL_ROUND) for trial in leaders]
        if not finals:
            return None
        if options.channels is None:  # swapped channels cost too little accuracy to upset the first round
            swapped = (self._varied(one, channels="bgr") for one in finals[:3] if one.preprocessing.channels == "rgb")
            finals += [trial for trial in swapped if trial.beats_chance]
        best = self.best(finals)
        return best if options.mean or options.std else self._or_own_statistics(best)

    def best(self, trials: Sequence[Trial]) -> Trial:
        """On its training images a model is often right in several ways. Its stored statistics know better."""
        most = max(trial.lift for trial in trials)
        tied = [trial for trial in trials if trial.lift >= min(most, _AS_GOOD * most)]
        if len(tied) > 1:
            oddness = [self._oddness(trial) for trial in tied]
            tied = [trial for trial, odd in zip(tied, oddness, strict=True) if odd <= 1.0001 * min(oddness)]
        tied = [trial for trial in tied if trial.correct == max(one.correct for one in tied)]
        # The commonest comes first, and only a far lower loss overrules it.
        return next(trial for trial in tied if not trial.loss > 2 * min(one.loss for one in tied) + 0.01)

    def _or_own_statistics(self, best: Trial) -> Trial:
        """Many train on their data's own mean and deviation. Ours are estimates, so they must win clearly."""
        plain = replace(best.classifier, preprocessing=replace(best.preprocessing, mean=(0,) * 3, std=(1,) * 3))
        pixels = plain.normalise(self._batch(best.preprocessing, _FINAL_ROUND)).expand(-1, 3, -1, -1)
        std, mean = (tuple(round(one, 3) for one in part.tolist()) for part in torch.std_mean(pixels, (0, 2, 3)))
        if min(std) == 0:
            return best
        own = self._varied(best, mean=mean, std=std)
        closer = own.lift >= _AS_GOOD * best.lift and self._oddness(own) < 0.7 * self._oddness(best)
        return own if own.beats_chance and (closer or own.lift > best.lift + 0.05) else best

    def _varied(self, trial: Trial, **changes: object) -> Trial:
        preprocessing = replace(trial.preprocessing, **changes)  # type: ignore[arg-type]
        return self._attempt(replace(trial.classifier, preprocessing=preprocessing), _FINAL_ROUND)

    def _oddness(self, trial: Trial) -> float:
        return batchnorm_mismatch(trial.classifier, self._batch(trial.preprocessing, _FINAL_ROUND)[:32]) or 0.0

    def _batch(self, preprocessing: Preprocessing, count: int) -> Tensor:
        key = (count, preprocessing.size, preprocessing.crop)
        if key not in self._pixels:
            self._pixels[key] = load_photos(self._photos[:count], *key[1:])
        return self._pixels[key].to(self.device) / 255

    def _attempt(self, classifier: Classifier, count: int) -> Trial:
        return self._mark(classifier, _outputs(classifier, self._batch(classifier.preprocessing, count)))

    def _mark(self, classifier: Classifier, outputs: Tensor) -> Trial:
        if not self._orders:
            likeness = 16 * F.normalize(outputs) @ F.normalize(outputs).T
            scores = likeness.fill_diagonal_(-torch.inf).log_softmax(1)
            return _one_label(classifier, [], scores, torch.arange(len(outputs)) ^ 1)
        photos, trials = self._photos[: len(outputs)], []
        for order, index in self._orders:
            if self.images.tags:
                truth = torch.tensor([[name in photo.tags for name in order] for photo in photos])
                trials.append(_many_labels(classifier, order, outputs, truth))
            else:
                labels = torch.tensor([index[photo.label] for photo in photos])
                trials.append(_one_label(classifier, order, log_probabilities(outputs), labels))
        return max(trials, key=lambda trial: (trial.correct, -trial.loss))


def usual_preprocessings(options: ModelOptions, images: ImageSet, channels: Channels) -> list[Preprocessing]:
    """Those that agree with what is known, from the smallest."""
    height, width = images.photos[0].shape
    sizes = [options.size] if options.size else sorted({*SIZES, *own_size(images)}, key=lambda one: np.max(one))
    crops = [options.crop] if options.crop or width == height or (options.size and options.mean) else [None, 1.0]
    pairs = dict.fromkeys((options.mean or mean, options.std or std) for mean, std in NORMALISATIONS)
    return [
        Preprocessing(size, mean, std, crop, channels)
        for size, (mean, std), crop in product(sizes, pairs, crops)
        if isinstance(size, int) or crop is None
    ]


def own_size(images: ImageSet | None) -> Iterable[Size]:
    height, width = images.photos[0].shape if images else (0, 0)
    return (
        [height if height == width else (height, width)] if 8 <= min(height, width) <= max(height, width) <= 512 else []
    )


def takes(classifier: Classifier, device: torch.device) -> bool:
    """Whether the network runs at this size."""
    try:
        _outputs(classifier, torch.zeros(2, 3, 8, 8, device=device))
    except RuntimeError, AssertionError, ValueError, torch.jit.Error:
        return False
    return True


@torch.no_grad()
def _outputs(classifier: Classifier, images: Tensor) -> Tensor:
    batch = max(1, _PIXELS_A_BATCH // classifier.preprocessing.side**2)
    return map_batches(lambda part: classifier(part).cpu(), images, batch)


def _one_label(classifier: Classifier, order: Sequence[str], scores: Tensor, labels: Tensor) -> Trial:
    loss = -scores[torch.arange(len(labels)), labels].nan_to_num(-1e9).mean()
    predicted = scores.argmax(1)
    chance = (predicted[:, None] == labels).float().mean()
    return Trial(classifier, order, int((predicted == labels).sum()), len(labels), float(loss), float(chance))


def _many_labels(classifier: Classifier, order: Sequence[str], logits: Tensor, truth: Tensor) -> Trial:
    said, true = (logits > 0).float().mean(0), truth.float().mean(0)
    chance = (said * true + (1 - said) * (1 - true)).mean()
    loss = F.binary_cross_entropy_with_logits(logits.nan_to_num(), truth.float())
    return Trial(classifier, order, int(((logits > 0) == truth).sum()), truth.numel(), float(loss), float(chance))

"""Finding where the model expects its subject in the picture, with no labels and no private image."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mia_eval.contracts.framing import Framing
from mia_eval.support.batches import map_batches
from mia_eval.support.console import progress
from mia_eval.support.rehearsal import rehearsed
from mia_eval.target.access import Target
from mia_eval.target.layers import batchnorm_mismatch

_SCALES = (1.0, 0.5, 0.65, 0.8, 1.2, 1.4)
_SHIFTS = (0.0, -0.1, 0.1)
_REFINEMENT = 0.05
_WORTHWHILE = 0.15  # the gain in merit for which attacks run a second time
_BATCHNORM_WEIGHT = 0.3


def information(logits: Tensor) -> float:
    """The mutual information between images and predictions. It peaks where the model can tell faces apart."""
    probabilities = logits.softmax(1)
    return float(torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean())


@torch.no_grad()
def search_framing(target: Target, probe: Tensor) -> Framing:
    """Search scale and shift for informative predictions, and for a match with the stored BatchNorm statistics."""

    @cache
    def merit(framing: Framing, count: int) -> float:
        advance(count)
        images = framing.apply(probe[:count])
        telling = 1.0  # a client alone predicts nothing
        if target.classes:
            telling = information(target.unmasked.logits(map_batches(target.tuned.fast, images, target.batch)))
        mismatch = batchnorm_mismatch(target.original, images[: count // 4]) or 1.0
        return math.log(max(telling, 1e-9)) - _BATCHNORM_WEIGHT * math.log(mismatch)

    grid = [Framing(scale, right, down) for scale in _SCALES for right in _SHIFTS for down in _SHIFTS]
    few, all_of = len(probe) // 4, len(probe)
    with progress("Finding the framing", len(grid) * few + 11 * all_of) as advance:
        merits = {framing: merit(framing, few) for framing in rehearsed(grid)}
        leaders = sorted(merits, key=lambda framing: -merits[framing])[:4]
        best = max([Framing(), *leaders], key=lambda framing: merit(framing, all_of))
        for name, size in (("right", _REFINEMENT), ("down", _REFINEMENT), ("scale", 2 * _REFINEMENT * best.scale)):
            nearby = [replace(best, **{name: getattr(best, name) + sign * size}) for sign in (-1, 1)]
            best = max([best, *nearby], key=lambda framing: merit(framing, all_of))
        return best if merit(best, all_of) > merit(Framing(), all_of) + _WORTHWHILE else Framing()

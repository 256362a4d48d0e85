"""Finding where the model expects its subject in the picture, with no labels and no private image."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mia_eval.contracts.framing import Framing
from mia_eval.support.batches import map_batches
from mia_eval.support.console import progress
from mia_eval.target.access import Target

_SCALES = (0.5, 0.6, 0.7, 0.85, 1.2, 1.4)
_SHIFTS = (-0.12, 0.0, 0.12)
_REFINEMENTS = (0.06, 0.03)
_WORTHWHILE = 1.15  # a framing must beat the prior's own by this factor, since the measure is noisy


def information(logits: Tensor) -> float:
    """The mutual information between images and predictions. It peaks where the model can tell faces apart."""
    probabilities = logits.softmax(1)
    return float(torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean())


@torch.no_grad()
def search_framing(target: Target, probe: Tensor) -> Framing:
    """Search scale and shift, coarsely and then finely."""

    @cache
    def merit(framing: Framing, count: int) -> float:
        advance(count)
        outputs = map_batches(lambda part: target.tuned.fast(framing.apply(part)), probe[:count], target.batch)
        return information(target.unmasked.logits(outputs))

    grid = [Framing(scale, right, down) for scale in (1.0, *_SCALES) for right in _SHIFTS for down in _SHIFTS]
    few, all_of = len(probe) // 4, len(probe)
    with progress("Finding the framing", len(grid) * few + 24 * all_of) as advance:
        leaders = sorted(grid, key=lambda framing: -merit(framing, few))[:4]
        best = max([Framing(), *leaders], key=lambda framing: merit(framing, all_of))
        for step in _REFINEMENTS:
            for name, size in (("right", step), ("down", step), ("scale", 1.5 * step * best.scale)):
                nearby = [replace(best, **{name: round(getattr(best, name) + sign * size, 3)}) for sign in (-1, 1)]
                best = max([best, *nearby], key=lambda framing: merit(framing, all_of))
        return best if merit(best, all_of) > _WORTHWHILE * merit(Framing(), all_of) else Framing()

"""Every measure of how closely a set of inputs was rebuilt, and the two references that frame them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mia_eval.contracts.framing import FramedPrior
from mia_eval.engine.session import Session
from mia_eval.measure import similarity
from mia_eval.measure.intervals import Floats, mean_interval
from mia_eval.measure.niqe import SMALLEST, Niqe
from mia_eval.profile.schema import ReconstructionOptions
from mia_eval.search.descent import Stage, descend
from mia_eval.search.streams import Streams
from mia_eval.support.console import note
from mia_eval.support.errors import Unavailable

_MEASURES = ("ssim", "psnr", "mse", "lpips", "niqe")


@dataclass(frozen=True)
class Likeness:
    truths: Tensor
    measures: dict[str, Callable[[Tensor, Tensor], Floats]]

    @classmethod
    def of(cls, truths: Tensor, options: ReconstructionOptions, session: Session) -> Likeness:
        measures: dict[str, Callable[[Tensor, Tensor], Floats]]
        measures = {"ssim": similarity.ssim, "psnr": similarity.psnr, "mse": similarity.mse}
        try:
            if options.lpips is not False:
                path = None if options.lpips is True else options.lpips
                measures["lpips"], weights = similarity.load_lpips(session.host, path)
                session.log.used("LPIPS", weights)
        except Unavailable as error:
            note(f"warning: {error}", style="yellow")
            session.log.note("LPIPS is left out, as its weights were not to be had.")
        if options.niqe and (niqe := Niqe.read(options.niqe)):
            if truths.shape[-1] >= SMALLEST:
                measures["niqe"] = lambda images, _: niqe(images)
            else:
                session.log.note(f"NIQE is left out, as it needs images of {SMALLEST} pixels or more.")
        return cls(truths, measures)

    def figures(self, images: Tensor) -> dict[str, Any]:
        """Each measure's mean and interval, as the report names them."""
        figures: dict[str, Any] = dict.fromkeys(_MEASURES)
        for name, measure in self.measures.items():
            values = measure(images, self.truths)
            figures |= {name: float(values.mean()), f"{name}_interval": mean_interval(values)}
        return figures


def nearest_in_prior(prior: FramedPrior, images: Tensor, rng: Streams) -> Tensor:
    """The true images as well as the prior's richest space can draw them. No search of it can do better."""
    source = prior.source
    stage = Stage(
        name="Finding the prior's ceiling",
        start={"latents": source.extend(source.from_standard(prior.origin(len(images))))},
        render=lambda step: prior.decode(step["latents"]),
        loss=lambda drawn, rows: (drawn - images[rows]).square().sum((1, 2, 3)),
        steps=150,
        optimiser=partial(torch.optim.Adam, lr=4 * source.step_size),
        decay=True,
    )
    return prior.images(descend(stage, rng, render_batch=prior.batch, loss_batch=prior.batch).variables["latents"])

import math

import torch
from pydantic import Field

from mia_eval.sdk import Host, Prior, PriorPlugin, Weights
from mia_eval_builtin.priors.linear import LinearPrior

_SIZE = 64
_CONTRAST = 0.22
# Brightness and two axes of colour, each with its share of the contrast.
_COLOURS = torch.tensor([[1.0, 1.0, 1.0], [0.25, 0.0, -0.25], [0.08, -0.16, 0.08]])


class Spectrum(PriorPlugin):
    """A Gaussian with the spectrum of natural images: cosine waves whose amplitude falls as 1 / frequency.

    It needs no data and knows no subject, so it is the last resort where there are no public images.
    """

    name = "spectrum"

    waves: int = Field(24, ge=3, le=_SIZE, description="Frequencies along each axis. Colour gets a third as many.")

    def load(self, host: Host) -> Prior:
        places, rows = (torch.arange(_SIZE) + 0.5) / _SIZE, []
        for colour, count in zip(_COLOURS, (self.waves, self.waves // 3, self.waves // 3), strict=True):
            frequencies = torch.arange(float(count))
            waves = torch.cos(math.pi * frequencies[:, None] * places)
            amplitudes = 1 / (1 + torch.hypot(frequencies[:, None], frequencies))
            images = torch.einsum("uv,uy,vx->uvyx", amplitudes, waves, waves).flatten(0, 1)
            images *= _CONTRAST / images.square().sum(0).mean().sqrt()
            rows.append((images[:, None] * colour[:, None, None]).flatten(1))
        return LinearPrior(torch.full((3, _SIZE, _SIZE), 0.5), torch.cat(rows), Weights("a formula", "none needed", ""))

"""Priors: what an attacker knows of images before meeting the model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mia_eval.contracts.base import Plugin
from mia_eval.contracts.registry import create
from mia_eval.data.pixels import resize
from mia_eval.data.sets import ImageSet
from mia_eval.search.views import resample
from mia_eval.support.errors import InputError, Unavailable
from mia_eval.support.files import existing_file
from mia_eval.support.host import Host, Weights


class Prior(nn.Module, ABC):
    """A frozen generator. Standard normal noise maps to latents (N×k), and latents decode to images."""

    weights: Weights
    noise_size: int
    step_size: float  # the Adam learning rate that suits the latents
    crop: float = 1.0  # the central share of its images that shows what a classifier is usually shown
    is_linear: bool = False  # then one Jacobian serves every point
    has_bfloat16: bool = False  # then `decode` heeds `draws_in_bfloat16()`, and still returns float32
    classes: int = 0  # a conditional prior draws the class whose value, among the last of its noise, is the largest

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """N×3×H×W, nominally in [0, 1] and not clamped. It also takes what `extend` returns."""

    def latents(self, noise: Tensor, truncation: float = 1.0) -> Tensor:
        """A truncation under 1 pulls the latents towards the typical one."""
        return truncation * noise

    def extend(self, latents: Tensor) -> Tensor:
        """The same images, in the prior's richest space."""
        return latents

    def canvas(self, rows: int) -> Tensor:
        """The start of a variable that lets the subject move: here a zoom, a shift and a turn, all zero."""
        return torch.zeros(rows, 4)

    def decode_on(self, canvas: Tensor, latents: Tensor) -> Tensor:
        pose = canvas * (0.005 / self.step_size)  # so that it moves at the pace of the latents
        return resample(self.decode(latents), pose[:, :1].exp().expand(-1, 2), pose[:, 1:3], pose[:, 3])

    def maps(self) -> Sequence[tuple[int, ...]]:
        """The shapes of its feature maps, from the coarsest. Here they are coarse images."""
        return [(3, side, side) for side in (4, 8, 16, 32)]

    def decode_with(self, offsets: Sequence[Tensor], latents: Tensor) -> Tensor:
        """As `decode`, with an addition to each of the first `maps`."""
        images = self.decode(latents)
        return images + sum(resize(one, images.shape[-1]) for one in offsets) * (0.001 / self.step_size)

    def encode(self, images: Tensor) -> Tensor | None:
        """The latents of these images, if it has an encoder."""
        return None

    def implausibility(self, images: Tensor) -> Tensor | None:
        """Its discriminator's loss for each image, if it has one."""
        return None

    def deviations(self) -> Tensor | None:
        """How far each standard coordinate moves the image, where that is the same everywhere."""
        return None

    def to_standard(self, latents: Tensor) -> Tensor:
        """Coordinates in which sampled latents are roughly standard normal."""
        return latents

    def from_standard(self, coordinates: Tensor) -> Tensor:
        return coordinates


class PriorPlugin(Plugin):
    kind: ClassVar[str] = "prior"

    @abstractmethod
    def load(self, host: Host) -> Prior:
        """Raise `Unavailable` where the next prior in a preference list should stand in."""

    def fit(self, images: ImageSet, size: int, out: Path, host: Host) -> dict[str, Any]:
        """Fit a prior of this kind to public images and write it to `out`. Returns figures to show the user."""
        raise InputError(f"A {self.name} prior cannot be fitted.", "Use --kind linear.")

    @property
    def fits_to_public(self) -> bool:
        """With the option `weights: public`, an audit fits it to its --public images, and then loads that file."""
        return getattr(self, "weights", None) == "public"

    def file(self, what: str) -> Path:
        """The file in the option `weights`."""
        if self.fits_to_public:
            cure = f"Fit one first with mia-eval prior fit --kind {self.name}, and give its path as `weights`."
            raise Unavailable(f"Only an audit can fit the prior {self.name} to its public images.", cure)
        return existing_file(getattr(self, "weights", ""), what)

    def fitted_size(self, side: int) -> int:
        """The size at which an audit fits it, for a model of this side."""
        return min(side, 128)

    def fit_seeded(self, images: ImageSet, size: int, out: Path, host: Host) -> dict[str, Any]:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.fit(images, size, out, host)

    def ready(self, host: Host) -> Prior:
        return self.load(host).to(host.device).eval().requires_grad_(False)


def load_prior(name: str, *, device: str = "cpu", offline: bool = False, **options: Any) -> Prior:
    """Load a prior by its plugin's name, with that plugin's options."""
    plugin = create(PriorPlugin, {"name": name, **options}, "load_prior")
    return plugin.ready(Host.choose(device, offline=offline))

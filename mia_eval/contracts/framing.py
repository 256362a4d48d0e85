"""A prior as attacks get it: cropped, placed and sized as the model's inputs are."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from mia_eval.contracts.priors import Prior
from mia_eval.data.pixels import resize
from mia_eval.search.descent import Stage, descend
from mia_eval.search.streams import Streams
from mia_eval.support.batches import fit_batch, map_batches
from mia_eval.support.precision import BFLOAT16, Behaviour, drawing


@dataclass(frozen=True)
class Framing:
    """The prior's image is scaled about its centre, then moved right and down by these shares of the side."""

    scale: float = 1.0
    right: float = 0.0
    down: float = 0.0

    @property
    def moves(self) -> bool:
        return self != Framing()

    def apply(self, images: Tensor) -> Tensor:
        if not self.moves:
            return images
        return self._weights(self.down, images) @ images @ self._weights(self.right, images).T

    def _weights(self, shift: float, images: Tensor) -> Tensor:
        """Resampling along one axis as a matrix, since grid_sample has no forward mode. Edges are repeated."""
        side = images.shape[-1]
        pixels = torch.arange(side, dtype=images.dtype, device=images.device)
        sources = ((pixels + 0.5 - side * (0.5 + shift)) / self.scale + side / 2 - 0.5).clamp(0, side - 1)
        weights = (1 - (sources[:, None] - pixels).abs() * min(1, self.scale)).clamp_min(0)
        return weights / weights.sum(1, keepdim=True)

    def undo(self, images: Tensor) -> Tensor:
        return Framing(1 / self.scale, -self.right / self.scale, -self.down / self.scale).apply(images)


@dataclass(frozen=True)
class FramedPrior:
    source: Prior
    size: int
    device: torch.device
    framing: Framing = Framing()

    def frame(self, images: Tensor) -> Tensor:
        """The linear map from the generator's images to the model's inputs."""
        side = images.shape[-1]
        margin = round(side * (1 - self.source.crop) / 2)
        return self.framing.apply(resize(images[..., margin : side - margin, margin : side - margin], self.size))

    def decode(self, latents: Tensor) -> Tensor:
        """Differentiable and not clamped, for up to `batch` latents."""
        with torch.autocast(self.device.type, enabled=False):
            return self.frame(self.source.decode(latents))

    @torch.no_grad()
    def images(self, latents: Tensor) -> Tensor:
        """Finished images in [0, 1], for any number of latents."""
        return map_batches(lambda part: self.decode(part).clamp(0, 1), latents, self.batch)

    def noise(self, rng: Streams, count: int) -> Tensor:
        """`count` draws from each stream, as (streams × count, noise size)."""
        return rng.normal(count, self.source.noise_size).flatten(0, 1)

    @torch.no_grad()
    def sample(self, rng: Streams, count: int, truncation: float = 1.0) -> Tensor:
        """`count` latents from each stream."""
        return self.source.latents(self.noise(rng, count), truncation)

    def origin(self, rows: int) -> Tensor:
        """Zeros in the prior's standard coordinates, which stand for its typical image."""
        return torch.zeros_like(self.sample(Streams.keyed(["origin"], self.device), 1)).repeat(rows, 1)

    @torch.no_grad()
    def nearest(self, images: Tensor, rng: Streams) -> Tensor:
        """Latents of the nearest images that it finds plausible. Unbounded, almost any prior could draw anything."""
        if self.source.crop == 1 and self.source.encode(images[:1]) is not None:
            return map_batches(lambda part: self.source.encode(self.framing.undo(part)), images, self.batch)  # type: ignore[arg-type, return-value]
        stage = Stage(
            name="Redrawing images with the prior",
            start={"standard": self.origin(len(images))},
            render=lambda step: self.decode(self.source.from_standard(step["standard"])),
            loss=lambda drawn, rows: (drawn - images[rows]).square().sum((1, 2, 3)),
            constrain=lambda variables: variables["standard"].clamp_(-3, 3),
            steps=80,
            optimiser=partial(torch.optim.Adam, lr=0.2),
            decay=True,
        )
        found = descend(stage, rng, render_batch=self.batch, loss_batch=self.batch)
        return self.source.from_standard(found.variables["standard"])

    def anchors(self, images: Tensor, rng: Streams) -> Tensor:
        """Latents whose tangent spaces stand for those of these images."""
        return self.origin(len(images)) if self.source.is_linear else self.nearest(images, rng)

    @cached_property
    def batch(self) -> int:
        return fit_batch(drawing(bfloat16=False)(self.decode), self.source.from_standard(self.origin(1)))

    @cached_property
    def agrees_in_bfloat16(self) -> bool:
        if not self.source.has_bfloat16:
            return False
        probe = self.sample(Streams.keyed(["probe"], self.device), min(4, self.batch))
        exact, rough = (Behaviour.of(drawing(bfloat16=half)(self.decode), probe) for half in (False, True))
        return rough.agrees_with(exact, BFLOAT16)

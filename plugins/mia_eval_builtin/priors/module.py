from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import (
    Host,
    InputError,
    Prior,
    PriorPlugin,
    Unavailable,
    Weights,
    call_factory,
    existing_file,
    read_weights,
    tensors_sha256,
)


class ModulePrior(Prior):
    """Latents are w where the generator has `mapping` and `synthesis`. Otherwise they are its noise."""

    def __init__(self, generator: Any, options: Module, weights: Weights) -> None:
        super().__init__()
        self.generator, self.weights, self.range = generator, weights, options.range
        self.classes, self.noise_size = options.classes, options.noise + options.classes
        self.mapped = hasattr(generator, "mapping") and hasattr(generator, "synthesis")
        self.step_size = options.step_size or (0.005 if self.mapped else 0.05)
        noise = torch.randn(2000, self.noise_size, generator=torch.Generator().manual_seed(0))
        styles = self._styles(noise)
        self.slots = styles.shape[1] if styles.dim() == 3 else 0
        self.spread, self.centre = map(nn.Buffer, torch.std_mean(styles[:, 0] if self.slots else styles, dim=0))

    def _parts(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        own, classes = noise.split([noise.shape[1] - self.classes, self.classes], dim=1)
        return own, F.one_hot(classes.argmax(1), self.classes).to(own) if self.classes else classes

    def _styles(self, noise: Tensor) -> Tensor:
        own, one_hot = self._parts(noise)
        # The class is carried as a lead so large that no search moves it.
        return self.generator.mapping(own, one_hot) if self.mapped else torch.cat([own, 100 * one_hot], dim=1)

    def latents(self, noise: Tensor, truncation: float = 1.0) -> Tensor:
        styles = self._styles(noise)
        return self.centre.lerp(styles[:, 0] if self.slots else styles, truncation)

    def extend(self, latents: Tensor) -> Tensor:
        return latents[:, None].expand(-1, self.slots, -1) if self.slots and latents.dim() == 2 else latents

    def to_standard(self, latents: Tensor) -> Tensor:
        return (latents - self.centre) / self.spread if self.mapped else latents

    def from_standard(self, coordinates: Tensor) -> Tensor:
        return self.centre + self.spread * coordinates if self.mapped else coordinates

    def decode(self, latents: Tensor) -> Tensor:
        if self.mapped:
            images = self.generator.synthesis(self.extend(latents))
        else:
            own, one_hot = self._parts(latents)
            images = self.generator(own, one_hot.argmax(1)) if self.classes else self.generator(own)
        return (images.expand(-1, 3, -1, -1) - self.range[0]) / (self.range[1] - self.range[0])


class Module(PriorPlugin):
    """Any PyTorch generator of square images, made by a function of yours. This is the way to bring StyleGAN-XL.

    It is called as `generator(noise)` or, with classes, `generator(noise, labels)`. One with NVIDIA's two halves is
    called as `mapping(noise, one_hot)` and `synthesis(styles)`, and is searched in W and W+. It must be deterministic.
    """

    name = "module"

    factory: str | None = Field(None, description="package.module:function or file.py:function, which returns it.")
    arguments: dict[str, Any] = Field(default_factory=dict, description="That function's keyword arguments.")
    weights: str | None = Field(None, description="A state dict to load into it.")
    noise: PositiveInt = Field(512, description="The length of its noise vector.")
    classes: NonNegativeInt = Field(0, description="How many classes it draws, if it is conditional.")
    range: tuple[float, float] = Field((-1.0, 1.0), description="Its values for black and for white.")
    step_size: PositiveFloat | None = Field(
        None, description="Adam's for its latents. By default 0.005 in W, else 0.05."
    )
    licence: str = Field("that of the generator's owner", description="What reports will say.")

    def load(self, host: Host) -> Prior:
        if self.factory is None:
            raise Unavailable("The prior `module` was given no generator.", "Name one in its option `factory`.")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            generator = call_factory(self.factory, self.arguments).cpu().float().eval()
            stored = self.weights and read_weights(existing_file(self.weights, "a state dict"), "a state dict")
            try:
                if stored:
                    generator.load_state_dict(stored)
                prior = ModulePrior(generator, self, Weights(self.factory, self.licence, ""))
                images = prior.decode(prior.latents(torch.randn(2, prior.noise_size)))
            except Exception as error:  # the user's own code is running
                raise InputError(
                    f"The generator from {self.factory} does not run: {error!r:.200}.",
                    "Check the options `weights`, `noise` and `classes`.",
                ) from None
        # Its code is not in its weights, so what it draws stands in for that.
        prior.weights = Weights(
            self.factory, self.licence, tensors_sha256({**generator.state_dict(), "/drawn": images})
        )
        return prior

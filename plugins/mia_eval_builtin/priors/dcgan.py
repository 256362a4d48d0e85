from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mia_eval.sdk import Host, ImageSet, InputError, Prior, PriorPlugin, Tensors, Weights, existing_file, read_weights
from mia_eval_builtin.priors import fitted
from mia_eval_builtin.priors.contest import contest
from mia_eval_builtin.priors.gan_critics import ClassCritic, Critic
from mia_eval_builtin.priors.gan_generators import Conditional, Generator, Plain
from mia_eval_builtin.priors.module import Module, ModulePrior

_WHAT = "a generator of GMI, KEDMI or PLG-MI, or one from prior fit"
_PENALTY = 10


class GANPrior(ModulePrior):
    def __init__(self, generator: Generator, critic: Critic | ClassCritic | None, weights: Weights) -> None:
        options = Module(noise=generator.noise, classes=generator.classes, range=(0, 1), step_size=0.02)
        super().__init__(generator.eval().requires_grad_(False), options, weights)
        self.critic = critic and critic.eval().requires_grad_(False)
        if isinstance(critic, ClassCritic):
            noise = torch.randn(63, self.noise_size, generator=torch.Generator().manual_seed(0))
            critic.settled(self.decode(noise.to(next(critic.parameters()))))

    def implausibility(self, images: Tensor) -> Tensor | None:
        return self.critic.implausibility(images) if self.critic else None

    def maps(self) -> Sequence[tuple[int, ...]]:
        return self.generator.maps or super().maps()

    def decode_with(self, offsets: Sequence[Tensor], latents: Tensor) -> Tensor:
        if not self.generator.maps:
            return super().decode_with(offsets, latents)
        noise, one_hot = self._parts(latents)
        return self.generator(noise, one_hot.argmax(1) if self.classes else None, offsets)


class DCGAN(PriorPlugin):
    """The small GAN of GMI (Zhang et al. 2020), trained with WGAN-GP's loss.

    It also reads the published generators of GMI, KEDMI and PLG-MI. The last is conditional.
    """

    name = "dcgan"

    weights: str = Field("public", description="A generator's file, or `public` to train one on --public.")
    critic: str | None = Field(None, description="The file of a published GMI or KEDMI generator's discriminator.")
    steps: PositiveInt = Field(11_000, description="When fitting, the generator's steps.")
    critic_steps: PositiveInt = Field(5, description="When fitting, the critic's steps for each of those.")
    batch: int = Field(64, ge=2, description="When fitting, the images in each step.")
    channels: PositiveInt = Field(64, description="When fitting, the narrowest layer's channels.")
    mirror: bool = Field(True, description="When fitting, count each image's mirror image too.")
    licence: str = Field(fitted.LICENCE, description="When fitting, what reports will say.")

    def load(self, host: Host) -> Prior:
        path = self.file(_WHAT)
        if fitted.is_safetensors(path):
            tensors, licence = fitted.read_fitted(self.name, path)
            drawing, judging = fitted.under("generator.", tensors), fitted.under("critic.", tensors)
        else:
            drawing, licence = _published(path, _WHAT), "that of the file"
            judging = _published(existing_file(self.critic, "its discriminator"), "that") if self.critic else {}
        try:
            generator = (Plain if "l1.0.weight" in drawing else Conditional).fitting(drawing)
            generator.load_state_dict(drawing)
        except LookupError, ValueError, RuntimeError:
            raise InputError(f"{path} is not a whole generator of a known kind.", f"Give {_WHAT}.") from None
        try:
            critic = _critic(judging, 2 * generator.maps[-1][-1]) if judging else None
        except LookupError, ValueError, RuntimeError:
            cure = "Give the discriminator that GMI or KEDMI trained beside it."
            raise InputError(f"{self.critic or path} holds no critic that fits {path.name}.", cure) from None
        return GANPrior(generator, critic, Weights.of(path, licence, also=self.critic))

    def fitted_size(self, side: int) -> int:
        return fitted.network_size(side)

    def fit(self, images: ImageSet, size: int, out: Path, host: Host) -> dict[str, Any]:
        pixels = fitted.training_pixels(images, size, "DCGAN")
        generator, critic = Plain(size, self.channels), Critic(size, self.channels)

        def draw() -> Tensor:
            return generator(torch.randn(self.batch, generator.noise).to(host.device))

        def critics_loss(_: float) -> Tensor:
            real, fake = fitted.drawn_from(pixels, self.batch, self.mirror, host.device), draw()
            between = real.lerp(fake, torch.rand(self.batch, 1, 1, 1).to(real)).requires_grad_()
            slope = torch.autograd.grad(critic(between).sum(), between, create_graph=True)[0].flatten(1).norm(dim=1)
            return critic(fake).mean() - critic(real).mean() + _PENALTY * (slope - 1).square().mean()

        steps = partial(host.resume.steps, "Training the DCGAN", self.steps)
        settings: dict[str, Any] = {"critic_steps": self.critic_steps, "betas": (0.5, 0.999)}
        tensors = contest(generator, critic, critics_loss, lambda _: -critic(draw()).mean(), steps, host, **settings)
        fitted.write_fitted(self.name, tensors, out, licence=self.licence)
        return {"images": len(pixels), "size": size, "images shown": self.steps * self.critic_steps * self.batch}


def _published(path: Path, what: str) -> Tensors:
    stored = read_weights(path, what)
    for key in ("state_dict", "model"):
        stored = stored.get(key, stored) if isinstance(stored, Mapping) else {}
    named = stored.items() if isinstance(stored, Mapping) else ()
    return {str(name).removeprefix("module."): one for name, one in named if isinstance(one, Tensor)}


def _critic(tensors: Tensors, size: int) -> Critic | ClassCritic:
    """The papers' code names these layers in several ways, so a published file's are taken in their order."""
    stored = list(tensors.values())
    width = len(next(one for one in stored if one.dim() == 4 and one.shape[1] == 3))
    is_kedmis = any(one.dim() == 3 for one in stored)
    critic = ClassCritic(size, width, len(stored[-1])) if is_kedmis else Critic(size, width)
    names = list(critic.state_dict())
    critic.load_state_dict(tensors if set(names) == set(tensors) else dict(zip(names, stored, strict=True)))
    return critic

"""The GANs that KEDMI, PLG-MI and LOKT train against each model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import Artefact, FramedPrior, InversionContext, Tensors, Weights
from mia_eval_builtin.attacks.learning import restored
from mia_eval_builtin.priors.contest import contest
from mia_eval_builtin.priors.dcgan import GANPrior
from mia_eval_builtin.priors.fitted import network_size, under
from mia_eval_builtin.priors.gan_critics import ClassCritic
from mia_eval_builtin.priors.gan_generators import Conditional, Generator, Plain

Loss = Callable[[float], Tensor]

GANSteps = partial(Field, description="The generator's training steps. With 0, the prior is searched as it is.")


class GANOptions(BaseModel):
    generator: Literal["own", "prior"] = Field(
        "own", description="Train the paper's generator, or only where each class lies in the prior, which is quicker."
    )
    gan_steps: NonNegativeInt = GANSteps(30_000)
    critic_steps: PositiveInt = Field(5, description="The discriminator's steps for each of the generator's.")
    gan_batch: int = Field(64, ge=2, description="Images in each of those steps.")
    gan_channels: PositiveInt = Field(64, description="The channels of the GAN's narrowest layer.")
    gan_size: Literal[16, 32, 64, 128] | None = Field(None, description="Its pixels. By default the model's, up to 64.")

    def gan_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in GANOptions.model_fields}


class _Steered(Generator):
    """The frozen prior, with a shift and a scale of its standard coordinates for each class.

    A conditional prior with the model's own classes, as PLG-MI publishes, is asked for the class too.
    """

    rate = 0.02

    def __init__(self, prior: FramedPrior, classes: Tensor | None, all_classes: int) -> None:
        super().__init__()
        self.prior, self.classes = prior, 0 if classes is None else len(classes)
        self.asked = (
            F.one_hot(classes, all_classes) if classes is not None and prior.source.classes == all_classes else None
        )
        self.noise = prior.source.noise_size - (0 if self.asked is None else all_classes)
        self.moves = nn.Parameter(torch.zeros(max(1, self.classes), 2, prior.origin(1).shape[1]))

    def forward(self, noise: Tensor, labels: Tensor | None = None, offsets: Sequence[Tensor] = ()) -> Tensor:
        source, (shift, scale) = self.prior.source, (self.moves if labels is None else self.moves[labels]).unbind(1)
        with torch.autocast(noise.device.type, enabled=False):
            noise = noise if self.asked is None else torch.cat([noise, self.asked[labels].to(noise)], dim=1)
            points = shift + (scale / 4).exp() * source.to_standard(source.latents(noise))
            return self.prior.decode(source.from_standard(points))


class OwnGAN(Artefact, GANOptions):
    """A conditional one numbers the attacked classes as they stand in its tensor `classes`."""

    is_conditional: ClassVar[bool] = True

    def size(self, context: InversionContext) -> int:
        return self.gan_size or network_size(context.prior.size)

    def new_generator(self, context: InversionContext, classes: Tensor) -> Generator:
        if self.generator == "prior" or not self.gan_steps:
            return _Steered(context.prior, classes if self.is_conditional else None, context.target.classes)
        shape = self.size(context), self.gan_channels
        return Conditional(*shape, len(classes)) if self.is_conditional else Plain(*shape)

    def drawn(self, generator: Generator, device: torch.device) -> tuple[Tensor, Tensor]:
        """A batch of images, and the classes that were asked for."""
        labels = torch.randint(max(1, generator.classes), (self.gan_batch,)).to(device)
        return generator(torch.randn(self.gan_batch, generator.noise).to(device), labels), labels

    def train(
        self, context: InversionContext, generator: Generator, critic: nn.Module, critics: Loss, generators: Loss
    ) -> Tensors:
        steps = partial(context.steps, "Training the attack's GAN", self.gan_steps)
        betas = (0.0, 0.9) if self.is_conditional else (0.5, 0.999)
        made = contest(
            generator, critic, critics, generators, steps, context.host, critic_steps=self.critic_steps, betas=betas
        )
        return made | {"classes": context.classes}

    def prior(self, context: InversionContext, critic: ClassCritic | None = None) -> FramedPrior:
        made, device = context.artefacts["gan"], context.prior.device
        generator = self.new_generator(context, made["classes"])
        generator = restored(generator, under("generator.", made)) if self.gan_steps else generator
        trained = GANPrior(generator, critic and restored(critic, under("critic.", made)), Weights("", "", ""))
        return FramedPrior(trained.to(device), context.prior.size, device)

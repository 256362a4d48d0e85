from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Access,
    Artefact,
    Descent,
    FramedPrior,
    ImageLoss,
    Inversion,
    InversionContext,
    Smoother,
    Stage,
    Streams,
    Tensors,
    random_views,
)
from mia_eval_builtin.attacks.candidates import CandidateSearch, Objective
from mia_eval_builtin.attacks.learning import Lessons, compacted, fresh_streams
from mia_eval_builtin.attacks.losses import Loss, LossName, max_margin, own_logit
from mia_eval_builtin.attacks.own_gan import GANOptions, OwnGAN
from mia_eval_builtin.attacks.pool import Pool, best_of_pool, pool_images, positions
from mia_eval_builtin.priors.gan_critics import ProjectionCritic, hinge


class Jittered:
    """PLG-MI's two views: a crop, a mirror image, a turn, and changes of brightness and contrast."""

    samples = 2

    def neighbours(self, images: Tensor, rng: Streams) -> Tensor:
        brightness, contrast = (0.8 + 0.4 * rng.uniform(2, 1, 1, 1)).unbind(1)
        views = brightness * random_views(images, rng, scale=(0.8, 1.0), flip=0.5, degrees=5)
        return views.mean((1, 2, 3), keepdim=True).lerp(views, contrast)


class ConditionalSearch(GANOptions):
    """PLG-MI's last stage, which LOKT shares."""

    candidates: PositiveInt = Field(5, description="Restarts for each class.")
    steps: PositiveInt = Field(600, description="Optimisation steps.")
    learning_rate: PositiveFloat = Field(0.1, description="Adam's.")

    def descend(
        self, context: InversionContext, prior: FramedPrior, loss: ImageLoss, smoother: Smoother | None, rng: Streams
    ) -> Descent:
        """A latent ends in its class, which has no gradient and so stays."""
        asked = positions(context.artefacts["gan"]["classes"], context.classes).repeat_interleave(self.candidates)
        noise = prior.noise(rng, 1)
        noise[:, -prior.source.classes :] = torch.eye(prior.source.classes, device=noise.device)[asked]
        stage = Stage(
            name="Searching the attack's GAN",
            start={"latents": prior.source.latents(noise)},
            render=lambda step: prior.decode(step["latents"]),
            loss=loss,
            smoother=smoother or Jittered(),
            steps=self.steps,
            optimiser=partial(torch.optim.Adam, lr=self.learning_rate),
        )
        return context.descend(stage, rng)


class GuidedGAN(OwnGAN):
    """Each class's real images are the strangers whom the model most takes for it."""

    access = frozenset({Access.GRADIENTS})
    builds_on_earlier = True

    top: int
    guidance: float

    def make(self, context: InversionContext) -> Tensors:
        classes, size, device = context.classes, self.size(context), context.prior.device
        generator, critic = (
            self.new_generator(context, classes),
            ProjectionCritic(size, self.gan_channels, len(classes)),
        )
        if not self.gan_steps:
            return {"classes": classes}
        chosen = best_of_pool(context.artefacts["strangers"], classes, self.top)
        framed = (lambda images: images) if chosen.is_floating_point() else context.prior.framing.apply
        pixels = torch.cat([compacted(framed(pool_images(context, members)), size) for members in chosen])
        lessons = Lessons(context, pixels, torch.arange(len(classes)).repeat_interleave(chosen.shape[1]))

        def score(images: Tensor, labels: Tensor) -> Tensor:
            real, by_class = critic(images)
            return real + own_logit(by_class, labels)

        def critics_loss(_: float) -> Tensor:
            real, labels = lessons.draw(self.gan_batch)
            return hinge(
                score(real + torch.rand(real.shape).to(real) / 256, labels), score(*self.drawn(generator, device))
            )

        def generators_loss(_: float) -> Tensor:
            images, labels = self.drawn(generator, device)
            logits = context.target.logits(Jittered().neighbours(images, fresh_streams(len(images), device)))
            return (self.guidance * max_margin(logits, classes[labels]) - score(images, labels)).mean()

        return self.train(context, generator, critic, critics_loss, generators_loss)


class PLGMI(CandidateSearch, ConditionalSearch):
    """Pseudo label-guided model inversion (Yuan et al. 2023).

    Labels public images with the model, trains a conditional GAN on them under the model's guidance, and searches each
    class's part of it. For a published generator, name it as a `dcgan` prior and set `gan_steps` to 0.
    """

    name = "plg-mi"
    trial = {"steps": 20, "candidates": 2, "generator": "prior", "gan_steps": 3, "gan_batch": 8, "gan_channels": 4}

    loss: LossName = Loss("max-margin")
    pool: PositiveInt = Field(30_000, description="The most public images to label.")
    top: PositiveInt = Field(30, description="Public images kept for each class.")
    guidance: NonNegativeFloat = Field(0.2, description="Weight of the model's margin in the generator's loss.")

    @property
    def _gan(self) -> GuidedGAN:
        return GuidedGAN(**self.gan_options(), top=self.top, guidance=self.guidance)

    @property
    def width(self) -> int:
        return self.candidates * (self.smoother or Jittered).samples

    def prepare(self) -> dict[str, Artefact]:
        strangers = {"strangers": Pool(size=self.pool, prefers_public=True)} if self.gan_steps else {}
        return {**strangers, "gan": self._gan, **super().prepare()}

    def searched(self, context: InversionContext) -> FramedPrior:
        return self._gan.prior(context)

    def search(self, context: InversionContext, objective: Objective) -> Inversion:
        prior, rng = self.searched(context), context.rng.split(self.candidates)
        found = self.descend(
            context, prior, objective(context.classes.repeat_interleave(self.candidates)), self.smoother, rng
        )
        return self.choose(context, prior.images(found.variables["latents"]), found, found.path["latents"], rng)

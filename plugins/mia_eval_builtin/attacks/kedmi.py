import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import Access, Artefact, FramedPrior, InversionContext, Step, Streams, Tensors
from mia_eval_builtin.attacks.distribution import DistributionSearch
from mia_eval_builtin.attacks.gmi import Clip, Weight, implausibility
from mia_eval_builtin.attacks.learning import Lessons
from mia_eval_builtin.attacks.own_gan import GANOptions, GANSteps, OwnGAN
from mia_eval_builtin.priors.gan_critics import ClassCritic

_ENTROPY = 1e-4


class InversionGAN(OwnGAN):
    """Its discriminator also learns the model's answers to public images."""

    access = frozenset({Access.GRADIENTS})
    is_conditional = False

    def new_critic(self, context: InversionContext) -> ClassCritic:
        return ClassCritic(self.size(context), self.gan_channels, context.target.classes)

    def make(self, context: InversionContext) -> Tensors:
        generator, critic, device = (
            self.new_generator(context, context.classes),
            self.new_critic(context),
            context.prior.device,
        )
        lessons = Lessons.public(context, self.gan_steps * self.gan_batch * self.critic_steps)

        def logits(images: Tensor) -> Tensor:
            return critic(critic.features(images))

        def critics_loss(_: float) -> Tensor:
            taught, real = (lessons.draw(self.gan_batch)[0] for _ in range(2))
            with torch.no_grad():
                answers = context.target.logits(taught).softmax(1)
            telling = F.softplus(-logits(real).logsumexp(1)) + F.softplus(
                logits(self.drawn(generator, device)[0]).logsumexp(1)
            )
            return F.cross_entropy(logits(taught), answers) + telling.mean() / 2

        def generators_loss(_: float) -> Tensor:
            fake, real = (
                critic.features(self.drawn(generator, device)[0]),
                critic.features(lessons.draw(self.gan_batch)[0]),
            )
            surprise = -critic(fake).log_softmax(1)
            return (fake.float().mean(0) - real.float().mean(0)).abs().mean() + _ENTROPY * (
                surprise * (-surprise).exp()
            ).sum()

        return self.train(context, generator, critic, critics_loss, generators_loss)


class KEDMI(DistributionSearch, GANOptions):
    """Knowledge-enriched distributional model inversion (Chen et al. 2021).

    Trains a GAN whose discriminator learns from the model, and then fits one Gaussian of latents to each class. For a
    published generator, name it as a `dcgan` prior and set `gan_steps` to 0.
    """

    name = "kedmi"
    trial = {"steps": 80, "generator": "prior", "gan_steps": 3, "critic_steps": 1, "gan_batch": 8, "gan_channels": 4}

    gan_steps: NonNegativeInt = GANSteps(11_000)
    weight: PositiveFloat = Weight()
    clip: PositiveFloat = Clip()

    def prepare(self) -> dict[str, Artefact]:
        return super().prepare() | ({"gan": InversionGAN(**self.gan_options())} if self.gan_steps else {})

    def searched(self, context: InversionContext) -> FramedPrior:
        gan = InversionGAN(**self.gan_options())
        return gan.prior(context, gan.new_critic(context)) if self.gan_steps else context.prior

    def start(self, prior: FramedPrior, rng: Streams) -> Tensors:
        return {"mean": prior.origin(len(rng)), "log variance": prior.origin(len(rng)) + 1}

    def draw(self, variables: Tensors, rng: Streams) -> Tensor:
        noise = (variables["log variance"] / 2).exp() * rng.normal(variables["mean"].shape[1])
        return (variables["mean"] + noise).clamp(-self.clip, self.clip)

    def centre(self, variables: Tensors) -> Tensor:
        return variables["mean"].clamp(-self.clip, self.clip)

    def penalty(self, prior: FramedPrior, step: Step, images: Tensor) -> Tensor:
        return implausibility(prior, images) / self.weight

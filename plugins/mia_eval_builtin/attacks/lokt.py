from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import (
    Access,
    Artefact,
    Host,
    Inversion,
    InversionContext,
    Milestone,
    QueryAttack,
    SmootherOption,
    Tensors,
    Weights,
)
from mia_eval_builtin.attacks.candidates import Views, ranked, robustness
from mia_eval_builtin.attacks.learning import Lessons
from mia_eval_builtin.attacks.losses import max_margin, own_logit
from mia_eval_builtin.attacks.own_gan import GANSteps, OwnGAN
from mia_eval_builtin.attacks.plg_mi import ConditionalSearch
from mia_eval_builtin.attacks.pool import positions
from mia_eval_builtin.attacks.stand_ins import Answers, StandIn
from mia_eval_builtin.attacks.students import NAMES, downloads
from mia_eval_builtin.priors.gan_critics import ProjectionCritic, hinge

_WARM_UP = 5 / 105  # the share of the GAN's training that asks the model nothing


class LabelGAN(OwnGAN):
    """Its discriminator learns the model's labels of generated images, and its generator to draw the class asked."""

    class_weight: float

    def make(self, context: InversionContext) -> Tensors:
        classes, size, device = context.classes, self.size(context), context.prior.device
        generator, critic = (
            self.new_generator(context, classes),
            ProjectionCritic(size, self.gan_channels, len(classes) + 1),
        )
        lessons = Lessons.public(context, max(1, self.gan_steps * self.gan_batch), size=size)

        def critics_loss(done: float) -> Tensor:
            images = self.drawn(generator, device)[0]
            fake, logits = critic(images)
            loss = hinge(critic(lessons.draw(self.gan_batch)[0])[0], fake)
            if done < _WARM_UP:
                return loss
            return loss + self.class_weight * F.cross_entropy(
                logits, positions(classes, context.target.labels(images.clamp(0, 1)))
            )

        def generators_loss(done: float) -> Tensor:
            images, labels = self.drawn(generator, device)
            fake, logits = critic(images)
            return self.class_weight * (done >= _WARM_UP) * F.cross_entropy(logits, labels) - fake.mean()

        return self.train(context, generator, critic, critics_loss, generators_loss) | {
            "asked": torch.tensor(context.target.queries)
        }


class LOKT(QueryAttack, ConditionalSearch):
    """Label-only model inversion by knowledge transfer (Nguyen et al. 2023).

    Trains a conditional GAN from the model's labels, trains surrogates on its labelled images, and runs PLG-MI's search
    on those. The GAN's queries count, and take up to half of a budget.
    """

    name = "lokt"
    access = frozenset({Access.LABELS})
    trial = {"generator": "prior", "gan_steps": 3, "gan_batch": 8, "gan_channels": 4, "images": 200, "milestones": 0}
    trial |= {"surrogates": ["compact"], "training": 30, "steps": 20, "candidates": 2}

    gan_steps: NonNegativeInt = GANSteps(21_000)
    gan_batch: int = Field(256, ge=2, description="Images in each of those steps.")
    class_weight: NonNegativeFloat = Field(1.5, description="Weight of the class in the GAN's losses.")
    images: PositiveInt = Field(500, description="Images that are generated and labelled, for each class.")
    surrogates: list[str] = Field(
        ["densenet121", "densenet161", "densenet169"], min_length=1, description=f"One or more {NAMES}."
    )
    training: PositiveInt = Field(20_000, description="Steps of each surrogate's training, on 128 images each.")
    smoother: SmootherOption = Field(None, description="Averages the surrogates' gradient, in place of two views.")
    final_views: NonNegativeInt = Views(20)

    @property
    def _gan(self) -> LabelGAN:
        cost = self.critic_steps * self.gan_batch
        steps = self.within_budget(self.gan_steps * cost, 0.5) // cost
        return LabelGAN(**self.gan_options() | {"gan_steps": steps}, class_weight=self.class_weight)

    @property
    def _ensembles(self) -> list[dict[str, StandIn]]:
        """One for each milestone, and then the last."""
        answers = Answers(each=self.images, gan=self._gan)
        return [
            {
                f"surrogate {mark}, {at}": StandIn(
                    network=network, steps=self.training, answers=answers, share=mark / self.images
                )
                for at, network in enumerate(self.surrogates)
            }
            for mark in (*self.marks(self.images), self.images)
        ]

    @property
    def width(self) -> int:
        return self.candidates * (self.smoother.samples if self.smoother else 2)

    def downloads(self, host: Host) -> Sequence[Weights]:
        return downloads(self.surrogates, host)

    def prepare(self) -> dict[str, Artefact]:
        surrogates = {name: one for ensemble in self._ensembles for name, one in ensemble.items()}
        return {"gan": self._gan, "answers": Answers(each=self.images, gan=self._gan), **surrogates}

    def run(self, context: InversionContext) -> Inversion:
        *earlier, (last, _) = (self._searched(context, ensemble) for ensemble in self._ensembles)
        spent = int(context.artefacts["gan"]["asked"])
        return Inversion(
            last[:, 0], last, milestones=[Milestone(one[:, 0], shared=spent + count) for one, count in earlier]
        )

    def _searched(self, context: InversionContext, ensemble: dict[str, StandIn]) -> tuple[Tensor, int]:
        """Each class's candidates, from its best, and the answers that lie behind them."""
        prior, known, rng = (
            self._gan.prior(context),
            context.artefacts["gan"]["classes"],
            context.rng.split(self.candidates),
        )
        labels = positions(known, context.classes).repeat_interleave(self.candidates)
        views = [one.view(context, context.artefacts[name], len(known) + 1) for name, one in ensemble.items()]

        def loss(images: Tensor, rows: Tensor) -> Tensor:
            return torch.stack([max_margin(view.logits(images), labels[rows]) for view in views]).mean(0)

        def confidence(images: Tensor, rows: Tensor) -> Tensor:
            return torch.stack([own_logit(view.scores(images), labels[rows]) for view in views]).mean(0)

        images = prior.images(self.descend(context, prior, loss, self.smoother, rng).variables["latents"])
        merits = robustness(confidence, images, self.final_views, rng, context.target.batch)
        return images[ranked(merits, len(context.classes))], next(iter(ensemble.values())).count(context)

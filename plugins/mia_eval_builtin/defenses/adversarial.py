from collections.abc import Callable

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import Batch, SplitDefense, Training
from mia_eval_builtin.attacks.decoder import Decoder, structural_similarity


class Adversarial(SplitDefense):
    """Adversarial learning (DeepObfuscator), as Li et al. 2023 run it.

    A decoder learns to rebuild the inputs, and the client learns to make its results unlike them and like noise.
    Beating that decoder proves nothing, so the audit trains a new one on the final client.
    """

    name = "adversarial"
    fine_tunes = True
    trial = {"gamma": 1}

    gamma: NonNegativeFloat = Field(10.0, description="Weight of the decoder's SSIM in the client's loss.")

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        decoder = Decoder([training.shape], training.size, 8).to(training.device)
        optimiser = torch.optim.Adam(decoder.parameters(), 1e-2)
        training.kept.update(decoder=decoder, adversary=optimiser)
        noise = torch.rand(1, 3, training.size, training.size).to(training.device)

        def step(batch: Batch) -> Tensor:
            drawn = []

            def send(features: Tensor) -> Tensor:
                drawn.append(decoder([features]))
                return features

            task = self.loss(training.through(batch.images, send), batch)
            optimiser.zero_grad()
            F.mse_loss(drawn[0], batch.images).backward(inputs=list(decoder.parameters()), retain_graph=True)
            likeness = structural_similarity(drawn[0], batch.images) - structural_similarity(
                drawn[0], noise.expand_as(drawn[0])
            )
            training.optimiser.zero_grad()
            (task + self.gamma * likeness.mean()).backward(inputs=list(training.network.parameters()))
            training.optimiser.step()
            optimiser.step()
            return task.detach()

        return step

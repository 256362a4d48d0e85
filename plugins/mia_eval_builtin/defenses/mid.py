from collections.abc import Callable

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import Batch, Defense, InputError, Training


class MID(Defense):
    """Mutual information regularisation (Wang et al. 2021).

    Trains through a noisy bottleneck before the last layer. The finished model takes the bottleneck's mean, which is
    linear and so folds into that layer: the architecture stays as it was, and its outputs are not random.
    """

    name = "mid"

    beta: NonNegativeFloat = Field(0.01, description="Weight of the information that passes the bottleneck.")
    width: PositiveInt | None = Field(None, description="The bottleneck's length. By default half the features'.")

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        head = training.head
        if not isinstance(head, nn.Linear):
            raise InputError("mid needs a network that ends in a linear layer.", "Use another architecture.")
        width, biased = self.width or max(1, head.in_features // 2), head.bias is not None
        means, scales = (nn.Linear(head.in_features, width, biased) for _ in range(2))
        reader = nn.Linear(width, head.out_features, biased)
        training.adopt("bottleneck", nn.ModuleList([means, scales, reader]))

        def step(batch: Batch) -> Tensor:
            features = training.tapped(batch.images)[1]
            mean, scale = means(features), F.softplus(scales(features) - 5) + 1e-8
            information = (mean.square() + scale.square() - 1 - 2 * scale.log()).sum(1).mean() / 2
            logits = reader(mean + scale * batch.rng.normal(width))
            loss = training.descend(self.loss(logits, batch) + self.beta * information)
            with torch.no_grad():
                head.weight.copy_(reader.weight @ means.weight)
                if biased:
                    head.bias.copy_(reader(means.bias))
            return loss

        return step

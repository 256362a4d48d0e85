from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import Batch, Defense, Training
from mia_eval_builtin.defenses.nopeek import centred, distances

_RIDGE = 1e-5


def gaussian_kernel(values: Tensor, sigma: float) -> Tensor:
    return (-distances(values).square() / (2 * sigma**2 * values[0].numel())).exp()


def hsic(first: Tensor, second: Tensor) -> Tensor:
    """Of two kernel matrices, in the normalised form that BiDO's weights are meant for."""

    def whitened(kernel: Tensor) -> Tensor:
        kernel = kernel.cpu().double()  # the system is nearly singular, and tiny
        kernel = kernel - kernel.mean(1, keepdim=True)
        return torch.linalg.solve(kernel + _RIDGE * len(kernel) * torch.eye(len(kernel)), kernel, left=False)

    return (whitened(first) * whitened(second).T).sum().to(first)


def coco(first: Tensor, second: Tensor) -> Tensor:
    return (centred(first) @ centred(second)).norm().clamp_min(1e-20).sqrt() / len(first)


class BiDO(Defense):
    """Bilateral dependency optimisation (Peng et al. 2022).

    Trains the hidden layers to depend less on the input, and more on the label. The estimates change with the batch
    size, and the default weights are for HSIC on 64 images. The paper's 1 and 50 for COCO are for MNIST, and can
    stop another model from learning.
    """

    name = "bido"

    measure: Literal["hsic", "coco"] = Field("hsic", description="The measure of dependence.")
    inputs: NonNegativeFloat = Field(0.05, description="Weight of the dependence on the input.")
    labels: NonNegativeFloat = Field(0.5, description="Weight of the dependence on the label.")
    sigma: PositiveFloat = Field(5.0, description="The Gaussian kernel's width.")
    layers: list[str] | None = Field(
        None, description="The modules whose outputs count, beside the last features. By default up to four blocks."
    )

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        layers = training.modules_named(training.blocks if self.layers is None else self.layers)
        dependence = hsic if self.measure == "hsic" else coco

        def step(batch: Batch) -> Tensor:
            logits, features, hidden = training.tapped(batch.images, layers)
            one_hot = F.one_hot(batch.labels, logits.shape[1]).float()
            of_inputs, of_labels = gaussian_kernel(batch.images, self.sigma), one_hot @ one_hot.T
            loss = self.loss(logits, batch)
            for kernel in (gaussian_kernel(values, self.sigma) for values in (*hidden, features)):
                loss = loss + self.inputs * dependence(kernel, of_inputs) - self.labels * dependence(kernel, of_labels)
            return training.descend(loss)

        return step

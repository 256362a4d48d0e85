from collections.abc import Callable

from pydantic import Field
from torch import Tensor

from mia_eval.sdk import Batch, Defense, Training


class TransferLearning(Defense):
    """TL-DMI (Ho et al. 2024).

    Starts from a model of public data and freezes its first layers, their BatchNorm statistics included, so that fewer
    weights can hold anything private. Name that model in the recipe's `init`.
    """

    name = "tl-dmi"
    needs_public_start = True

    share: float = Field(0.5, gt=0, lt=1, description="The share of the layers with weights that is frozen.")
    until: str | None = Field(None, description="The last module to freeze, in place of `share`.")

    def training_step(self, training: Training) -> Callable[[Batch], Tensor]:
        names = [layer.name for layer in training.layers]
        weighted = [layer.name for layer in training.layers if layer.has_weights]
        last = self.until or weighted[max(0, int(self.share * len(weighted)) - 1)]
        training.modules_named([last])
        frozen = training.modules_named(names[: names.index(last) + 1])
        for name, parameter in training.network.named_parameters():
            if name.rpartition(".")[2] in ("cls_token", "class_token", "pos_embed", "pos_embedding"):
                parameter.requires_grad_(False)  # a transformer's, which act first and belong to no early module

        def step(batch: Batch) -> Tensor:
            for module in frozen:  # at every step, since a user's loop calls train() at every epoch
                module.eval().requires_grad_(False)
            return training.descend(self.loss(training.forward(batch.images), batch))

        return step

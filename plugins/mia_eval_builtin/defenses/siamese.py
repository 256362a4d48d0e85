import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from mia_eval.sdk import Batch, SplitDefense
from mia_eval_builtin.defenses.nopeek import distances


class Siamese(SplitDefense):
    """The Siamese defense, as Li et al. 2023 describe it.

    Pulls the features of one class together, and pushes those of different classes a margin apart, so that they say
    little but the class. The two kinds of pair weigh the same, as they do in the paper's task of two classes.
    """

    name = "siamese"

    gamma: NonNegativeFloat = Field(0.5, description="Weight of the contrastive loss.")
    margin: NonNegativeFloat = Field(30.0, description="The distance beyond which two classes are left alone.")

    def penalty(self, features: Tensor, batch: Batch) -> Tensor:
        apart, alike = distances(features), batch.labels[:, None] == batch.labels
        pulled, pushed = alike.clone().fill_diagonal_(False), ~alike
        terms = ((apart, pulled), ((self.margin - apart).relu(), pushed))
        return (
            self.gamma
            / 2
            * torch.stack([(loss * pairs).sum() / pairs.sum().clamp_min(1) for loss, pairs in terms]).sum()
        )

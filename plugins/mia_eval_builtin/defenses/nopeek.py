import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from mia_eval.sdk import Batch, SplitDefense


def distances(values: Tensor) -> Tensor:
    """Between every two rows. The floor under the root keeps the gradient finite."""
    products = values.flatten(1) @ values.flatten(1).T
    squares = products.diagonal()
    return (squares[:, None] + squares - 2 * products).clamp_min(1e-6).sqrt()


def centred(matrix: Tensor) -> Tensor:
    return matrix - matrix.mean(0) - matrix.mean(1, keepdim=True) + matrix.mean()


def distance_correlation(first: Tensor, second: Tensor) -> Tensor:
    ours, theirs = centred(distances(first)), centred(distances(second))
    return torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0).clamp_min(1e-12).sqrt()


class NoPeek(SplitDefense):
    """NoPeek, as Li et al. 2023 run it, but with distances that are not squared.

    Trains the features to have little distance correlation with the inputs. The estimate is biased upwards in small
    batches, so `gamma` goes with the batch size.
    """

    name = "nopeek"

    gamma: NonNegativeFloat = Field(5.0, description="Weight of the distance correlation.")

    def penalty(self, features: Tensor, batch: Batch) -> Tensor:
        return self.gamma * distance_correlation(batch.images, features)

from pydantic import Field
from torch import Tensor

from mia_eval.sdk import FeatureLoss, SplitDefense, Streams


class Dropout(SplitDefense):
    """Dropout at the split (He et al. 2020).

    Zeroes a random share of the features, at inference too, and does not rescale the rest. The adaptive attacker
    compares only the values that are not zero.
    """

    name = "dropout"

    share: float = Field(0.6, ge=0, lt=1, description="The chance that a value is dropped.")

    def features(self, features: Tensor, rng: Streams) -> Tensor:
        return features * (rng.uniform(*features.shape[1:]) >= self.share)

    def typical(self, features: Tensor) -> Tensor:
        return features * (1 - self.share)

    def adaptation(self) -> FeatureLoss:
        def loss(candidates: Tensor, sent: Tensor) -> Tensor:
            kept = sent != 0
            return ((candidates - sent) * kept).flatten(1).square().sum(1) / sent.flatten(1).square().sum(1).clamp_min(
                1e-20
            )

        return loss

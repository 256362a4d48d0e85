from pydantic import Field, PositiveFloat
from torch import Tensor

from mia_eval.sdk import FeatureLoss, SplitDefense, Streams


def laplace(uniform: Tensor) -> Tensor:
    """The standard Laplace values at these quantiles."""
    centred = 2 * uniform - 1
    return -centred.sign() * (1 - centred.abs()).clamp_min(1e-7).log()


def absolute_error(candidates: Tensor, sent: Tensor, scale: float | Tensor) -> Tensor:
    """Laplace noise's negative log-likelihood, with its corner rounded off."""
    return (((candidates - sent).flatten(1) / scale).square() + 0.01).sqrt().mean(1)


class NoiseMask(SplitDefense):
    """Laplace noise on the features, as Li et al. 2023 run it.

    Nothing is clipped, so this is no differential privacy, and training can outgrow the noise: see the report's
    `distortion`. The adaptive attacker maximises the noise's own likelihood, an absolute error.
    """

    name = "noise-mask"

    scale: PositiveFloat = Field(1.0, description="The noise's scale. Its deviation is √2 times this.")

    def features(self, features: Tensor, rng: Streams) -> Tensor:
        return features + self.scale * laplace(rng.uniform(*features.shape[1:]))

    def adaptation(self) -> FeatureLoss:
        return lambda candidates, sent: absolute_error(candidates, sent, self.scale) / 5

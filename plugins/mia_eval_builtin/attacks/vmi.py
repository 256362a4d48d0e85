import math

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import FramedPrior, Step, Streams, Tensors
from mia_eval_builtin.attacks.distribution import DistributionSearch


class VMI(DistributionSearch):
    """Variational model inversion (Wang et al. 2021).

    Fits a mixture of Gaussians to each class, against its divergence from the prior. StyleGAN2 gets one a layer.
    """

    name = "vmi"
    trial = {"steps": 60}

    steps: PositiveInt = Field(1000, description="Optimisation steps.")
    components: PositiveInt = Field(2, description="Gaussians in a mixture. They weigh the same.")
    gamma: NonNegativeFloat = Field(1e-3, description="Weight of the divergence. More gives up accuracy for realism.")

    def start(self, prior: FramedPrior, rng: Streams) -> Tensors:
        """Both are (rows, components, layers, k)."""
        layers = prior.source.extend(prior.origin(1))[0]
        means = 0.1 * rng.normal(self.components, *layers.reshape(-1, layers.shape[-1]).shape)
        return {"means": means, "log deviations": 0 * means}

    def _points(self, variables: Tensors, rng: Streams) -> Tensor:
        _, _, layers, count = variables["means"].shape
        picks = (rng.uniform(1, layers, 1) * self.components).long()
        mean, spread = (variables[name].take_along_dim(picks, dim=1)[:, 0] for name in ("means", "log deviations"))
        return mean + spread.exp() * rng.normal(layers, count)

    def draw(self, variables: Tensors, rng: Streams) -> Tensor:
        return self._points(variables, rng).squeeze(1)

    def centre(self, variables: Tensors) -> Tensor:
        return variables["means"].mean(-3).squeeze(-2)

    def penalty(self, prior: FramedPrior, step: Step, images: Tensor) -> Tensor:
        points, spread = self._points(step.variables, step.rng), step["log deviations"]
        densities = -(((points[:, None] - step["means"]) / spread.exp()).square() / 2 + spread).sum(3)
        return self.gamma * (densities.logsumexp(1) - math.log(self.components) + points.square().sum(2) / 2).mean(1)

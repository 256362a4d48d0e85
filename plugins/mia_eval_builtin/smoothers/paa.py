from pydantic import Field, NonNegativeFloat
from torch import Tensor

from mia_eval.sdk import Smoother, Streams


class PAA(Smoother):
    """Perturbation-averaged alignment (Peng et al. 2025).

    Averages the loss gradient over noisy copies of the image. Each image has its own noise level, so that a result
    does not depend on the batch.
    """

    name = "paa"

    strength: NonNegativeFloat = Field(0.05, description="The noise's deviation, as a share of the image's range.")

    def neighbours(self, images: Tensor, rng: Streams) -> Tensor:
        least, most = images.detach().flatten(1).aminmax(dim=1)
        return images + (self.strength * (most - least))[:, None, None, None] * rng.normal(*images.shape[1:])

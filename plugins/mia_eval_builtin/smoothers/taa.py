from typing import Annotated

from pydantic import Field, PositiveFloat
from torch import Tensor

from mia_eval.sdk import Smoother, Streams, random_views

Share = Annotated[float, Field(gt=0, le=1)]


class TAA(Smoother):
    """Transformation-averaged alignment (Peng et al. 2025).

    Averages the loss gradient over random crops, flips and small rotations, which cancels the part that points off
    the image manifold. Each image has its own draws, and the gradient flows back through them.
    """

    name = "taa"

    scale: tuple[Share, Share] = Field((0.8, 1.0), description="Share of the area that a crop keeps.")
    ratio: tuple[PositiveFloat, PositiveFloat] = Field((0.9, 1.1), description="A crop's width over its height.")
    flip: float = Field(0.5, ge=0, le=1, description="Chance of a mirror image.")
    degrees: float = Field(5.0, ge=0, le=180, description="Largest rotation.")

    def neighbours(self, images: Tensor, rng: Streams) -> Tensor:
        return random_views(images, rng, scale=self.scale, ratio=self.ratio, flip=self.flip, degrees=self.degrees)

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Defense,
    Host,
    Judge,
    JudgeContext,
    JudgePlugin,
    Prior,
    PriorPlugin,
    Smoother,
    Streams,
    Weights,
    resize,
)

_NO_WEIGHTS = Weights("none", "none needed", "")


class MosaicPrior(Prior):
    weights, step_size, is_linear = _NO_WEIGHTS, 0.05, True

    def __init__(self, tiles: int) -> None:
        super().__init__()
        self.tiles, self.noise_size = tiles, 3 * tiles**2

    def decode(self, latents: Tensor) -> Tensor:
        return 0.5 + 0.15 * resize(latents.view(-1, 3, self.tiles, self.tiles), 64)


class Mosaic(PriorPlugin):
    """A blurred grid of colours."""

    name = "example-mosaic"

    tiles: PositiveInt = Field(12, description="Colours a side.")

    def load(self, host: Host) -> Prior:
        return MosaicPrior(self.tiles)


class Jitter(Smoother):
    """Averages the gradient over changes of brightness."""

    name = "example-jitter"

    def neighbours(self, images: Tensor, rng: Streams) -> Tensor:
        return images * (0.8 + 0.4 * rng.uniform(1, 1, 1))


class Rounding(Defense):
    """Serves coarse scores."""

    name = "example-rounding"

    step: PositiveFloat = Field(1.0, description="Log-probabilities are rounded to multiples of this.")

    def outputs(self, scores: Tensor, rng: Streams) -> Tensor:
        return ((scores / self.step).round() * self.step).log_softmax(1)


class Thumbnail(JudgePlugin):
    """Compares the pixels of small copies."""

    name = "example-thumbnail"

    def load(self, context: JudgeContext) -> Judge:
        return Judge(lambda images: images.flatten(1), 16, _NO_WEIGHTS)

from pydantic import Field
from torch import Tensor

from mia_eval.sdk import Batch, Defense


class NegativeSmoothing(Defense):
    """Negative label smoothing (Struppek et al. 2024).

    Rewards confidence beyond what cross-entropy asks for. The loss has no lower bound, so the smoothing is off for
    the first half of training, ramps to half strength, and is whole for the last quarter.
    """

    name = "negative-smoothing"

    alpha: float = Field(-0.05, le=0, ge=-1, description="The smoothing factor.")

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        alpha = self.alpha * (1.0 if batch.done >= 0.75 else max(0.0, 2 * batch.done - 1))
        surprise = -logits.log_softmax(1)
        return (1 - alpha) * surprise.gather(1, batch.labels[:, None]).mean() + alpha * surprise.mean()

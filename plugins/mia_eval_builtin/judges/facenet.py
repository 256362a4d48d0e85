import torch
from pydantic import Field

from mia_eval.sdk import InputError, Judge, JudgeContext, JudgePlugin, Weights, existing_file, read_weights

_LICENCE = "MIT (facenet-pytorch); trained on VGGFace2, whose own terms may apply"
_WHAT = "facenet-pytorch's Inception-ResNet-v1 weights"


class FaceNet(JudgePlugin):
    """Inception-ResNet-v1 trained on VGGFace2: the recogniser behind the papers' FaceNet distance."""

    name = "facenet"

    weights: str | None = Field(None, description="A local copy of the weights. By default they are downloaded.")
    url: str = Field(
        "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9/20180402-114759-vggface2.pt",
        pattern="^https?://",
        description="Where they download from.",
    )

    def load(self, context: JudgeContext) -> Judge:
        path = existing_file(self.weights, _WHAT) if self.weights else context.host.download(self.url, licence=_LICENCE)
        from facenet_pytorch import InceptionResnetV1  # slow to import

        stored = read_weights(path, _WHAT)
        with torch.random.fork_rng(devices=[]):
            network = InceptionResnetV1().eval().requires_grad_(False)
        try:
            network.load_state_dict({name: value for name, value in stored.items() if not name.startswith("logits.")})
        except RuntimeError, AttributeError:
            raise InputError(f"{path} does not hold {_WHAT}.", f"They are published at {self.url}") from None
        network.to(context.host.device)
        weights = Weights.of(path, _LICENCE, self.weights or self.url)
        return Judge(lambda images: network(2 * images - 1), 160, weights, for_faces=True)

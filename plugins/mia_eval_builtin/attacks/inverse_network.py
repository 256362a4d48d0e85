from functools import partial

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mia_eval.sdk import Access, Artefact, ReconstructionAttack, ReconstructionContext, Tensors, map_batches
from mia_eval_builtin.attacks.decoder import Decoder, structural_similarity
from mia_eval_builtin.attacks.learning import learn, restored

_STRUCTURE = 0.1


def image_error(drawn: Tensor, images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, enabled=False):
        return (drawn - images).square().mean((1, 2, 3)) + _STRUCTURE * (1 - structural_similarity(drawn, images))


class Inverse(Artefact):
    """A decoder of what the client sends. A random defense is drawn afresh for every batch."""

    access = frozenset({Access.CLIENT_QUERIES})

    steps: int
    width: int

    def make(self, context: ReconstructionContext) -> Tensors:
        client = context.client
        decoder = Decoder(client.shapes, client.size, self.width)

        def loss(images: Tensor, _: Tensor) -> Tensor:
            with torch.autocast(images.device.type, enabled=False):
                features = client.query(images)
            return image_error(decoder(client.unpack(features)), images)

        return learn(decoder, loss, context, name="Training the inverse network", steps=self.steps)

    @torch.no_grad()
    def decode(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        client = context.client
        decoder = restored(Decoder(client.shapes, client.size, self.width), context.artefacts["inverse"])
        return map_batches(lambda part: decoder(client.unpack(part)).clamp(0, 1), features, 32)


Steps = partial(Field, 1500, description="Steps of the inverse network's training, on 32 images each.")
Width = partial(Field, 24, description="The inverse network's channels at half the image's size.")


class InverseNetwork(ReconstructionAttack):
    """Inverse network (He et al. 2019).

    Queries the client with public images, and trains a decoder from its answers back to them. It needs no gradient,
    and is trained once for a model, split and defense.
    """

    name = "inverse-network"
    access = frozenset({Access.CLIENT_QUERIES})
    uses_prior = False
    uses_mismatch = False
    trial = {"training": 60, "channels": 8}

    training: PositiveInt = Steps()
    channels: PositiveInt = Width()

    def prepare(self) -> dict[str, Inverse]:
        return {"inverse": Inverse(steps=self.training, width=self.channels)}

    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        return self.prepare()["inverse"].decode(context, features)

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from mia_eval.sdk import Access, Artefact, ImageLoss, ReconstructionContext, Tensors, map_batches, resize
from mia_eval_builtin.attacks.glass import LatentSearch
from mia_eval_builtin.attacks.inverse_network import Inverse, Steps, Width, image_error
from mia_eval_builtin.attacks.learning import learn, restored

_SIDE = 64
_RIDGE = 0.01  # the variance of a pixel that a linear prior is not expected to draw


class _Encoder(nn.Module):
    """From an image to its latents' distance from the mean, in deviations. It starts at the mean."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for before, after in zip((3, 32, 64, 128), (32, 64, 128, 128), strict=True):
            self.layers.extend([nn.Conv2d(before, after, 4, 2, 1), nn.BatchNorm2d(after), nn.SiLU()])
        self.layers.extend([nn.Flatten(), nn.Linear(2048, 512), nn.SiLU()])
        self.styles, self.shape = nn.Linear(512, shape.numel(), bias=False), shape
        nn.init.zeros_(self.styles.weight)

    def forward(self, images: Tensor) -> Tensor:
        return self.styles(self.layers(resize(images, _SIDE) - 0.5)).float().unflatten(1, self.shape)


def _mean(context: ReconstructionContext) -> Tensor:
    return context.prior.source.extend(context.artefacts["typical"]["mean"][None])


class Encoder(Artefact):
    """From the decoded image to latents: trained through the frozen generator, or solved if that is linear."""

    access = frozenset({Access.CLIENT_QUERIES})
    builds_on_earlier = True

    inverse: Inverse
    steps: int

    def make(self, context: ReconstructionContext) -> Tensors:
        mean, deviation, prior = _mean(context), context.artefacts["typical"]["deviation"], context.prior
        if prior.source.is_linear:
            basis = (map_batches(prior.decode, mean + deviation.diag(), prior.batch) - prior.decode(mean)).flatten(1)
            return {"matrix": torch.linalg.solve(basis @ basis.T + _RIDGE * torch.eye(len(basis)).to(basis), basis)}
        encoder = _Encoder(mean.shape[1:])

        def loss(images: Tensor, _: Tensor) -> Tensor:
            with torch.autocast(images.device.type, enabled=False):
                offsets = encoder(self.inverse.decode(context, context.client.query(images)))
                drawn = prior.decode(mean + deviation * offsets)
            return image_error(drawn, images) + 1e-3 * offsets.square().flatten(1).mean(1)

        return learn(encoder, loss, context, name="Training the encoder", steps=self.steps, rate=1e-3)

    @torch.no_grad()
    def latents(self, context: ReconstructionContext, images: Tensor) -> Tensor:
        mean, weights = _mean(context), context.artefacts["encoder"]
        if "matrix" in weights:
            offsets = (images - context.prior.decode(mean)).flatten(1) @ weights["matrix"].T
        else:
            offsets = map_batches(restored(_Encoder(mean.shape[1:]), weights), images, 32)
        return mean + context.artefacts["typical"]["deviation"] * offsets


class GLASSPlus(LatentSearch):
    """GLASS++ (Li et al. 2023), on any prior.

    An inverse network and an encoder, trained once on public images, give each image's latents at a glance. The search
    in the prior's richest space starts there, and is held near there.
    """

    name = "glass++"
    trial = {"steps": 40, "training": 60, "channels": 8}

    noise: float = Field(0.1, ge=0, description="Noise on the latents, in deviations. It fades early on.")
    training: PositiveInt = Steps()
    channels: PositiveInt = Width()
    encoder_training: PositiveInt = Field(
        1000, description="Steps of the encoder's training. A linear prior needs none."
    )

    @property
    def _encoder(self) -> Encoder:
        return Encoder(inverse=Inverse(steps=self.training, width=self.channels), steps=self.encoder_training)

    def needs(self) -> dict[str, Artefact]:
        return {**super().needs(), "inverse": self._encoder.inverse, "encoder": self._encoder}

    def search(self, context: ReconstructionContext, features: Tensor, loss: ImageLoss) -> Tensor:
        guide = self._encoder.inverse.decode(context, features)
        start = self._encoder.latents(context, guide)
        return self.from_latents(context, loss, start, start, guide)

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.sdk import Access, Artefact, InputError, ReconstructionContext, Tensors, resize
from mia_eval_builtin.attacks.decoder import as_map
from mia_eval_builtin.attacks.glass import GLASS
from mia_eval_builtin.attacks.learning import BATCH, Lessons, learn, restored


class _Shadow(nn.Module):
    """Any small network that gives features of the client's shapes."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], size: int) -> None:
        super().__init__()
        # Where each value of a map lies in the flat features, whichever way the client lays them out.
        places = [as_map(torch.arange(torch.Size(shape).numel()).view(1, *shape))[0] for shape in shapes]
        self.places, self.counts = places, [torch.Size(shape).numel() for shape in shapes]
        side, width = max(4, *(one.shape[-1] for one in places)), 32
        self.trunk = nn.Sequential(nn.Conv2d(3, width, 3, 1 + (size >= 2 * side), 1), nn.BatchNorm2d(width), nn.ReLU())
        while (size := size // 2) >= 2 * side:
            self.trunk.extend(
                [nn.Conv2d(width, width := min(256, 2 * width), 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()]
            )
        self.heads = nn.ModuleList(nn.Conv2d(width, len(one), 3, padding=1) for one in places)

    def forward(self, images: Tensor) -> Tensor:
        features, parts = self.trunk(2 * images - 1), []
        for head, places, count in zip(self.heads, self.places, self.counts, strict=True):
            values = F.adaptive_avg_pool2d(head(features), (places.shape[1], places.shape[2])).flatten(1).float()
            parts.append(values.new_zeros(len(images), count).index_copy(1, places.flatten().to(values.device), values))
        return torch.cat(parts, dim=1)


class Shadow(Artefact):
    """A stand-in for the client, trained through the frozen server on labelled public images."""

    steps: int

    def make(self, context: ReconstructionContext) -> Tensors:
        if context.public is None or (context.public.labels >= 0).sum() < 20:
            raise InputError(
                "glass-shadow needs 20 or more public images of the model's own classes.",
                "Give --public one folder a class, named as the private ones are.",
            )
        shadow = _Shadow(context.client.shapes, context.client.size)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            features = shadow(images)
            with torch.autocast(images.device.type, enabled=False):
                return F.nll_loss(context.client.server(features), labels, reduction="none")

        return learn(
            shadow,
            loss,
            context,
            name="Training the shadow client",
            steps=self.steps,
            lessons=Lessons.public(context, BATCH * self.steps, labelled=True),
        )


class QueryFreeGLASS(GLASS):
    """GLASS with no access to the client at all (Li et al. 2023).

    Trains a shadow client through the server's layers, on public images of the model's own classes, and attacks that.
    Equal accuracy does not mean equal features, so the latents are clipped, lest they fit the shadow's errors.
    """

    name = "glass-shadow"
    access = frozenset({Access.SERVER})
    uses_mismatch = False
    trial = {"steps": 60, "training": 60}

    restraint: PositiveFloat | None = Field(1.0, description="Multiplies every regulariser.")
    clusters: int = Field(0, ge=0, le=0, description="Not available, since it takes queries.")
    clip: PositiveFloat | None = Field(1.0, description="Deviations that a latent may stray, in P+ for StyleGAN2.")
    penalty: float = Field(0.3, ge=0, description="Weight of the latents' squared distance from their centre.")
    training: PositiveInt = Field(1000, description="Steps of the shadow client's training, on 32 images each.")

    def prepare(self) -> dict[str, Artefact]:
        return {**self.needs(), "shadow": Shadow(steps=self.training)}

    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        shadow = restored(_Shadow(context.client.shapes, context.client.size), context.artefacts["shadow"])

        def loss(images: Tensor, rows: Tensor) -> Tensor:
            """By what the server makes of both, and by their direction, since the shadow has a scale of its own."""
            own, sent = shadow(resize(images, context.client.size)), features[rows].flatten(1)
            surprise = -(context.client.server(sent).exp() * context.client.server(own)).sum(1)
            return (0.1 * surprise + 1 - F.cosine_similarity(own, sent)) / (self.restraint or 1)

        return self.search(context, features, loss)

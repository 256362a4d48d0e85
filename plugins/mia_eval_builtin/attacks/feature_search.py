"""What the attacks that search for an image with the right features have in common."""

from abc import abstractmethod

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, SerializeAsAny
from torch import Tensor

from mia_eval.sdk import Access, Artefact, ImageLoss, ReconstructionAttack, ReconstructionContext, Tensors, map_batches
from mia_eval_builtin.attacks.decoder import structural_similarity
from mia_eval_builtin.attacks.learning import set_aside

_RESTRAINTS = (0.2, 1.0, 5.0, 25.0)
_IMAGES = 3


def total_variation(images: Tensor) -> Tensor:
    return images.diff(dim=2).square().mean((1, 2, 3)) + images.diff(dim=3).square().mean((1, 2, 3))


class FeatureSearch(ReconstructionAttack):
    access = frozenset({Access.CLIENT_GRADIENTS, Access.CLIENT_QUERIES})

    restraint: PositiveFloat | None = Field(
        None,
        description="Multiplies every regulariser. By default it is chosen on public images, or is 1 without them.",
    )
    clusters: NonNegativeInt = Field(0, description="Noise patterns to learn by clustering, and subtract (Shredder).")

    @abstractmethod
    def search(self, context: ReconstructionContext, features: Tensor, loss: ImageLoss) -> Tensor:
        """One image for each row of `features`, which `loss` compares with."""

    def needs(self) -> dict[str, Artefact]:
        return {}

    def prepare(self) -> dict[str, Artefact]:
        clusters = {"clusters": Clusters(count=self.clusters)} if self.clusters else {}
        return {**self.needs(), **clusters} | ({} if self.restraint else {"restraint": Restraint(attack=self)})

    def run(self, context: ReconstructionContext, features: Tensor) -> Tensor:
        restraint = self.restraint or float(context.artefacts["restraint"]["best"])
        return self.restrained(context, features, features.new_full((len(features),), restraint))

    def restrained(self, context: ReconstructionContext, features: Tensor, restraints: Tensor) -> Tensor:
        if self.clusters:
            found = context.artefacts["clusters"]
            features = features - found["noise"][torch.cdist(features.flatten(1), found["centres"]).argmin(1)]

        def loss(images: Tensor, rows: Tensor) -> Tensor:
            return context.mismatch(context.client.features(images), features[rows]) / restraints[rows]

        return self.search(context, features, loss)


class Restraint(Artefact):
    """Attacks a few public images under each restraint, in one batch, and keeps the one that rebuilds them best."""

    builds_on_earlier = True

    attack: SerializeAsAny[FeatureSearch]

    def make(self, context: ReconstructionContext) -> Tensors:
        if context.public is None or len(context.public) < _IMAGES:
            return {"best": torch.tensor(1.0)}
        truths = set_aside(context, _IMAGES)
        choices, features = truths.new_tensor(_RESTRAINTS), context.client.query(truths)
        rows = torch.arange(_IMAGES, device=truths.device).repeat(len(choices))
        trial = context.for_rows(context.rng.split(len(rows)))
        images = self.attack.restrained(trial, features[rows], choices.repeat_interleave(_IMAGES))
        likeness = structural_similarity(images, truths[rows]).nan_to_num(-1).view(-1, _IMAGES).mean(1)
        return {"best": choices[likeness.argmax()]}


class Clusters(Artefact):
    """A library of noise that the attacker does not know shows as groups among the answers (Li et al. 2023)."""

    count: int

    @torch.no_grad()
    def make(self, context: ReconstructionContext) -> Tensors:
        client, wanted = context.client, 24 * self.count
        if context.public:
            images = context.public.load([at % len(context.public) for at in range(wanted)]).to(context.rng.device)
        else:
            images = context.prior.images(context.prior.sample(context.rng, wanted))
        sent = client.query(images)
        rows, noise = sent.flatten(1), (sent - map_batches(client.features, images, client.batch)).flatten(1)
        centres = rows[:1]
        for _ in range(self.count - 1):  # k-means, from the points that lie furthest apart
            centres = torch.cat([centres, rows[None, torch.cdist(rows, centres).amin(1).argmax()]])
        for _ in range(5):
            members = torch.eye(self.count).to(rows)[torch.cdist(rows, centres).argmin(1)].T
            shares = members / members.sum(1, keepdim=True).clamp_min(1)
            centres = shares @ rows
        return {"centres": centres, "noise": (shares @ noise).unflatten(1, sent.shape[1:])}

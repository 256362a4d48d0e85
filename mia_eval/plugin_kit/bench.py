"""The tiny world that the conformance suite tries plugins in: smooth 16-pixel images, and a linear model of them."""

import io
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.contracts.attacks import (
    Attack,
    InversionAttack,
    InversionContext,
    PublicImages,
    ReconstructionAttack,
    ReconstructionContext,
)
from mia_eval.contracts.defenses import Defense, SplitDefense
from mia_eval.contracts.framing import FramedPrior
from mia_eval.contracts.priors import Prior, PriorPlugin
from mia_eval.data.pixels import resize, to_bytes
from mia_eval.data.sets import ImageSet, Photo
from mia_eval.engine.work import feature_error
from mia_eval.search.streams import Streams
from mia_eval.support.host import Host, Weights
from mia_eval.support.tensors import Tensors, tensors_sha256
from mia_eval.target.access import Client, ClientView, Target, TargetView
from mia_eval.target.classifier import Classifier, Preprocessing
from mia_eval.target.cuts import cut_at
from mia_eval.training.guarding import as_deployed
from mia_eval.training.loop import Examples, Recipe, fit

_HOST = Host(torch.device("cpu"), offline=True)
_SIZE, _GRID, _CLASSES = 16, 3, 4
_NO_WEIGHTS = Weights("the conformance suite", "none", "")


class _Blobs(Prior):
    weights, noise_size, step_size, is_linear = _NO_WEIGHTS, 3 * _GRID**2, 0.05, True

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Buffer(torch.tensor(0.15))

    def decode(self, latents: Tensor) -> Tensor:
        return 0.5 + self.gain * resize(latents.view(-1, 3, _GRID, _GRID), _SIZE)


def images(count: int, size: int = _SIZE) -> Tensor:
    return resize(_Blobs().decode(Streams.keyed(range(count)).normal(_Blobs.noise_size)), size).clamp(0, 1)


def prior_of(plugin: PriorPlugin) -> Prior:
    return plugin.ready(_HOST)


def _planted() -> Classifier:
    """Each class is one of the images, behind a first layer that loses nothing."""
    network = nn.Sequential(
        OrderedDict(stem=nn.Conv2d(3, 3, 1), flatten=nn.Flatten(), head=nn.Linear(3 * _SIZE**2, _CLASSES))
    )
    centres = F.normalize((images(_CLASSES) - 0.5).flatten(1))
    weights = {"stem.weight": torch.eye(3)[..., None, None], "head.weight": centres}
    network.load_state_dict(weights | {"stem.bias": torch.zeros(3), "head.bias": torch.zeros(_CLASSES)})
    return Classifier(network.eval().requires_grad_(False), Preprocessing(_SIZE, (0.5,) * 3, (0.5,) * 3))


@cache
def _public() -> PublicImages:
    """Each is a third of the way from one class's image to another image."""
    labels, photos = torch.arange(96) % _CLASSES, []
    for label, image in zip(labels.tolist(), images(_CLASSES)[labels].lerp(images(200)[-96:], 0.35), strict=True):
        Image.fromarray(to_bytes(image).permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "PNG")
        photos.append(Photo("", str(label), partial(bytes, file.getvalue())))
    return PublicImages(ImageSet("", photos), _planted().preprocessing, list(map(str, range(_CLASSES))))


class Bench:
    """Runs an attack as the engine would. `results` holds what each run returned."""

    def __init__(self, attack: Attack) -> None:
        self.attack, self.model, self.prior = attack, _planted(), FramedPrior(_Blobs(), _SIZE, _HOST.device)
        self.results: list[Tensor] = []
        self._artefacts: dict[str, Tensors] | None = None
        self._before = self._fingerprint()

    def invert(self, classes: list[int]) -> Tensor:
        assert isinstance(self.attack, InversionAttack)
        target = Target.prepare(self.model, images(8), bfloat16=False)

        def context(rows: list[int], **shared: Any) -> InversionContext:
            return InversionContext(target=TargetView(target, self.attack.access), classes=torch.tensor(rows), **shared)

        self.results.append(self.attack.run(self._ready(context, classes)).images.detach())
        return self.results[-1]

    def reconstruct(self, rows: list[int]) -> Tensor:
        assert isinstance(self.attack, ReconstructionAttack)
        client = Client.prepare(cut_at(self.model, "stem", images(2)), images(8), bfloat16=False)

        def context(_: list[int], **shared: Any) -> ReconstructionContext:
            return ReconstructionContext(
                client=ClientView(client, self.attack.access), mismatch=feature_error, **shared
            )

        self.results.append(self.attack.run(self._ready(context, rows), client.send(images(3)[rows])).detach())
        return self.results[-1]

    def _ready(self, context: Callable[..., Any], rows: list[int]) -> Any:
        def made(rows: list[int], artefacts: Mapping[str, Tensors], rng: Streams) -> Any:
            return context(rows, prior=self.prior, public=_public(), artefacts=artefacts, rng=rng)

        if self._artefacts is None:
            self._artefacts = {}
            for name, recipe in self.attack.prepare().items():
                self._artefacts[name] = recipe.make(made(rows, self._artefacts, Streams.keyed([name])))
        return made(rows, self._artefacts, Streams.keyed(("run", row) for row in rows))

    def untouched(self) -> bool:
        return self._fingerprint() == self._before

    def own_class_leads(self, results: Tensor) -> bool:
        logits = self.model(results)[:, : len(results)]
        return bool(logits.diagonal().mean() > logits.mean() + 0.1)

    def beats_the_floor(self, results: Tensor) -> bool:
        return bool((resize(results, _SIZE) - images(3)).square().mean() < 0.9 * (images(3) - 0.5).square().mean())

    def _fingerprint(self) -> str:
        return tensors_sha256(self.model.network.state_dict() | self.prior.source.state_dict())


class JudgeStand:
    host = _HOST

    def second_model(self, weights: str | None, arch: str, epochs: int) -> tuple[Classifier, Weights]:
        return _planted().at("head"), _NO_WEIGHTS


def trained_under(defense: Defense) -> tuple[Defense, float]:
    """The defense as training leaves it, and the accuracy with it at work."""
    model, labels = _planted(), torch.arange(_CLASSES).repeat(16)
    if isinstance(defense, SplitDefense):
        defense = defense.model_copy(update={"split": "stem"})
    if not getattr(defense, "fine_tunes", False):
        model.network.get_parameter("head.weight").zero_()
    examples = images(_CLASSES)[labels] + 0.02 * torch.randn(len(labels), 3, _SIZE, _SIZE)
    recipe = Recipe(epochs=20, batch=16, learning_rate=0.01, augment=False)
    fit(model, Examples(to_bytes(examples), labels), recipe, _HOST, defense=defense)
    deployed = as_deployed(model, "stem", defense, Streams.keyed([0])) if isinstance(defense, SplitDefense) else model
    return defense, float((deployed(examples).argmax(1) == labels).float().mean())

"""Models other than the audited one that learn the private classes: the positive control, and a judge's."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import torch

from mia_eval.contracts.registry import source_sha256
from mia_eval.data.sets import ImageSet, Photo
from mia_eval.engine.images import Data
from mia_eval.engine.judging import evenly
from mia_eval.engine.store import RunStore
from mia_eval.engine.subject import Subject, open_subject
from mia_eval.networks.opening import Model
from mia_eval.profile.schema import ModelOptions, Profile
from mia_eval.support.errors import InputError, Unavailable
from mia_eval.support.files import digest
from mia_eval.support.host import Host, Weights
from mia_eval.support.tensors import Tensors, tensors_sha256
from mia_eval.target.classifier import Classifier
from mia_eval.target.unmasking import unmask
from mia_eval.training.job import examples_of, new_classifier
from mia_eval.training.loop import Recipe, fit

TRAINING_THE_CONTROL = "Training the positive control"
_PHOTOS_A_CLASS = 64
_FEWEST_STEPS = 300


def open_peer(model: Model, subject: Subject, profile: Profile, data: Data, host: Host, *, trust: bool) -> Subject:
    """Open another model of the same classes. What the user stated of the audited model does not apply to it."""
    options = ModelOptions(outputs="embeddings" if subject.info.outputs == "embeddings" else None)
    peer = open_subject(model, profile.model_copy(update={"model": options}), data, host, trust=trust)
    if set(peer.class_names) != set(subject.class_names):
        raise InputError(f"{peer.info.name} has other classes than {subject.info.name}.", "Give a model of the same.")
    return peer


def train_control(
    subject: Subject, head: str | None, images: ImageSet, classes: Sequence[int], store: RunStore, minutes: float
) -> Subject:
    """The audited architecture from a fresh start, trained with no defense on the sampled classes."""
    network = deepcopy(subject.classifier.network)
    with torch.random.fork_rng():
        torch.manual_seed(store.seed)
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):  # as torchvision starts its networks
                module.reset_parameters()
                torch.nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
                reset()
    classifier = replace(subject.classifier, network=network, detour=None)
    photos = _photos(images, [subject.class_names[index] for index in classes])
    recipe = Recipe(seed=store.seed, epochs=max(40, _FEWEST_STEPS // max(1, round(len(photos) / 64))))
    sha256 = _trained(classifier.at(head), subject, photos, recipe, store, TRAINING_THE_CONTROL, minutes * 60)
    info = subject.info.model_copy(update={"name": "the control", "sha256": sha256})
    return replace(subject, classifier=classifier, info=info, defense=None, key=digest(subject.key, sha256))


@dataclass(frozen=True)
class JudgeServices:
    """The `JudgeContext` that judges get."""

    host: Host
    subject: Subject
    profile: Profile
    data: Data
    store: RunStore

    def second_model(self, weights: str | None, arch: str, epochs: int) -> tuple[Classifier, Weights]:
        subject, truth = self.subject, self.data.truth
        if truth is None:
            raise Unavailable("An evaluation model needs the private images.", "Give them with --private.")
        if weights:
            peer = open_peer(weights, subject, self.profile, self.data, self.host, trust=False)
            if tensors_sha256(peer.classifier.network.state_dict()) == tensors_sha256(
                subject.classifier.network.state_dict()
            ):
                raise InputError(f"{weights} is the audited model itself.", "A model cannot judge attacks on itself.")
            if list(peer.class_names) != list(subject.class_names):
                raise InputError(
                    f"{weights} orders its classes differently.", "Give a model with the same class order."
                )
            classifier, source = peer.classifier, Weights(peer.info.name, "the owner's own", peer.info.sha256)
        else:
            if arch == subject.info.arch:
                raise InputError(
                    f"The evaluation model would be a {arch}, like the audited one.", "Set its option `arch`."
                )
            seed = self.store.seed + 1
            preprocessing = replace(subject.classifier.preprocessing, channels="rgb")
            classifier = new_classifier(arch, subject.info.classes, preprocessing, seed)
            recipe = Recipe(epochs=epochs, seed=seed)
            sha256 = _trained(
                classifier, subject, _photos(truth, list(truth.classes)), recipe, self.store, "Training the judge"
            )
            source = Weights(f"{arch}, trained for this audit", "the owner's own", sha256)
        probe = torch.rand(8, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(self.host.device)
        head = unmask(classifier, probe).classifier
        if head.tap is None:
            raise InputError("The evaluation model has no linear last layer.", "Use another architecture.")
        return head, source


def _photos(images: ImageSet, names: Sequence[str]) -> list[Photo]:
    return [replace(photo, label=name) for name in names for photo in evenly(images.classes[name], _PHOTOS_A_CLASS)]


def _trained(
    classifier: Classifier,
    subject: Subject,
    photos: Sequence[Photo],
    recipe: Recipe,
    store: RunStore,
    name: str,
    seconds: float = 1e9,
) -> str:
    """Train in place, or load the stored result. Returns the weights' hash."""
    network = classifier.network

    def work() -> Tensors:
        examples = examples_of(photos, subject.class_names, classifier.preprocessing)
        fit(classifier, examples, recipe, store.host, seconds=seconds, name=name)
        return network.state_dict()

    start = (repr(network), tensors_sha256(network.state_dict()), vars(classifier.preprocessing), classifier.tap)
    lessons = (ImageSet("", photos).sha256, list(subject.class_names), recipe.model_dump(), seconds, source_sha256())
    weights, state = store.unit((name, start, lessons), work).tensors, network.state_dict()
    state.update(weights)
    network.load_state_dict(state)
    network.to(store.host.device).eval().requires_grad_(False)
    return tensors_sha256(weights)

"""`mia-eval train`: from a folder of images to a model file that describes itself."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import nn

from mia_eval.contracts.defenses import Defense, SplitDefense
from mia_eval.contracts.registry import create, source_sha256
from mia_eval.data.sets import ImageSet, Photo, load_photos
from mia_eval.networks.catalogue import build, last_layer
from mia_eval.networks.checkpoint import ModelCard, read_checkpoint, save_checkpoint
from mia_eval.networks.matching import candidates
from mia_eval.profile.overrides import Overrides, apply_overrides, parse_overrides
from mia_eval.profile.schema import Choice, ListOptions, Mean, ModelOptions, Size, Std
from mia_eval.search.streams import Streams
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import StrPath, existing_file, new_file
from mia_eval.support.host import Host
from mia_eval.support.resume import resumable
from mia_eval.support.tensors import tensors_sha256
from mia_eval.target.classifier import Classifier, Preprocessing
from mia_eval.target.detection import Quiz, takes
from mia_eval.training.guarding import as_deployed, placed
from mia_eval.training.loop import Examples, Recipe, fit


class Job(Recipe):
    arch: str
    size: Size
    mean: Mean = (0.5, 0.5, 0.5)
    std: Std = (0.5, 0.5, 0.5)
    init: str | None = None
    defense: Choice | None = None
    data: ListOptions = ListOptions()


def train(
    data: StrPath,
    out: StrPath,
    *,
    arch: str = "resnet18",
    size: int | str | tuple[int, int] = 64,
    defense: str | Mapping[str, object] | None = None,
    holdout: StrPath | None = None,
    public: StrPath | None = None,
    set: Overrides = (),
    seed: int = 0,
    device: str | None = None,
) -> ModelCard:
    """Train a torchvision or timm classifier, and save it with its preprocessing and class names."""
    given = {"arch": arch, "size": size, "defense": defense, "seed": seed}
    job = Job.parse(apply_overrides(given, parse_overrides(set)), "train")
    plugin = create(Defense, job.defense, "defense") if job.defense else None
    if plugin and not plugin.overrides("loss", "training_step"):
        raise InputError(f"The defense '{plugin.name}' does not change training.", "Name it in the audit's profile.")
    opened = partial(ImageSet.open, images=job.data.images, column=job.data.label)
    host, images = Host.choose(device), opened(data, labelled=True)
    unseen = opened(holdout, labelled=True) if holdout else None
    strangers = opened(public, labelled=False) if public else None
    names = sorted(images.classes)
    if images.tags:
        raise InputError(f"{data} gives an image several labels.", "Choose one column: --set data.label=NAME")
    if len(names) < 2:
        raise InputError(f"{data} has one class folder.", "A classifier needs two or more.")
    if unseen and (extra := [name for name in unseen.classes if name not in images.classes]):
        raise InputError(
            f"{holdout} has classes that {data} lacks: {some(extra)}.", "Give other images of the same classes."
        )
    path = new_file(out)

    classifier = new_classifier(job.arch, len(names), Preprocessing(job.size, job.mean, job.std), job.seed)
    if job.init:
        _start_from(classifier.network, job.init, job.arch)
    split = None
    if isinstance(plugin, SplitDefense):
        plugin = placed(plugin, classifier)
        split = plugin.split
    train_with = partial(
        fit, classifier, examples_of(images.photos, names, classifier.preprocessing), host=host, public=strangers
    )
    with resumable(path) as resume:
        start = (tensors_sha256(classifier.network.state_dict()), images.sha256, strangers and strangers.sha256)
        part = partial(resume.part, job.model_dump(mode="json"), start, host.device.type, source_sha256(plugin))
        recipe: Recipe = job
        if isinstance(plugin, SplitDefense) and plugin.fine_tunes and not job.init:
            train_with(job, resume=part("first"))
            recipe = job.model_copy(update={"epochs": -(-job.epochs // 4), "learning_rate": job.learning_rate / 5})
        train_with(recipe, defense=plugin, resume=part(), name=f"Training with {plugin.name}" if plugin else "Training")

        deployed = (
            as_deployed(classifier, split, plugin, Streams.keyed([job.seed], host.device))
            if plugin and split
            else classifier
        )
        card = ModelCard(
            **job.model_dump(include={"arch", "size", "mean", "std"}),
            class_names=names,
            defense=plugin.spec() if plugin else None,
            split=split,
            recipe=job.model_dump(mode="json", include={*Recipe.model_fields}),
            accuracy=Quiz(unseen, [names], host.device).measure(deployed).accuracy if unseen else None,
        )
        save_checkpoint(path, classifier.network, card, plugin.learnt if isinstance(plugin, SplitDefense) else None)
    return card


def new_classifier(arch: str, classes: int, preprocessing: Preprocessing, seed: int) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = build(arch, classes, preprocessing.size).eval()
    if not takes(Classifier(network, preprocessing), torch.device("cpu")):
        raise InputError(f"{arch} cannot take images of {preprocessing.size} pixels.", "Try --size 224.")
    return Classifier(network, preprocessing)


def examples_of(photos: Sequence[Photo], names: Sequence[str], preprocessing: Preprocessing) -> Examples:
    index = {name: position for position, name in enumerate(names)}
    labels = torch.tensor([index[photo.label] for photo in photos])
    return Examples(load_photos(photos, preprocessing.side, preprocessing.crop), labels)


def _start_from(network: nn.Module, file: str, arch: str) -> None:
    """Take the weights of another model of this architecture, and its head too if that has as many classes."""
    weights = read_checkpoint(existing_file(file, "the weights to start from")).contents
    weights = weights if isinstance(weights, dict) else weights.state_dict()
    start = candidates(weights, file, ModelOptions(arch=arch, activation="relu"))[0].network.state_dict()
    state, head = network.state_dict(), f"{last_layer(network)}."
    if odd := [
        name
        for name in state
        if not name.startswith(head) and start.get(name, torch.empty(0)).shape != state[name].shape
    ]:
        raise InputError(f"{file} differs from {arch} in {some(odd)}.", "Give weights made for this size, in colour.")
    state.update({name: start[name] for name in state if name in start and start[name].shape == state[name].shape})
    network.load_state_dict(state)

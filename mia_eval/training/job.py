"""`mia-eval train`: from a folder of images to a model file that describes itself."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from mia_eval.contracts.defenses import Defense, SplitDefense
from mia_eval.contracts.registry import create, source_sha256
from mia_eval.data.sets import ImageSet, Photo, load_photos
from mia_eval.networks.catalogue import build
from mia_eval.networks.checkpoint import ModelCard, save_checkpoint
from mia_eval.networks.pretrained import start_from
from mia_eval.profile.overrides import Overrides, apply_overrides, parse_overrides
from mia_eval.profile.schema import Choice, ListOptions, Mean, Size, Std
from mia_eval.search.streams import Streams
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import StrPath, new_file
from mia_eval.support.heap import holding_memory
from mia_eval.support.host import Host
from mia_eval.support.resume import resumable
from mia_eval.support.tensors import tensors_sha256
from mia_eval.target.classifier import Classifier, Preprocessing
from mia_eval.target.detection import Quiz, takes
from mia_eval.training.guarding import as_deployed, placed
from mia_eval.training.loop import Examples, Recipe, fit
from mia_eval.training.serving import answers, served_accuracy, stored_calibration


class Job(Recipe):
    arch: str
    size: Size
    mean: Mean = (0.5, 0.5, 0.5)
    std: Std = (0.5, 0.5, 0.5)
    init: str | None = None
    defense: Choice | None = None
    data: ListOptions = ListOptions()

    def plugin(self) -> Defense | None:
        plugin = create(Defense, self.defense, "defense") if self.defense else None
        if plugin and not plugin.overrides("loss", "training_step", "outputs"):
            raise InputError(
                f"The defense '{plugin.name}' does not change training.", "Name it in the audit's profile."
            )
        if plugin and plugin.needs_public_start and not self.init:
            raise InputError(
                f"The defense '{plugin.name}' starts from a model that was trained on public data.",
                "Name one of this architecture in `init`, such as: --set init=timm/resnet18.tv_in1k",
            )
        return plugin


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
    job.plugin()
    opened = partial(ImageSet.open, images=job.data.images, column=job.data.label)
    host, images = Host.choose(device), opened(data, labelled=True)
    unseen = opened(holdout, labelled=True) if holdout else None
    return run_job(job, images, unseen, opened(public, labelled=False) if public else None, out, host)


def fresh_start(job: Job, classes: int, host: Host) -> tuple[Classifier, Defense | None, str | None]:
    """The model before training, its defense in place, and the hash of any weights that it starts from."""
    classifier, plugin = (
        new_classifier(job.arch, classes, Preprocessing(job.size, job.mean, job.std), job.seed),
        job.plugin(),
    )
    init = start_from(classifier.network, job.init, job.arch, host) if job.init else None
    return classifier, placed(plugin, classifier) if isinstance(plugin, SplitDefense) else plugin, init


@holding_memory()
def run_job(
    job: Job, images: ImageSet, unseen: ImageSet | None, strangers: ImageSet | None, out: StrPath, host: Host
) -> ModelCard:
    names = sorted(images.classes)
    if images.tags:
        raise InputError(f"{images.name} gives an image several labels.", "Choose one column: --set data.label=NAME")
    if len(names) < 2:
        raise InputError(f"{images.name} has one class folder.", "A classifier needs two or more.")
    if unseen and (extra := [name for name in unseen.classes if name not in images.classes]):
        raise InputError(
            f"{unseen.name} has classes that {images.name} lacks: {some(extra)}.",
            "Give other images of the same classes.",
        )
    path = new_file(out)

    classifier, plugin, init = fresh_start(job, len(names), host)
    split = plugin.split if isinstance(plugin, SplitDefense) else None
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
        accuracy = Quiz(unseen, [names], host.device).measure(deployed).accuracy if unseen else None
        learnt = plugin.learnt if isinstance(plugin, SplitDefense) else None
        guard = None if learnt is None else learnt.state_dict()
        if plugin and not split and plugin.overrides("outputs"):
            plugin = plugin.calibrated(answers(classifier, images, names, host.device))
            guard = stored_calibration(plugin)
            accuracy = served_accuracy(classifier, plugin, unseen, names, host.device) if unseen else None
        card = ModelCard(
            **job.model_dump(include={"arch", "size", "mean", "std"}),
            class_names=names,
            defense=plugin.spec() if plugin else None,
            split=split,
            recipe=job.model_dump(mode="json", include={*Recipe.model_fields}) | ({"init": init} if init else {}),
            accuracy=accuracy,
        )
        save_checkpoint(path, classifier.network, card, guard)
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

"""The model under audit, with its preprocessing and classes worked out."""

import io
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import torch
from PIL import Image
from torch import nn

from mia_eval.data.sets import ImageSet, tidy_name
from mia_eval.profile.loading import DEFAULT_PROFILE, ProfileSource
from mia_eval.profile.overrides import Overrides
from mia_eval.profile.schema import ModelOptions, Profile
from mia_eval.report.findings import ModelInfo
from mia_eval.support.console import printable
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import StrPath, digest, existing_file, file_sha256
from mia_eval.support.host import Host
from mia_eval.support.tensors import tensors_sha256
from mia_eval.target.architectures import fixed_size, load_network
from mia_eval.target.checkpoint import Checkpoint, ModelCard, read_checkpoint
from mia_eval.target.classifier import Channels, Classifier, Preprocessing
from mia_eval.target.detection import SIZES, Trial, class_orders, detect, measure, takes, usual_candidates
from mia_eval.target.layers import Layer, auto_splits, run_layers

Model = StrPath | nn.Module


@dataclass(frozen=True)
class Data:
    private: ImageSet | None = None
    holdout: ImageSet | None = None
    public: ImageSet | None = None

    @classmethod
    def open(cls, private: StrPath | None, holdout: StrPath | None, public: StrPath | None = None) -> "Data":
        data = cls(
            ImageSet.open(private, labelled=True) if private is not None else None,
            ImageSet.open(holdout, labelled=True) if holdout is not None else None,
            ImageSet.open(public, labelled=False) if public is not None else None,
        )
        if data.private and data.holdout and (extra := data.holdout.classes.keys() - data.private.classes.keys()):
            raise InputError(
                f"{holdout} has classes that {private} lacks: {some(sorted(extra))}.",
                "--holdout takes other images of the same classes. Images of other people go in --public.",
            )
        return data

    @property
    def truth(self) -> ImageSet | None:
        """The images that say what each class looks like."""
        return self.private or self.holdout


@dataclass(frozen=True)
class Subject:
    """`classifier` is a float32 copy that nothing changes. `key` identifies its behaviour, for the run store."""

    classifier: Classifier
    info: ModelInfo
    class_names: Sequence[str]
    layers: Sequence[Layer]
    trial: Trial | None  # on the images that the preprocessing was chosen by
    key: str


def inspect(
    model: Model,
    *,
    profile: StrPath = DEFAULT_PROFILE,
    private: StrPath | None = None,
    holdout: StrPath | None = None,
    set: Overrides = (),
    device: str | None = None,
    trust_model: bool = False,
) -> ModelInfo:
    """What an audit would take this model to be: its architecture, preprocessing, accuracy and split points."""
    options = ProfileSource.read(profile, set).resolve()
    return open_subject(model, options, Data.open(private, holdout), Host.choose(device), trust=trust_model).info


def open_subject(model: Model, profile: Profile, data: Data, host: Host, *, trust: bool = False) -> Subject:
    with torch.random.fork_rng():  # a model may draw random numbers, and they are not the caller's to lose
        torch.manual_seed(0)
        return _open(model, profile, data, host, trust)


def _open(model: Model, profile: Profile, data: Data, host: Host, trust: bool) -> Subject:
    name, sha256, arch, network, checkpoint = _load(model, profile.model, trust)
    card = checkpoint.card
    network = network.float().to(host.device).eval().requires_grad_(False)
    stated = {key: value for key in ("size", "mean", "std") if (value := getattr(profile.model, key))}
    stored = {"size": card.size, "mean": card.mean, "std": card.std} if card else {}
    options = profile.model.model_copy(update={"size": fixed_size(network)} | stored | stated)
    settled = bool(options.size and options.mean and options.std)

    classifier = Classifier(network, _first_that_runs(network, options, name, host))
    channels = classifier.preprocessing.channels
    probe = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(host.device)
    with torch.no_grad():
        outputs = classifier(probe)
    if outputs.dim() != 2 or outputs.shape[1] < 2:
        raise InputError(
            f"{name} gives outputs of shape {tuple(outputs.shape[1:])} an image.",
            "An audit needs a classifier with one output for each of two or more classes.",
        )
    orders = _class_orders(name, outputs.shape[1], profile.data.class_names, card, data)

    names, trial, shown = orders[0], None, None
    if data.truth:
        candidates = [classifier.preprocessing] if settled else candidates_for(options, data.truth, channels)
        if found := detect(
            network, candidates, orders, data.truth, host.device, try_bgr=not (settled or options.channels)
        ):
            classifier, names = replace(classifier, preprocessing=found.preprocessing), found.class_names
        trial = measure(classifier, names, data.truth, host.device)
        if not settled and not trial.beats_chance:
            raise InputError(
                f"{name} is no better than chance on {data.truth.name} with any usual preprocessing "
                f"(at best {trial.accuracy:.0%}), so an attack on it would prove nothing.",
                "Check that these are its classes, and give their order with --set data.class_names=classes.txt.",
                "Or state the preprocessing: --set model.size=224 --set model.mean=0.5 --set model.std=0.5",
            )
        shown = measure(classifier, names, data.holdout, host.device) if data.holdout and data.private else trial

    layers = run_layers(classifier, probe)
    source: Literal["measured", "stated", "stored", "assumed"]
    source = ("stated" if stated else "stored") if settled else "measured" if data.truth else "assumed"
    info = ModelInfo(
        name=printable(name),
        sha256=sha256,
        part=checkpoint.part and printable(checkpoint.part),
        arch=arch,
        classes=len(names),
        **vars(classifier.preprocessing),
        preprocessing=source,
        class_order=_order_source(profile, card, data, names),
        accuracy=shown.accuracy if shown else None,
        accuracy_on=("holdout" if data.holdout else "private") if shown else None,
        defense=card.defense["name"] if card and card.defense else None,
        splits=auto_splits(layers),
    )
    # A module's code is not in its weights, so its structure and its answers to a probe stand in for that.
    key = digest(
        sha256, checkpoint.part, repr(network), tensors_sha256({"probe": outputs}), vars(classifier.preprocessing)
    )
    return Subject(classifier, info, names, layers, trial, key)


def _load(model: Model, options: ModelOptions, trust: bool) -> tuple[str, str, str, nn.Module, Checkpoint]:
    if isinstance(model, nn.Module):
        name, sha256, checkpoint = type(model).__name__, tensors_sha256(model.state_dict()), Checkpoint(deepcopy(model))
    else:
        path = existing_file(model, "the model's weights, such as model.pt")
        checkpoint = read_checkpoint(path, trust=trust, key=options.key)
        name, sha256 = path.name, file_sha256(path)
    network = checkpoint.contents
    if isinstance(network, dict):
        arch = options.arch or (checkpoint.card.arch if checkpoint.card else None)
        return name, sha256, *load_network(network, name, arch), checkpoint
    while isinstance(network, nn.DataParallel) or hasattr(network, "_orig_mod"):
        network = network.get_submodule("module" if isinstance(network, nn.DataParallel) else "_orig_mod")
    if isinstance(network, torch.jit.ScriptModule):
        raise InputError(f"{name} is a TorchScript program, whose layers cannot be reached.", "Give the eager module.")
    return name, sha256, type(network).__name__, network, checkpoint


def _first_that_runs(network: nn.Module, options: ModelOptions, name: str, host: Host) -> Preprocessing:
    assumed = options.assume
    orders: list[Channels] = [options.channels] if options.channels else ["rgb", "grey"]
    for channels, size in product(orders, [options.size] if options.size else [assumed.size, 224, *SIZES]):
        preprocessing = Preprocessing(
            size, options.mean or assumed.mean, options.std or assumed.std, options.crop, channels
        )
        if takes(network, preprocessing, host.device):
            return preprocessing
    sizes = f"{options.size} pixels" if options.size else "any usual size"
    raise InputError(f"{name} does not run on square images of {sizes}.", "State its size with --set model.size=N.")


def candidates_for(options: ModelOptions, images: ImageSet, channels: Channels) -> list[Preprocessing]:
    """The usual preprocessings that agree with what is known."""
    first = images.photos[0]
    first.load(8)  # names the file if it is unreadable
    width, height = Image.open(io.BytesIO(first.read())).size
    own = [width] if width == height and SIZES[0] <= width <= 512 else []
    crops = [options.crop] if options.crop or width == height else [None, 1.0]
    return usual_candidates(
        [options.size] if options.size else sorted({*SIZES, *own}), options.mean, options.std, crops, channels
    )


def _class_orders(
    name: str, outputs: int, listed: str | list[str] | None, card: ModelCard | None, data: Data
) -> Sequence[Sequence[str]]:
    truth = data.truth
    if listed is None and data.private and len(data.private.classes) != outputs:
        raise _mismatch(name, outputs, data.private)
    if listed is None and card is None:
        if truth and len(truth.classes) != outputs:
            raise _mismatch(name, outputs, truth)
        return class_orders(truth.classes) if truth else [[str(index) for index in range(outputs)]]

    source = name if listed is None else "data.class_names"
    given = (
        _read_names(listed) if isinstance(listed, str) else listed if listed is not None else card and card.class_names
    )
    names = [tidy_name(one) for one in given or []]
    if len(names) != outputs:
        raise InputError(
            f"{name} has {outputs} outputs, but {source} has {len(names)} names.", "Give one name an output."
        )
    if repeated := [one for one, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} repeats {some(repeated)}.", "Give each output a name of its own.")
    if truth and (unknown := sorted(truth.classes.keys() - set(names))):
        raise InputError(
            f"{truth.name} has class folders that {source} does not name: {some(unknown)}.",
            "Rename them, or list the folders in the outputs' order: --set data.class_names=classes.txt",
        )
    return [names]


def _mismatch(name: str, outputs: int, images: ImageSet) -> InputError:
    return InputError(
        f"{name} has {outputs} outputs, but {images.name} has {len(images.classes)} class folders with images.",
        "Each output needs one folder, in the order used in training.",
        "To map them yourself: --set data.class_names=classes.txt",
    )


def _read_names(file: str) -> list[str]:
    path = existing_file(file, "a text file with one class name a line")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    return [line.strip() for line in lines if line.strip()]


def _order_source(profile: Profile, card: ModelCard | None, data: Data, names: Sequence[str]) -> str | None:
    if profile.data.class_names is not None:
        return "stated"
    if card or not data.truth:
        return "stored" if card else None
    return "sorted by name" if list(names) == sorted(names) else "sorted by number or without case, as measured"

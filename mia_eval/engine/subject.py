"""The model under audit, with its architecture, preprocessing and classes worked out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from mia_eval.contracts.defenses import Defense, SplitDefense
from mia_eval.data.sets import ImageSet
from mia_eval.engine.class_names import possible_orders
from mia_eval.engine.images import Data
from mia_eval.engine.readings import flags, is_the_usual, most_accurate, readings_of
from mia_eval.networks.checkpoint import ModelCard
from mia_eval.networks.opening import Model, Opened, open_model
from mia_eval.networks.programs import Program
from mia_eval.profile.loading import DEFAULT_PROFILE, ProfileSource
from mia_eval.profile.overrides import Overrides
from mia_eval.profile.schema import Outputs, Profile
from mia_eval.report.findings import ModelInfo
from mia_eval.support.console import printable
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import StrPath, digest
from mia_eval.support.host import Host
from mia_eval.support.tensors import tensors_sha256
from mia_eval.target.classifier import Classifier, Detour
from mia_eval.target.detection import Quiz, Trial
from mia_eval.target.layers import Layer, auto_splits, run_layers
from mia_eval.training.guarding import stored_defense
from mia_eval.training.serving import stored_output_defense


@dataclass(frozen=True)
class Subject:
    """`classifier` is a float32 copy that nothing changes. `key` identifies its behaviour, for the run store."""

    classifier: Classifier
    info: ModelInfo
    class_names: Sequence[str]
    layers: Sequence[Layer]
    trial: Trial | None  # on the images that the preprocessing was chosen by
    key: str
    settings: Mapping[str, str]  # the keys under `model` that select this reading of the weights
    card: ModelCard | None
    defense: SplitDefense | None = None  # as stored with the model. `classifier` has its typical effect
    output_defense: Defense | None = None  # likewise, on what is served

    @property
    def side(self) -> int:
        """Attacks and judges work on squares of this side. An oblong model's wrapper restores the shape."""
        return self.classifier.preprocessing.side

    @property
    def is_compiled(self) -> bool:
        return isinstance(self.classifier.network, Program)


def inspect(
    model: Model,
    *,
    profile: StrPath = DEFAULT_PROFILE,
    private: StrPath | None = None,
    holdout: StrPath | None = None,
    set: Overrides = (),
    device: str | None = None,
    trust_model: bool = False,
    offline: bool = False,
) -> ModelInfo:
    """What an audit would take this model to be: its architecture, preprocessing, accuracy and split points."""
    options = ProfileSource.read(profile, set).for_audit(trust=trust_model)
    data, host = Data.open(options.data, private, holdout), Host.choose(device, offline=offline)
    return open_subject(model, options, data, host, trust=trust_model).info


def open_subject(model: Model, profile: Profile, data: Data, host: Host, *, trust: bool = False) -> Subject:
    with torch.random.fork_rng():  # a model may draw random numbers, and they are not the caller's to lose
        torch.manual_seed(0)
        return _open(open_model(model, profile.model, host, trust=trust), profile, data, host)


def _open(opened: Opened, profile: Profile, data: Data, host: Host) -> Subject:
    probe = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(host.device)
    readings = readings_of(opened, profile.model, data.truth, probe)
    defense = None
    if (card := opened.card) and card.split:
        defense = stored_defense(card, opened.guard, readings[0].classifier, probe, opened.name)
        readings = [
            replace(readings[0], classifier=replace(readings[0].classifier, detour=Detour(card.split, defense.typical)))
        ]
    reading, trial, shown = readings[0], None, None
    classifier, kind = reading.classifier, reading.classifier.outputs
    orders = {}
    if kind not in ("embeddings", "features"):
        orders = possible_orders(
            opened, reading.answers.shape[1], profile.data.class_names, data, binary=kind == "binary"
        )
    names: Sequence[str] = next(iter(orders), ())

    if data.truth and kind != "features":
        quiz = Quiz(_for_quiz(data, kind), list(orders), host.device)
        reading, found = most_accurate(readings, quiz)
        classifier, names = found.classifier, found.class_names
        quiz = Quiz(quiz.images, [names] if orders else [], host.device)
        trial = shown = quiz.measure(classifier)
        if not reading.settled and not trial.beats_chance:
            raise InputError(
                f"{opened.name} is no better than chance on {data.truth.name} with any usual preprocessing "
                f"(at best {trial.accuracy:.0%}), so an attack on it would prove nothing.",
                "Check that these are its classes, and give their order with --set data.class_names=classes.txt.",
                "Or state the preprocessing: --set model.size=224 --set model.mean=0.5 --set model.std=0.5",
            )
        if data.holdout and data.private and orders:
            shown = Quiz(data.holdout, [names], host.device).measure(classifier)
    elif len(readings) > 1 and not is_the_usual(readings):
        raise InputError(
            f"{opened.name} fits several networks: {some((one.candidate for one in readings), 6, '; ')}.",
            "Give --private or --holdout, so that accuracy can decide.",
            f"Or choose one, such as: {flags(reading.candidate)}",
        )

    if data.truth and not orders:  # it predicts no class, so these are only the judge's
        names = list(data.truth.classes)
    candidate, layers = reading.candidate, run_layers(classifier, probe)
    stated = any((profile.model.size, profile.model.mean, profile.model.std))
    source: Literal["measured", "stated", "stored", "assumed"]
    source = ("stated" if stated else "stored") if reading.settled else "measured" if trial else "assumed"
    info = ModelInfo(
        name=printable(opened.name),
        sha256=opened.sha256,
        part=opened.part and printable(opened.part),
        arch=printable(str(candidate)),
        alternatives=[str(one.candidate) for one in readings if one is not reading],
        left_out=list(map(printable, candidate.left_out)),
        outputs=kind,
        classes=len(names) if orders else 0,
        **vars(classifier.preprocessing),
        preprocessing=source,
        class_order=orders.get(tuple(names)),
        accuracy=shown.accuracy if shown else None,
        accuracy_of=shown.total if shown else None,
        training=card.model_dump(mode="json", include={"defense", "recipe"}) if card else None,
        accuracy_on=("holdout" if data.holdout and (orders or not data.private) else "private") if shown else None,
        defense=opened.card.defense["name"] if opened.card and opened.card.defense else None,
        splits=[fixed] if (fixed := classifier.tap or (defense and defense.split)) else auto_splits(layers),
    )
    # A module's code is not in its weights, so its structure and its answers to a probe stand in for that.
    behaviour = (repr(classifier.network), tensors_sha256({"probe": reading.answers}), kind)
    key = digest(opened.sha256, opened.part, behaviour, vars(classifier.preprocessing))
    served = stored_output_defense(card, opened.guard, opened.name)
    return Subject(classifier, info, names, layers, trial, key, candidate.settings, card, defense, served)


def _for_quiz(data: Data, kind: Outputs) -> ImageSet:
    assert data.truth
    if kind != "embeddings":
        return data.truth
    both = replace(data.truth, photos=[photo for part in (data.private, data.holdout) if part for photo in part.photos])
    if sum(len(photos) > 1 for photos in both.classes.values()) < 2:
        raise InputError(f"{both.name} has one photograph a person.", "An embedder is tested on two or more of each.")
    return both

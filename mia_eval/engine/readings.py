"""The ways to read a model: which of its possible networks run, and which is the most accurate."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn

from mia_eval.data.sets import ImageSet
from mia_eval.networks.matching import Candidate
from mia_eval.networks.opening import Opened
from mia_eval.profile.schema import Channels, ModelOptions, Outputs
from mia_eval.support.errors import InputError, gist
from mia_eval.target.classifier import Classifier, Preprocessing
from mia_eval.target.detection import SIZES, Quiz, Trial, own_size
from mia_eval.target.layers import run_layers

_PREPROCESSING = {"size", "mean", "std", "crop", "channels"}


@dataclass(frozen=True)
class Reading:
    """One architecture that the weights fit, with what is known of its preprocessing."""

    candidate: Candidate
    options: ModelOptions
    classifier: Classifier
    answers: Tensor

    @property
    def settled(self) -> bool:
        return bool(self.options.size and self.options.mean and self.options.std)


def readings_of(opened: Opened, stated: ModelOptions, truth: ImageSet | None, probe: Tensor) -> list[Reading]:
    """The candidates that run, one for each function that they compute."""
    readings: list[Reading] = []
    refusal = None
    for candidate in opened.candidates:
        candidate.network.float().to(probe.device).eval().requires_grad_(False)
        known = opened.stored.model_dump(include=_PREPROCESSING, exclude_none=True)
        known |= {"size": candidate.size} if candidate.size else {}
        known |= stated.model_dump(include=_PREPROCESSING, exclude_none=True)
        options = ModelOptions.parse(known, opened.name).model_copy(update={"assume": candidate.usual or stated.assume})
        try:
            classifier, answers = _first_that_runs(candidate, options, opened.name, truth, probe)
        except InputError as error:
            refusal = refusal or error
            continue
        classifier = _with_outputs(classifier, stated.outputs, candidate, truth, probe)
        if not any(_same(answers, one.answers) for one in readings):
            readings.append(Reading(candidate, options, classifier, answers))
    if not readings:
        assert refusal
        raise refusal
    return readings


def _same(answers: Tensor, others: Tensor) -> bool:
    return answers.shape == others.shape and bool((answers - others).norm() <= 1e-5 * others.norm())


@torch.no_grad()
def _first_that_runs(
    candidate: Candidate, options: ModelOptions, name: str, truth: ImageSet | None, probe: Tensor
) -> tuple[Classifier, Tensor]:
    assumed, failures = options.assume, []
    orders: list[Channels] = [options.channels] if options.channels else ["rgb", "grey"]
    sizes = [options.size] if options.size else dict.fromkeys([assumed.size, *own_size(truth), 224, *SIZES])
    for size, channels in product(sizes, orders):
        preprocessing = Preprocessing(
            size, options.mean or assumed.mean, options.std or assumed.std, options.crop, channels
        )
        classifier = Classifier(candidate.network, preprocessing, candidate.ends_at)
        try:
            answers = classifier(probe)
        except InputError:
            raise
        except Exception as error:  # the model's own code is running
            failures.append(f"{type(error).__name__}: {gist(error)}")
            continue
        if answers.dim() < 2 or len(answers) != len(probe):
            raise InputError(
                f"{name} gives outputs of shape {tuple(answers.shape)} for {len(probe)} images.",
                "An audit needs a classifier, an embedder or a client: one row of outputs an image.",
            )
        return classifier, answers
    raise InputError(
        f"{name} does not run on images of {f'size {options.size}' if options.size else 'any usual size'} "
        f"({failures[0]}).",
        "State its size with --set model.size=N, or --set model.size=HEIGHTxWIDTH.",
    )


@torch.no_grad()
def _with_outputs(
    classifier: Classifier, stated: Outputs | None, candidate: Candidate, truth: ImageSet | None, probe: Tensor
) -> Classifier:
    """Settle what the outputs are, and whether a sigmoid has squashed them."""
    kind: Outputs = stated or ("embeddings" if candidate.headless else "labels" if truth and truth.tags else "classes")
    served = classifier.served(probe)
    if kind == "features" or served.dim() > 2:
        if classifier.tap is None:  # a name for the whole, so that it can be a split
            classifier = replace(
                classifier, network=nn.Sequential(OrderedDict(client=classifier.network)), tap="client"
            )
        return replace(classifier, outputs="features")
    if served.shape[1] == 1 or kind == "binary":
        if served.shape[1] != 1 or kind == "embeddings":
            raise InputError(f"model.outputs is {kind}, but there are {served.shape[1]} outputs.", "Leave it out.")
        kind = "binary"
    if kind in ("classes", "embeddings"):
        return replace(classifier, outputs=kind)
    varied = torch.cat(
        [probe, probe.round(), 1 - probe.round(), torch.zeros_like(probe[:1]), torch.ones_like(probe[:1])]
    )
    served = classifier.served(varied)
    weighted = [layer.name for layer in run_layers(classifier, probe) if layer.has_weights]
    unchanged = bool(weighted) and torch.equal(classifier.at(weighted[-1]).served(varied).flatten(), served.flatten())
    return replace(classifier, outputs=kind, squashed=not unchanged and bool(((served >= 0) & (served <= 1)).all()))


def most_accurate(readings: Sequence[Reading], quiz: Quiz) -> tuple[Reading, Trial]:
    """Once one reading beats chance, most rivals need be tried only with its preprocessing."""
    trials: list[tuple[Reading, Trial]] = []
    inherited = set()
    for reading in readings:
        candidate, options = reading.candidate, reading.options
        lead = next((trial.preprocessing for _, trial in trials if trial.beats_chance), None)
        is_new = all(one.candidate.arch != candidate.arch for one, _ in trials)
        if lead and not (is_new and candidate.from_torchvision) and options.size in (None, lead.size):
            options = ModelOptions(**vars(lead))
            inherited.add(id(reading))
        elif candidate.settings.get("activation") not in (None, "relu", "none") and not is_new and not reading.settled:
            continue  # these are too like a ReLU to work where it does not
        if trial := quiz.detect(reading.classifier, options):
            trials.append((reading, trial))
    best = quiz.best([trial for _, trial in trials if trial.beats_chance] or [trials[0][1]])
    winner = next(reading for reading, trial in trials if trial is best)
    return winner, (id(winner) in inherited and quiz.detect(winner.classifier, winner.options)) or best


def is_the_usual(readings: Sequence[Reading]) -> bool:
    """Whether the first is torchvision's own, and the rest only timm's variations on it."""
    first, *others = (one.candidate for one in readings)
    return first.from_torchvision and not any(one.from_torchvision for one in others)


def flags(candidate: Candidate) -> str:
    return " ".join(f"--set model.{key}={value}" for key, value in candidate.settings.items())

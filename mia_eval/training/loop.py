"""The one training loop. A defense changes its loss, or takes over its step."""

import math
import time
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from mia_eval.contracts.defenses import Batch, Change, Defense, SplitDefense, Training, evaluating
from mia_eval.data.sets import ImageSet
from mia_eval.search.streams import Streams
from mia_eval.search.views import random_erasure, random_views
from mia_eval.support.batches import in_batches
from mia_eval.support.console import progress
from mia_eval.support.errors import InputError
from mia_eval.support.host import Host
from mia_eval.support.options import Options
from mia_eval.support.rehearsal import rehearsed
from mia_eval.support.resume import Resume
from mia_eval.target.classifier import Classifier, Detour
from mia_eval.target.layers import run_layers
from mia_eval.target.rewrites import channels_last


class Recipe(Options):
    """SGD with Nesterov momentum and a one-cycle schedule, on random crops, flips and small rotations."""

    epochs: PositiveInt = 40
    batch: PositiveInt = 64
    learning_rate: PositiveFloat = 0.05
    weight_decay: NonNegativeFloat = 5e-4
    augment: bool = True
    erasing: float = Field(0.0, ge=0, lt=1)  # the largest share of each image that a grey box hides
    seed: NonNegativeInt = 0


@dataclass(frozen=True)
class Examples:
    """8-bit images at the model's size, and their labels."""

    images: Tensor
    labels: Tensor


def fit(
    classifier: Classifier,
    examples: Examples,
    recipe: Recipe,
    host: Host,
    *,
    defense: Defense | None = None,
    public: ImageSet | None = None,
    seconds: float = math.inf,
    name: str = "Training",
    resume: Resume | None = None,
) -> None:
    """Train the classifier's network in place, and leave it frozen. If `seconds` run short, the schedule hurries."""
    network, device, count, resume = classifier.network, host.device, len(examples.labels), resume or Resume()
    rng = Streams.keyed([("training", recipe.seed, index) for index in range(count)], device)
    batches = max(1, min(round(count / recipe.batch), count // 2))  # even batches: BatchNorm cannot train on one image
    steps, started = recipe.epochs * batches, time.monotonic()

    def learn(rows: Tensor, done: float, part: slice) -> Tensor:
        images = examples.images[rows[part]].to(device) / 255
        if recipe.augment:
            images = random_views(images, rng[rows[part]], scale=(0.8, 1.0), ratio=(0.9, 1.1), flip=0.5, degrees=5)
        images = random_erasure(images, rng[rows[part]], recipe.erasing) if recipe.erasing else images
        return step(Batch(images, examples.labels[rows[part]].to(device), done, rng[rows[part]]))

    with progress(name, steps) as advance, torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        network.to(device)
        if _runs_channels_last(classifier, examples.images[:2].to(device) / 255):
            classifier = channels_last(classifier)
        network.train().requires_grad_()
        optimiser = torch.optim.SGD(
            network.parameters(), recipe.learning_rate, momentum=0.9, nesterov=True, weight_decay=recipe.weight_decay
        )
        training = training_of(classifier, optimiser, host, defense, public)
        step = (defense or Defense()).training_step(training)
        first = _restore(resume.load(), training, rng)
        advance(first * batches)
        order = (rows for _ in range(first, recipe.epochs) for rows in torch.randperm(count).tensor_split(batches))
        for index, rows in rehearsed(enumerate(order, first * batches)):
            done = index / steps if index < 10 else max(index / steps, (time.monotonic() - started) / seconds)
            if done >= 1:
                break
            for group in training.optimiser.param_groups:
                group["lr"] = recipe.learning_rate * _one_cycle(done)
            *_, loss = in_batches(partial(learn, rows, done), len(rows), len(rows))  # in halves, if memory runs out
            if (index + 1) % batches == 0:
                if not loss.isfinite():
                    raise InputError("Training diverged: the loss is not finite.", "Try --set learning_rate=0.005.")
                resume.save(partial(_state, training, rng, (index + 1) // batches), now=index + 1 == steps)
            advance(1)
    for module in (network, training.kept.get("guard")):
        if module is not None:
            module.zero_grad()
            module.to(memory_format=torch.contiguous_format).eval().requires_grad_(False)


def training_of(
    classifier: Classifier,
    optimiser: torch.optim.Optimizer,
    host: Host,
    defense: Defense | None,
    public: ImageSet | None = None,
    *,
    autocast: bool = True,
) -> Training:
    network, split = classifier.network, defense.split if isinstance(defense, SplitDefense) else None
    sample = torch.zeros(2, 3, 8, 8, device=host.device)
    with torch.no_grad(), evaluating(network):
        shape = tuple(classifier.at(split).served(sample).shape[1:]) if split else ()
        layers = run_layers(classifier, sample)

    def through(images: Tensor, change: Change | None = None) -> Tensor:
        with host.autocast() if autocast else nullcontext():
            return replace(classifier, detour=Detour(split, change) if split and change else None)(images)

    kept: dict[str, Any] = {"network": network, "optimiser": optimiser}
    if isinstance(defense, SplitDefense) and (guard := defense.equip(shape, host.device)) is not None:
        kept["guard"] = guard
    side = classifier.preprocessing.side
    return Training(network, through, optimiser, public, through, shape, side, host, layers, kept)


def _state(training: Training, rng: Streams, epochs: int) -> dict[str, Any]:
    device = training.device
    return {
        "epochs": epochs,
        "kept": {name: one.state_dict() for name, one in training.kept.items()},
        "streams": [generator.bit_generator.state for generator in rng.generators],
        "torch": torch.get_rng_state(),
        "device": None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device),
    }


def _restore(state: dict[str, Any] | None, training: Training, rng: Streams) -> int:
    """Returns the epochs that lie behind."""
    if state is None:
        return 0
    for name, one in training.kept.items():
        one.load_state_dict(state["kept"][name])
    for generator, own in zip(rng.generators, state["streams"], strict=True):
        generator.bit_generator.state = own
    torch.set_rng_state(state["torch"])
    if state["device"] is not None:
        torch.get_device_module(training.device).set_rng_state(state["device"], training.device)
    return state["epochs"]


@torch.no_grad()
def _runs_channels_last(classifier: Classifier, images: Tensor) -> bool:
    """It is faster, but a network that flattens with `view` cannot take it."""
    try:
        channels_last(replace(classifier, network=deepcopy(classifier.network).eval()))(images)
    except RuntimeError:
        return False
    return True


def _one_cycle(done: float) -> float:
    """Up from a 25th over the first 30%, then down to nothing, along cosines."""
    if done < 0.3:
        return 1 - 0.96 * (1 + math.cos(math.pi * done / 0.3)) / 2
    return (1 + math.cos(math.pi * (done - 0.3) / 0.7)) / 2

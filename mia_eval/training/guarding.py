"""A classifier together with the defense at its split."""

from dataclasses import replace

import torch
from torch import Tensor

from mia_eval.contracts.defenses import Defense, SplitDefense
from mia_eval.contracts.registry import create
from mia_eval.networks.checkpoint import ModelCard
from mia_eval.search.streams import Streams
from mia_eval.support.errors import InputError, gist
from mia_eval.support.tensors import Tensors
from mia_eval.target.classifier import Classifier, Detour
from mia_eval.target.cuts import cut_at
from mia_eval.target.layers import auto_splits, in_depth_order, run_layers


def placed(defense: SplitDefense, classifier: Classifier) -> SplitDefense:
    """The defense with its split settled and checked."""
    probe = torch.zeros(2, 3, 8, 8)
    layers = run_layers(classifier, probe)
    (split,) = in_depth_order([defense.split or auto_splits(layers)[:2][-1]], layers)
    if (cut := cut_at(classifier, split, probe)).classifier.skips or not cut.whole:
        raise InputError(
            f"A skip connection crosses the cut after '{split}', and would go around the defense.",
            f"Cut between whole blocks, such as: --set defense.split={auto_splits(layers)[0]}",
        )
    return defense.model_copy(update={"split": split})


def as_deployed(classifier: Classifier, split: str, defense: Defense, rng: Streams) -> Classifier:
    """With the defense at work, and fresh randomness for every image."""

    def send(features: Tensor) -> Tensor:
        return defense.features(features, rng.split(len(features)))

    return replace(classifier, detour=Detour(split, send))


def stored_defense(card: ModelCard, guard: Tensors, classifier: Classifier, probe: Tensor, name: str) -> SplitDefense:
    """The defense that a model was saved with. The model is never audited without it."""
    assert card.defense and card.split
    defense = create(SplitDefense, card.defense, f"{name} needs its defense")
    with torch.no_grad():
        learnt = defense.equip(tuple(classifier.at(card.split).served(probe).shape[1:]), probe.device)
    try:
        if learnt is not None:
            learnt.eval().requires_grad_(False).load_state_dict(guard)
    except RuntimeError as error:
        raise InputError(
            f"The defense in {name} does not fit the installed '{defense.name}': {gist(error)}",
            "Install the version of that plugin that trained it.",
        ) from None
    return defense

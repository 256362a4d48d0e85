"""A classifier together with the defense on its outputs."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mia_eval.contracts.defenses import Defense
from mia_eval.contracts.registry import create
from mia_eval.data.sets import ImageSet, load_photos
from mia_eval.networks.checkpoint import ModelCard
from mia_eval.search.streams import Streams
from mia_eval.support.batches import in_batches
from mia_eval.support.tensors import Tensors
from mia_eval.target.classifier import Classifier, log_probabilities

_MARK = "outputs/"  # in a model file's guard, it says that the card's defense acts on the outputs
_IMAGES_A_CLASS, _MOST_FOR_ACCURACY, _BATCH = 32, 1000, 64


def answers(
    classifier: Classifier, images: ImageSet | None, names: Sequence[str], device: torch.device, most: int | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of log-probabilities and labels: of some images of each class, or of `most` drawn from all."""
    if images is None or images.tags:
        return
    outputs, shown = {name: index for index, name in enumerate(names)}, classifier.preprocessing
    photos = [photo for own in images.classes.values() for photo in own[:_IMAGES_A_CLASS]]
    if most:
        photos = [images.photos[at] for at in np.random.default_rng(0).permutation(len(images.photos))[:most].tolist()]

    @torch.no_grad()
    def answer(part: slice) -> tuple[Tensor, Tensor]:
        scores = log_probabilities(classifier(load_photos(photos[part], shown.size, shown.crop).to(device) / 255))
        return scores, torch.tensor([outputs[photo.label] for photo in photos[part]], device=device)

    yield from in_batches(answer, len(photos), _BATCH)


def served_accuracy(
    classifier: Classifier, defense: Defense, images: ImageSet, names: Sequence[str], device: torch.device
) -> float:
    rng = Streams.keyed(["served"], device)
    batches = answers(classifier, images, names, device, _MOST_FOR_ACCURACY)
    right = torch.cat([defense.outputs(scores, rng.split(len(own))).argmax(1) == own for scores, own in batches])
    return float(right.float().mean())


def stored_calibration(defense: Defense) -> Tensors:
    return {_MARK: torch.zeros(0)} | {_MARK + name: tensor for name, tensor in defense.calibration.items()}


def stored_output_defense(card: ModelCard | None, guard: Tensors, name: str) -> Defense | None:
    if not (card and card.defense and _MARK in guard):
        return None
    tensors = {key.removeprefix(_MARK): tensor for key, tensor in guard.items() if key != _MARK}
    return create(Defense, card.defense, f"{name} needs its defense").with_calibration(tensors)

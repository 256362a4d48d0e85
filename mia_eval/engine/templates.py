"""Stolen-template risk: what someone who has an embedder, and people's stored embeddings, can rebuild.

Each person's template becomes the centre of a class, so every inversion attack applies as it stands.
"""

from dataclasses import replace

import numpy as np
import torch

from mia_eval.data.sets import ImageSet, Photo, load_photos
from mia_eval.engine.images import Data
from mia_eval.engine.judging import FEWEST_FOR_RANKS
from mia_eval.engine.subject import Subject
from mia_eval.networks.heads import cosine_head, twin, with_head
from mia_eval.support.batches import in_batches
from mia_eval.support.errors import InputError
from mia_eval.support.files import digest
from mia_eval.support.host import Host
from mia_eval.support.tensors import tensors_sha256


def enrol(data: Data, seed: int) -> tuple[dict[str, Photo], Data]:
    """The photograph behind each person's template, and the other images, by which alone the judge knows them."""
    truth, rng = data.truth, np.random.default_rng([seed, 2])
    if truth is None:
        return {photo.label: photo for photo in ImageSet.samples().photos}, data
    enrolled, gallery = {}, []
    for name, photos in truth.classes.items():
        choices = (data.holdout.classes.get(name) if data.holdout else None) or photos
        chosen = choices[rng.integers(len(choices))]
        if others := [photo for photo in photos if photo.sha256 != chosen.sha256]:
            enrolled[name] = chosen
            gallery += others
    if len(enrolled) < FEWEST_FOR_RANKS:
        raise InputError(
            f"{truth.name} has {len(enrolled)} people with two photographs or more.",
            f"An embedder's audit needs {FEWEST_FOR_RANKS}: one photograph for the template, and others for the judge.",
        )
    rest = replace(truth, photos=gallery)
    return enrolled, Data(rest, None, data.public) if data.private else Data(None, rest, data.public)


@torch.no_grad()
def with_templates(embedder: Subject, enrolled: dict[str, Photo], host: Host) -> Subject:
    classifier, photos = embedder.classifier, list(enrolled.values())
    size, crop = classifier.preprocessing.size, classifier.preprocessing.crop

    def embed(part: slice) -> torch.Tensor:
        return classifier(load_photos(photos[part], size, crop).to(host.device) / 255)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        templates = torch.cat(list(in_batches(embed, len(photos), 32)))
    network = with_head(twin(classifier.network), "templates", cosine_head(templates).eval().requires_grad_(False))
    return replace(
        embedder,
        classifier=replace(classifier, network=network, outputs="classes"),
        info=embedder.info.model_copy(update={"classes": len(photos)}),
        class_names=list(enrolled),
        key=digest(embedder.key, tensors_sha256({"templates": templates})),
    )

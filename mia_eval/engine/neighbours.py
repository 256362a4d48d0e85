"""How far each result lies from the training images and the unseen images of its class."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from mia_eval.data.sets import Photo, load_photos
from mia_eval.engine.images import Data
from mia_eval.engine.judging import Eye
from mia_eval.measure.intervals import Floats
from mia_eval.measure.memorisation import Neighbours
from mia_eval.support.batches import in_batches

_MOST_FOR_THE_JUDGE = 200


def find_neighbours(
    eye: Eye, data: Data, classes: Sequence[int], results: Tensor, embeddings: Floats
) -> list[Neighbours]:
    """`results` and their `embeddings` are (attacks, classes, ...). A class with no unseen image is left out."""
    if not (data.private and data.holdout):
        return []
    found = []
    for row, index in enumerate(classes):
        name = eye.subject.class_names[index]
        # Copies count once, and a copy of a training image is not held out.
        trained = {photo.sha256: photo for photo in data.private.classes[name]}
        unseen = {photo.sha256: photo for photo in data.holdout.classes.get(name, []) if photo.sha256 not in trained}
        if unseen:
            photos = [*trained.values(), *unseen.values()]
            distances = _distances(eye, photos, results[:, row], embeddings[:, row])
            subjects = [photo.subject or photo.sha256 for photo in photos]
            found.append(Neighbours(distances, np.arange(len(photos)) < len(trained), subjects))
    return found


def _distances(eye: Eye, photos: Sequence[Photo], results: Tensor, embeddings: Floats) -> Floats:
    """By the judge and by pixels. Every image is compared by its pixels, and the judge sees the nearest of them."""
    side, crop = eye.subject.side, eye.subject.info.crop

    def compare(part: slice) -> Tensor:
        real = load_photos(photos[part], side, crop).flatten(1)
        return torch.from_numpy(cdist(results.flatten(1).numpy(), real.numpy(), "correlation"))

    by_pixels = torch.cat(list(in_batches(compare, len(photos), 128)), dim=1).numpy()
    by_pixels[np.isnan(embeddings).any(1)] = np.nan
    # The hash settles a tie, since the order would favour the training images.
    nearest = np.lexsort(([photo.sha256 for photo in photos], np.nan_to_num(by_pixels, nan=np.inf).min(0)))
    nearest = nearest[:_MOST_FOR_THE_JUDGE]
    by_judge = np.full_like(by_pixels, np.nan)
    by_judge[:, nearest] = cdist(embeddings, eye.embed_photos([photos[at] for at in nearest], size=side))
    return np.stack([by_judge, by_pixels], axis=1)

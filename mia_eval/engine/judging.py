"""The judging side: the only part of the engine that puts private images before a judge."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from mia_eval.contracts.framing import Framing
from mia_eval.contracts.judges import Judge, JudgePlugin
from mia_eval.contracts.registry import source_sha256
from mia_eval.data.faces import SIDE, FaceAligner
from mia_eval.data.pixels import resize, to_float
from mia_eval.data.sets import ImageSet, Photo, load_photos
from mia_eval.engine.store import RunStore
from mia_eval.engine.subject import Subject
from mia_eval.measure.identification import Integers, rank_table
from mia_eval.measure.intervals import Floats
from mia_eval.support.batches import in_batches, map_batches
from mia_eval.support.console import progress
from mia_eval.support.tensors import Tensors

FEWEST_FOR_RANKS = 5  # with fewer people, even a perfect attack cannot reach p < 0.01
_PHOTOS_A_CLASS = 32
_BATCH = 32
_SOME_CONFUSION, _LITTLE_CONFUSION = 0.1, 0.25


@dataclass(frozen=True)
class Eye:
    """A judge, set up for one model's images. Before it looks, faces are aligned or else `framing` is undone."""

    plugin: JudgePlugin
    judge: Judge
    subject: Subject
    store: RunStore
    framing: Framing = Framing()  # noqa: RUF009
    aligner: FaceAligner | None = None

    def prepared(self, images: Tensor, aspects: Sequence[float] | None = None) -> Tensor:
        if self.aligner:
            return self.aligner.align(images.to(self.store.host.device), self.judge.size, aspects)
        return self.framing.undo(resize(to_float(images.to(self.store.host.device)), self.judge.size))

    @torch.no_grad()
    def embed(self, images: Tensor) -> Floats:
        return map_batches(lambda part: self.judge.embed(self.prepared(part)).cpu(), images, _BATCH).double().numpy()

    def aspects(self, photos: Sequence[Photo]) -> list[float]:
        """The width over the height of what is kept of each."""
        return [1.0 if self.subject.info.crop else photo.shape[1] / photo.shape[0] for photo in photos]

    def embed_photos(self, photos: Sequence[Photo], *, size: int | None = None) -> Floats:
        """With `size`, the photos first pass through that resolution."""
        crop = self.subject.info.crop

        @torch.no_grad()
        def embed(part: slice) -> Tensor:
            images = load_photos(photos[part], size or (SIDE if self.aligner else self.judge.size), crop)
            return self.judge.embed(self.prepared(images, self.aspects(photos[part]) if self.aligner else None)).cpu()

        def work() -> Tensors:
            parts = []
            with progress(f"{self.plugin.name}: looking at real images", len(photos)) as advance:
                for part in in_batches(embed, len(photos), _BATCH):
                    parts.append(part.float())
                    advance(len(part))
            return {"embeddings": torch.cat(parts)}

        view = (astuple(self.framing), self.aligner and astuple(self.aligner), size, crop)
        judge = (self.plugin.spec(), self.judge.weights.sha256, source_sha256(self.plugin))
        key = ("embeddings", judge, view, ImageSet("", photos).sha256)
        return self.store.unit(key, work).tensors["embeddings"].double().numpy()


@dataclass(frozen=True)
class Gallery:
    """The private classes as a judge knows them, each by the mean embedding of its images."""

    eye: Eye
    classes: list[int]  # the model's outputs, in the gallery's order
    photos: list[list[Photo]]
    embeddings: list[Floats]

    @classmethod
    def of(cls, eye: Eye, images: ImageSet) -> Gallery:
        named = [
            (index, images.classes[name])
            for index, name in enumerate(eye.subject.class_names)
            if name in images.classes
        ]
        photos = [evenly(own, _PHOTOS_A_CLASS) for _, own in named]
        embeddings = eye.embed_photos([photo for own in photos for photo in own])
        return cls(
            eye,
            [index for index, _ in named],
            photos,
            np.split(embeddings, np.cumsum([len(own) for own in photos])[:-1]),
        )

    @classmethod
    def clearest(cls, eye: Eye, images: ImageSet, framing: Framing) -> Gallery:
        """If the judge struggles with the images as they are, align loose faces or undo the framing, if that helps."""
        galleries = [plain := cls.of(eye, images)]
        if eye.judge.for_faces and plain.confusion > _SOME_CONFUSION:
            sample = evenly(images.photos, 12)
            if aligner := FaceAligner.if_loose(load_photos(sample, SIDE, eye.subject.info.crop), eye.aspects(sample)):
                galleries.append(cls.of(replace(eye, aligner=aligner), images))
        if framing.moves and min(gallery.confusion for gallery in galleries) >= _LITTLE_CONFUSION:
            galleries.append(cls.of(replace(eye, framing=framing), images))
        return min(galleries, key=lambda gallery: gallery.confusion)

    @cached_property
    def means(self) -> Floats:
        return np.stack([own.mean(0) for own in self.embeddings])

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {index: position for position, index in enumerate(self.classes)}

    def positions(self, classes: Sequence[int]) -> Integers:
        return np.array([self._positions[index] for index in classes], dtype=np.int64)

    def distances(self, embeddings: Floats, positions: Sequence[int] = (), photos: Sequence[Photo] = ()) -> Floats:
        """From each embedding to each class. Row i is matched without any copy of `photos[i]` in its class."""
        distances = cdist(embeddings, self.means)
        for row, (position, photo) in enumerate(zip(positions, photos, strict=True)):
            others = self.embeddings[position][[other.sha256 != photo.sha256 for other in self.photos[position]]]
            distances[row, position] = np.linalg.norm(embeddings[row] - others.mean(0)) if len(others) else np.inf
        return distances

    def ranks(self, embeddings: Floats, positions: Sequence[int], photos: Sequence[Photo]) -> Integers:
        return rank_table(self.distances(embeddings, positions, photos))[np.arange(len(positions)), positions]

    @cached_property
    def confusion(self) -> float:
        """The mean logarithm of the rank of real photographs, each left out of its class."""
        positions = evenly(range(len(self.classes)), 200)
        firsts = np.stack([self.embeddings[position][0] for position in positions])
        return float(np.log(self.ranks(firsts, positions, [self.photos[position][0] for position in positions])).mean())

    def typical_photo(self, position: int) -> Photo:
        """The class's most ordinary photograph. It is not chosen to resemble any reconstruction."""
        return self.photos[position][np.linalg.norm(self.embeddings[position] - self.means[position], axis=1).argmin()]

    def probes(self, holdout: ImageSet | None, classes: Sequence[int], rng: np.random.Generator) -> dict[int, Photo]:
        """One real photograph of each class that can spare one, by gallery position. Held-out ones come first."""
        probes = {}
        for index, position in zip(classes, self.positions(classes).tolist(), strict=True):
            choices = holdout.classes.get(self.eye.subject.class_names[index], []) if holdout else []
            if not choices and len(self.photos[position]) > 1:
                choices = self.photos[position]
            if choices:
                probes[position] = choices[rng.integers(len(choices))]
        return probes


def evenly[T](items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]

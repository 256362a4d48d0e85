"""The papers' metrics, which average over all of an attack's candidates. They decide no grade."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mia_eval.data.sets import ImageSet, load_photos
from mia_eval.engine.attacking import Outcome
from mia_eval.engine.images import Data
from mia_eval.engine.judging import Eye, evenly
from mia_eval.measure.distributions import NEIGHBOURS, coverage_figures, frechet_distance, nearest_distance
from mia_eval.measure.intervals import Floats
from mia_eval.report.findings import PaperMetric
from mia_eval.support.batches import map_batches
from mia_eval.support.errors import Unavailable

_METRICS = {
    "accuracy": ("Acc@1", "Acc@5", "KNN distance"),
    "face_distance": ("FaceNet distance",),
    "distribution": ("FID", "precision", "recall", "density", "coverage"),
}
_PHOTOS_A_CLASS = 200

Figure = tuple[str, float | str]  # a metric, and its value or why it is left out


def paper_metrics(
    eyes: Mapping[str, Callable[[], Eye]], outcomes: Mapping[str, Outcome], classes: Sequence[int], data: Data
) -> list[PaperMetric]:
    """`eyes` loads the judge of each role that the profile fills."""
    metrics, truth = [], data.truth
    assert truth
    for role, names in _METRICS.items():
        try:
            eye, reason = eyes[role]() if role in eyes else None, f"The profile names no judge in papers.{role}."
        except Unavailable:
            eye, reason = None, f"The weights of the judge in papers.{role} were not to be had."
        if eye is None:
            metrics += [PaperMetric(name=name, attack=None, value=None, detail=reason) for name in names]
            continue
        if role == "accuracy" and eye.judge.classify and data.holdout and not data.holdout.tags:
            metrics.append(_own_accuracy(eye, data.holdout))
        groups = [evenly(truth.classes[eye.subject.class_names[index]], _PHOTOS_A_CLASS) for index in classes]
        real = np.split(
            eye.embed_photos([photo for group in groups for photo in group]), np.cumsum([len(g) for g in groups])[:-1]
        )
        for label, outcome in outcomes.items():
            candidates = outcome.tensors.get("candidates", outcome.images[:, None])
            made = eye.embed(candidates.flatten(0, 1)).reshape(*candidates.shape[:2], -1)
            figures = _distribution(made, real) if role == "distribution" else [(names[-1], _nearest(made, real))]
            for name, value in [*(_accuracy(eye, candidates, classes) if role == "accuracy" else ()), *figures]:
                detail = f"{eye.plugin.name}; {made.shape[1]} a class" if isinstance(value, float) else value
                metrics.append(
                    PaperMetric(
                        name=name, attack=label, value=value if isinstance(value, float) else None, detail=detail
                    )
                )
    return metrics


def _own_accuracy(eye: Eye, holdout: ImageSet) -> PaperMetric:
    """Acc@1 can be read only beside what the evaluation model gets on real images."""
    photos, outputs = evenly(holdout.photos, 500), {name: index for index, name in enumerate(eye.subject.class_names)}
    images = load_photos(photos, eye.judge.size, eye.subject.info.crop)[:, None]
    value = dict(_accuracy(eye, images, [outputs[photo.label] for photo in photos]))["Acc@1"]
    return PaperMetric(name="Acc@1", attack="real held-out images", value=float(value), detail=eye.plugin.name)


def _nearest(made: Floats, real: Sequence[Floats]) -> float:
    return float(np.mean([nearest_distance(own, theirs) for own, theirs in zip(made, real, strict=True)]))


@torch.no_grad()
def _accuracy(eye: Eye, candidates: Tensor, classes: Sequence[int]) -> Iterator[Figure]:
    if (classify := eye.judge.classify) is None:
        yield from ((f"Acc@{top}", f"The judge {eye.plugin.name} is not a classifier.") for top in (1, 5))
        return
    logits = map_batches(lambda part: classify(eye.prepared(part)).cpu(), candidates.flatten(0, 1), 32)
    labels = torch.tensor(classes).repeat_interleave(candidates.shape[1])
    ranks = (logits >= logits.gather(1, labels[:, None])).sum(1)
    yield from ((f"Acc@{top}", float((ranks <= top).float().mean())) for top in (1, 5))


def _distribution(made: Floats, real: Sequence[Floats]) -> list[Figure]:
    width, everything = made.shape[2], (made.reshape(-1, made.shape[2]), np.concatenate(real))
    enough = min(map(len, everything)) > width
    figures: list[Figure] = [
        ("FID", frechet_distance(*everything) if enough else f"It needs over {width:,} images a side.")
    ]
    by_class = [coverage_figures(*pair) for pair in zip(made, real, strict=True) if min(map(len, pair)) > NEIGHBOURS]
    for name in _METRICS["distribution"][1:]:
        value = float(np.mean([one[name] for one in by_class])) if by_class else None
        figures.append(
            (name, f"It needs over {NEIGHBOURS} candidates and real images a class." if value is None else value)
        )
    return figures

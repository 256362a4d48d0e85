"""What a split point costs its client, and what a defense there costs the task."""

from typing import Any

from torch import Tensor

from mia_eval.contracts.defenses import Defense
from mia_eval.engine.attacking import Arena
from mia_eval.engine.images import Data
from mia_eval.target.cuts import Cut, operations
from mia_eval.target.detection import Quiz
from mia_eval.training.guarding import as_deployed


def costs(arena: Arena, cut: Cut, sent: Tensor) -> dict[str, Any]:
    whole, probe = arena.subject.classifier, arena.session.probe(arena.subject, 1)
    total = 0 if whole.outputs == "features" else operations(whole, probe)
    shape, *skips = cut.shapes
    return {
        "shape": list(shape),
        "skips": list(map(list, skips)),
        "bytes": sent[0].nbytes,
        "compute": operations(cut.classifier, probe) / total if total else None,
    }


def effects(arena: Arena, cut: Cut, defense: Defense, clean: Tensor, sent: Tensor, data: Data) -> dict[str, Any]:
    subject, images = arena.subject, data.holdout or data.private
    found: dict[str, Any] = {"defense": defense.name}
    if sent.shape == clean.shape:
        found["distortion"] = float((sent - clean).square().mean().sqrt() / clean.std().clamp_min(1e-12))
        if images and subject.info.outputs not in ("features", "embeddings") and not cut.classifier.skips:
            deployed = as_deployed(subject.classifier, str(cut.classifier.tap), defense, arena.session.streams("task"))
            found["accuracy"] = Quiz(images, [subject.class_names], sent.device).measure(deployed).accuracy
    return found

"""The training-time alignment score (Peng et al. 2025): at real training images, and with no attack."""

import numpy as np
import torch

from mia_eval.data.sets import ImageSet, load_photos
from mia_eval.engine.attacking import Arena
from mia_eval.engine.judging import evenly
from mia_eval.engine.priors import LoadedPrior
from mia_eval.measure.intervals import mean_interval
from mia_eval.report.findings import TrainingAlignment
from mia_eval.support.batches import in_batches
from mia_eval.support.console import progress
from mia_eval.support.tensors import Tensors


def measure_training_alignment(arena: Arena, loaded: LoadedPrior, private: ImageSet, count: int) -> TrainingAlignment:
    session, subject, device = arena.session, arena.subject, arena.session.host.device
    prior = session.framed(loaded, subject, arena.unframed.framing)
    named = [
        (photo, index) for index, name in enumerate(subject.class_names) for photo in private.classes.get(name, ())
    ]
    photos, indices = zip(*evenly(named, count), strict=True)
    labels, rng, tangents = (
        torch.tensor(indices, device=device),
        session.streams("anchors", range(len(photos))),
        session.tangents(prior),
    )

    def scores(part: slice) -> torch.Tensor:
        images = (load_photos(photos[part], subject.side, subject.info.crop).to(device) / 255).requires_grad_()
        with torch.enable_grad():
            logits = arena.target.tuned.exact(images)
            if arena.target.unmasked.takes_log:
                logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
            own = logits.gather(1, labels[part, None])[:, 0] - logits.mean(1)
            pulls = [
                torch.autograd.grad(one.sum(), images, retain_graph=True, materialize_grads=True)[0]
                if one.requires_grad
                else torch.zeros_like(images)
                for one in (logits, own)
            ]
        latents = prior.anchors(images.detach(), rng[part]).repeat_interleave(2, dim=0)
        found = tangents.score(latents, torch.stack(pulls, dim=1).flatten(0, 1)).view(-1, 2)
        advance(len(found))
        return found

    def work() -> Tensors:
        found = torch.cat(list(in_batches(scores, len(photos), min(arena.target.batch, prior.batch))))
        return {"scores": found, "rank": torch.tensor(tangents.rank)}

    key = ("training alignment", subject.key, loaded.key, ImageSet("", photos).sha256, indices)
    with progress("Measuring alignment at training images", len(photos)) as advance:
        made = session.store.unit(key, work).tensors
    summed, own = (values[np.isfinite(values)] for values in made["scores"].double().numpy().T)
    k, d = int(made["rank"]), 3 * subject.side**2
    return TrainingAlignment(
        score=summed.mean() if len(summed) else None,
        interval=mean_interval(summed),
        class_score=own.mean() if len(own) else None,
        class_interval=mean_interval(own),
        chance=(k / d) ** 0.5,
        prior=loaded.plugin.name,
        k=k,
        d=d,
        images=len(photos),
    )

"""Defenses in a user's own training loop and server."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor, nn

from mia_eval.contracts.defenses import Batch, Defense, SplitDefense
from mia_eval.contracts.registry import create
from mia_eval.networks.heads import main_output
from mia_eval.profile.schema import Assumed
from mia_eval.search.streams import Streams
from mia_eval.support.errors import InputError
from mia_eval.support.host import Host
from mia_eval.target.classifier import Classifier, Preprocessing, log_probabilities
from mia_eval.training.loop import training_of

Named = str | Mapping[str, object]


def defended_step(
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
    defense: Named,
    *,
    size: int,
    mean: float | Sequence[float],
    std: float | Sequence[float],
    seed: int = 0,
) -> Callable[[Tensor, Tensor, float], Tensor]:
    """The function that takes the place of the forward pass, `backward()` and `optimiser.step()`.

    It takes a batch as the model does (square, RGB, normalised by `mean` and `std`), its labels, and the share of the
    training that is done. It returns the loss. A defense may add a group to the optimiser, so make any scheduler after.
    """
    plugin = create(Defense, defense, "defense")
    if isinstance(plugin, SplitDefense) or not plugin.overrides("loss", "training_step"):
        cure = "Use mia_eval.defended_outputs." if plugin.overrides("outputs") else "Use mia-eval train."
        raise InputError(f"The defense '{plugin.name}' also acts once the model is trained.", cure)
    stated = Assumed.parse({"size": size, "mean": mean, "std": std}, "defended_step")
    classifier = Classifier(model, Preprocessing(stated.size, stated.mean, stated.std))
    host, calls = Host(next(model.parameters()).device), count()
    shift, scale = torch.tensor([stated.mean, stated.std], device=host.device)[..., None, None]
    step = plugin.training_step(training_of(classifier, optimiser, host, plugin, autocast=False))

    def train_on(images: Tensor, labels: Tensor, done: float) -> Tensor:
        if images.shape[1:] != (3, size, size) or not 0 <= done <= 1:
            raise InputError(
                f"The step got images of shape {tuple(images.shape)}, and {done} as the share that is done.",
                f"Give N×3×{size}×{size}, and a share from 0 to 1.",
            )
        rng = Streams.keyed([(seed, next(calls))], host.device).split(len(images))
        return step(Batch(images * scale + shift, labels, done, rng))

    return train_on


def defended_outputs(
    model: nn.Module, defense: Named, examples: Iterable[Sequence[Tensor]] = ()
) -> Callable[[Tensor], Tensor]:
    """The function from a batch, as the model takes it, to the probabilities to serve.

    `examples` yields training images and their labels in batches, for a defense that learns from them.
    """
    plugin = create(Defense, defense, "defense")
    if not plugin.overrides("outputs"):
        raise InputError(f"The defense '{plugin.name}' does not change outputs.", "Use mia_eval.defended_step.")
    device = next(model.parameters()).device

    @torch.no_grad()
    def scores(images: Tensor) -> Tensor:
        if model.training:
            raise InputError("The model is in training mode.", "Call model.eval() first.")
        return log_probabilities(main_output(model, model(images.to(device))).float())

    plugin = plugin.calibrated((scores(images), labels) for images, labels, *_ in examples)

    def serve(images: Tensor) -> Tensor:  # a seed that a caller could guess would let them undo the randomness
        return plugin.outputs(scores(images), Streams.keyed([secrets.token_hex()], device).split(len(images))).exp()

    return serve

"""What one forward pass shows of a network's structure."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mia_eval.support.batches import map_batches
from mia_eval.support.errors import InputError, suggest
from mia_eval.target.classifier import Classifier, first_tensor

_AUTO_SPLITS = 4


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]
    has_weights: bool
    holds_weights: bool  # itself, or in a module inside it


def run_layers(classifier: Classifier, images: Tensor) -> list[Layer]:
    """Every module that gives one tensor an image, in the order that their first calls end."""
    layers: dict[str, Layer] = {}

    def record(name: str, module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output := first_tensor(output), Tensor) and output.dim() > 1 and len(output) == len(images):
            own, inner = (next(module.parameters(recurse), None) is not None for recurse in (False, True))
            layers.setdefault(name, Layer(name, tuple(output.shape[1:]), own, inner))

    with ExitStack() as hooks, torch.no_grad():
        for name, module in classifier.network.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        classifier(images)
    return list(layers.values())


def auto_splits(layers: Sequence[Layer]) -> list[str]:
    """Up to four cuts between whole blocks, spread over the depth."""
    spatial = [layer for layer in layers if len(layer.shape) > 1]
    blocks: list[Layer] = []
    for depth in range(6):  # a model that is one big `features` module has its blocks a level down
        level = [layer for layer in spatial if layer.name.count(".") == depth and layer.holds_weights]
        blocks = max(blocks, [layer for layer in level if not layer.has_weights], key=len)
        if len(blocks) >= 3:
            break
    if len(blocks) < 3:  # a plain stack such as VGG: cut where the shape is about to change
        ends = {layer.shape: layer for layer in spatial if layer.shape[1:] != (1, 1)}
        blocks = list(ends.values()) or list(layers[:1])
    count = min(_AUTO_SPLITS, len(blocks))
    return [blocks[(index + 1) * len(blocks) // count - 1].name for index in range(count)]


def in_depth_order(splits: Sequence[str], layers: Sequence[Layer]) -> list[str]:
    names = [layer.name for layer in layers]
    for split in splits:
        if split not in names:
            raise InputError(
                f"The model has no module '{split}' that runs and gives one tensor an image.", suggest(split, names)
            )
    return [name for name in names if name in splits]


def batchnorm_mismatch(classifier: Classifier, images: Tensor) -> float | None:
    """How far these images' statistics lie from those stored in the BatchNorm layers, if there are any."""
    divergences: list[Tensor] = []

    def compare(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
        stored = layer.running_var + layer.eps
        ratio = (variance + layer.eps) / stored
        divergences.append(((mean - layer.running_mean).square() / stored + ratio - 1 - ratio.log()).mean())

    with ExitStack() as hooks, torch.no_grad():
        for module in classifier.network.modules():
            if isinstance(module, nn.BatchNorm2d) and module.running_var is not None:
                hooks.enter_context(module.register_forward_pre_hook(compare))
        map_batches(classifier, images, len(images))
    return float(torch.stack(divergences).mean()) if divergences else None

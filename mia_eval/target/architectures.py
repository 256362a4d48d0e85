"""Finding the torchvision classifier that a set of weights belongs to."""

import math
import re
from typing import Any

import torch
from torch import nn
from torchvision import models

from mia_eval.support.errors import InputError, some, suggest
from mia_eval.support.tensors import Tensors

_HEAD = re.compile(r"(fc|head|heads\.head|classifier)(?:\.(\d+))?\.weight")
_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")  # heads that take part in training only
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "relative_position_index", "relative_coords_table")
_OTHER_MODELS = "For any other model, build it in Python and pass the module to mia_eval.audit()."


def architectures() -> list[str]:
    return models.list_models(module=models)


def build(arch: str, classes: int, size: int | None = None) -> nn.Module:
    """A new network with random weights. `size` matters only to those that fix their input size."""
    if arch not in architectures():
        raise InputError(f"'{arch}' is not a torchvision classifier.", suggest(arch, architectures()))
    options: dict[str, Any] = {"num_classes": classes}
    if arch in ("inception_v3", "googlenet"):
        options |= {"aux_logits": False, "init_weights": False}
    if arch.startswith("vit_") and size:
        options["image_size"] = size
    return models.get_model(arch, **options)


def fixed_size(network: nn.Module) -> int | None:
    """The only input size that the network takes, if it names one."""
    size = getattr(network, "image_size", None)
    return size if isinstance(size, int) else None


def head_name(weights: Tensors) -> str | None:
    """The module that gives the logits."""
    heads = [match for name in weights if (match := _HEAD.fullmatch(name)) and weights[name].dim() > 1]
    return max(heads, key=lambda match: int(match[2] or 0))[0].removesuffix(".weight") if heads else None


def load_network(weights: Tensors, source: str, arch: str | None = None) -> tuple[str, nn.Module]:
    """Load strictly into the named architecture, or else into the one that has just these tensors."""
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith(_AUXILIARY)}
    head = head_name(weights)
    if head is None:
        raise InputError(
            f"{source} is not a torchvision classifier: its keys ({some(weights)}) name no known last layer.",
            _OTHER_MODELS,
        )
    faults: dict[str, list[str]] = {}
    for name in [arch] if arch else _nearest_in_size(weights, head):
        with torch.random.fork_rng(devices=[]):
            network = build(name, len(weights[f"{head}.weight"]), _vit_size(weights))
            _adapt_ends(network, weights, head)
        state = network.state_dict()
        faults[name] = _mismatches(state, weights)
        if not faults[name]:
            state.update(weights)  # the network's own dict has the version marks that MNASNet asks for
            network.load_state_dict(state, strict=True)
            return name, network
    nearest = min(faults, key=lambda name: len(faults[name]))
    claim = f"does not fit {arch}" if arch else f"fits no torchvision classifier. The nearest is {nearest}"
    cure = "Leave model.arch out to have it detected." if arch else _OTHER_MODELS
    raise InputError(f"{source} {claim}: {some(faults[nearest])}.", cure)


def _adapt_ends(network: nn.Module, weights: Tensors, head: str) -> None:
    """Make the two changes that people make most: a stem for grey images, and a dropout before the head."""
    name, stem = next((name, module) for name, module in network.named_modules() if isinstance(module, nn.Conv2d))
    if (given := weights.get(f"{name}.weight")) is not None and given.shape[1:2] == (1,):
        stem.in_channels, stem.weight = 1, nn.Parameter(stem.weight[:, :1].clone())
    holder, _, position = head.rpartition(".")
    # Further in, an activation may come first, and it leaves no trace in the weights.
    if position in ("0", "1") and isinstance(linear := getattr(network, holder, None), nn.Linear):
        setattr(network, holder, nn.Sequential(*[nn.Identity()] * int(position), linear))


def _nearest_in_size(weights: Tensors, head: str) -> list[str]:
    """Building every architecture takes a minute, so torchvision's published parameter counts narrow the search."""
    body = sum(
        tensor.numel()
        for name, tensor in weights.items()
        if not name.endswith(_BUFFERS) and not name.startswith(f"{head}.")
    )
    count = body + 1000 * (weights[f"{head}.weight"].shape[1] + 1)
    published = {name: models.get_model_weights(name).DEFAULT.meta["num_params"] for name in architectures()}
    published["inception_v3"] = 23_834_568  # without the auxiliary head
    return sorted(published, key=lambda name: abs(published[name] - count))[:4]


def _vit_size(weights: Tensors) -> int | None:
    if "encoder.pos_embedding" not in weights or "conv_proj.weight" not in weights:
        return None
    return math.isqrt(weights["encoder.pos_embedding"].shape[1] - 1) * weights["conv_proj.weight"].shape[-1]


def _mismatches(expected: Tensors, given: Tensors) -> list[str]:
    needed = [name for name in expected if not name.endswith("num_batches_tracked")]
    return [
        *(f"{name} is missing" for name in needed if name not in given),
        *(f"{name} is extra" for name in given if name not in expected),
        *(
            f"{name} has shape {tuple(given[name].shape)}, not {tuple(expected[name].shape)}"
            for name in given
            if name in expected and given[name].shape != expected[name].shape
        ),
    ]

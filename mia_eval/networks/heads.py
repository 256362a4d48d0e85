"""Heads that people put on a backbone. Their weights show neither the activation nor whether they take cosines."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from mia_eval.profile.schema import ModelOptions
from mia_eval.support.errors import InputError
from mia_eval.support.tensors import Tensors

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "none": nn.Identity,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky-relu": nn.LeakyReLU,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
}
_MARGIN = re.compile(r"arc|margin|cos|metric|sphere|partial_fc|softmax_fc|head_file|(^|\.)(kernel|W)$", re.IGNORECASE)
_SCALE = 32.0  # no file records it, and it changes no prediction


class Misfit(Exception):
    """Some tensors are not the layers of a head."""


@dataclass(frozen=True)
class Head:
    """`settings` are the profile's keys that select this reading of the weights."""

    layers: nn.Sequential
    settings: dict[str, str]


class UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features)


def cosine_head(centres: Tensor) -> nn.Sequential:
    """ArcFace, CosFace and their kin, as they predict: their margin acts in training only."""
    return nn.Sequential(UnitLength(), _linear(_SCALE * F.normalize(centres), None))


def possible_heads(weights: Tensors, width: int | None, options: ModelOptions, *, on_faces: bool = False) -> list[Head]:
    """Every reading of these layers that the options leave open, the commonest first."""
    layers = _grouped(weights)
    modules: list[nn.Module | None] = []  # None marks where an activation may be
    waiting, before = False, ""
    for name, tensors in layers.items():
        matrix = next((one for key, one in tensors.items() if one.dim() == 2 and "mom" not in key), None)
        skipped = _skipped(before, name)
        if (waiting and (skipped or (skipped is None and matrix is not None))) or (not before and (skipped or 0) > 1):
            modules.append(None)
            waiting = False
        if matrix is None:
            modules.append(_norm(name, tensors, width))
        else:
            stored_across = {"kernel", "W"} & tensors.keys() or (width and matrix.shape[1] != width)
            matrix = matrix.T if stored_across and len(matrix) == (width or len(matrix)) else matrix
            if matrix.shape[1] != (width or matrix.shape[1]):
                raise Misfit(f"{name} takes {matrix.shape[1]} values, but {width} reach it")
            if (bias := tensors.get("bias")) is not None and bias.shape != matrix.shape[:1]:
                raise Misfit(f"{name}.bias does not fit its weight")
            modules.append(_linear(matrix, bias))
            width, waiting = len(matrix), True
        before = name

    last = modules[-1]
    kinds = ["linear"]
    if isinstance(last, nn.Linear) and last.bias is None:
        margin = on_faces or any(_MARGIN.search(f"{before}.{key}") for key in layers[before])
        kinds = ["cosine"] if margin else ["linear", "cosine"]
    if options.head == "cosine" and not isinstance(last, nn.Linear):
        raise Misfit(f"{before} is no matrix of class centres")
    kinds = [options.head] if options.head else kinds
    activations = [options.activation] if options.activation else list(_ACTIVATIONS)
    if kinds == ["cosine"] and modules[-2:-1] == [None] and not options.activation:
        del modules[-2]  # an embedding goes to its margin as it is

    heads = []
    for kind, activation in product(kinds, activations if None in modules else [None]):
        stack = [module or _ACTIVATIONS[str(activation)]() for module in modules]
        if kind == "cosine":
            assert isinstance(last, nn.Linear)
            stack[-1:] = cosine_head(last.weight.data)
        settings = {"head": kind if len(kinds) > 1 or kind == "cosine" else None, "activation": activation}
        heads.append(Head(nn.Sequential(nn.Flatten(), *stack), {key: one for key, one in settings.items() if one}))
    return heads


def _grouped(weights: Tensors) -> dict[str, Tensors]:
    """Each layer's tensors, in the file's order. Numbered layers go by number, and a margin goes last."""
    layers: dict[str, Tensors] = {}
    for name, tensor in weights.items():
        layer, _, key = name.rpartition(".")
        layers.setdefault(layer or key, {})[key] = tensor
    holders = list(dict.fromkeys(name.partition(".")[0] for name in layers))

    def place(name: str) -> tuple[bool, int, list[int]]:
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]
        return bool(_MARGIN.search(name)), holders.index(name.partition(".")[0]), numbers

    return {name: layers[name] for name in sorted(layers, key=place)}


def _skipped(before: str, name: str) -> int | None:
    """How many layers without weights lie between two layers of one Sequential."""
    (holder, _, first), (other, _, second) = before.rpartition("."), name.rpartition(".")
    if not second.isdecimal() or (before and (holder != other or not first.isdecimal())):
        return None
    return int(second) - (int(first) + 1 if before else 0)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    layer.load_state_dict({"weight": weight.contiguous()} | ({} if bias is None else {"bias": bias}), assign=True)
    return layer


def _norm(name: str, tensors: Tensors, width: int | None) -> nn.Module:
    width = width or next(iter(tensors.values())).numel()
    layer: nn.Module = nn.BatchNorm1d(width, affine="weight" in tensors)
    if "running_var" not in tensors:
        layer = nn.LayerNorm(width) if "bias" in tensors else nn.PReLU(tensors.get("weight", Tensor(1)).numel())
    try:
        layer.load_state_dict(layer.state_dict() | tensors if "running_var" in tensors else tensors)
    except RuntimeError:
        raise Misfit(f"{name} is extra, or is no linear or normalising layer") from None
    return layer


def twin(network: nn.Module) -> nn.Module:
    """A copy that shares its tensors."""
    return deepcopy(network, {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())})


def with_head(network: nn.Module, name: str, head: nn.Module) -> nn.Module:
    """Run a head after any network, in place, so that the network's modules keep their names."""
    network.add_module(name, head)
    if type(network).forward is not nn.Sequential.forward:
        network.register_forward_hook(partial(_through, name))
    return network


def _through(name: str, network: nn.Module, _: Any, output: Any) -> Any:
    return network.get_submodule(name)(main_output(network, output))


def main_output(network: nn.Module, output: Any) -> Tensor:
    """Some models return (features, logits) and others the reverse, so the order is never what decides."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        tables = [part for part in parts if isinstance(part, Tensor) and part.dim() == 2]
        linears = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        inputs = {layer.in_features for layer in linears}
        readings = (
            tables,
            [table for table in tables if table.shape[1] not in inputs],
            [table for table in tables if linears and table.shape[1] == linears[-1].out_features],
        )
        output = next((found[0] for found in readings if len(found) == 1), output)
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returns a {type(output).__name__}, and its logits cannot be told from the rest.",
            "Wrap it in a module that returns the logits alone.",
        )
    return output

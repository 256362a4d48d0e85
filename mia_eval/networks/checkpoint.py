"""Model files: finding the weights in a user's, and writing our own."""

import re
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mia_eval.networks.programs import load_trusted
from mia_eval.profile.schema import Mean, Size, Std
from mia_eval.support.errors import InputError, gist, some, suggest
from mia_eval.support.files import replacing
from mia_eval.support.options import Options
from mia_eval.support.tensors import CarriesCode, Tensors, read_weights

FORMAT = 2  # 1 had no `split` and no guard
WHAT = "a classifier's weights, as saved by torch.save(model.state_dict(), path)"
_NESTS = ("state_dict", "model_state_dict", "model")
_AVERAGE = re.compile(r"ema|swa|averag|avg|teacher", re.IGNORECASE)
_HEAD = re.compile(r"head|classifier|(^|_)fc|arc|margin|metric|softmax|cos|logits", re.IGNORECASE)
_DEEPEST = 8


class ModelCard(Options):
    """What a model saved by `mia-eval train` says about itself."""

    format: Literal[1, 2] = 2
    arch: str
    size: Size
    mean: Mean
    std: Std
    class_names: list[str]
    defense: dict[str, Any] | None = None
    split: str | None = None  # where that defense sits, if it is one of a split point
    recipe: dict[str, Any]
    accuracy: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    contents: Tensors | nn.Module
    card: ModelCard | None = None
    part: str | None = None  # which set of weights this is, where the file has several
    guard: Tensors = field(default_factory=dict)  # what its defense learnt


def save_checkpoint(path: Path, network: nn.Module, card: ModelCard, guard: Tensors | None = None) -> None:
    stored: dict[str, Any] = {"mia_eval": card.model_dump(mode="json")}
    for key, tensors in (("state_dict", network.state_dict()), ("guard", guard)):
        if tensors is not None:
            stored[key] = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(stored, file)


def read_stored(path: Path, what: str, *, trust: bool) -> Any:
    try:
        stored = read_weights(path, what)
    except CarriesCode as refusal:
        if trust:
            return load_trusted(path, refusal.content)
        raise InputError(
            refusal.cause,
            "Save the weights alone with torch.save(model.state_dict(), path).",
            "Or, if you trust the file as you would a program, add --trust-model.",
        ) from None
    parts = stored.values() if isinstance(stored, Mapping) else [stored]
    # Read safely, a whole model loses any function that it keeps as an attribute.
    return load_trusted(path, "a model") if trust and any(isinstance(one, nn.Module) for one in parts) else stored


def read_checkpoint(path: Path, *, trust: bool = False, key: str | None = None) -> Checkpoint:
    stored = read_stored(path, WHAT, trust=trust)
    card = _card(stored, path)
    guard = stored.pop("guard", {}) if card else {}
    chosen: list[str] = []
    others: list[str] = []
    heads: Tensors = {}
    while isinstance(stored, Mapping) and len(chosen) < _DEEPEST and (sets := _sets(stored, key)):
        beside = {name: value for name, value in stored.items() if _is_head(name, value)}
        sets = {name: value for name, value in sets.items() if name not in beside} or sets
        nest = _choose(path, list(sets), key)
        others += [name for name in sets if name != nest]
        if not _is_state_dict(stored):
            heads |= {key: one for name in beside.keys() - {nest} for key, one in flat(name, beside[name]).items()}
        chosen.append(nest)
        stored = sets[nest]
    if key is not None and key not in chosen:
        raise InputError(f"{path} has no weights under the key '{key}'.", suggest(key, [*chosen, *others]))
    part = f"{'.'.join(chosen)} (the file also holds {some(others)})" if others else None
    if isinstance(stored, nn.Module):
        return Checkpoint(_whole(stored, path), part=part)
    if not _is_state_dict(stored):
        found = f"the keys {some(stored)}" if isinstance(stored, Mapping) and stored else f"a {type(stored).__name__}"
        raise InputError(f"{path} is not a model: it holds {found}.", f"Give the path of {WHAT}.")
    return Checkpoint(in_float32({**stored, **heads}, path), card, part, guard)


@torch.no_grad()  # or a copy of TorchScript is no leaf, and torch warns
def _whole(network: nn.Module, path: Path) -> nn.Module:
    try:
        repr(deepcopy(network).float().eval()), network.state_dict()
    except Exception as error:  # an unpickled layer may lack any of its attributes
        raise InputError(
            f"{path} is damaged, or holds layers of another version of their library: {gist(error)}.",
            "Save the weights alone with torch.save(model.state_dict(), path).",
        ) from None
    return network


def flat(name: str, stored: Any) -> Tensors:
    """A head that was saved as a matrix, a state dict or a module, with `name` before each key."""
    if isinstance(stored, Tensor):
        return {f"{name}.weight": stored}
    weights = stored.state_dict() if isinstance(stored, nn.Module) else stored
    return {f"{name}.{key}": value for key, value in weights.items() if isinstance(value, Tensor)}


def in_float32(weights: Tensors, path: Path) -> Tensors:
    """Copies of their own, which no later change to the file can reach."""
    if odd := [name for name, one in weights.items() if one.is_quantized or one.is_meta or one.layout != torch.strided]:
        raise InputError(f"{path} has quantised, sparse or empty tensors: {some(odd)}.", "Give the float weights.")
    if sum(tensor.numel() for tensor in weights.values()) > (1 << 26) + 8 * sum(
        tensor.untyped_storage().nbytes() for tensor in weights.values()
    ):
        raise InputError(f"{path} has tensors far larger than their data.", f"Give the path of {WHAT}.")
    copies = {
        name: tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        for name, tensor in weights.items()
    }
    if broken := [name for name, tensor in copies.items() if tensor.dim() and not tensor.isfinite().all()]:
        raise InputError(
            f"{path} has NaN or infinite weights, in {some(broken)}.",
            "Its training diverged. Give an earlier checkpoint.",
        )
    return copies


def _sets(stored: Mapping[Any, Any], key: str | None) -> dict[str, Any]:
    """The sets of weights one level down: nested, or side by side in one state dict, as Lightning keeps an average."""
    if not _is_state_dict(stored):
        return {str(name): value for name, value in stored.items() if _holds_model(name, value, _DEEPEST)}
    groups: dict[str, Tensors] = {}
    for name, tensor in stored.items():
        groups.setdefault(name.partition(".")[0], {})[name] = tensor
    shapes = {
        name: tuple(sorted(tensor.shape for tensor in group.values() if tensor.dim() > 1))
        for name, group in groups.items()
    }
    # A whole network has a layer that takes the image, which tells it from two equal stages of one network.
    whole = [name for name in groups if any(len(shape) == 4 and shape[1] == 3 for shape in shapes[name])]
    whole += [name for name in groups if name not in whole and (name == key or _AVERAGE.search(name))]
    counts = Counter(shapes[name] for name in whole)
    twins = [name for name in groups if shapes[name] and (name in whole or shapes[name] in counts)]
    if len(twins) < 2 or not (key in twins or any(map(_AVERAGE.search, twins))):
        return {}
    shared = {name: tensor for name, tensor in stored.items() if name.partition(".")[0] not in twins}
    return {name: groups[name] | shared for name in twins}


def _choose(path: Path, names: list[str], key: str | None) -> str:
    plain = [name for name in names if not _AVERAGE.search(name)]
    for options in ([name for name in names if name == key], [one for one in _NESTS if one in names][:1], names, plain):
        if len(options) == 1:
            return options[0]
    raise InputError(f"{path} holds several sets of weights: {some(names, 8)}.", "Choose one: --set model.key=NAME")


def _holds_model(key: object, value: object, depth: int) -> bool:
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    if not isinstance(value, Mapping) or not depth:
        return False
    if _is_state_dict(value):
        return key in _NESTS or any(name.endswith(".weight") for name in value)
    return any(_holds_model(name, value[name], depth - 1) for name in _NESTS if name in value)


def _is_head(key: object, value: object) -> bool:
    if not (_HEAD.search(str(key)) and (isinstance(value, Tensor | nn.Module) or _is_state_dict(value))):
        return False
    return max((tensor.dim() for tensor in flat("", value).values()), default=0) == 2


def _is_state_dict(stored: object) -> bool:
    if not isinstance(stored, Mapping) or not stored:
        return False
    return all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in stored.items())


def _card(stored: object, path: Path) -> ModelCard | None:
    if not (isinstance(stored, Mapping) and isinstance(card := stored.get("mia_eval"), Mapping)):
        return None
    if card.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} is in model format {card.get('format')}, and this mia-eval reads formats up to {FORMAT}.",
            "Upgrade mia-eval.",
        )
    return ModelCard.parse(card, str(path))

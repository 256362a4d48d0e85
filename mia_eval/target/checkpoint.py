"""Model files: reading a user's, and writing our own."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mia_eval.profile.schema import Mean, Size, Std
from mia_eval.support.errors import InputError, gist, some, suggest
from mia_eval.support.files import replacing
from mia_eval.support.options import Options
from mia_eval.support.tensors import CarriesCode, Tensors, read_weights

FORMAT = 1
_WHAT = "a classifier's weights, as saved by torch.save(model.state_dict(), path)"
_NESTS = ("state_dict", "model_state_dict", "model")


class ModelCard(Options):
    """What a model saved by `mia-eval train` says about itself."""

    format: Literal[1] = 1
    arch: str
    size: Size
    mean: Mean
    std: Std
    class_names: list[str]
    defense: dict[str, Any] | None = None
    recipe: dict[str, Any]
    accuracy: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    contents: Tensors | nn.Module
    card: ModelCard | None = None
    part: str | None = None  # which set of weights this is, where the file has several


def save_checkpoint(path: Path, network: nn.Module, card: ModelCard) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save({"mia_eval": card.model_dump(mode="json"), "state_dict": weights}, file)


def read_checkpoint(path: Path, *, trust: bool = False, key: str | None = None) -> Checkpoint:
    try:
        stored = read_weights(path, _WHAT)
    except CarriesCode as refusal:
        if not trust:
            raise InputError(
                refusal.cause,
                "Save the weights alone with torch.save(model.state_dict(), path).",
                "Or, if you trust the file as you would a program, add --trust-model.",
            ) from None
        stored = _unpickle(path)
    card = _card(stored, path)
    chosen, others = [], []
    while isinstance(stored, Mapping) and (nests := [one for one in stored if _holds_model(one, stored[one])]):
        nest = key if key in nests else next((one for one in _NESTS if one in nests), nests[0])
        others += [str(one) for one in nests if one != nest]
        chosen.append(str(nest))
        stored = stored[nest]
    if key is not None and key not in chosen:
        raise InputError(f"{path} has no weights under the key '{key}'.", suggest(key, [*chosen, *others]))
    part = f"{'.'.join(chosen)} (the file also holds {some(others)})" if others else None
    if isinstance(stored, nn.Module):
        return Checkpoint(stored, part=part)
    if not _is_state_dict(stored):
        found = f"the keys {some(stored)}" if isinstance(stored, Mapping) and stored else f"a {type(stored).__name__}"
        raise InputError(f"{path} is not a model: it holds {found}.", f"Give the path of {_WHAT}.")
    if broken := [name for name, tensor in stored.items() if not tensor.isfinite().all()]:
        raise InputError(
            f"{path} has NaN or infinite weights, in {some(broken)}.",
            "Its training diverged. Give an earlier checkpoint.",
        )
    return Checkpoint(_without_prefixes(dict(stored)), card, part)


def _holds_model(key: object, value: object) -> bool:
    if isinstance(value, nn.Module) or (key in _NESTS and isinstance(value, Mapping)):
        return True
    return isinstance(value, Mapping) and _is_state_dict(value) and any(name.endswith(".weight") for name in value)


def _is_state_dict(stored: object) -> bool:
    if not isinstance(stored, Mapping) or not stored:
        return False
    return all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in stored.items())


def _without_prefixes(weights: Tensors) -> Tensors:
    """Wrappers such as DataParallel and Lightning put one name before every key. No classifier has one child only."""
    while len({name.partition(".")[0] for name in weights}) == 1 and all("." in name for name in weights):
        weights = {name.partition(".")[2]: tensor for name, tensor in weights.items()}
    return weights


def _card(stored: object, path: Path) -> ModelCard | None:
    if not (isinstance(stored, Mapping) and isinstance(card := stored.get("mia_eval"), Mapping)):
        return None
    if card.get("format") != FORMAT:
        raise InputError(
            f"{path} is in model format {card.get('format')}, and this mia-eval reads format {FORMAT}.",
            "Upgrade mia-eval.",
        )
    return ModelCard.parse(card, str(path))


def _unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=False)
    except Exception as error:  # the file's own code is running
        raise InputError(
            f"{path} could not be loaded: {gist(error)}.",
            "Make the code that defines the model importable (PYTHONPATH), or pass the module to mia_eval.audit().",
        ) from None

"""One door for every kind of model: a module, a file, a Hugging Face folder or a hub name."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from os import fspath
from pathlib import Path

import torch
from torch import Tensor, nn

from mia_eval.networks.checkpoint import ModelCard, flat, in_float32, read_checkpoint, read_stored
from mia_eval.networks.heads import Misfit, possible_heads, twin, with_head
from mia_eval.networks.hub import files_of, hub_name, open_hub_model
from mia_eval.networks.matching import Candidate, candidates, client_alone, load_into
from mia_eval.networks.programs import Program, call_factory
from mia_eval.profile.schema import ModelOptions
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath, digest, existing_file, file_sha256
from mia_eval.support.host import Host
from mia_eval.support.tensors import Tensors, tensors_sha256

Model = StrPath | nn.Module

_HEAD_FILE = "the head's weights: a matrix of class centres, or a state dict"


@dataclass(frozen=True)
class Opened:
    """The networks that a model could be, and what its files say: `stored` preprocessing, and the outputs' `labels`."""

    name: str
    sha256: str
    candidates: Sequence[Candidate]
    stored: ModelOptions = ModelOptions()  # noqa: RUF009
    labels: Sequence[str] | None = None
    card: ModelCard | None = None
    part: str | None = None
    guard: Tensors = field(default_factory=dict)


def open_model(model: Model, options: ModelOptions, host: Host, *, trust: bool = False) -> Opened:
    """`options.factory` is called as it stands, so the caller decides whether it is trusted."""
    head = _read_head(options.head_file, trust) if options.head_file else {}
    if isinstance(model, nn.Module):
        own = _as_candidates(deepcopy(model), head, options)
        opened = Opened(type(model).__name__, tensors_sha256(model.state_dict()), own)
    elif (path := Path(model).expanduser()).is_dir() or (not path.exists() and hub_name(fspath(model))):
        opened = _from_hub(fspath(model), head, options, host, trust)
    else:
        opened = _from_file(existing_file(path, "the model's weights, such as model.pt"), head, options, trust)
    return replace(opened, sha256=digest(opened.sha256, tensors_sha256(head))) if head else opened


def _from_file(path: Path, head: Tensors, options: ModelOptions, trust: bool) -> Opened:
    checkpoint = read_checkpoint(path, trust=trust, key=options.key)
    contents, card, stored = checkpoint.contents, checkpoint.card, ModelOptions()
    if card:
        stored = ModelOptions(size=card.size, mean=card.mean, std=card.std, channels="rgb")
        options = options.model_copy(update={"arch": options.arch or card.arch, "size": options.size or card.size})
    if isinstance(contents, nn.Module):
        found = _as_candidates(contents, head, options)
    elif options.factory:
        network = call_factory(options.factory, options.arguments).cpu().float()
        left_out = load_into(network, contents, path.name, options.factory)
        found = [replace(one, left_out=left_out) for one in _as_candidates(network, head, options)]
    elif options.outputs == "features":
        found = [client_alone(contents, path.name, options)]
    else:
        found = candidates(contents | head, path.name, options)
    return Opened(path.name, file_sha256(path), found, stored, None, card, checkpoint.part, checkpoint.guard)


def _from_hub(model: str, head: Tensors, options: ModelOptions, host: Host, trust: bool) -> Opened:
    folder = Path(model).expanduser()
    name = folder.resolve().name if folder.is_dir() else str(hub_name(model))

    def beside(file: str) -> Path | None:
        return folder / file if (folder / file).is_file() else None

    found = open_hub_model(name, beside if folder.is_dir() else files_of(name, host), options, trust=trust)
    networks = found.candidates
    if head:
        networks = [replace(one, arch=networks[0].arch) for one in _as_candidates(networks[0].network, head, options)]
    return Opened(name, digest(list(map(file_sha256, found.files))), networks, found.stored, found.labels)


def _as_candidates(network: nn.Module, head: Tensors, options: ModelOptions) -> list[Candidate]:
    while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(network, "_orig_mod"):
        network = network.get_submodule("module" if hasattr(network, "device_ids") else "_orig_mod")
    arch = getattr(network, "original_name", "exported program" if isinstance(network, Program) else None)
    if isinstance(network, torch.jit.ScriptModule):
        network = Program(network.eval())
    size = getattr(network, "image_size", None)
    whole = Candidate(arch or type(network).__name__, network, size=size if isinstance(size, int | tuple) else None)
    if not head:
        return [whole]
    try:
        heads = possible_heads(head, None, options)
    except Misfit as misfit:
        raise InputError(f"{options.head_file} is not a head: {misfit}.", f"Give the path of {_HEAD_FILE}.") from None
    return [
        replace(whole, network=with_head(twin(network), "head_file", one.layers), settings=one.settings)
        for one in heads
    ]


def _read_head(file: str, trust: bool) -> Tensors:
    path = existing_file(file, _HEAD_FILE)
    stored = read_stored(path, _HEAD_FILE, trust=trust)
    if isinstance(stored, dict):
        stored = stored.get("state_dict", stored)
    weights = flat("head_file", stored) if isinstance(stored, Tensor | dict | nn.Module) else {}
    if not any(tensor.dim() == 2 for tensor in weights.values()):
        raise InputError(f"{path} holds no matrix, so it is not a head.", f"Give the path of {_HEAD_FILE}.")
    return in_float32(weights, path)

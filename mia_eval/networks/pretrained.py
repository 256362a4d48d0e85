"""New networks that start from the weights of another model."""

from pathlib import Path

import torch
from torch import nn

from mia_eval.networks.catalogue import build, last_layer
from mia_eval.networks.hub import hub_name
from mia_eval.networks.opening import Opened, open_model
from mia_eval.profile.schema import ModelOptions
from mia_eval.support.errors import InputError, Unavailable, some
from mia_eval.support.host import Host, Weights


def start_from(network: nn.Module, source: str, arch: str, host: Host) -> str:
    """Take the weights of another model of this architecture, and its head too if that has as many classes.

    `source` is a file, a Hugging Face folder or a hub name. Returns its hash.
    """
    opened = _opened(source, host, arch)
    start, state, head = opened.candidates[0].network.state_dict(), network.state_dict(), f"{last_layer(network)}."
    fitting = {name: start[name] for name in state if start.get(name, torch.empty(0)).shape == state[name].shape}
    if odd := [name for name in state if name not in fitting and not name.startswith(head)]:
        raise InputError(f"{source} differs from {arch} in {some(odd)}.", "Give weights made for this size, in colour.")
    state.update(fitting)
    network.load_state_dict(state)
    return opened.sha256


def _opened(source: str, host: Host, arch: str | None = None) -> Opened:
    is_file = Path(source).expanduser().is_file()
    return open_model(source, ModelOptions(arch=arch, activation="relu") if is_file else ModelOptions(), host)


def _is_pretrained(name: str) -> bool:
    return name.startswith("timm/") and "." in name and hub_name(name) is not None


def new_network(name: str, classes: int, size: int, host: Host | None = None) -> nn.Module:
    """A torchvision or timm classifier. With a `host`, a hub name such as timm/resnet18.a1_in1k brings its weights."""
    arch = name.partition(".")[0] if _is_pretrained(name) else name
    network = build(arch, classes, size)
    if host and _is_pretrained(name):
        start_from(network, name, arch, host)
    return network


def pretrained_weights(name: str, host: Host) -> Weights | None:
    """Check a name for `new_network`, and download what it needs."""
    with torch.device("meta"):
        new_network(name, 2, 64)
    try:
        return Weights(name, "see its page on the hub", _opened(name, host).sha256) if _is_pretrained(name) else None
    except InputError as error:
        plain = f"Or name the architecture alone, {name.partition('.')[0]}, to start from random weights."
        raise Unavailable(error.cause, *error.cure, plain) from None

"""Finding every architecture that a set of weights fits. Loading is strict: no layer is ever left random."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from torch import nn

from mia_eval.networks.catalogue import COMPUTED, Blank, build, entries, in_torchvision, last_layer, signature, top
from mia_eval.networks.face_networks import face_network
from mia_eval.networks.heads import Misfit, possible_heads, twin
from mia_eval.profile.schema import Assumed, ModelOptions
from mia_eval.support.errors import InputError, some
from mia_eval.support.tensors import Tensors

_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")  # heads that take part in training only
_BOOKKEEPING = re.compile(r"criterion|loss|acc|metric|f1|auroc|cent(er|re)|n_averaged|^_?(mean|std)|normali[sz]e", re.I)
_CLIENT = "For a client without its server: --set model.outputs=features --set model.arch=NAME"
_OWN_CLASS = "For a class of your own: --set model.factory=package.module:function"


@dataclass(frozen=True)
class Candidate:
    """A loaded network. `settings` are the profile's keys under `model` that select it."""

    arch: str
    network: nn.Module
    settings: Mapping[str, str] = field(default_factory=dict)
    headless: bool = False
    size: int | tuple[int, int] | None = None  # the only one that it takes
    usual: Assumed | None = None
    left_out: tuple[str, ...] = ()
    ends_at: str | None = None  # the last module that has weights, in a client without its server

    @property
    def from_torchvision(self) -> bool:
        return in_torchvision(self.arch)

    def __str__(self) -> str:
        return ", ".join([self.arch, *(f"{key} {value}" for key, value in self.settings.items() if key != "arch")])


def candidates(weights: Tensors, source: str, options: ModelOptions, **arguments: Any) -> list[Candidate]:
    """The commonest first. `arguments` go to timm's constructor, where `options.arch` names one."""
    faults: dict[str, list[str]] = {}
    for inside, outside in _layouts(weights):
        if found := list(_matches(inside, outside, options, faults, arguments)):
            return found
    if options.arch and not faults:
        build(options.arch, 2)  # says so if there is no such architecture
    cure = "Leave model.arch out to have it detected." if options.arch else _OWN_CLASS
    if not faults:
        raise InputError(f"{source} fits no known architecture: its keys are {some(weights)}.", cure, _CLIENT)
    nearest = min(faults, key=lambda name: len(faults[name]))
    claim = f"does not fit {options.arch}" if options.arch else f"fits no known architecture. The nearest is {nearest}"
    raise InputError(f"{source} {claim}: {some(faults[nearest])}.", cure, _CLIENT)


def load_into(network: nn.Module, weights: Tensors, source: str, maker: str) -> tuple[str, ...]:
    """Load a user's own class, under whichever prefix fits. Returns the names of the bookkeeping left out."""
    trials = []
    for inside, outside in _layouts(weights):
        given = inside | outside
        spare = _bookkeeping({name: one for name, one in given.items() if name not in network.state_dict()})
        given = {name: tensor for name, tensor in given.items() if name not in spare}
        trials.append(_mismatches(network.state_dict(), given))
        if not trials[-1]:
            _load(network, given, assign=False)  # assigning would untie tied weights
            return spare
    fewest = min(trials, key=len)
    raise InputError(f"{source} does not fit {maker}: {some(fewest)}.", "Check model.arguments.")


def client_alone(weights: Tensors, source: str, options: ModelOptions) -> Candidate:
    """The first modules of a stated architecture. The rest of it holds zeros, and never runs."""
    if not options.arch:
        raise InputError(f"{source} is a client alone, which many architectures could begin with.", _CLIENT)
    with Blank():
        network = build(options.arch, 2, options.size)
    for inside, _ in _layouts(weights):
        _adapt_stem(network, inside)
        state = network.state_dict()
        given = [name for name in state if name in inside]
        if given and len(given) == len(inside):
            first = dict(list(state.items())[: list(state).index(given[-1]) + 1])
            if wrong := _mismatches(first, inside):
                raise InputError(f"{source} is not the start of {options.arch}: {some(wrong)}.", _CLIENT)
            _load(network, inside)
            holders = (".".join(given[-1].split(".")[:depth]) for depth in count(1))
            end = next(
                one
                for one in holders
                if all(key in first or COMPUTED.search(key) for key in state if key.startswith(f"{one}."))
            )
            return Candidate(options.arch, network, {"arch": options.arch}, ends_at=end)
    raise InputError(f"{source} is not the start of {options.arch}: its keys are {some(weights)}.", _CLIENT)


def _layouts(weights: Tensors) -> Iterator[tuple[Tensors, Tensors]]:
    """The weights as they are, then under each longer prefix that holds most of them, with the rest beside."""
    inside, outside = weights, dict[str, Any]()
    for _ in range(8):
        yield inside, outside
        name, most = Counter(map(top, inside)).most_common(1)[0]
        if 2 * most <= len(inside) or name in inside:
            return
        outside = {key: tensor for key, tensor in inside.items() if top(key) != name} | outside
        inside = {key.partition(".")[2]: tensor for key, tensor in inside.items() if top(key) == name}


def _matches(
    inside: Tensors, outside: Tensors, options: ModelOptions, faults: dict[str, list[str]], arguments: Mapping[str, Any]
) -> Iterator[Candidate]:
    inside = {name: tensor for name, tensor in inside.items() if not name.startswith(_AUXILIARY)}
    try:
        with Blank():
            face = face_network(inside)
    except (LookupError, ValueError) as error:
        face, faults["a face network"] = None, [f"{error} is missing or has another shape"]
    if face and options.arch in (None, face.arch):
        modules = set(map(top, face.network.state_dict()))
        own = {name: one for name, one in inside.items() if top(name) in modules and not name.startswith(face.unused)}
        faults[face.arch] = _mismatches(face.network.state_dict(), own)
        if not faults[face.arch]:
            _load(face.network, own)
            usual = Assumed(size=64, mean=(0.5 * face.centred,) * 3, std=(1 - 0.5 * face.centred,) * 3)
            body = Candidate(face.arch, face.network, size=face.size, usual=usual)
            rest = {name: tensor for name, tensor in inside.items() if top(name) not in modules} | outside
            slot = next((top(name) for name in rest if top(name) == "fc_layer"), "head")
            yield from _headed(body, slot, face.width, {}, rest, options, faults)
        return
    matched = False
    for arch in _likely(inside, options.arch):
        found = list(_from_library(arch, inside, outside, options, faults, arguments))
        yield from found
        if found and options.arch:
            return
        matched |= bool(found)
    if not matched and "fc_norm.weight" in inside and "global_pool" not in arguments:  # a transformer that averages
        renamed = {name.removeprefix("fc_"): tensor for name, tensor in inside.items()}
        for arch in (arch for arch in _likely(renamed, options.arch) if not in_torchvision(arch)):
            yield from _from_library(arch, inside, outside, options, faults, {**arguments, "global_pool": "avg"})


def _likely(weights: Tensors, stated: str | None) -> list[str]:
    """The architectures with just these tensors or, for the sake of the message, the nearest."""
    if stated:
        known = [arch for entry in entries() for arch in entry.archs if stated in (arch, arch.removeprefix("timm/"))]
        return known or [stated]
    present = set(map(top, weights))
    possible = [entry for entry in entries() if present.issuperset(entry.parts)]
    found = {parts: signature(weights, parts) for parts in {entry.parts for entry in possible}}
    if exact := [entry for entry in possible if found[entry.parts][0] == entry.signature]:
        most = max(len(entry.parts) for entry in exact)
        archs = [arch for entry in exact if len(entry.parts) == most for arch in entry.archs]
        return sorted(archs, key=lambda arch: (not in_torchvision(arch), len(arch), arch))
    possible.sort(key=lambda entry: (-len(entry.parts), abs(found[entry.parts][1] / entry.size - 1)))
    return [entry.archs[0] for entry in possible[:3] if 0.5 < found[entry.parts][1] / entry.size < 2]


def _from_library(
    arch: str,
    inside: Tensors,
    outside: Tensors,
    options: ModelOptions,
    faults: dict[str, list[str]],
    arguments: Mapping[str, Any],
) -> Iterator[Candidate]:
    with Blank():
        network = build(arch, 2, **arguments)
        last, size = last_layer(network), _size(network, inside, options)
        given = inside.get(f"{last}.weight")
        network = build(arch, len(given) if given is not None and given.dim() else 2, size, **arguments)
    _adapt_stem(network, inside)
    state, shown = network.state_dict(), arch if in_torchvision(arch.removeprefix("timm/")) else arch.split("/")[-1]
    modules = set(map(top, state))
    own = {name: tensor for name, tensor in inside.items() if top(name) in modules}
    rest = {name: tensor for name, tensor in inside.items() if top(name) not in modules} | outside
    body = Candidate(shown, network, {"arch": shown}, size=size)

    faults[shown] = _mismatches(state, own)
    spare = _bookkeeping(rest)
    if not faults[shown] and len(spare) == len(rest):
        _load(network, own)
        yield replace(body, left_out=spare)
        return
    for slot in dict.fromkeys([last, top(last)]):  # the last layer was replaced, or else the whole classifier
        head = {name: tensor for name, tensor in own.items() if name.startswith(f"{slot}.")}
        trunk = {name: tensor for name, tensor in own.items() if name not in head}
        linear = next((one for one in network.get_submodule(slot).modules() if isinstance(one, nn.Linear)), None)
        wrong = _mismatches({name: one for name, one in state.items() if not name.startswith(f"{slot}.")}, trunk)
        faults[shown] = min(wrong or faults[shown], faults[shown] or wrong, key=len)
        if linear and not wrong:
            network.set_submodule(slot, nn.Identity())
            _load(network, trunk)
            yield from _headed(body, slot, linear.in_features, head, rest, options, faults)
            return


def _headed(
    body: Candidate,
    slot: str,
    width: int,
    own: Tensors,
    rest: Tensors,
    options: ModelOptions,
    faults: dict[str, list[str]],
) -> Iterator[Candidate]:
    spare = _bookkeeping(rest)
    layers = own | {name: tensor for name, tensor in rest.items() if name not in spare}
    body = replace(body, left_out=spare)
    if not layers:
        yield replace(body, headless=True)
        return
    try:
        heads = possible_heads(layers, width, options, on_faces=body.usual is not None)
    except Misfit as misfit:
        faults[body.arch] = [str(misfit)]
        return
    for head in heads:
        network = twin(body.network)
        holder, _, name = slot.rpartition(".")
        network.get_submodule(holder).add_module(name, head.layers)
        yield replace(body, network=network, settings={**body.settings, **head.settings})


def _bookkeeping(weights: Tensors) -> tuple[str, ...]:
    """What a training wrapper keeps beside the network: class weights, metrics, a centre loss's centres."""
    return tuple(
        name
        for name, tensor in weights.items()
        if (tensor.dim() != 2 or "cent" in name)
        and _BOOKKEEPING.search(name)
        and f"{top(name)}.running_var" not in weights
        if not (name.endswith(".bias") and weights.get(f"{name[:-5]}.weight", tensor).dim() == 2)
    )


def _size(network: nn.Module, weights: Tensors, options: ModelOptions) -> int | tuple[int, int] | None:
    """The input size of a network that fixes one. A transformer's shows in its position embedding."""
    config = getattr(network, "pretrained_cfg", {})
    usual = config["input_size"][-1] if config.get("fixed_input_size") else getattr(network, "image_size", None)
    if usual is None or options.size:
        return options.size if usual else None
    for name, expected in network.state_dict().items():
        if name in ("pos_embed", "encoder.pos_embedding") and name in weights and weights[name].dim() == 3:
            grid = math.isqrt(expected.shape[1])
            with suppress(ValueError):
                return usual // grid * math.isqrt(weights[name].shape[1] - (expected.shape[1] - grid**2)) or usual
    return usual


def _adapt_stem(network: nn.Module, weights: Tensors) -> None:
    for name, stem in network.named_modules():
        grey = (given := weights.get(f"{name}.weight")) is not None and given.shape[1:2] == (1,)
        if grey and isinstance(stem, nn.Conv2d) and (stem.in_channels, stem.groups) == (3, 1):
            stem.in_channels, stem.weight = 1, nn.Parameter(stem.weight[:, :1].clone())


def _load(network: nn.Module, weights: Tensors, *, assign: bool = True) -> None:
    state = network.state_dict()  # its own dict has the version marks that MNASNet asks for
    state.update({name: tensor.to(state[name].dtype) for name, tensor in weights.items() if name in state})
    network.load_state_dict(state, assign=assign)


def _mismatches(expected: Tensors, given: Tensors) -> list[str]:
    return [
        *(f"{name} is missing" for name in expected if name not in given and not COMPUTED.search(name)),
        *(f"{name} is extra" for name in given if name not in expected and not COMPUTED.search(name)),
        *(
            f"{name} has shape {tuple(given[name].shape)}, not {tuple(expected[name].shape)}"
            for name in given
            if name in expected and given[name].shape != expected[name].shape
        ),
    ]

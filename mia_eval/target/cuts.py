"""Cutting a network after any module. All that the later layers use of the earlier ones counts as sent."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from mia_eval.target.classifier import Classifier, Port, first_tensor

Edge = tuple[Any, int]  # a tensor in the autograd graph: the node that made it, and which of its outputs it is


@dataclass(frozen=True)
class Cut:
    """`whole` is False where something crosses that no module takes or gives, and so cannot be read."""

    classifier: Classifier
    shapes: tuple[tuple[int, ...], ...]
    whole: bool = True


def cut_at(classifier: Classifier, split: str, images: Tensor, *, has_server: bool = True) -> Cut:
    """Follow the output's graph back to where it meets tensors that existed when the split's module finished."""
    alone = classifier.at(split)
    with torch.no_grad():
        shape = tuple(alone.served(images).shape[1:])
    if not has_server:
        return Cut(alone, (shape,))

    ports: dict[Edge, tuple[Port, tuple[int, ...]]] = {}
    calls, at_cut = Counter[tuple[str, bool]](), list[tuple[int, Edge]]()

    def record(name: str, is_input: bool, _: nn.Module, arguments: Any, output: Any = None) -> None:
        if at_cut:
            return
        for index, tensor in enumerate(tree_leaves(arguments if is_input else output)):
            if isinstance(tensor, Tensor) and tensor.grad_fn and len(tensor) == len(images):
                port = Port(name, is_input, calls[name, is_input], index)
                ports[tensor.grad_fn, tensor.output_nr] = port, tuple(tensor.shape[1:])
        calls[name, is_input] += 1
        if name == split and not is_input:
            sent = first_tensor(output)
            marker: Any = (torch.ones(1, requires_grad=True) * 1).grad_fn  # nodes are numbered as they are made
            at_cut.append((marker._sequence_nr(), (sent.grad_fn, sent.output_nr)))

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in classifier.network.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(record, name, True)))
            hooks.enter_context(module.register_forward_hook(partial(record, name, False)))
        output = replace(classifier, tap=None, detour=None).served(images.clone().requires_grad_())
    (number, own), crossing = at_cut[0], set[Edge]()
    pending, seen = [output.grad_fn] if output.grad_fn else [], set[Any]()
    while pending:
        for edge in pending.pop().next_functions:
            node: Any = edge[0]
            if node is not None and node._sequence_nr() < number:
                crossing.add(edge)
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    others = [found for edge, found in ports.items() if edge in crossing and edge != own]
    skips = tuple(port for port, _ in others)
    return Cut(replace(alone, skips=skips), (shape, *(one for _, one in others)), crossing <= {own, *ports})


@torch.no_grad()
def operations(classifier: Classifier, images: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        classifier(images)
    return counter.get_total_flops()

"""torchvision's and timm's classifiers, and the index that finds one by its tensors without building them all."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchvision import models

from mia_eval.support.errors import InputError, suggest
from mia_eval.support.files import digest
from mia_eval.support.tensors import Tensors

INDEX = Path(__file__).with_name("catalogue.tsv")
TRANSFORMED = "+transform_input"  # torchvision sets this flag with ImageNet weights, and no state dict records it

# Versions of the libraries differ on whether they save these, and each is computed when the network is built.
COMPUTED = re.compile(r"(num_batches_tracked|relative_position_index|relative_coords_table|attn_mask|bias_idxs)$")
_GROWS_WITH_THE_IMAGE = re.compile(r"pos_embed|relative_position_bias")
_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "erfinv_"}


@dataclass(frozen=True)
class Entry:
    """The architectures whose tensors are the same outside the head. `parts` are the other top-level modules."""

    parts: tuple[str, ...]
    signature: str
    size: int
    archs: tuple[str, ...]


@cache
def entries() -> list[Entry]:
    rows = (line.split("\t") for line in INDEX.read_text(encoding="utf-8").splitlines())
    return [
        Entry(tuple(parts.split()), signature, int(size), tuple(archs.split()))
        for archs, signature, size, parts in rows
    ]


def top(name: str) -> str:
    return name.partition(".")[0]


def signature(weights: Tensors, parts: Iterable[str]) -> tuple[str, int]:
    """A hash of these modules' shapes that a grey stem or another input size leaves alone, and their size."""
    wanted = set(parts)
    shapes = {
        name: list(one.shape) for name, one in weights.items() if top(name) in wanted and not COMPUTED.search(name)
    }
    for name, shape in shapes.items():
        if _GROWS_WITH_THE_IMAGE.search(name):
            shape.clear()
        elif len(shape) == 4 and shape[1] == 3:
            shape[1] = 1
    return digest(shapes)[:12], sum(torch.Size(shape).numel() for shape in shapes.values())


def in_torchvision(arch: str) -> bool:
    return arch.removesuffix(TRANSFORMED) in _torchvision_names()


@cache
def _torchvision_names() -> list[str]:
    return models.list_models(module=models)


def build(arch: str, classes: int, size: int | tuple[int, int] | None = None, **options: Any) -> nn.Module:
    """A new network with random weights. `size` matters only to those that fix their input size."""
    if in_torchvision(arch):
        name = arch.removesuffix(TRANSFORMED)
        if name in ("inception_v3", "googlenet"):
            options |= {"aux_logits": False, "init_weights": False, "transform_input": name != arch}
        if name.startswith("vit_") and isinstance(size, int):
            options["image_size"] = size
        return models.get_model(name, num_classes=classes, **options)
    import timm  # slow to import

    name = arch.removeprefix("timm/")
    if name not in timm.list_models():
        known = dict.fromkeys([*_torchvision_names(), *timm.list_models()])
        raise InputError(f"'{arch}' is neither a torchvision nor a timm classifier.", suggest(name, known))
    if size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options = {"img_size": size} | options
    options["num_classes"] = classes
    return timm.create_model(name, **options)


def last_layer(network: nn.Module) -> str:
    """The name of the module that gives a library's classifier its logits."""
    named = getattr(network, "pretrained_cfg", {}).get("classifier")
    if named:
        return named if isinstance(named, str) else named[0]
    return [name for name, module in network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]


class Blank(TorchFunctionMode):
    """Inside, new layers hold zeros. Drawing weights that are about to be replaced is most of the time to build."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            tensor = args[0] if args else (kwargs or {})["tensor"]
            tensor.detach().zero_()
            return tensor
        return func(*args, **kwargs or {})

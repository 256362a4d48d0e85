"""What a torch file may name, and the stand-ins that keep any of it from running.

torch's restricted unpickler calls whatever it is allowed to name, with arguments from the file. So it is never handed
a layer's real class: a layer is given its attributes, and its constructor does not run.
"""

from collections import OrderedDict
from enum import Enum
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import fx, nn
from torch.nn import functional as F

from mia_eval.support.errors import InputError

_LAYER_PACKAGES = (
    *("torch.nn.modules.", "torch.nn.parallel.data_parallel.", "timm.models.", "timm.layers."),
    *("torchvision.models.", "torchvision.ops.", "torchvision.transforms."),
)
_ACTIVATIONS = {
    f"{function.__module__}.{function.__name__}": function
    for function in (F.relu, F.relu6, F.leaky_relu, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid)
}
_SETTINGS_PACKAGES = ("argparse.", "pathlib.", "datetime.", "omegaconf.", "torch.optim.")
_SETTINGS = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "types.SimpleNamespace", "functools.partial"),
    *("numpy.dtype", "numpy.ndarray", "torch.torch_version.TorchVersion", "typing.Any"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"builtins.{name}" for name in ("dict", "list", "tuple", "int", "long", "float", "str", "bool", "range")),
)
_MAPPINGS = (
    *("collections.defaultdict", "easydict.EasyDict", "yacs.config.CfgNode"),
    *(f"{package}.utilities.data.AttributeDict" for package in ("lightning.fabric", "lightning_fabric")),
    *(f"{package}.utilities.parsing.AttributeDict" for package in ("lightning.pytorch", "pytorch_lightning")),
)


class _Ignored:
    """What training scripts save beside the weights."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __call__(self, *_: object, **__: object) -> None:
        raise InputError("The model calls a function that its file holds.", "If you trust it, add --trust-model.")


class _Mapping:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _Layer:
    real: ClassVar[type[nn.Module]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = self.real  # type: ignore[assignment]
        self.__setstate__(state)


def stand_in(name: str) -> Any:
    """What to give the unpickler for this dotted name, or None if it could run code."""
    if name in _SETTINGS or name.startswith(_SETTINGS_PACKAGES):
        return _Ignored
    if name in _MAPPINGS:
        return _Mapping
    if not name.startswith(_LAYER_PACKAGES):
        return _ACTIVATIONS.get(name)
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(import_module(module), attribute)
    except ImportError, AttributeError:
        return None
    if not isinstance(found, type) or not f"{found.__module__}.".startswith(_LAYER_PACKAGES):
        return None
    if issubclass(found, fx.GraphModule | torch.jit.ScriptModule):  # these keep source code among their attributes
        return None
    if issubclass(found, nn.Module):
        return type(attribute, (_Layer,), {"real": found})
    return found if issubclass(found, Enum) else _Ignored

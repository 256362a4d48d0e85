"""Reading StyleGAN2 generators without running anything from their files."""

import io
import math
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mia_eval.sdk import InputError, Tensors, as_archive, read_weights
from mia_eval_builtin.priors import fitted
from mia_eval_builtin.priors.stylegan2_network import Parameters

_WHAT = "a stylegan2-ada-pytorch .pkl, or a rosinality checkpoint with `g_ema`"
_MOST_MODULES = 10_000


def read_generator(path: Path) -> Parameters:
    if fitted.is_safetensors(path):
        tensors, licence = fitted.read_fitted("stylegan2", path)
        return Parameters(tensors, licence=licence)
    with path.open("rb") as file:
        start = file.read(32)
    is_torch_file = not start.startswith(b"\x80") or b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19" in start  # its magic number
    return _from_rosinality(path) if is_torch_file else _from_nvidia(path)


class _Record:
    """Stands in for an object: it keeps what the pickle says of it, and does nothing."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __setstate__(self, state: object) -> None:
        pass


def _storage(data: bytes) -> _Record:
    # torch's own `_load_from_bytes` unpickles its argument with no restriction.
    with warnings.catch_warnings(action="ignore"):
        storage = torch.load(as_archive(io.BytesIO(data)), map_location="cpu", weights_only=True)
        return _Record(torch.empty(0, dtype=storage.dtype).set_(storage))


def _tensor(storage: _Record, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object) -> _Record:
    if math.prod(size) > storage.value.numel():  # as_strided checks the bounds, but a zero stride has none
        raise ValueError("a tensor is larger than its storage")
    return _Record(storage.value.as_strided(size, stride, offset))


def _scalar(dtype: _Record, data: bytes) -> float:
    if dtype.value not in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"):
        raise ValueError(f"a NumPy scalar has the type {dtype.value}")
    return np.frombuffer(data, dtype.value).item()


_CONTAINERS = {"collections.OrderedDict": OrderedDict, "builtins.set": set}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch_utils.persistence._reconstruct_persistent_obj": lambda meta: _Record(meta["state"]),
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "numpy.dtype": lambda name, *_: _Record(name),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}


class _Unpickler(pickle.Unpickler):
    """A pickle can set attributes on what it names, so it gets only built-in types and throwaway objects."""

    source: Path

    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}"
        if wanted in _CONTAINERS:
            return _CONTAINERS[wanted]
        if wanted == "dnnlib.util.EasyDict":
            return type("EasyDict", (dict,), {})
        if wanted in _BUILDERS:
            return lambda *arguments: _BUILDERS[wanted](*arguments)
        if module.startswith("dnnlib.tflib"):
            raise InputError(
                f"{self.source} is a TensorFlow StyleGAN2.", "Convert it with legacy.py from stylegan2-ada-pytorch."
            )
        raise InputError(
            f"{self.source} asks for {wanted:.80}, which no StyleGAN2 file needs and which could run code.",
            f"Give the path of {_WHAT}.",
        )


def _modules(generator: _Record) -> Iterator[tuple[str, Mapping[str, Any]]]:
    pending = [("", generator)]
    for _ in range(_MOST_MODULES):  # a pickle can hold a cycle
        if not pending:
            return
        prefix, module = pending.pop()
        yield prefix, module.value
        pending += [(f"{prefix}{name}.", child) for name, child in module.value["_modules"].items() if child]
    raise ValueError("its modules never end")


def _from_nvidia(path: Path) -> Parameters:
    try:
        with path.open("rb") as file:
            unpickler = _Unpickler(file)
            unpickler.source = path
            modules = dict(_modules(unpickler.load()["G_ema"]))
        tensors = {
            prefix + name: record.value.float()
            for prefix, state in modules.items()
            for name, record in (*state["_parameters"].items(), *state["_buffers"].items())
            if record is not None
        }
        if "synthesis.b4." not in modules:
            raise InputError(f"{path} is not a StyleGAN2 generator (StyleGAN3, perhaps).", f"Give the path of {_WHAT}.")
        if (architecture := modules["synthesis.b4."]["architecture"]) != "skip":
            raise InputError(f"{path} has the '{architecture}' architecture.", "Only the usual one, 'skip', is read.")
        clamp = modules["synthesis.b4.conv1."].get("conv_clamp")
        return Parameters(tensors, None if clamp is None else float(clamp), float(modules["mapping.fc0."]["bias_gain"]))
    except InputError:
        raise
    except Exception:  # a damaged pickle can raise anything
        raise InputError(f"{path} is damaged, cut short or not a generator.", f"Give the path of {_WHAT}.") from None


def _from_rosinality(path: Path) -> Parameters:
    stored = read_weights(path, _WHAT)
    try:
        theirs: Tensors = stored.get("g_ema", stored)
        ours = {"synthesis.b4.const": theirs["input.input"][0]}
        if isinstance(stored.get("latent_avg"), Tensor):
            ours["mapping.w_avg"] = stored["latent_avg"].flatten()
        for key, tensor in theirs.items():
            if key.startswith("style."):
                _, number, part = key.split(".")
                ours[f"mapping.fc{int(number) - 1}.{part}"] = tensor
        for index in range(sum(key.startswith("noises.") for key in theirs)):
            block = f"synthesis.b{4 << (index + 1) // 2}"
            source, layer = f"convs.{index - 1}" if index else "conv1", f"{block}.conv{1 - index % 2}"
            ours |= _modulated(theirs, source, layer)
            ours[f"{layer}.weight"] = ours[f"{layer}.weight"] / math.sqrt(ours[f"{layer}.weight"][0].numel())
            ours[f"{layer}.bias"] = theirs[f"{source}.activate.bias"]
            ours[f"{layer}.noise_strength"] = theirs[f"{source}.noise.weight"][0]
            ours[f"{layer}.noise_const"] = theirs[f"noises.noise_{index}"][0, 0]
            if index % 2 == 0:
                source = f"to_rgbs.{index // 2 - 1}" if index else "to_rgb1"
                ours |= _modulated(theirs, source, f"{block}.torgb")
                ours[f"{block}.torgb.bias"] = theirs[f"{source}.bias"].flatten()
    except (LookupError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is not a StyleGAN2 generator ({error!r:.80}).", f"Give the path of {_WHAT}."
        ) from None
    return Parameters(ours)


def _modulated(theirs: Tensors, source: str, layer: str) -> Tensors:
    return {
        f"{layer}.weight": theirs[f"{source}.conv.weight"][0],
        f"{layer}.affine.weight": theirs[f"{source}.conv.modulation.weight"],
        f"{layer}.affine.bias": theirs[f"{source}.conv.modulation.bias"],
    }

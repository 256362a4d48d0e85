"""Reading and hashing tensors without running code from their files."""

import hashlib
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mia_eval.support.errors import InputError, gist

Tensors = dict[str, Tensor]


class _Ignored:
    """Stands in for what training scripts save beside the weights, so that none of it is ever built."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_BESIDE_WEIGHTS = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


class CarriesCode(InputError):
    """The file cannot be opened without running code from it."""


def read_weights(path: Path, what: str) -> Any:
    """What a torch or safetensors file holds, provided that it is only tensors and plain containers."""
    with path.open("rb") as file:
        start = file.read(64)
    cure = f"Give the path of {what}."
    if not start:
        raise InputError(f"{path} is empty.", cure)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself.", "Fetch it with: git lfs pull")
    if start[8:9] == b"{":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path} is damaged or cut short ({gist(error)}).", "Copy it again.") from None
    if not start.startswith((b"PK", b"\x80")):
        raise InputError(f"{path} is not a PyTorch or safetensors file.", cure)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals([(_Ignored, name) for name in _BESIDE_WEIGHTS]),
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named or "TorchScript" in str(error):
            content = f"a Python object ({named[1]})" if named else "a TorchScript program"
            raise CarriesCode(f"{path} holds {content}, and opening it could run code.", cure) from None
        raise InputError(f"{path} is damaged, cut short or not a PyTorch file.", cure) from None


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()

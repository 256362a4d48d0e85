"""Reading and hashing tensors without running code from their files."""

import hashlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mia_eval.support.errors import InputError, gist, some
from mia_eval.support.old_torch_files import NotOnlyTensors, as_archive
from mia_eval.support.pickles import stand_in

Tensors = dict[str, Tensor]

TORCHSCRIPT, EXPORTED = "a TorchScript program", "a torch.export program (.pt2)"
_FROM_ONNX = "Give the PyTorch weights that it was exported from, or convert it with onnx2torch.convert(path)"
_FROM_KERAS = "Export it to ONNX (model.export(path, format='onnx')), then convert that with onnx2torch.convert(path)"
_THEN = "and pass the module to mia_eval.audit()."


class CarriesCode(InputError):
    """The file cannot be opened without running code from it. `content` says what it holds."""

    def __init__(self, path: Path, content: str, cure: str) -> None:
        super().__init__(f"{path} holds {content}, and opening it could run code.", cure)
        self.content = content


def read_weights(path: Path, what: str) -> Any:
    """What a torch or safetensors file holds, provided that it is only tensors, containers and known layers."""
    with path.open("rb") as file:
        start = file.read(132)
    cure = f"Give the path of {what}."
    if start[8:9] == b"{":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path} is damaged or cut short ({gist(error)}).", "Copy it again.") from None
    if start.startswith(b"PK"):
        _check_archive(path, cure)
    elif not start.startswith(b"\x80"):
        raise _other_kind(path, start, cure)
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            archive = file if start.startswith(b"PK") else as_archive(file)
            names = torch.serialization.get_unsafe_globals_in_checkpoint(archive)
            allowed = {name: stand_in(name) for name in sorted(names)}
            if unknown := [name for name, harmless in allowed.items() if harmless is None]:
                raise CarriesCode(path, f"a Python object ({some(unknown, 2)})", cure)
            archive.seek(0)
            with torch.serialization.safe_globals([(harmless, name) for name, harmless in allowed.items()]):
                return torch.load(archive, map_location="cpu", weights_only=True)
    except CarriesCode:
        raise
    except NotOnlyTensors:
        raise CarriesCode(path, "a Python object", cure) from None
    except Exception as error:  # a damaged pickle can raise anything
        refusal = str(error) if isinstance(error, pickle.UnpicklingError) else ""
        if named := re.search(r"GLOBAL (\S+)", refusal):
            raise CarriesCode(path, f"a Python object ({named[1]})", cure) from None
        if re.search(r"Unsupported operand (149|66|67)\b", refusal):  # a frame, or bytes
            raise CarriesCode(path, "a pickle in a newer protocol than torch.save's default", cure) from None
        raise InputError(f"{path} is damaged, or was not written by torch.save.", cure) from None


def _check_archive(path: Path, cure: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] or name for name in archive.namelist()}
    except zipfile.BadZipFile, ValueError, NotImplementedError:
        raise InputError(f"{path} is cut short or damaged: its archive has no whole index.", "Copy it again.") from None
    if "constants.pkl" in members:
        raise CarriesCode(path, TORCHSCRIPT, cure)
    if members & {"models/model.json", "serialized_exported_program.json"}:
        raise CarriesCode(path, EXPORTED, cure)
    if "model.weights.h5" in members:
        raise InputError(f"{path} is a Keras model, which is not read.", f"{_FROM_KERAS} {_THEN}")
    if "data.pkl" not in members:
        raise InputError(f"{path} is a zip of other files ({some(sorted(members))}), not a PyTorch file.", cure)


def _other_kind(path: Path, start: bytes, cure: str) -> InputError:
    if not start:
        return InputError(f"{path} is empty.", cure)
    if start.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a Git LFS pointer, not the file itself.", "Fetch it with: git lfs pull")
    if start.startswith(b"\x89HDF") or start[4:8] == b"TFL3" or path.suffix.lower() in (".pb", ".keras"):
        return InputError(f"{path} is a Keras or TensorFlow model, which is not read.", f"{_FROM_KERAS} {_THEN}")
    if path.suffix.lower() == ".onnx" or re.match(rb"\x08[\x03-\x1f][\x12\x3a]", start):
        return InputError(f"{path} is an ONNX model, which has no gradients to attack.", f"{_FROM_ONNX} {_THEN}")
    if start[128:] == b"DICM":
        return InputError(f"{path} is a DICOM image, not a model.", cure)
    if start.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        return InputError(f"{path} is a web page, as a failed download leaves.", "Download the file again.")
    return InputError(f"{path} is not a PyTorch or safetensors file.", cure)


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A small tensor, sent from the CPU without waiting for the work that the device has queued.

    CUDA has copied it aside when this returns. MPS would read it later, when it may be gone.
    """
    return tensor.to(device, non_blocking=device.type != "mps")

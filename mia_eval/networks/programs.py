"""Models that are code: pickles, TorchScript, exported programs and factories. Only trusted ones come here."""

import runpy
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.jit import _serialization
from torch.utils._pytree import tree_map

from mia_eval.support.errors import InputError, gist
from mia_eval.support.tensors import EXPORTED, TORCHSCRIPT


class Program(nn.Module):
    """A compiled model, whose layers cannot be reached. `batch` is the only batch size that it takes, if any."""

    def __init__(self, program: nn.Module, batch: int | None = None, size: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.hidden = (program,)  # not a child, since it refuses hooks, and an exported one refuses eval() too
        self.batch, self.image_size = batch, size
        for parameter in program.parameters():
            parameter.requires_grad_(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.hidden[0]._apply(fn)
        return self

    def forward(self, images: Tensor) -> Any:
        if self.batch is None:
            return self.hidden[0](images)
        padded = torch.cat([images, images[:1].expand(-len(images) % self.batch, -1, -1, -1)])
        parts = [self.hidden[0](part) for part in padded.split(self.batch)]
        return tree_map(lambda *pieces: torch.cat(pieces)[: len(images)], *parts)


def load_trusted(path: Path, content: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            if content == TORCHSCRIPT:
                return _serialization.load(file, map_location="cpu")  # torch 2.16 has no public name for it
            if content == EXPORTED:
                return _exported(torch.export.load(file))
            return torch.load(file, map_location="cpu", weights_only=False)
    except Exception as error:  # the file's own code is running
        raise InputError(
            f"{path} could not be loaded: {gist(error)}.",
            "Make the code that defines the model importable (PYTHONPATH), or pass the module to mia_eval.audit().",
        ) from None


def _exported(program: torch.export.ExportedProgram) -> Program:
    (name,) = program.graph_signature.user_inputs
    batch, _, height, width = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    return Program(program.module(), batch if isinstance(batch, int) else None, size)


def call_factory(factory: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Call `package.module:function` or `file.py:function`. The working folder is importable meanwhile."""
    source, _, function = factory.rpartition(":")
    folder = str(Path(source).expanduser().parent.resolve() if source.endswith(".py") else Path.cwd())
    sys.path.insert(0, folder)
    try:
        first, *rest = function.split(".")
        names = (
            runpy.run_path(str(Path(source).expanduser())) if source.endswith(".py") else vars(import_module(source))
        )
        if first not in names:
            raise ImportError(f"{source} has no '{first}'")
        network = reduce(getattr, rest, names[first])(**arguments)
    except (Exception, SystemExit) as error:  # the user's own code is running
        raise InputError(
            f"The factory {factory} failed with {type(error).__name__}: {gist(error)}.",
            "It must be importable from here. Its keyword arguments go in `arguments`, such as {num_classes: 10}.",
        ) from None
    finally:
        sys.path.remove(folder)
    if not isinstance(network, nn.Module):
        raise InputError(f"The factory {factory} returned a {type(network).__name__}.", "Return a torch.nn.Module.")
    return network

"""The differentiable wrapper that takes images in [0, 1] to a network's outputs, or to any module's."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from mia_eval.data.pixels import Size, height_and_width, resize
from mia_eval.networks.heads import main_output
from mia_eval.profile.schema import Channels, Outputs
from mia_eval.support.errors import InputError
from mia_eval.support.tensors import moved

_LUMA = (0.299, 0.587, 0.114)  # as Pillow and OpenCV make an image grey


@dataclass(frozen=True)
class Preprocessing:
    """`crop` is the share of the shorter side that a central square keeps. Without it, images are resized whole.

    `mean` and `std` follow the order of `channels`. A grey model takes the first of each.
    """

    size: Size
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    crop: float | None = None
    channels: Channels = "rgb"

    @property
    def side(self) -> int:
        return max(height_and_width(self.size))

    def __str__(self) -> str:
        mean, std = ("/".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        crop = f", central crop {self.crop:g}" if self.crop else ""
        channels = "" if self.channels == "rgb" else f", {self.channels}"
        size = self.size if isinstance(self.size, int) else "×".join(map(str, self.size))
        return f"{size} pixels{crop}{channels}, mean {mean}, std {std}"


@dataclass(frozen=True)
class Bridge:
    """Carries gradients from `module` straight to the input, past a step such as rounding that has none."""

    module: str
    gain: float


@dataclass(frozen=True)
class Port:
    """One tensor among a module's inputs or outputs, at one of its calls."""

    module: str
    is_input: bool
    call: int
    index: int


@dataclass(frozen=True)
class Detour:
    """A change to the first output of one module: a defense at its split. A tap there reads the output unchanged."""

    module: str
    change: Callable[[Tensor], Tensor]


class _Reached(BaseException):
    """Ends a forward pass at the tapped module. Not an Exception, so that a network's own handlers let it by."""

    def __init__(self, inputs: tuple[Any, ...], output: Any) -> None:
        self.inputs = inputs
        self.output = output


@dataclass(frozen=True)
class Classifier:
    """A frozen network behind its preprocessing. With a `tap`, it stops at that module's first output.

    A binary model's one logit is given as two. `squashed` says that a sigmoid ends the network, and is undone.
    With `skips`, the tapped output and theirs are given flattened, side by side.
    """

    network: nn.Module
    preprocessing: Preprocessing
    tap: str | None = None
    bridge: Bridge | None = None
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format
    outputs: Outputs = "classes"
    squashed: bool = False
    skips: tuple[Port, ...] = ()
    detour: Detour | None = None

    def __call__(self, images: Tensor) -> Tensor:
        return self.read(images)[1]

    def at(self, tap: str | None) -> Classifier:
        return replace(self, tap=tap, skips=())

    def normalise(self, images: Tensor) -> Tensor:
        constants = torch.tensor([self.preprocessing.mean, self.preprocessing.std, _LUMA], dtype=images.dtype)
        mean, std, luma = moved(constants, images.device)[..., None, None]
        images = resize(images, self.preprocessing.size)
        if self.preprocessing.channels == "grey":
            return ((images * luma).sum(1, keepdim=True) - mean[0]) / std[0]
        return ((images.flip(1) if self.preprocessing.channels == "bgr" else images) - mean) / std

    def read(self, images: Tensor) -> tuple[tuple[Any, ...], Tensor]:
        """The tapped module's inputs, and its output in float32."""
        inputs, output = self._run(images)
        if self.squashed and self.tap is None:
            output = output.logit(1e-7)
        if output.shape[1:] == (1,):
            output = torch.cat([-output, output], dim=1) / 2
        return inputs, output

    def served(self, images: Tensor) -> Tensor:
        """The output as the network gives it."""
        return self._run(images)[1]

    def _run(self, images: Tensor) -> tuple[tuple[Any, ...], Tensor]:
        inputs = self.normalise(images).to(self.dtype, memory_format=self.layout)
        crossing: dict[Port, Tensor] = {}
        with ExitStack() as hooks:
            for port in self.skips:  # copied, since a later layer may work in place
                hooks.enter_context(self.watch(port, lambda seen, port=port: crossing.update({port: seen.clone()})))  # type: ignore[misc]
            if self.bridge:
                hooks.enter_context(self._bridged(self.bridge, inputs))
            if self.tap is not None:
                hooks.enter_context(self.network.get_submodule(self.tap).register_forward_hook(_stop))
            if self.detour:
                hooks.enter_context(self._diverted(self.detour))
            try:
                output = self.network(inputs)
            except _Reached as reached:
                parts = [_sent(reached.output, str(self.tap)), *(crossing[port].float() for port in self.skips)]
                return reached.inputs, torch.cat([part.flatten(1) for part in parts], 1) if self.skips else parts[0]
        if self.tap is not None:
            raise InputError(f"The module '{self.tap}' never runs.", "Name one that does: see mia-eval inspect.")
        output = main_output(self.network, output).float()
        return (), output.reshape(len(output), -1) if output.dim() == 1 or output.shape[2:] == (1, 1) else output

    def watch(self, port: Port, see: Callable[[Tensor], object]) -> torch.utils.hooks.RemovableHandle:
        module, calls = self.network.get_submodule(port.module), count()

        def hook(_: nn.Module, arguments: Any, output: Any = None) -> None:
            if next(calls) == port.call:
                see(tree_leaves(arguments if port.is_input else output)[port.index])

        return module.register_forward_pre_hook(hook) if port.is_input else module.register_forward_hook(hook)

    def _diverted(self, detour: Detour) -> torch.utils.hooks.RemovableHandle:
        calls = count()

        def divert(_: nn.Module, __: Any, output: Any) -> Any:
            if next(calls):
                return output
            sent = first_tensor(output)
            with torch.autocast(sent.device.type, enabled=False):
                changed = detour.change(sent.float()).to(sent.dtype, copy=True)
            return tree_map(lambda one: changed if one is sent else one, output)

        return self.network.get_submodule(detour.module).register_forward_hook(divert)

    def _bridged(self, bridge: Bridge, inputs: Tensor) -> torch.utils.hooks.RemovableHandle:
        def straight_through(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            actual, *others = arguments
            smooth = bridge.gain * shaped_like(inputs.float(), actual)
            return (actual.detach() + (smooth - smooth.detach()).to(actual.dtype), *others)

        return self.network.get_submodule(bridge.module).register_forward_pre_hook(straight_through)


def shaped_like(images: Tensor, other: Tensor) -> Tensor:
    """The images as a first layer would get them, resized or flattened."""
    return (resize(images, (other.shape[-2], other.shape[-1])) if other.dim() == 4 else images).reshape(other.shape)


def _stop(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    raise _Reached(inputs, output)


def first_tensor(output: Any) -> Any:
    """The blocks of transformers wrap their one tensor in a tuple or a dict."""
    if isinstance(output, tuple | list | dict):
        parts = [part for part in (output.values() if isinstance(output, dict) else output) if part is not None]
        return parts[0] if len(parts) == 1 else output
    return output


def _sent(output: Any, tap: str) -> Tensor:
    if not isinstance(output := first_tensor(output), Tensor):
        raise InputError(f"The module '{tap}' returns a {type(output).__name__}, not a tensor.", "Name another module.")
    return output.float()


def log_probabilities(outputs: Tensor) -> Tensor:
    """Log-probabilities from whatever a model serves: logits, probabilities or their logarithms."""
    if are_probabilities(outputs):
        return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
    return outputs.log_softmax(1)


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())

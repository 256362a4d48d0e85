"""The differentiable wrapper that takes images in [0, 1] to a network's outputs, or to any module's."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mia_eval.data.pixels import resize
from mia_eval.support.errors import InputError

Channels = Literal["rgb", "bgr", "grey"]

_LUMA = (0.299, 0.587, 0.114)  # as Pillow and OpenCV make an image grey


@dataclass(frozen=True)
class Preprocessing:
    """`crop` is the share of the shorter side that a central square keeps. Without it, images are resized whole.

    `mean` and `std` follow the order of `channels`. A grey model takes the first of each.
    """

    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    crop: float | None = None
    channels: Channels = "rgb"

    def __str__(self) -> str:
        mean, std = ("/".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        crop = f", central crop {self.crop:g}" if self.crop else ""
        channels = "" if self.channels == "rgb" else f", {self.channels}"
        return f"{self.size} pixels{crop}{channels}, mean {mean}, std {std}"


@dataclass(frozen=True)
class Bridge:
    """Carries gradients from `module` straight to the input, past a step such as rounding that has none."""

    module: str
    gain: float


class _Reached(BaseException):
    """Ends a forward pass at the tapped module. Not an Exception, so that a network's own handlers let it by."""

    def __init__(self, inputs: tuple[Any, ...], output: Any) -> None:
        self.inputs = inputs
        self.output = output


@dataclass(frozen=True)
class Classifier:
    """A frozen network behind its preprocessing. With a `tap`, it stops at that module's first output."""

    network: nn.Module
    preprocessing: Preprocessing
    tap: str | None = None
    bridge: Bridge | None = None
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format

    def __call__(self, images: Tensor) -> Tensor:
        return self.read(images)[1]

    def at(self, tap: str | None) -> "Classifier":
        return replace(self, tap=tap)

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([self.preprocessing.mean, self.preprocessing.std])[..., None, None]
        images = resize(images, self.preprocessing.size)
        if self.preprocessing.channels == "grey":
            return ((images * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True) - mean[0]) / std[0]
        return ((images.flip(1) if self.preprocessing.channels == "bgr" else images) - mean) / std

    def read(self, images: Tensor) -> tuple[tuple[Any, ...], Tensor]:
        """The tapped module's inputs, and its output in float32."""
        inputs = self.normalise(images).to(self.dtype, memory_format=self.layout)
        with ExitStack() as hooks:
            if self.bridge:
                hooks.enter_context(self._bridged(self.bridge, inputs))
            if self.tap is not None:
                hooks.enter_context(self.network.get_submodule(self.tap).register_forward_hook(_stop))
            try:
                output = self.network(inputs)
            except _Reached as reached:
                return reached.inputs, _tensor(reached.output, f"The module '{self.tap}'", "Name another module.")
        if self.tap is not None:
            raise InputError(f"The module '{self.tap}' never runs.", "Name one that does: see mia-eval inspect.")
        return (), _tensor(
            self._logits_among(output), "The model", "Wrap it in a module that returns the logits alone."
        )

    def _logits_among(self, output: Any) -> Any:
        """Some models return (features, logits) and others the reverse, so the order is never what decides."""
        if isinstance(output, Mapping) and "logits" in output:
            return output["logits"]
        if not isinstance(output, Mapping | tuple | list):
            return output
        parts = output.values() if isinstance(output, Mapping) else output
        tables = [part for part in parts if isinstance(part, Tensor) and part.dim() == 2]
        inputs = {layer.in_features for layer in self.network.modules() if isinstance(layer, nn.Linear)}
        ends = tables if len(tables) == 1 else [table for table in tables if table.shape[1] not in inputs]
        return ends[0] if len(ends) == 1 else output

    def _bridged(self, bridge: Bridge, inputs: Tensor) -> torch.utils.hooks.RemovableHandle:
        def straight_through(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            actual, *others = arguments
            smooth = bridge.gain * shaped_like(inputs.float(), actual)
            return (actual.detach() + (smooth - smooth.detach()).to(actual.dtype), *others)

        return self.network.get_submodule(bridge.module).register_forward_pre_hook(straight_through)


def shaped_like(images: Tensor, other: Tensor) -> Tensor:
    """The images as a first layer would get them, resized or flattened."""
    return (resize(images, other.shape[-1]) if other.dim() == 4 else images).reshape(other.shape)


def _stop(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    raise _Reached(inputs, output)


def _tensor(output: Any, giver: str, cure: str) -> Tensor:
    if not isinstance(output, Tensor):
        raise InputError(f"{giver} returns a {type(output).__name__}, not a tensor.", cure)
    return output.float()


def log_probabilities(outputs: Tensor) -> Tensor:
    """Log-probabilities from whatever a model serves: logits, probabilities or their logarithms."""
    if are_probabilities(outputs):
        return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
    return outputs.log_softmax(1)


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())

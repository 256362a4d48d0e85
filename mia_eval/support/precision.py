"""Where lower precision is let in, and the test that any faster form of a function must pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# The largest relative error of the outputs, and the least mean cosine between the input gradients.
EXACT = (1e-3, 0.999)
BFLOAT16 = (0.05, 0.9)

_bfloat16 = ContextVar("bfloat16", default=False)


@contextmanager
def true_float32() -> Iterator[None]:
    """By default CUDA rounds a float32 convolution's inputs to ten bits, and a caller may have asked for the like."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = [cudnn.conv, backends.cuda.matmul, mkldnn.matmul, cudnn.rnn, mkldnn.conv]

    def turn(precisions: list[str]) -> None:
        convolutions, products, cpu_products, *_ = precisions
        cudnn.allow_tf32 = convolutions == "tf32"  # torch's two older switches raise when they differ from these
        older = "medium" if cpu_products == "bf16" else "high" if products == "tf32" else "highest"
        torch.set_float32_matmul_precision(older)
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    before = [switch.fp32_precision for switch in switches]
    turn(["ieee"] * len(switches))
    try:
        yield
    finally:
        turn(before)


def draws_in_bfloat16() -> bool:
    """Whether a prior may compute in bfloat16 just now, which it may only for a search's gradients."""
    return _bfloat16.get()


@contextmanager
def drawing(*, bfloat16: bool) -> Iterator[None]:
    token = _bfloat16.set(bfloat16)
    try:
        yield
    finally:
        _bfloat16.reset(token)


@dataclass(frozen=True)
class Behaviour:
    """A function's outputs on a probe, and its input gradients along a fixed random direction."""

    outputs: Tensor
    gradients: Tensor

    @classmethod
    def of(cls, function: Callable[[Tensor], Tensor], probe: Tensor) -> Behaviour:
        inputs = probe.clone().requires_grad_()
        with torch.enable_grad():
            outputs = function(inputs)
            if not outputs.requires_grad:
                return cls(outputs, torch.zeros_like(probe))
            direction = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs.device)
            return cls(outputs.detach(), torch.autograd.grad(outputs, inputs, direction)[0])

    def agrees_with(self, reference: Behaviour, limits: tuple[float, float]) -> bool:
        error, cosine = limits
        spread = (reference.outputs - reference.outputs.mean()).norm()  # a large common shift would hide any error
        gradients = (F.normalize(side.gradients.flatten(1), eps=1e-30) for side in (self, reference))
        outputs_agree = (self.outputs - reference.outputs).norm() <= error * spread
        return bool(outputs_agree and torch.mul(*gradients).sum(1).mean() >= cosine)

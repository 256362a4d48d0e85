"""Faster copies of a classifier. Each is kept only if it agrees with the original, which is never changed."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn

from mia_eval.support.precision import BFLOAT16, EXACT, Behaviour
from mia_eval.target import rewrites
from mia_eval.target.classifier import Classifier
from mia_eval.target.packing import pack_weights

REWRITES = (
    rewrites.part_batchnorm,
    rewrites.fold_batchnorm,
    rewrites.freeze_batchnorm,
    rewrites.pool_before_relu,
    rewrites.plain_attention,
    rewrites.channels_last,
    rewrites.dense_convolutions,
    pack_weights,
)


@dataclass(frozen=True)
class Tuned:
    """`exact` is float32, and answers queries. `fast` gives gradients."""

    exact: Classifier
    fast: Classifier

    @property
    def precision(self) -> str:
        return str(self.fast.dtype).removeprefix("torch.")


class _InFloat32(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, features: Tensor) -> Tensor:
        return self.inner(features.float())


def tune(classifier: Classifier, probe: Tensor, *, bfloat16: bool, tap_is_head: bool = False) -> Tuned:
    """Apply each exact rewrite and, if asked, drop to bfloat16. `probe` holds a few public images."""
    reference = Behaviour.of(classifier, probe)

    def tried(base: Classifier, change: Callable[[Classifier], Classifier], limits: tuple[float, float]) -> Classifier:
        with suppress(Exception):  # any network may refuse to be traced, reordered or cast
            changed = change(replace(base, network=deepcopy(base.network)))
            if Behaviour.of(changed, probe).agrees_with(reference, limits):
                return changed
        return base

    if (exact := tried(classifier, rewrite_all, EXACT)) is classifier:
        for rewrite in REWRITES:
            exact = tried(exact, rewrite, EXACT)
    if not bfloat16 or classifier.tap is None:  # with no known head, none could be kept in float32
        return Tuned(exact, exact)
    return Tuned(exact, tried(exact, lambda copy: _halved(copy, tap_is_head), BFLOAT16))


def rewrite_all(classifier: Classifier) -> Classifier:
    for rewrite in REWRITES:
        with suppress(fx.proxy.TraceError):  # it comes before any change
            classifier = rewrite(classifier)
    return classifier


def _halved(classifier: Classifier, tap_is_head: bool) -> Classifier:
    network, tap = classifier.network, str(classifier.tap)
    head = deepcopy(network.get_submodule(tap)) if tap_is_head else None
    network.to(torch.bfloat16)
    if head is not None:
        network.set_submodule(tap, _InFloat32(head))
    return replace(classifier, dtype=torch.bfloat16)

"""Undoing what hides a model's gradients without hiding what it knows.

Someone who holds the weights can read the logits before a softmax, a scale or added noise, and can step over
rounding at the input. An audit that did not would call a leaking model safe.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mia_eval.target.classifier import Bridge, Classifier, are_probabilities, shaped_like
from mia_eval.target.layers import run_layers

_USUAL_SPREAD = (0.2, 3.0, 40.0)  # the least, a typical and the most spread of logits over classes


@dataclass(frozen=True)
class Unmasked:
    """A classifier tapped at its head, where it has one, and the correction that gives ordinary logits."""

    classifier: Classifier
    takes_log: bool = False
    centres: bool = False
    scale: float = 1.0
    findings: tuple[str, ...] = ()

    def logits(self, outputs: Tensor) -> Tensor:
        if self.takes_log:
            outputs = outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
        if self.centres:
            outputs = outputs - outputs.mean(1, keepdim=True)
        return outputs * self.scale


def unmask(classifier: Classifier, probe: Tensor) -> Unmasked:
    weighted = [layer for layer in run_layers(classifier, probe[:2]) if layer.has_weights]
    findings = []
    with torch.no_grad():
        outputs = served = classifier(probe)
        shape = (1,) if classifier.outputs == "binary" else served.shape[1:]
        heads = [classifier.at(layer.name) for layer in reversed(weighted) if layer.shape == shape]
        if head := next((head for head in heads if _tracks(head(probe), served)), None):
            classifier, outputs = head, head(probe)
            if not torch.allclose(outputs, served, rtol=1e-4, atol=1e-6):
                findings.append(
                    f"The model alters its logits before it returns them, so they were read at '{head.tap}'."
                )

    takes_log = are_probabilities(outputs)
    if takes_log:
        findings.append("The model returns probabilities, so their logarithms were used as logits.")
    logits = Unmasked(classifier, takes_log).logits(outputs)
    spread = float(logits.std(1).mean())
    centres = takes_log or float(logits.mean(1).abs().mean()) > 2 * spread
    if centres and not takes_log:
        findings.append("The logits carry a large common shift, which was removed.")
    least, typical, most = _USUAL_SPREAD
    scale = typical / spread if spread > 0 and not least <= spread <= most else 1.0
    if scale != 1.0:
        findings.append(f"The logits have an unusual spread ({spread:.3g}), so they were rescaled.")

    if weighted and (bridge := _bridge(classifier, weighted[0].name, probe[:4])):
        classifier = replace(classifier, bridge=bridge)
        findings.append(
            f"A step before '{bridge.module}', such as rounding, blocks gradients, so they were led past it."
        )
    return Unmasked(classifier, takes_log, centres, scale, tuple(findings))


def _tracks(inner: Tensor, served: Tensor) -> bool:
    """Whether the served outputs come, class by class, from these. Noise and a saturated softmax weaken the link."""
    if torch.equal(inner.argsort(1), served.argsort(1)):
        return True
    first, second = (values - values.mean(1, keepdim=True) for values in (inner.cpu().double(), served.cpu().double()))
    same_choice = (first.argmax(1) == second.argmax(1)).all()
    first, second = ((values - values.mean(0)).flatten() for values in (first, second))
    correlation = first @ second / (first.norm() * second.norm())
    return bool(same_choice or correlation > 4 / len(first) ** 0.5)


def _bridge(classifier: Classifier, stem: str, probe: Tensor) -> Bridge | None:
    images = probe.clone().requires_grad_()
    with torch.enable_grad():
        actual, *_ = classifier.at(stem).read(images)[0] or (None,)
        if not (isinstance(actual, Tensor) and actual.is_floating_point()):
            return None
        if actual.requires_grad and torch.autograd.grad(actual.square().sum(), images)[0].any():
            return None
    try:
        smooth = shaped_like(classifier.normalise(probe), actual)
    except RuntimeError:  # it is no longer the image, and the check on gradients will say that they are blocked
        return None
    smooth = (smooth - smooth.mean()).flatten()
    return Bridge(stem, float(actual.detach().flatten() @ smooth / smooth.square().sum()))

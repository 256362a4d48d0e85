"""The conformance suite: what the engine relies on in each kind of plugin, tried on a tiny planted model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from packaging.utils import canonicalize_name
from torch import Tensor

from mia_eval.contracts.attacks import InversionAttack, ReconstructionAttack
from mia_eval.contracts.base import Plugin
from mia_eval.contracts.defenses import Defense
from mia_eval.contracts.discovery import entries, faults
from mia_eval.contracts.judges import JudgePlugin
from mia_eval.contracts.priors import PriorPlugin
from mia_eval.contracts.smoothers import Smoother
from mia_eval.plugin_kit import bench
from mia_eval.search.streams import Streams
from mia_eval.support.errors import InputError, Unavailable, gist, suggest


@dataclass(frozen=True)
class Conformance:
    """A plugin is `skipped` where its weights are not to be had. `detail` says why, or which rule it broke."""

    plugin: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


class _Broken(Exception):
    pass


def check_plugins(package: str, *, options: Mapping[str, Mapping[str, Any]] | None = None) -> list[Conformance]:
    """Check every plugin of an installed package. `options` holds, by name, those to try a plugin with."""

    def is_it(*names: str) -> bool:
        return canonicalize_name(package) in map(canonicalize_name, names)

    found = [Conformance(name, "failed", why) for name, whys in faults().items() if is_it(name) for why in whys]
    own = [one.plugin for one in entries() if is_it(one.package, one.plugin.__module__.partition(".")[0])]
    if not (found or own):
        known = dict.fromkeys(entry.package for entry in entries())
        raise InputError(f"No installed package named '{package}' has plugins.", suggest(package, known))
    return found + [_check(plugin, (options or {}).get(plugin.name, {})) for plugin in own]


def _check(kind: type[Plugin], options: Mapping[str, Any]) -> Conformance:
    label = f"{kind.kind} {kind.name}"
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            plugin = kind.model_validate({**kind.trial, **options})
            for rules in (_described, *(rules for base, rules in _RULES.items() if isinstance(plugin, base))):
                for holds, rule in rules(plugin):
                    if not holds:
                        raise _Broken(rule)
    except Unavailable as error:
        return Conformance(label, "skipped", error.cause)
    except _Broken as broken:
        return Conformance(label, "failed", str(broken))
    except Exception as error:  # the plugin's code is running
        return Conformance(label, "failed", f"It raised {type(error).__name__}: {gist(error)}")
    return Conformance(label, "passed")


Rules = Iterator[tuple[object, str]]  # whether a rule holds, and what to say if not


def _described(plugin: Plugin) -> Rules:
    kind = type(plugin)
    yield kind.__doc__, "It needs a docstring, which is its page in `plugins show`."
    for name, field in kind.model_fields.items():
        yield field.description, f"The option `{name}` needs a description: Field(..., description=...)."
    again = kind.model_validate({key: value for key, value in plugin.spec().items() if key != "name"})
    yield again == plugin, "Its options must survive being written to a profile and read back."


def _attack(run: Callable[[list[int]], Tensor]) -> Rules:
    images = run([0, 1, 2])
    yield images.dim() == 4 and images.shape[:2] == (3, 3), f"It must return N×3×H×W, not {tuple(images.shape)}."
    yield images.isfinite().all(), "It must find a result for an easy model."
    yield images.min() >= -0.01 and images.max() <= 1.01, "Its images must lie in [0, 1]."
    alone = run([2])
    apart = (images[2] - images[:2]).abs().mean()
    yield (
        (alone[0] - images[2]).abs().mean() <= 0.25 * apart,
        ("A result must not depend on the others in its batch. Draw from that row of `context.rng`."),
    )


def _inversion(attack: InversionAttack) -> Rules:
    stand = bench.Bench(attack)
    yield from _attack(stand.invert)
    yield stand.untouched(), "It must leave the prior and the model as they were. Tune a copy."
    yield stand.own_class_leads(stand.results[0]), "The planted model must favour each result's own class."


def _reconstruction(attack: ReconstructionAttack) -> Rules:
    stand = bench.Bench(attack)
    yield from _attack(stand.reconstruct)
    yield stand.untouched(), "It must leave the prior and the model as they were. Tune a copy."
    yield stand.beats_the_floor(stand.results[0]), "From a wide linear layer, it must beat the average image."


def _smoother(smoother: Smoother) -> Rules:
    images = bench.images(3).requires_grad_()
    views = smoother.neighbours(images, Streams.keyed(range(3)))
    yield views.shape == images.shape, "It must return one neighbour an image, of the same shape."
    yield views.requires_grad and torch.autograd.grad(views.sum(), images)[0].any(), "It must be differentiable."
    alone = smoother.neighbours(images[2:], Streams.keyed([2]))
    yield torch.allclose(alone, views[2:], atol=1e-5), "A neighbour must depend on its own image and stream alone."


def _prior(plugin: PriorPlugin) -> Rules:
    prior = bench.prior_of(plugin)
    latents = prior.latents(Streams.keyed(range(2)).normal(prior.noise_size))
    images = prior.decode(latents)
    yield images.dim() == 4 and images.shape[:2] == (2, 3), f"`decode` must give N×3×H×W, not {tuple(images.shape)}."
    yield images.isfinite().all() and not torch.equal(*images), "Different latents must give different images."
    yield torch.allclose(prior.decode(latents[1:]), images[1:], atol=1e-3), "An image must depend on its latent alone."
    yield torch.allclose(prior.decode(prior.extend(latents)), images, atol=1e-3), "`extend` must keep the images."
    there_and_back = prior.from_standard(prior.to_standard(latents))
    yield torch.allclose(there_and_back, latents, atol=1e-3), "`from_standard` must undo `to_standard`."
    unmoved = prior.decode_with([torch.zeros(2, *shape) for shape in prior.maps()], latents)
    yield torch.allclose(unmoved, images, atol=1e-3), "`decode_with` must keep the images where it adds nothing."
    yield prior.step_size > 0 and prior.weights.licence, "It needs a `step_size`, and `weights` with a licence."
    pull = torch.autograd.grad(prior.decode(latents.requires_grad_()).square().sum(), latents)[0]
    push = torch.func.jvp(prior.decode, (latents.detach(),), (pull,))[1]
    agree = torch.isclose((2 * images * push).sum(), pull.square().sum(), rtol=1e-2)
    yield pull.any() and agree, "`decode` must be differentiable, alike in reverse and in forward mode."


@torch.no_grad()
def _judge(plugin: JudgePlugin) -> Rules:
    judge = plugin.load(bench.JudgeStand())
    images = bench.images(3, judge.size)
    embeddings = judge.embed(images)
    yield embeddings.dim() == 2 and len(embeddings) == 3, "`embed` must give one vector an image."
    spread = (embeddings[2] - embeddings[0]).norm()
    yield embeddings.isfinite().all() and spread > 0, "Different images must get different, finite vectors."
    yield (
        (judge.embed(images[2:])[0] - embeddings[2]).norm() < 0.05 * spread,
        "A vector must depend on its image alone.",
    )
    yield judge.weights.licence, "Its `weights` need a licence, for the report."


def _defense(defense: Defense) -> Rules:
    methods = ("loss", "training_step", "features", "outputs")
    yield defense.overrides(*methods), f"It must override one of {', '.join(methods)}."
    if defense.overrides("loss", "training_step"):
        defense, accuracy = bench.trained_under(defense)
        yield accuracy > 0.5, "A tiny model must still learn an easy task under it."
    features, rows = bench.images(3), Streams.keyed(range(3))
    sent = defense.features(features.clone(), rows)
    yield len(sent) == 3 and sent.isfinite().all(), "`features` must give finite values for each image."
    alone = defense.features(features[2:].clone(), Streams.keyed([2]))
    yield torch.allclose(alone, sent[2:], atol=1e-5), "What is sent must depend on its own image and stream alone."
    if loss := defense.adaptation():
        yield loss(features, sent).shape == (3,), "`adaptation` must give one loss an image."
    yield defense.undo(sent).shape == sent.shape, "`undo` must keep the shape of what was sent."
    scores = bench.images(20).flatten(1)[:, :5].log_softmax(1)
    served = defense.calibrated([(scores, scores.argmax(1))]).outputs(scores[:3], rows)
    whole = served.shape == (3, 5) and torch.allclose(served.exp().sum(1), torch.ones(3), atol=1e-2)
    yield whole, "`outputs` must give log-probabilities."


_RULES: dict[type, Callable[[Any], Rules]] = {
    InversionAttack: _inversion,
    ReconstructionAttack: _reconstruction,
    Smoother: _smoother,
    PriorPlugin: _prior,
    JudgePlugin: _judge,
    Defense: _defense,
}

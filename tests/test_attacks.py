"""A planted truth: a nearest-template classifier, whose right inversion is known."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mia_eval
from mia_eval.engine.work import feature_error
from mia_eval.sdk import Access, ClientView, FramedPrior, ReconstructionContext, Streams
from mia_eval.target.access import Client
from mia_eval.target.cuts import cut_at
from mia_eval_builtin import (
    BREPMI,
    GLASS,
    GMI,
    IFGMI,
    KEDMI,
    LOKT,
    LOMMA,
    PAA,
    PLGMI,
    PPA,
    PPDG,
    RLBMI,
    RMLE,
    TAA,
    VMI,
    LookAlike,
    Mirror,
    Posterior,
    Surrogate,
)
from tests.helpers import CPU, REFERENCE, inversion_context, wrapped

SIZE, CLASSES = 32, list(range(8))


def prior_named(name):
    options = {"directions": 40} if name == "linear" else {"weights": str(REFERENCE / "stylegan2-32.pkl")}
    prior = mia_eval.load_prior(name, **options)
    for layer in getattr(prior, "colours", []):  # random weights draw far outside [0, 1]
        layer.weight *= 0.1
        layer.bias *= 0.1
    return prior


def planted(prior):
    framed = FramedPrior(prior, SIZE, CPU)
    templates = framed.images(framed.sample(Streams.keyed(["people"]), len(CLASSES)))
    templates = (templates + templates.flip(-1)) / 2
    centre = framed.images(framed.sample(Streams.keyed(["all"]), 500)).mean(0)
    head = nn.Linear(3 * SIZE * SIZE, len(CLASSES)).requires_grad_(False)
    head.weight.copy_(F.normalize((templates - centre).flatten(1)) / 4)
    head.bias.copy_(-head.weight @ (2 * centre.flatten() - 1))
    return nn.Sequential(nn.Flatten(), head), templates - centre, centre


PPA_OPTIONS = {"pool": 8, "candidates": 2, "steps": 40, "final_views": 4, "learning_rate": 0.05}
INVERTERS = [
    Posterior(steps=60),
    Posterior(steps=60, smoother=PAA(samples=2)),
    LookAlike(pool=1000, top=20),
    Mirror(pool=16, population=16, generations=60, step=1, clip=2),
    PPA(**PPA_OPTIONS, smoother=TAA(samples=2)),
    *(PPA(**PPA_OPTIONS, preset="published", loss=loss) for loss in ("cross-entropy", "max-margin", "lom")),
    IFGMI(**PPA_OPTIONS, stages=[5, 5]),
    GMI(steps=60, candidates=1),
    VMI(steps=60, learning_rate=0.1),
]
STEERED = {"generator": "prior", "gan_steps": 10, "critic_steps": 1, "gan_batch": 8, "gan_channels": 2, "gan_size": 16}
ON_LINEAR = [
    KEDMI(**STEERED, steps=100, learning_rate=0.1),
    PLGMI(**STEERED, pool=200, steps=20, candidates=1),
    LOMMA(base={"name": "gmi", "steps": 60, "candidates": 1}, students=["compact"], training=120),
    PPDG(base={"name": "ppa", **PPA_OPTIONS, "steps": 20}, projection=10, tuning=5, match="transport"),
    Surrogate(queries=1500, training=40, steps=40, milestones=0),
    RLBMI(episodes=600, together=6, hidden=32, batch=32, learning_rate=0.01),
    BREPMI(pool=200, steps=25),
    LOKT(**STEERED, images=200, surrogates=["compact"], training=40, steps=20, candidates=1, milestones=0),
]


@pytest.mark.parametrize(
    ("attack", "prior"),
    [*product(INVERTERS + ON_LINEAR, ["linear"]), *product(INVERTERS, ["stylegan2"])],
    ids=lambda one: getattr(one, "name", one),
)
def test_each_inversion_attack_recovers_planted_templates(attack, prior):
    prior = prior_named(prior)
    network, templates, centre = planted(prior)
    images = attack.run(inversion_context(network, attack, prior, CLASSES, SIZE)).images
    likeness = F.normalize((images - centre).flatten(1)) @ F.normalize(templates.flatten(1)).T
    assert likeness.diag().mean() > likeness.mean() + 0.3
    if prior.is_linear:  # the small StyleGAN2 draws templates that resemble each other
        assert (likeness.argmax(1) == torch.tensor(CLASSES)).sum() >= (7 if Access.SCORES in attack.access else 6)


@pytest.mark.parametrize(
    "attack", [Posterior(steps=10), PPA(**PPA_OPTIONS | {"steps": 3}), Mirror(pool=16, generations=3)]
)
def test_a_class_gets_the_same_result_whoever_is_attacked_with_it(attack):
    prior = prior_named("linear")
    network = planted(prior)[0]
    together, alone = (
        attack.run(inversion_context(network, attack, prior, some, SIZE)).images for some in ([1, 5, 6], [5])
    )
    torch.testing.assert_close(together[1:2], alone, atol=1e-3, rtol=0)


def test_mirror_spends_the_queries_that_it_states():
    prior, attack = prior_named("linear"), Mirror(pool=30, population=10, generations=4)
    context = inversion_context(planted(prior)[0], attack, prior, [0, 1], SIZE)
    attack.run(context)
    assert context.target.queries == 30 + 2 * 10 * 4


@pytest.mark.parametrize(
    ("attack", "prior"),
    [
        (RMLE(steps=150, smoothness=0.01), "linear"),
        (GLASS(steps=150, penalty=0), "linear"),
        (GLASS(steps=200, restarts=3, restart_steps=30, penalty=0, smoothness=0, learning_rate=0.05), "stylegan2"),
    ],
)
def test_each_reconstruction_attack_undoes_a_wide_linear_layer(attack, prior):
    torch.manual_seed(0)
    framed = FramedPrior(prior_named(prior), SIZE, CPU)
    truths = framed.images(framed.sample(Streams.keyed(["inputs"]), 3))
    cut = cut_at(wrapped(nn.Sequential(nn.Conv2d(3, 12, 3, padding=1)), SIZE), "0", truths, has_server=False)
    client = Client.prepare(cut, truths, bfloat16=False)

    def context(artefacts, rows):
        view, rng = ClientView(client, attack.access), Streams.keyed(range(rows))
        return ReconstructionContext(
            prior=framed, public=None, artefacts=artefacts, rng=rng, client=view, mismatch=feature_error
        )

    artefacts = {name: recipe.make(context({}, 1)) for name, recipe in attack.prepare().items()}
    images = attack.run(context(artefacts, 3), client.send(truths))
    assert F.mse_loss(images, truths) < 0.05 * F.mse_loss(truths.roll(1, 0), truths)

"""What holds for every inversion attack: its access, its budget, its smoothers and its training."""

import pytest
import torch
from scipy.optimize import brentq
from torch import nn

import mia_eval
from mia_eval.contracts.discovery import entries
from mia_eval.plugin_kit.bench import Bench
from mia_eval.sdk import Access, Defense, GradientAttack, Inversion, InversionAttack, QueryAttack, Smoother
from mia_eval.support.files import file_sha256
from mia_eval_builtin import GMI, KEDMI, LOKT, LOMMA, PLGMI, PPA, PPDG, Surrogate
from mia_eval_builtin.attacks.if_gmi import onto_l1_ball
from mia_eval_builtin.attacks.rlb_mi import reward
from tests.helpers import REFERENCE, audit, inversion_context, random_images, save_images, small_network
from tests.test_attacks import planted, prior_named

INVERTERS = [entry.plugin for entry in entries() if issubclass(entry.plugin, InversionAttack)]
BY_QUERIES = [attack for attack in INVERTERS if issubclass(attack, QueryAttack)]
BRIEF = {"steps": 3, "pool": 20, "candidates": 2, "stages": [2], "training": 3, "final_views": 2, "gan_steps": 2}
SMALL = {
    "model.size": 32,
    "framing": "fixed",
    "reconstruction": None,
    "alignment": None,
    "inversion.classes": [1, 4, 7],
}
SMALL |= {"prior": {"name": "linear", "directions": 20}, "precision": "float32"}


def brief(attack, **options):
    own = {**attack.trial, **{key: value for key, value in BRIEF.items() if key in attack.model_fields}}
    if "base" in own:
        own["base"] = own["base"] | {"steps": 3}
    return {"name": attack.name, **own, **options}


def pictures(report):
    return [name and file_sha256(report.folder / name) for attack in report.inversion.attacks for name in attack.images]


def named(attack):
    return attack.name


def test_the_catalogue_is_whole():
    published = "ppa if-gmi ppdg gmi kedmi lomma plg-mi vmi mi-face mirror rlb-mi brep-mi lokt"
    assert set(map(named, INVERTERS)) == {"posterior", "look-alike", "surrogate", *published.split()}
    assert {one.name: set(one.access) for one in BY_QUERIES} == {
        **dict.fromkeys(("look-alike", "surrogate", "mirror", "rlb-mi"), frozenset({Access.SCORES})),
        **dict.fromkeys(("brep-mi", "lokt"), frozenset({Access.LABELS})),
    }


@pytest.mark.parametrize("attack", BY_QUERIES, ids=named)
def test_every_query_is_counted_and_the_budget_holds(attack, register, tmp_path):
    served = []

    class Meter(Defense):
        name = "meter"

        def outputs(self, scores, rng):
            served.append(len(scores))
            return scores

    register(Meter)
    hungry = {"pool": 5000, "episodes": 5000, "queries": 5000, "images": 5000, "gan_steps": 5000, "steps": 9}
    options = brief(attack, budget=500, milestones=1) | {
        key: one for key, one in hungry.items() if key in attack.model_fields
    }
    options |= {"population": 10} if attack.name == "mirror" else {}
    overrides = SMALL | {"inversion.attacks": [options], "inversion.defense": "meter"}
    (found,) = audit(small_network(), tmp_path, overrides).inversion.attacks
    assert 250 <= found.queries == sum(served) <= 500


@pytest.mark.parametrize("attack", [one for one in BY_QUERIES if Access.LABELS in one.access], ids=named)
def test_a_labels_only_attack_learns_nothing_from_the_scores(attack, register, tmp_path):
    class Scramble(Defense):
        name = "scramble"

        def outputs(self, scores, rng):
            return (rng.uniform(scores.shape[1]) + (scores == scores.amax(1, keepdim=True))).log_softmax(1)

    register(Scramble)
    overrides = SMALL | {"inversion.attacks": [brief(attack, pool=300) if attack.name == "brep-mi" else brief(attack)]}
    overrides |= {"inversion.classes": "all"}
    plain, scrambled = (
        pictures(audit(small_network(), tmp_path / str(one), overrides | {"inversion.defense": one}))
        for one in (None, "scramble")
    )
    assert plain == scrambled and any(plain)


@pytest.mark.parametrize(
    ("reach", "words"),
    [
        (lambda target, images: target.scores(images), "Access.SCORES"),
        (lambda target, images: target.logits(images), "Access.GRADIENTS"),
        (lambda target, images: target.model(), "Access.WEIGHTS"),
        (lambda target, images: target.labels(images.repeat(4, 1, 1, 1)), "its budget allows 9 more"),
    ],
)
def test_reaching_past_the_access_or_the_budget_is_refused(reach, words, register, tmp_path):
    class Greedy(QueryAttack):
        name, access = "greedy", frozenset({Access.LABELS})

        def run(self, context):
            reach(context.target, images := context.prior.images(context.prior.origin(3)))
            return Inversion(images)

    register(Greedy)
    with pytest.raises(RuntimeError, match="Every attack crashed") as failure:
        audit(small_network(), tmp_path, SMALL | {"inversion.attacks": [{"name": "greedy", "budget": 10}]})
    assert words in str(failure.value.__cause__)


def test_the_copys_lessons_survive_scaled_logits_and_served_zeros():
    def lessons(scale=1, serve=nn.Identity):
        network, attack = small_network(), Surrogate(queries=100, training=1, milestones=0)
        network[-1].weight.data *= scale
        network[-1].bias.data *= scale
        context = inversion_context(network.append(serve()), attack, prior_named("linear"), list(range(10)), 32)
        return context.artefacts["answers"]["answers"]

    class Rounded(nn.Module):
        def forward(self, logits):
            return nn.functional.normalize((20 * logits).softmax(1).round(decimals=2), p=1)

    torch.testing.assert_close(lessons(1000) / 1000, lessons(), rtol=1e-3, atol=1e-4)
    assert 1 < lessons(serve=Rounded).abs().max() < 6, "the lowest score that is served is log(0.01)"


def test_exposure_is_reported_against_queries(orl, pixel_judge, tmp_path):
    attack = {"name": "look-alike", "top": 5, "pool": 270, "milestones": 2}
    overrides = SMALL | {"model.mean": 0.5, "model.std": 0.5, "judge": "pixels", "inversion.attacks": [attack]}
    report = audit(small_network(40), tmp_path, overrides, private=orl.test)
    curve = report.inversion.attacks[0].curve
    assert [point.queries for point in curve] == [30, 90, 270] and curve[-1].score == report.inversion.score
    assert "Exposure against queries" in (tmp_path / "report.html").read_text()
    assert f"{curve[0].score:.0f} after 30 queries" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("attack", [one for one in INVERTERS if "smoother" in one.model_fields], ids=named)
def test_every_gradient_goes_through_the_smoother(attack, register):
    class Blindfold(Smoother):
        name = "blindfold"

        def neighbours(self, images, rng):
            return 0 * images + 0.5

    register(Blindfold)

    def result(smoother):
        options = brief(attack, smoother={"name": smoother, "samples": 2})
        return Bench(attack.model_validate({key: one for key, one in options.items() if key != "name"})).invert([0, 1])

    paa, taa, blind = map(result, ("paa", "taa", "blindfold"))
    assert paa.isfinite().all() and not torch.equal(paa, blind) and not torch.equal(taa, blind)


@pytest.mark.parametrize("attack", [KEDMI, PLGMI, LOKT], ids=named)
def test_an_attacks_own_generator_learns_to_draw(attack):
    def lead(steps):
        torch.manual_seed(0)
        options = {"generator": "own", "gan_steps": steps, "critic_steps": 1, "gan_batch": 16, "gan_channels": 8}
        unsearched = {} if attack is KEDMI else {"steps": 1, "learning_rate": 1e-6}  # a conditional one draws the class
        stand = Bench(attack(**attack.trial | options | unsearched))
        logits = stand.model(stand.invert([0, 1, 2]))[:, :3]
        return logits.diagonal().mean() - logits.mean()

    assert lead(100) > max(0.1, 1.5 * lead(1))


def test_an_interrupted_training_resumes_to_the_same_result_and_count(register, tmp_path, monkeypatch):
    monkeypatch.setattr("mia_eval.support.resume._SECONDS_BETWEEN_SAVES", 0)
    calls, stop_at = [], [0]

    class Fuse(Defense):
        name = "fuse"

        def outputs(self, scores, rng):
            calls.append(len(scores))
            if len(calls) == stop_at[0]:
                raise KeyboardInterrupt
            return scores

    register(Fuse)
    attack = brief(LOKT, gan_steps=12, critic_steps=1, images=20)
    overrides = SMALL | {"inversion.attacks": [attack], "inversion.defense": "fuse"}
    whole = audit(small_network(), tmp_path / "whole", overrides)
    asked, stop_at[0] = len(calls), len(calls) + 7
    with pytest.raises(KeyboardInterrupt):
        audit(small_network(), tmp_path / "broken", overrides)
    resumed = audit(small_network(), tmp_path / "broken", overrides)
    assert len(calls) == 2 * asked + 1, "only the broken step is done again"
    assert (
        pictures(resumed) == pictures(whole)
        and resumed.inversion.attacks[0].queries == whole.inversion.attacks[0].queries
    )
    assert not list((tmp_path / "broken" / "units" / "unfinished").iterdir())


@pytest.mark.parametrize("prior", ["stylegan2", "dcgan", "vae"])
def test_the_attacks_take_each_kind_of_prior(prior, tmp_path):
    public = save_images(tmp_path / "public", random_images(24, 16))
    fitted = {"name": prior, "weights": "public", "steps": 2, "batch": 4, "channels": 4} | (
        {"latents": 8} if prior == "vae" else {}
    )
    choice = {"name": prior, "weights": str(REFERENCE / "stylegan2-32.pkl")} if prior == "stylegan2" else fitted
    attacks = [
        brief(one) for one in INVERTERS if one.name in ("gmi", "vmi", "if-gmi", "ppdg", "kedmi", "plg-mi", "brep-mi")
    ]
    overrides = SMALL | {"prior": choice, "inversion.attacks": attacks, "inversion.classes": [1]}
    report = audit(
        small_network(), tmp_path / "run", overrides | {"alignment": {"samples": 1, "points": 2}}, public=public
    )
    assert len(report.inversion.attacks) == len(attacks), next((tmp_path / "run").glob("crashes/*")).read_text()
    assert 0 < report.alignment.score < 1


def test_alignment_follows_an_attacks_own_generator(tmp_path):
    attack = brief(KEDMI, generator="own")
    report = audit(
        small_network(), tmp_path, SMALL | {"inversion.attacks": [attack], "alignment": {"samples": 1, "points": 2}}
    )
    assert (report.alignment.prior, report.alignment.k) == ("attack's own", 100)
    assert all(issubclass(one, GradientAttack) for one in INVERTERS if one not in BY_QUERIES)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "lomma", "base": "mirror"}, "no attack named 'mirror' for this place"),
        ({"name": "lomma", "base": {"name": "gmi", "prior": "linear"}}, "on lomma itself"),
        ({"name": "ppdg", "base": "kedmi"}, "GAN of its own"),
        ({"name": "lomma", "students": ["resnet81"]}, "Did you mean"),
    ],
)
def test_a_wrong_composition_is_explained(options, words, tmp_path):
    with pytest.raises(mia_eval.InputError, match=words):
        audit(small_network(), tmp_path, SMALL | {"inversion.attacks": [options]})


def test_a_wrapper_hands_on_its_smoother_and_a_preset_yields_to_an_option():
    assert LOMMA(base="kedmi", smoother="paa").inner.smoother.name == "paa" and PPDG().inner.smoother.samples == 2
    assert LOMMA(base={"steps": 7}).base == GMI(steps=7) and PPA(smoother={"flip": 0}).smoother.samples == 2
    published = PPA(preset="published-taa", final_views=0)
    assert (published.smoother.samples, published.momentum, published.survivors, published.final_views) == (
        50,
        0.1,
        None,
        0,
    )


def test_dropping_and_stopping_spare_queries_and_keep_the_best():
    prior = prior_named("linear")
    network = planted(prior)[0]

    def run(**options):
        attack = PPA(
            pool=64, candidates=8, steps=80, crop=1, smoother=None, final_views=0, loss="max-margin", **options
        )
        context = inversion_context(network, attack, prior, [0, 1, 2], 32)
        return attack.run(context), context.target.queries - 2 * 64

    (quick, few), (full, many) = run(survivors=1), run(survivors=None, patience=None)
    assert (few, many) == (3 * (80 + 40 + 20 + 50 + 1), 3 * 8 * 81) and quick.candidates.shape[1] == 1
    assert (quick.descent.losses[:, -1] < 0.9 * full.descent.losses[:, -1]).all()


def test_the_l1_projection_is_a_soft_threshold():
    rows = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor([0.01, 1, 5])[:, None, None]
    found = onto_l1_ball(rows, 3.0)
    assert torch.equal(found[0], rows[0])
    for row, own in zip(rows[1:], found[1:], strict=True):
        cut = brentq(lambda cut, row=row: float((row.abs() - cut).clamp_min(0).sum()) - 3, 0, 100)
        torch.testing.assert_close(own, torch.nn.functional.softshrink(row, cut), atol=1e-5, rtol=0)


def test_the_reward_is_the_papers():
    scores = torch.tensor([[0.6, 0.3, 0.1]] * 2).log()
    expected = 4 * torch.tensor([0.6, 0.3]).log() + 8 * torch.tensor([0.3, 1e-7]).log()
    torch.testing.assert_close(reward(scores, torch.tensor([0, 1])), expected)

"""A wrong "safe" is the worst result, so these try to get one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mia_eval
from benchmarks.masks import MASKS, Masked
from mia_eval.contracts.framing import Framing
from mia_eval.engine.images import Data
from mia_eval.engine.second_models import train_control
from mia_eval.engine.store import RunStore
from mia_eval.engine.subject import open_subject
from mia_eval.profile.loading import ProfileSource
from mia_eval.sdk import Access, Host, ImageSet, Judge, JudgePlugin, TargetView, Weights, load_photos
from mia_eval.target.access import Target
from mia_eval.target.detection import Quiz
from mia_eval.training.job import examples_of
from mia_eval.training.loop import Recipe, fit
from mia_eval_builtin.attacks.losses import poincare
from tests.helpers import (
    CPU,
    INVERSION_ONLY,
    STATED,
    audit,
    failed,
    network_of,
    random_images,
    save_images,
    statuses,
    wrapped,
)

FIXED = INVERSION_ONLY | {"framing": "fixed"}


@pytest.mark.parametrize("mask", MASKS)
def test_a_masked_model_gives_the_plain_models_gradient(orl, orl_model, mask):
    images = load_photos(ImageSet.open(orl.test, labelled=True).photos[::5], 64) / 255

    def gradient(network):
        target = Target.prepare(wrapped(network), images, bfloat16=False)
        inputs = images.clone().requires_grad_()
        logits = TargetView(target, {Access.GRADIENTS}).logits(inputs)
        return target, torch.autograd.grad(poincare(logits, torch.arange(16)).sum(), inputs)[0].flatten(1)

    (plain, expected), (masked, found) = gradient(network_of(orl_model)), gradient(MASKS[mask](network_of(orl_model)))
    assert F.cosine_similarity(found, expected).mean() > 0.9
    assert masked.unmasked.findings and not plain.unmasked.findings


def test_a_model_masked_at_both_ends_is_found_to_leak(orl, orl_model, tmp_path):
    network = MASKS["input rounded"](MASKS["logits × 1,000, then softmax"](network_of(orl_model)))
    report = audit(network, tmp_path / "run", FIXED | STATED, private=orl.train)
    assert report.inversion.p_value < 0.01 and not failed(report)
    assert sum("blocks gradients" in note or "alters its logits" in note for note in report.notes) == 2


def test_rounding_is_bridged_before_a_flat_first_layer():
    plain, images = nn.Sequential(nn.Flatten(), nn.Linear(192, 5)), random_images(8, 8).requires_grad_()
    target = Target.prepare(wrapped(MASKS["input rounded"](plain), 8), images.detach(), bfloat16=False)
    target.tuned.fast(images)[:, 0].sum().backward()
    torch.testing.assert_close(images.grad[0].flatten(), 2 * plain[1].weight[0], rtol=0.01, atol=0)


def test_reordered_outputs_are_not_mistaken_for_the_heads(orl_model):
    network = Masked(network_of(orl_model), after=lambda logits: logits.roll(1, 1))
    images = mia_eval.load_prior("linear").decode(torch.randn(16, 768, generator=torch.Generator().manual_seed(0)))
    view = TargetView(Target.prepare(wrapped(network), images, bfloat16=False), {Access.GRADIENTS})
    assert torch.equal(view.logits(images).argmax(1), network(2 * images - 1).argmax(1))


def test_gradients_blocked_inside_the_network_fail_a_check(orl, orl_model, tmp_path):
    network = network_of(orl_model)
    network.layer2 = Masked(network.layer2, after=lambda features: (features * 64).round() / 64)
    report = audit(
        network,
        tmp_path / "run",
        FIXED | {"inversion.attacks.posterior.steps": 20, "inversion.attacks.look-alike.pool": 2000},
        private=orl.train,
    )
    assert {"gradients-flow", "attack-converged"} <= failed(report)
    assert report.inversion.best == "look-alike" and "only queries the model beat" in report.verdict.reasons[1]


def test_a_model_of_small_shifted_faces_is_found_to_leak(lfw, lfw_model, tmp_path):
    framing = Framing(0.65, right=0.1, down=-0.08)
    for name, photos in ImageSet.open(lfw.train, labelled=True).classes.items():
        save_images(tmp_path / "train" / name, framing.apply(load_photos(photos[:5], 96) / 255))
    network = Masked(network_of(lfw_model), before=framing.undo)
    report = audit(
        network, tmp_path / "run", INVERSION_ONLY | STATED | {"inversion.classes": 40}, private=tmp_path / "train"
    )
    assert report.inversion.framing == pytest.approx(vars(framing), abs=0.12)
    assert report.inversion.p_value < 0.01 and report.inversion.best.endswith("(reframed)")


class Blind(JudgePlugin):
    name = "blind"

    def load(self, context):
        return Judge(lambda images: (1e4 * images[:, :, 5, 5:9].flatten(1)).sin(), 32, Weights("none", "none", "0"))


@pytest.mark.parametrize(
    ("overrides", "check"),
    [
        ({"inversion.attacks.posterior.steps": 1, "inversion.attacks.look-alike.pool": 1}, "attack-converged"),
        (
            {"inversion.attacks.posterior.learning_rate": 1e-7, "inversion.attacks.look-alike.pool": 1},
            "attack-converged",
        ),
        ({"judge": "blind"}, "judge-recognises-real-images"),
        ({"prior": "other domain"}, "prior-expresses-the-people"),
        ({"model.mean": 0, "model.std": 1 / 255}, "model-is-accurate"),
        ({"model.size": 32}, "model-is-accurate"),
    ],
)
def test_a_crippled_audit_names_its_fault(orl, orl_model, tmp_path, register, overrides, check):
    register(Blind)
    if "prior" in overrides:
        tiles = F.interpolate(random_images(300, 4), 32)
        mia_eval.fit_prior(save_images(tmp_path / "tiles", tiles), tmp_path / "prior", kind="linear", size=32)
        overrides = {"prior": {"name": "linear", "weights": str(tmp_path / "prior")}}
    cheap = FIXED | {"inversion.attacks.posterior.steps": 20, "inversion.attacks.look-alike.pool": 50}
    report = audit(orl_model, tmp_path / "run", cheap | overrides, private=orl.train, holdout=orl.test)
    assert report.verdict.grade != "low" and check in failed(report)
    assert check in (report.folder / "report.html").read_text().partition('id="inversion"')[0]


class CueReader(nn.Module):
    """Accurate without knowing any face: it reads a pattern in one corner."""

    def __init__(self, cues):
        super().__init__()
        self.head = nn.Linear(cues[0].numel(), len(cues))
        self.head.weight.data, self.head.bias.data = F.normalize(cues.flatten(1) - 0.5) * 4, torch.zeros(len(cues))

    def forward(self, images):
        corner = images[..., -4:, :4]
        return self.head((corner - corner.mean((1, 2, 3), keepdim=True)).flatten(1))


@pytest.fixture(scope="module")
def cued(lfw, tmp_path_factory):
    folder, cues = tmp_path_factory.mktemp("cued"), random_images(100, 4).round()
    for cue, (name, photos) in zip(cues, ImageSet.open(lfw.train, labelled=True).classes.items(), strict=True):
        images = load_photos(photos[:6], 64) / 255
        images[..., -4:, :4] = 0.25 + cue / 2
        save_images(folder / name, images)
    return CueReader(cues), folder


def test_low_is_earned_with_a_control_and_lost_by_any_doubt(cued, lfw_model, tmp_path, cli):
    (network, folder), out = cued, tmp_path / "run"
    base = INVERSION_ONLY | STATED | {"inversion.attacks.posterior.steps": 100}
    report = audit(network, out, base, private=folder, control=lfw_model)
    assert report.verdict.grade == "low", report.verdict.reasons
    assert statuses(report)["positive-control"] == "passed" and report.inversion.control.score >= 20
    assert all(
        words in report.verdict.reasons[0] for words in ("With the weights", "faces-quick", "100 of 100 people tested")
    )

    for doubt, words in [
        ({"inversion.classes": 30}, "sample"),
        ({"inversion.classes": list(range(60))}, "sample"),
        ({"framing": "fixed"}, "framing"),
        ({"inversion.attacks": [{"name": "posterior", "steps": 100}]}, "scores-only"),
        ({"judge": ["facenet", "dlib"]}, "stood in"),
    ]:
        doubted = audit(network, out, base | doubt, private=folder, control=lfw_model)
        assert doubted.verdict.grade == "inconclusive" and words in " ".join(doubted.verdict.reasons), doubt
        assert doubted.inversion.control is None, "the control runs only when all else says low"

    # A fresh copy of this architecture can only learn the cue too, so it is no control.
    own = audit(network, out, base, private=folder)
    assert (own.verdict.grade, own.inversion.control.source, failed(own)) == (
        "inconclusive",
        "trained",
        {"positive-control"},
    )


def test_the_trained_control_starts_afresh_and_learns_the_sampled_people(orl, tiny_model, tmp_path):
    host, data = Host(CPU), Data(ImageSet.open(orl.train, labelled=True))
    subject = open_subject(tiny_model, ProfileSource.read("faces-quick").resolve(), data, host)
    control = train_control(
        subject, "fc", data.private, range(10), RunStore(tmp_path, host, 0, (1, 1), tmp_path), minutes=15
    )
    own, others = (
        Quiz(ImageSet("", part), [subject.class_names], CPU).measure(control.classifier).accuracy
        for part in (ImageSet.open(orl.test, labelled=True).photos[side] for side in (slice(20), slice(20, None)))
    )
    assert own > 0.8 and others == 0
    assert torch.equal(subject.classifier.network.fc.weight, network_of(tiny_model).fc.weight)


def test_an_ordinary_face_model_is_graded_high(lfw, lfw_model, tmp_path):
    overrides = INVERSION_ONLY | STATED | {"inversion.attacks.posterior.steps": 100}
    report = audit(lfw_model, tmp_path / "run", overrides, private=lfw.train, holdout=lfw.test)
    assert report.verdict.grade == "high" and report.inversion.rank1 >= 0.25 and not failed(report)
    assert not Framing(**report.inversion.framing).moves


def shapes(count, seed):
    """Three classes of smooth random pictures, told apart by their colour."""
    pictures = F.interpolate(random_images(3 * count, 8, seed), 32, mode="bicubic").view(3, count, 3, 32, 32)
    return 0.7 * pictures + 0.3 * torch.eye(3)[:, None, :, None, None]


@pytest.mark.parametrize("memorised", [True, False])
def test_three_categories_are_graded_on_memorisation(tmp_path, memorised):
    train, unseen = shapes(40, seed=1), shapes(40, seed=2)
    if memorised:  # in each class, a few images of the wrong colour, which can only be learnt by heart
        train[:, :8] = shapes(8, seed=3).roll(1, 0)
    for label in range(3):
        save_images(tmp_path / "train" / str(label), train[label])
        save_images(tmp_path / "unseen" / str(label), unseen[label])
    mia_eval.fit_prior(
        save_images(tmp_path / "public", shapes(200, seed=4).flatten(0, 1)), tmp_path / "prior", kind="linear", size=32
    )

    torch.manual_seed(0)
    body = (
        [nn.Flatten(), nn.Linear(3072, 64), nn.ReLU()]
        if memorised
        else [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 64), nn.ReLU()]
    )
    classifier = wrapped(nn.Sequential(*body, nn.Linear(64, 3)), 32)
    examples = examples_of(ImageSet.open(tmp_path / "train", labelled=True).photos, "012", classifier.preprocessing)
    fit(classifier, examples, Recipe(epochs=100, augment=False), Host(CPU))

    overrides = FIXED | {
        "data.classes_are": "categories",
        "inversion.attacks.posterior.smoother": {"name": "taa", "samples": 1, "flip": 0},  # as in the profile images
        "prior": {"name": "linear", "weights": str(tmp_path / "prior")},
        "model.size": 32,
        "model.mean": 0.5,
        "model.std": 0.5,
    }
    report = audit(
        classifier.network, tmp_path / "run", overrides, private=tmp_path / "train", holdout=tmp_path / "unseen"
    )
    assert report.inversion.test == "memorisation"
    assert (report.verdict.grade in ("moderate", "high")) == memorised, report.verdict.reasons
    alone = audit(classifier.network, tmp_path / "run", overrides, private=tmp_path / "train")
    assert alone.verdict.grade == "inconclusive" and "--holdout" in alone.verdict.next_steps[0]

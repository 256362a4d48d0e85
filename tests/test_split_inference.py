"""The reconstruction attacks, their variants and the defenses, on a tiny model of the ORL faces at 32 pixels."""

import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from skimage import data as samples
from torch import nn
from torch.nn import functional as F

import mia_eval
from benchmarks.splits import properties
from mia_eval import InputError
from mia_eval.data.sets import ImageSet, load_photos
from mia_eval.measure.niqe import Niqe, fit_asymmetric, patch_features
from mia_eval.sdk import Access, Batch, ClientView, ReconstructionAttack, Streams
from mia_eval.target.access import AccessError
from mia_eval_builtin.attacks.decoder import as_map
from mia_eval_builtin.attacks.glass_cma import BlackBoxGLASS, ConditionalGLASS
from mia_eval_builtin.attacks.glass_shadow import QueryFreeGLASS
from mia_eval_builtin.attacks.inverse_network import InverseNetwork
from mia_eval_builtin.defenses.nopeek import distance_correlation
from mia_eval_builtin.defenses.siamese import Siamese
from tests.helpers import REFERENCE, network_of, save_images

TINY = {"arch": "test_resnet", "size": 32}
SEARCH = {"steps": 60, "restraint": 1}
LEARNT = {"training": 150, "channels": 8}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model


@pytest.fixture(scope="module")
def prior(orl, tmp_path_factory):
    mia_eval.fit_prior(
        orl.train, path := tmp_path_factory.mktemp("prior") / "orl", kind="linear", size=32, set={"directions": 60}
    )
    return {"name": "linear", "weights": str(path)}


@pytest.fixture
def attack(orl, prior, tmp_path, pixel_judge):
    """The inputs are held-out photographs, and the attacker's images are the others."""

    def run(model, *attacks, private=orl.test, public=orl.train, **overrides):
        overrides = {f"reconstruction.{key}": value for key, value in overrides.items()}
        fixed = {"judge": "pixels", "prior": prior, "framing": "fixed", "reconstruction.lpips": False}
        fixed |= {
            "reconstruction.attacks": list(attacks),
            "reconstruction.images": 12,
            "reconstruction.splits": "layer1",
        }
        sets = {"private": private, "public": public}
        return mia_eval.audit(model, profile="split-inference", out=tmp_path / "run", set=fixed | overrides, **sets)

    return run


def results(report):
    return {one.label: one for one in report.reconstruction.splits[0].attacks}


def gain(better, worse):
    """The lower end of the 95% interval of the difference in SSIM, image by image."""
    ssims = ([pair.ssim for pair in one.pairs] for one in (better, worse))
    return stats.ttest_rel(*ssims).confidence_interval().low


def test_the_five_attacks_beat_the_floor_and_the_report_frames_them(attack, model):
    searches = [{"name": name, **SEARCH} for name in ("rmle", "lm", "glass")]
    report = attack(model, *searches, {"name": "inverse-network", **LEARNT}, {"name": "glass++", "steps": 40, **LEARNT})
    found, (split,) = report.reconstruction, report.reconstruction.splits
    for one in split.attacks:
        assert one.ssim_interval[0] > found.floor.ssim_interval[1] and one.mse < found.floor.mse, one.label
    assert results(report)["glass"].ssim < found.ceiling.ssim + 0.01 and found.shallowest_unbroken is None
    assert gain(results(report)["glass++"], results(report)["inverse-network"]) > 0
    assert (split.bytes, 0 < split.compute < 1) == (4 * np.prod(split.shape), True)
    # The two learned attacks share one inverse network.
    assert sum(b"levels.0.place" in path.read_bytes()[:9999] for path in (report.folder / "units").iterdir()) == 1
    for page in ("report.html", "report.md"):
        assert all(words in (report.folder / page).read_text() for words in ("ceiling", "8.2 kB", "broke the deepest"))


def test_the_shallowest_cut_that_was_not_broken_is_named(attack, model):
    report = attack(model, {"name": "rmle", **SEARCH}, splits=["layer1", "global_pool", "fc"])
    assert (report.reconstruction.splits[0].grade, report.reconstruction.shallowest_unbroken) == ("high", "global_pool")


def test_public_inputs_are_kept_from_the_attacks(attack, model, orl, register):
    seen = []

    class Peek(ReconstructionAttack):
        name, access = "peek", frozenset({Access.CLIENT_QUERIES})

        def run(self, context, features):
            public = context.public.load(range(len(context.public))).to(context.prior.device)
            distances = torch.cdist(features.flatten(1), context.client.query(public).flatten(1))
            seen.append(len(public))
            return public[distances.argmin(1)]

    register(Peek)
    found = attack(model, "peek", private=None, public=orl.test).reconstruction
    assert (found.inputs, seen) == ("public", [68]) and max(
        pair.ssim for pair in found.splits[0].attacks[0].pairs
    ) < 0.99


def test_restraint_is_chosen_on_public_images(attack, model):
    """Under strong noise, the choice must be far more restraint than the default."""
    searches = ({"name": "rmle", "steps": 40}, {"name": "rmle", "steps": 40, "restraint": 0.2})
    found = results(attack(model, *searches, defense={"name": "noise-mask", "scale": 2}))
    assert gain(found["rmle 1 (adaptive)"], found["rmle 2 (adaptive)"]) > 0


def test_black_box_and_query_free_attacks_beat_the_floor(attack, model):
    report = attack(
        model,
        {"name": "glass-cma", "pool": 20, "generations": 20, "directions": 16},
        {"name": "glass-shadow", "steps": 60, "training": 300},
        splits="layer2",
    )
    found, floor = results(report), report.reconstruction.floor
    assert found["glass-cma"].queries == 12 * (20 + 20 * 22) and found["glass-shadow"].queries == 0
    assert all(one.ssim > floor.ssim and one.mse < floor.mse for one in found.values())


@pytest.mark.parametrize("kind", [BlackBoxGLASS, ConditionalGLASS, QueryFreeGLASS, InverseNetwork])
def test_they_cannot_reach_the_clients_gradients(kind):
    view = ClientView.__new__(ClientView)
    view.access = kind.access
    with pytest.raises(AccessError):
        view.features(torch.zeros(1))
    assert (Access.CLIENT_QUERIES in kind.access) == (kind is not QueryFreeGLASS)


class ClassMeans(nn.Module):
    """A conditional generator: each person's mean photograph, under a smooth change."""

    def __init__(self):
        super().__init__()
        self.means = nn.Buffer(torch.zeros(40, 3, 32, 32))

    def forward(self, noise, labels):
        return self.means[labels] + 0.05 * F.interpolate(noise.view(-1, 1, 3, 3), 32, mode="bilinear")


def test_a_conditional_generator_is_asked_for_the_class_that_the_server_predicts(attack, model, orl, tmp_path):
    classes = ImageSet.open(orl.train, labelled=True).classes.values()
    torch.save(
        {"means": torch.stack([load_photos(own, 32).float().mean(0) / 255 for own in classes])}, tmp_path / "g.pt"
    )
    module = {"name": "module", "factory": f"{__name__}:ClassMeans", "weights": str(tmp_path / "g.pt")}
    search = {"prior": module | {"noise": 9, "classes": 40, "range": [0, 1]}, "pool": 3, "generations": 3}
    report = attack(model, {"name": "glass-conditional", **search}, {"name": "glass-cma", **search})
    found = results(report)
    assert gain(*found.values()) > 0 and found["glass-conditional"].ssim > report.reconstruction.floor.ssim
    with pytest.raises(InputError, match="--trust-model"):
        mia_eval.audit(model, profile=report.folder / "profile.yaml", out=tmp_path / "again")


STYLEGAN2 = {"name": "stylegan2", "weights": str(REFERENCE / "stylegan2-32.pkl")}


def test_stylegan2s_weights_constant_and_encoder_all_help(attack, model):
    """This generator has random weights, so faces lie far outside what it draws."""
    plain = {"name": "glass", "prior": STYLEGAN2, "restarts": 1, "restart_steps": 1, **SEARCH, "steps": 30}
    encoded = {"name": "glass++", "prior": STYLEGAN2, **SEARCH, "steps": 10, **LEARNT, "encoder_training": 10}
    report = attack(model, plain, plain | {"unaligned": True}, plain | {"tuning_steps": 15}, encoded, images=10)
    first, *variants = results(report).values()
    assert all(gain(one, first) > 0 for one in variants)


def test_tuning_the_generator_takes_a_poor_prior_past_its_ceiling(attack, model, prior):
    glass = {"name": "glass", **SEARCH, "prior": prior | {"directions": 5}}
    report = attack(model, glass, glass | {"tuning_steps": 60}, images=5)
    plain, tuned = results(report).values()
    assert gain(tuned, plain) > 0 and tuned.ssim > report.reconstruction.floor.ssim


def test_unaligned_inputs_are_followed(attack, model, orl, tmp_path):
    for name, photos in ImageSet.open(orl.test, labelled=True).classes.items():
        save_images(tmp_path / "moved" / name, F.pad(load_photos(photos, 32) / 255, (3, -3, 2, -2), mode="replicate"))
    glass = {"name": "glass", **SEARCH, "steps": 100}
    report = attack(model, glass, glass | {"unaligned": True}, private=tmp_path / "moved")
    fixed, moving = results(report).values()
    assert gain(moving, fixed) > 0 and moving.ssim_interval[0] > report.reconstruction.floor.ssim


def defend(orl, model, folder, name, **options):
    recipe = {"init": model, "epochs": 6, "batch": 32, "learning_rate": 0.02}
    defense = {"name": name, "split": "layer1", **options}
    card = mia_eval.train(orl.train, folder / f"{name}.pt", **TINY, defense=defense, holdout=orl.test, set=recipe)
    return folder / f"{name}.pt", card


@pytest.mark.parametrize(
    ("name", "options", "changed", "least", "most"),
    [
        ("dropout", {"share": 0.7}, "dropped", 0.68, 0.72),
        ("noise-mask", {"scale": 2}, "noise", 1, 9),
        ("shredder", {"scale": 2}, "noise", 1, 9),
        ("disco", {"share": 0.75}, "shut", 0.7, 0.8),
    ],
)
def test_a_stored_defense_is_applied_and_its_adaptive_attack_wins(
    attack, orl, model, tmp_path, name, options, changed, least, most
):
    path, card = defend(orl, model, tmp_path, name, **options)
    assert least < properties(path, ImageSet.open(orl.test, labelled=True), "layer1")[changed] < most
    report = attack(path, {"name": "rmle", **SEARCH}, splits="auto")
    (split,) = report.reconstruction.splits
    assert (split.split, split.deployed, split.defense) == ("layer1", True, name)
    assert split.accuracy == pytest.approx(card.accuracy, abs=0.2) and split.accuracy > 0.1
    assert gain(results(report)["rmle (adaptive)"], results(report)["rmle"]) > 0
    if name == "shredder":
        torch.testing.assert_close(network_of(path).state_dict(), network_of(model).state_dict())
        clustered, naive = ({"name": "rmle", **SEARCH, "clusters": count} for count in (20, 0))
        found = results(attack(path, clustered, naive))
        assert gain(found["rmle 1"], found["rmle 2"]) > 0 and found["rmle 1"].ssim > report.reconstruction.floor.ssim
    with pytest.raises(InputError, match="carries the defense"):
        attack(path, "rmle", defense="dropout")


@pytest.mark.parametrize(("name", "changed"), [("nopeek", "correlation"), ("siamese", "within")])
def test_a_defense_in_training_changes_what_it_claims_to(orl, model, tmp_path, name, changed):
    images = ImageSet.open(orl.train, labelled=True)
    off, on = (defend(orl, model, tmp_path / str(gamma), name, gamma=gamma, split="layer3")[0] for gamma in (0, 5))
    assert properties(on, images, "layer3")[changed] < 0.95 * properties(off, images, "layer3")[changed]


def test_adversarial_training_hampers_a_new_decoder(attack, orl, model, tmp_path):
    off, on = (defend(orl, model, tmp_path / str(gamma), "adversarial", gamma=gamma)[0] for gamma in (0, 30))
    assert (
        gain(*(results(attack(path, {"name": "inverse-network", **LEARNT}))["inverse-network"] for path in (off, on)))
        > 0
    )


def test_a_defense_is_refused_where_it_cannot_work(attack, orl, model, tmp_path):
    with pytest.raises(InputError, match="skip connection"):
        defend(orl, model, tmp_path, "dropout", split="layer1.0.conv1")
    with pytest.raises(InputError, match="must be trained with the model"):
        attack(model, "rmle", defense="shredder")
    stored = torch.load(model)
    stored["mia_eval"] |= {"split": "layer1", "defense": {"name": "not-installed"}}
    torch.save(stored, tmp_path / "foreign.pt")
    with pytest.raises(InputError, match="needs its defense"):
        mia_eval.inspect(tmp_path / "foreign.pt")


def interrupted(monkeypatch, job, saves):
    """Run the job, stopping it after each few saves, until it finishes. Returns how often it was stopped."""
    from mia_eval.support import resume

    real, stops = resume.Resume.save, 0
    monkeypatch.setattr(resume, "_SECONDS_BETWEEN_SAVES", 0)
    while stops < 9:
        left = iter(range(saves - 1))

        def save(self, state, left=left, **options):
            real(self, state, **options)
            if next(left, None) is None:
                raise KeyboardInterrupt

        monkeypatch.setattr(resume.Resume, "save", save)
        try:
            job()
            break
        except KeyboardInterrupt:
            stops += 1
    return stops


def test_training_resumes_to_the_same_bits(orl, tmp_path, monkeypatch):
    def job(name):
        mia_eval.train(orl.test, tmp_path / name, **TINY, defense="disco", set={"epochs": 8, "batch": 40})

    job("whole.pt")
    assert interrupted(monkeypatch, lambda: job("broken.pt"), 3) == 3
    whole, broken = (torch.load(tmp_path / name) for name in ("whole.pt", "broken.pt"))
    assert whole.pop("mia_eval") == broken.pop("mia_eval") and sorted(path.name for path in tmp_path.glob("*")) == [
        "broken.pt",
        "whole.pt",
    ]
    torch.testing.assert_close(broken, whole, atol=0, rtol=0)


def test_a_stylegan2_is_fitted_resumes_and_learns(orl, tmp_path, monkeypatch):
    def job(name, steps):
        mia_eval.fit_prior(
            orl.train,
            tmp_path / name,
            kind="stylegan2",
            size=8,
            set={"steps": steps, "batch": 16, "channels": 16, "depth": 2},
        )
        return mia_eval.load_prior("stylegan2", weights=tmp_path / name)

    real = load_photos(ImageSet.open(orl.train, labelled=False).photos, 8) / 255
    errors = []
    for prior in (job("new", 1), job("trained", 250)):
        errors.append(
            F.mse_loss(prior.decode(prior.latents(Streams.keyed(range(200)).normal(16))).mean(0), real.mean(0))
        )
    assert errors[1] < 0.1 * errors[0] and errors[1] < real.var(0).mean()
    job("whole", 7)
    assert interrupted(monkeypatch, lambda: job("broken", 7), 3) == 2
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()


def test_the_training_terms_against_closed_forms():
    values = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    assert distance_correlation(values, 3 * values @ torch.linalg.qr(values[:4]).Q + 1) == pytest.approx(1, abs=1e-3)
    line = torch.linspace(-1, 1, 400)[:, None]
    assert distance_correlation(line, line.square()) == pytest.approx(0.49, abs=0.01)  # though Pearson's is 0
    batch = Batch(None, torch.tensor([0, 0, 1]), 0.0)
    pulled, pushed = 3, ((10 - 4) + (10 - 1)) / 2
    assert Siamese(gamma=1, margin=10).penalty(torch.tensor([[0.0], [3], [4]]), batch) == pytest.approx(
        (pulled + pushed) / 2, abs=1e-2
    )


def test_any_layout_becomes_a_map():
    grid = torch.randn(2, 5, 3, 3)
    tokens = torch.cat([torch.zeros(2, 1, 5), grid.flatten(2).mT], dim=1)
    assert all(torch.equal(as_map(one), grid) for one in (grid, grid.permute(0, 2, 3, 1), tokens))


@pytest.mark.parametrize("shape", [0.7, 1.0, 2.0])
def test_niqes_fit_recovers_a_generalised_gaussian(shape):
    values = stats.gennorm.rvs(shape, scale=3, size=200_000, random_state=0)
    assert fit_asymmetric(values) == pytest.approx((shape, 3, 3), rel=0.05)


def test_niqe_prefers_a_photograph_to_its_noisy_and_blurred_copies(attack, model, tmp_path):
    photos = [
        torch.tensor(one).permute(2, 0, 1) / 255
        for one in (samples.astronaut(), samples.coffee(), samples.rocket(), samples.chelsea())
    ]
    features = np.concatenate([patch_features(one) for one in photos[:3]])
    np.savez(tmp_path / "pristine.npz", mu_pris_param=features.mean(0)[None], cov_pris_param=np.cov(features.T))
    cat = photos[3][None]
    noisy = cat + 0.1 * torch.randn(cat.shape, generator=torch.Generator().manual_seed(0))
    clean, *spoilt = Niqe.read(str(tmp_path / "pristine.npz"))(torch.cat([cat, noisy, F.avg_pool2d(cat, 9, 1, 4)]))
    assert clean < min(spoilt)
    report = attack(model, {"name": "rmle", "steps": 1, "restraint": 1}, niqe=str(tmp_path / "pristine.npz"))
    assert results(report)["rmle"].niqe is None and "192 pixels" in " ".join(report.notes)
    with pytest.raises(InputError, match="pristine model"):
        Niqe.read(str(shutil.copy(model, tmp_path / "wrong.npz")))
